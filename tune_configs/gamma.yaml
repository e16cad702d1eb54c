# AdaptNAS, Table 3: the schedule of the gradient reversal in variant S, and no reversal as a control.
# Name your images with --set source=PATH --set target=PATH.
job: adapt
settings:
  source: data/cifar10
  target: data/imagenet
  preset: paper
  labels: rot4
  beta: 0.5
  alpha: 1
grid:
  gamma_schedule: [exponential, cosine, "off"]
then:
  source: {data: $source, recipe: cifar}
  target: {data: $target, recipe: imagenet}
cpus: 8
gpus: 1
