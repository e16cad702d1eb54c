# catch-ablations.yaml, small enough for a laptop.
job: meta-train
settings:
  sources: [nb201/cifar10, nb201/cifar100]
  budget: 20
grid:
  searcher:
    - catch-paper
    - catch-paper+encoder=false
    - catch-paper+evaluator=false
    - catch
seeds: [0]
then:
  scratch: {task: nb201/imagenet16, budget: 10, agent: null}
  transfer: {task: nb201/imagenet16, budget: 10}
