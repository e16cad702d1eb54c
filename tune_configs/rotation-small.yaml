# rotation.yaml on the built-in digits, small enough for a laptop.
job: adapt
settings:
  source: digits
  target: digits-m
  epochs: 4
  steps_per_epoch: 15
variants:
  S: {alpha: 1}
  C: {alpha: 0.5}
grid:
  labels: [rot1, rot4]
then:
  source: {data: $source, epochs: 6}
  target: {data: $target, epochs: 6}
