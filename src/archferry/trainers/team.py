"""Several processes training one network, and one batch taken in several passes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from archferry.data.batches import Part
from archferry.networks.normalisation import synchronise_batch_norms
from archferry.trainers.execution import Network

Loss = Callable[[Any, Part], tuple[Tensor, dict[str, Tensor]]]
"""From a part of a batch to the mean of its images' losses, and the metrics to report."""


@dataclass(frozen=True)
class Team:
    """A process's place in torch.distributed's default group, which whoever starts it sets up."""

    rank: int = 0
    size: int = 1

    def share(self, count: int) -> range:
        """This worker's own among ``count`` things. None is left out, and none is given twice."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def parts(self, batch_size: int, most: int | None, least: int = 1) -> list[Part]:
        """This worker's share of a batch, in passes of ``least`` to ``most`` images.

        Every worker makes as many passes, since synchronised norms meet in each.
        """
        needed = math.ceil(batch_size / (self.size * (most or batch_size)))
        passes = max(1, min(needed, batch_size // self.size // least))
        own = self.share(batch_size)
        cuts = [own.start + len(own) * number // passes for number in range(passes + 1)]
        return [Part(start, stop, batch_size) for start, stop in itertools.pairwise(cuts)]

    def batches_in_order(self, count: int, batch_size: int) -> list[Tensor]:
        """The positions of this worker's share, which may be empty. Nothing pads it."""
        own = self.share(count)
        return list(torch.arange(own.start, own.stop).split(batch_size)) if own else []

    def prepare(self, network: Network, norm: str) -> Network:
        """``network`` must be on its device. Alone, synchronised normalisation is the plain one."""
        if norm == "sync-batch" and self.size > 1:
            synchronise_batch_norms(network)
        return network

    def gather(self, value: Any) -> list[Any]:
        """Every worker's ``value``, in the order of their ranks."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def agree_on_buffers(self, network: nn.Module) -> None:
        """Running statistics differ among workers, and all must score the ones that are saved."""
        for buffer in network.buffers() if self.size > 1 else ():
            distributed.broadcast(buffer, 0)


ALONE = Team()


class _Objective(nn.Module):
    """DistributedDataParallel sees only what passes through `forward`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class SplitBatch:
    """Leaves the gradient of a whole batch's mean loss in every worker's network."""

    def __init__(self, network: nn.Module, team: Team, parts: Sequence[Part]) -> None:
        self._team, self._parts = team, parts
        self._device = next(network.parameters()).device
        self._objective: nn.Module = _Objective(network)
        if team.size > 1:
            # A cell may have edges that lead nowhere.
            self._objective = DistributedDataParallel(self._objective, find_unused_parameters=True)

    def cut(self, order: Tensor) -> list[Tensor]:
        """This worker's parts of the batches that ``order`` lists one after another."""
        batches = order.split(self._parts[0].total)
        return [batch[part.start : part.stop] for batch in batches for part in self._parts]

    def backward(self, loss_of: Loss, batches: Iterator[Any]) -> list[dict[str, Tensor]]:
        """Take one step's parts from ``batches``, and return their metrics, one value an image."""
        reported = []
        accelerators = [] if self._device.type == "cpu" else [self._device]
        for part in self._parts:
            with ExitStack() as stack:
                if part != self._parts[-1]:
                    # Each part draws the whole batch's random numbers, from the same state.
                    stack.enter_context(
                        torch.random.fork_rng(accelerators, device_type=self._device.type)
                    )
                    if isinstance(self._objective, DistributedDataParallel):
                        stack.enter_context(self._objective.no_sync())
                loss, metrics = self._objective(functools.partial(loss_of, next(batches), part))
                # The workers' gradients are averaged, whatever their shares.
                (loss * (self._team.size * part.size / part.total)).backward()
            reported.append({name: each.expand(part.size) for name, each in metrics.items()})
        return reported
