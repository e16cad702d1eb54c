# gamma.yaml on the built-in digits, small enough for a laptop.
job: adapt
settings:
  source: digits
  target: digits-m
  epochs: 4
  steps_per_epoch: 15
  alpha: 1
grid:
  gamma_schedule: [exponential, cosine, "off"]
then:
  source: {data: $source, epochs: 6}
  target: {data: $target, epochs: 6}
