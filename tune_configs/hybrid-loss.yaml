# AdaptNAS, Table 2: the steps in which the target's loss is mixed in.
# Name your images with --set source=PATH --set target=PATH.
job: adapt
settings:
  source: data/cifar10
  target: data/imagenet
  preset: paper
  labels: rot4
  beta: 0.5
variants:
  neither: {alpha: 1}
  architecture: {alpha: 0.5, target_loss: architecture}
  both: {alpha: 0.5, target_loss: both}
then:
  source: {data: $source, recipe: cifar}
  target: {data: $target, recipe: imagenet}
cpus: 8
gpus: 1
