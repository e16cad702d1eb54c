# hybrid-loss.yaml on the built-in digits, small enough for a laptop.
job: adapt
settings:
  source: digits
  target: digits-m
  epochs: 4
  steps_per_epoch: 15
variants:
  neither: {alpha: 1}
  architecture: {alpha: 0.5, target_loss: architecture}
  both: {alpha: 0.5, target_loss: both}
then:
  source: {data: $source, epochs: 6}
  target: {data: $target, epochs: 6}
