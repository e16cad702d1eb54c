# CATCH and its ablations. Each run meta-trains an RLlib policy on two tasks, and then searches a
# third twice: from scratch, and with the agent.
job: meta-train
settings:
  sources: [nb201/cifar10, nb201/cifar100]
  budget: 250
grid:
  searcher:
    - catch-paper
    - catch-paper+encoder=false
    - catch-paper+evaluator=false
    - catch
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
then:
  scratch: {task: nb201/imagenet16, budget: 50, agent: null}
  transfer: {task: nb201/imagenet16, budget: 50}
