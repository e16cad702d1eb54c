# AdaptNAS, Table 1: the weight of the source loss against the source's share of the images.
# Name your images with --set source=PATH --set target=PATH.
job: adapt
settings:
  source: data/cifar10
  target: data/imagenet
  preset: paper
  labels: rot4
grid:
  alpha: [0, 0.25, 0.5, 0.75, 1]
  beta: [0.5, 0.83, 0.98]
then:
  source: {data: $source, recipe: cifar}
  target: {data: $target, recipe: imagenet}
cpus: 8
gpus: 1
