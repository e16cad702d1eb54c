"""The CPU time of `catch` beside Optuna's GP sampler, and of a proposal after a long history."""

import statistics
import time

import optuna
import torch

import archferry
from archferry.core.space import as_designs

SEEDS = range(5)


def cpu_seconds(work, *arguments):
    started = time.process_time()
    work(*arguments)
    return time.process_time() - started


def optuna_gp(task, seed):
    """Optuna on its own, with no adapter of ours in the way."""

    def objective(trial):
        choices = {
            d.name: trial.suggest_categorical(d.name, d.options) for d in task.space.decisions
        }
        design = task.space.design(choices)
        return task.evaluate(task.space.canonical(design)) if task.space.is_legal(design) else 0

    sampler = optuna.samplers.GPSampler(seed=seed)
    optuna.create_study(direction="maximize", sampler=sampler).optimize(objective, n_trials=50)


def main():
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for name, source in (("graph/cs", "graph/cora"), ("nb201/cifar100", "nb201/cifar10")):
        task, agent = archferry.load_task(name), archferry.meta_train([source] * 7, budget=200)
        searches = {
            "Optuna GP": optuna_gp,
            "catch-cold": lambda task, seed: archferry.search(task, seed=seed),
            "catch, 7 sources": lambda task, seed, a=agent: archferry.search(
                task, seed=seed, agent=a
            ),
        }
        optuna_gp(task, 99)  # Optuna imports its parts on first use.
        times = {
            n: statistics.median(cpu_seconds(s, task, i) for i in SEEDS)
            for n, s in searches.items()
        }
        print(name, {n: f"{t:.2f} s ({t / times['Optuna GP']:.2f})" for n, t in times.items()})

    searcher, taken = archferry.Study(task.space, agent=agent).searcher, set()
    designs = iter(as_designs(searcher.rng.permutation(task.designs)))
    for length in (500, 5000):
        while len(taken) < length:
            taken.add(design := next(designs))
            searcher.tell(design, task.evaluate(design))
        print(f"A proposal after {length} evaluations: {cpu_seconds(searcher.ask, taken):.3f} s")


if __name__ == "__main__":
    main()
