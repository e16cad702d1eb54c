"""Time archferry's training steps beside xautodl's, the reference code of GDAS and NAS-Bench-201.

    pip install --no-deps xautodl
    python benchmarks/training_speed.py --device cpu [--quick] [--json]

Ours runs whole epochs of the trainers that `adapt` and `train` use, with their batching and
augmentation. The peer runs its own networks in a plain float32 loop, on batches that are already
on the device. Both get the same cells, widths and images per step, and they take turns, so that a
busy machine slows both. On a CPU, times are the process's CPU time. On a GPU, each side first
takes two untimed steps with another network, as kernels are compiled and tuned only once.
"""

import argparse
import contextlib
import gc
import io
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from xautodl.models.cell_infers.tiny_network import TinyNetwork
from xautodl.models.cell_operations import DARTS_SPACE
from xautodl.models.cell_searchs.genotypes import Structure
from xautodl.models.cell_searchs.search_model_darts_nasnet import NASNetworkDARTS
from xautodl.models.cell_searchs.search_model_gdas_nasnet import NASNetworkGDAS
from xautodl.nas_infer_model.DXYs import CifarNet, Networks

from archferry.data.arrays import from_arrays
from archferry.data.image_set import ImageData
from archferry.spaces.architecture import Architecture
from archferry.spaces.nb201 import NB201Space
from archferry.trainers.adaptnas import AdaptNasTrainer
from archferry.trainers.classification import ClassificationTrainer
from archferry.trainers.domains import prepare_domains
from archferry.trainers.execution import Execution
from archferry.trainers.recipes import Recipe, SearchRecipe

SIDE, CLASSES = 32, 10
NB201_STEPS = 12 * (25_000 // 256)
"""Of one candidate's 12 epochs on the benchmark's half of CIFAR-10."""
EVERY_OPERATION = (
    "|nor_conv_3x3~0|+|avg_pool_3x3~0|nor_conv_1x1~1|+|skip_connect~0|none~1|nor_conv_3x3~2|"
)

Run = Callable[[], object]
"""Takes the agreed number of steps."""


@dataclass(frozen=True)
class Trial:
    device: torch.device
    batch: int
    steps: int
    seed: int | None = 0
    """None is the rehearsal, in which both sides compile and choose their kernels."""
    tuned: bool = True

    @property
    def execution(self) -> Execution:
        return Execution.choose(self.device.type, self.tuned)

    def images(self, count: int) -> ImageData:
        pixels = np.random.default_rng(0).integers(256, size=(count, SIDE, SIDE, 3), dtype=np.uint8)
        return ImageData("noise", from_arrays("noise", pixels, np.arange(count) % CLASSES))

    def peer_batch(self, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
        images = torch.randn(self.batch, 3, SIDE, SIDE, device=self.device)
        return images, torch.randint(classes, (self.batch,), device=self.device)

    def nb201_cell(self) -> str:
        if self.seed is None:
            return EVERY_OPERATION
        space = NB201Space()
        return space.format(space.sample(np.random.default_rng(self.seed), 1)[0])

    def repeated(self, step: Run) -> Run:
        return lambda: [step() for _ in range(self.steps)]


def our_search(relaxation: str, trial: Trial) -> Run:
    recipe = SearchRecipe.create(
        preset="paper",
        relaxation=relaxation,
        batch_size=trial.batch // 2,
        steps_per_epoch=trial.steps,
    )
    data = trial.images(2 * trial.batch)
    domains = prepare_domains(data, data, recipe, "rot1")
    trainer = AdaptNasTrainer(*domains, "rot1", recipe, trial.execution)
    return partial(trainer.train_epoch, recipe.epochs // 2)


def peer_search(network_class: type, trial: Trial) -> Run:
    """It has no discriminator or augmentation to pay for."""
    network = network_class(16, 3, 4, 4, 3, 4, DARTS_SPACE, False, False).to(trial.device)
    del network.cells[2]  # Its depths are multiples of three. This leaves the eight of DARTS.
    weights = torch.optim.SGD(network.get_weights(), 0.025, 0.9, weight_decay=5e-4, nesterov=True)
    logits = torch.optim.Adam(network.get_alphas(), 3e-4, (0.5, 0.999), weight_decay=1e-3)
    images, labels = trial.peer_batch(4)

    def step() -> None:
        for optimiser in (weights, logits):
            optimiser.zero_grad()
            cross_entropy(network(images)[1], labels).backward()
            if optimiser is weights:
                nn.utils.clip_grad_norm_(network.parameters(), 5)
            optimiser.step()

    return trial.repeated(step)


def our_training(recipe_name: str, trial: Trial) -> Run:
    architecture = Architecture.parse("darts-v2" if recipe_name == "cifar" else trial.nb201_cell())
    recipe = Recipe.create(recipe=recipe_name, batch_size=trial.batch)
    data = trial.images(trial.steps * trial.batch)
    trainer = ClassificationTrainer(architecture, data, recipe, trial.execution)
    return partial(trainer.train_epoch, recipe.epochs // 2)


def peer_nb201(trial: Trial) -> Run:
    cell = Structure.str2structure(trial.nb201_cell())
    network = TinyNetwork(16, 5, cell, CLASSES).to(trial.device)
    optimiser = torch.optim.SGD(network.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    images, labels = trial.peer_batch(CLASSES)

    def step() -> None:
        optimiser.zero_grad()
        cross_entropy(network(images)[1], labels).backward()
        optimiser.step()

    return trial.repeated(step)


def peer_retraining(trial: Trial) -> Run:
    with contextlib.redirect_stdout(io.StringIO()):  # It prints each cell's widths.
        network = CifarNet(36, 6, 3, True, Networks["DARTS_V2"], CLASSES).to(trial.device)
    network.update_drop_path(0.1)
    optimiser = torch.optim.SGD(network.parameters(), 0.025, 0.9, weight_decay=3e-4)
    images, labels = trial.peer_batch(CLASSES)

    def step() -> None:
        optimiser.zero_grad()
        logits, auxiliary = network(images)[1]
        (cross_entropy(logits, labels) + 0.4 * cross_entropy(auxiliary, labels)).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 5)
        optimiser.step()

    return trial.repeated(step)


@dataclass(frozen=True)
class Workload:
    name: str
    ours: Callable[[Trial], Run]
    peer: Callable[[Trial], Run]
    batch: int
    quick_batch: int
    rounds: int
    """Each builds both sides afresh, with a new seed, and so a new NAS-Bench-201 cell."""
    timed_runs: int = 1
    """On a CPU, where a run is one step."""
    gpu_steps: int = 20
    set_up_shared_by: float = float("inf")
    """The steps over which building and warming up are spread."""


SINGLE_PATH = partial(our_search, "single-path"), partial(peer_search, NASNetworkGDAS)
MIXTURE = partial(our_search, "mixture"), partial(peer_search, NASNetworkDARTS)
NB201 = partial(our_training, "nb201"), peer_nb201
WORKLOADS = (
    Workload("single-path-64", *SINGLE_PATH, 64, 16, rounds=2, timed_runs=4),
    Workload("single-path-256", *SINGLE_PATH, 256, 32, rounds=2, timed_runs=2),
    Workload("mixture", *MIXTURE, 64, 8, rounds=1),
    Workload("nb201", *NB201, 256, 32, rounds=6, gpu_steps=49, set_up_shared_by=NB201_STEPS),
    Workload("retraining", partial(our_training, "cifar"), peer_retraining, 96, 16, rounds=2),
)


def seconds(action: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    started = now()
    action()
    return now() - started


def measure(build: Callable[[Trial], Run], workload: Workload, trial: Trial) -> tuple[float, float]:
    """Milliseconds per step, and peak GPU memory in MiB."""
    gc.collect()
    torch.manual_seed(trial.seed or 0)
    on_gpu = trial.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    runs = []
    set_up = seconds(lambda: runs.append(build(trial)), trial.device)
    timed_runs = 1 if on_gpu else workload.timed_runs
    first, *timed = (seconds(runs[0], trial.device) for _ in range(1 + timed_runs))
    steady = statistics.mean(timed)
    step = steady / trial.steps + (set_up + max(0, first - steady)) / workload.set_up_shared_by
    return 1000 * step, torch.cuda.max_memory_allocated() / 2**20 if on_gpu else 0


def peak_rates(device: torch.device) -> tuple[float, float]:
    """Multiply-accumulates per second in a large product, and bytes per second in a large copy."""
    side = 8192 if device.type == "cuda" else 1024
    dtype = torch.bfloat16 if Execution.choose(device.type).bfloat16 else torch.float32
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    source, copy = torch.ones(2, 2**28, dtype=torch.uint8, device=device)
    product = min(seconds(lambda: matrix @ matrix, device) for _ in range(5))
    copying = min(seconds(lambda: copy.copy_(source), device) for _ in range(5))
    return side**3 / product, 2 * source.nbytes / copying


def floors_ms(workload: Workload, trial: Trial, rates: tuple[float, float]) -> np.ndarray:
    """A step's time at peak arithmetic and peak bandwidth, were all else fused into convolutions.

    Each forward, input-gradient and weight-gradient pass moves a convolution's input and output
    once. A depthwise convolution moves nothing, as it could be fused with the pointwise one.
    """
    totals, width = np.zeros(2), 2 if trial.execution.bfloat16 else 4
    if trial.device.type == "cuda":  # Fused kernels call no module, so nothing would be counted.
        trial = replace(trial, tuned=False, steps=min(trial.steps, 4))

    def count(module: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            macs = output.numel() * module.weight[0].numel()
            moved = width * (inputs[0].numel() + output.numel()) * (module.groups == 1)
            totals[:] += (2 + module.weight.requires_grad) * np.array([macs, moved])

    run = workload.ours(trial)
    untuned = torch.backends.cudnn.flags(enabled=True, benchmark=False)
    with untuned, nn.modules.module.register_module_forward_hook(count):
        run()
    return 1000 * totals / rates / trial.steps


def compare(workload: Workload, device: torch.device, quick: bool) -> dict[str, object]:
    batch = workload.quick_batch if quick else workload.batch
    steps = workload.gpu_steps if device.type == "cuda" else 1
    trials = [Trial(device, batch, steps, seed) for seed in range(workload.rounds)]
    sides = (workload.ours, workload.peer)
    if device.type == "cuda":
        for side in sides:
            side(Trial(device, batch, steps=2, seed=None))()
    figures = np.array([[measure(side, workload, trial) for side in sides] for trial in trials])
    (ours_ms, peer_ms), peaks = figures[..., 0].mean(0), figures[..., 1].max(0)
    rates = peak_rates(device)
    arithmetic, memory = np.mean([floors_ms(workload, trial, rates) for trial in trials], axis=0)
    row = {"workload": workload.name, "batch": batch, "ours_ms": ours_ms, "peer_ms": peer_ms}
    row |= {"speedup": peer_ms / ours_ms}
    row |= {"arithmetic_floor_ms": arithmetic, "memory_floor_ms": memory}
    if device.type == "cuda":
        row |= {"ours_peak_mib": peaks[0], "peer_peak_mib": peaks[1]}
        row |= {"card": torch.cuda.get_device_name()}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--quick", action="store_true", help="small batches")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", choices=[workload.name for workload in WORKLOADS])
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device here; use --device cpu")
    torch.backends.cudnn.benchmark = True
    rows = []
    for workload in WORKLOADS:
        if workload.name in (arguments.only or [workload.name]):
            rows.append(compare(workload, torch.device(arguments.device), arguments.quick))
            print(json.dumps(rows[-1]), file=sys.stderr)  # A run that is cut short keeps these.
    table = pd.DataFrame(rows).round(2).to_string(index=False)
    print(json.dumps(rows, indent=2) if arguments.json else table)


if __name__ == "__main__":
    main()
