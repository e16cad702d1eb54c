# ray up launcher-aws.yaml
# ray exec --tmux launcher-aws.yaml 'archferry sweep alpha-beta --address auto \
#     --out s3://BUCKET/alpha-beta --set source=~/data/cifar10 --set target=~/data/imagenet'
# Supply the image, the bucket, and an instance profile that may write to it. Workers are spot.
cluster_name: archferry
max_workers: 15
idle_timeout_minutes: 5
provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu
docker:
  image: YOUR_REGISTRY/archferry:0.1.0
  container_name: archferry
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: &profile {Name: YOUR_INSTANCE_PROFILE}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 400}}
  gpu:
    min_workers: 0
    max_workers: 15
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk
setup_commands:
  - aws s3 sync s3://BUCKET/data ~/data --quiet
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --disable-usage-stats --include-dashboard=false
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
