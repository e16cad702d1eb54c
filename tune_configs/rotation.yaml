# AdaptNAS, Table 4: variants S and C, with one or all four rotations of each image.
# Name your images with --set source=PATH --set target=PATH.
job: adapt
settings:
  source: data/cifar10
  target: data/imagenet
  preset: paper
  beta: 0.5
variants:
  S: {alpha: 1}
  C: {alpha: 0.5}
grid:
  labels: [rot1, rot4]
then:
  source: {data: $source, recipe: cifar}
  target: {data: $target, recipe: imagenet}
cpus: 8
gpus: 1
