# kubectl apply -f kuberay.yaml, with KubeRay 1.6 or newer. A retried job resumes the sweep.
# Supply an image with archferry installed, and a ReadWriteMany claim that holds the data.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: archferry-sweep
spec:
  entrypoint: >-
    archferry sweep alpha-beta --address auto --out /shared/runs/alpha-beta
    --set source=/shared/data/cifar10 --set target=/shared/data/imagenet
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: &image YOUR_REGISTRY/archferry:0.1.0
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: archferry-shared}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 15
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
