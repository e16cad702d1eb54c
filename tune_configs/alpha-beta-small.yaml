# alpha-beta.yaml on the built-in digits, small enough for a laptop.
job: adapt
settings:
  source: digits
  target: digits-m
  epochs: 4
  steps_per_epoch: 15
grid:
  alpha: [0, 0.25, 0.5, 0.75, 1]
  beta: [0.5, 0.83, 0.98]
then:
  source: {data: $source, epochs: 6}
  target: {data: $target, epochs: 6}
