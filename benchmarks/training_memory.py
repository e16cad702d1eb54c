"""Count the bytes of live tensors in the GPU path's steps and in xautodl's, without a GPU.

    python benchmarks/training_memory.py

The workloads are those of training_speed.py, which measures the real peaks where there is a GPU.
The fused kernels allocate nothing, so here they are not started. Neither side's count has the
workspaces of cuDNN and cuBLAS.
"""

import gc
import weakref
from collections.abc import Callable
from unittest import mock

import pandas as pd
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training_speed import WORKLOADS, Run, Trial

from archferry.networks.fused import run as fused_run
from archferry.trainers.execution import Execution


class LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = self._live = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._storages:
            self._storages.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)


class FusedTrial(Trial):
    @property
    def execution(self) -> Execution:
        return Execution(self.device, tuned=True, bfloat16=True, fused=True)


def peak_mib(build: Callable[[Trial], Run], trial: Trial) -> float:
    gc.collect()
    torch.manual_seed(trial.seed)
    with LiveBytes() as count, mock.patch.object(fused_run, "_launch", lambda *_: None):
        build(trial)()
    return count.peak / 2**20


def main() -> None:
    rows = []
    for workload in WORKLOADS:
        for seed in range(workload.rounds):
            # The second step is the first to run beside the optimisers' state.
            trial = FusedTrial(torch.device("cpu"), workload.batch, steps=2, seed=seed)
            ours, peer = (peak_mib(side, trial) for side in (workload.ours, workload.peer))
            rows.append([workload.name, seed, ours, peer, ours / peer])
    table = pd.DataFrame(rows, columns=["workload", "seed", "ours_mib", "peer_mib", "ratio"])
    print(table.round(2).to_string(index=False))


if __name__ == "__main__":
    main()
