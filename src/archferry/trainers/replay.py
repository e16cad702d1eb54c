"""Replays a training step as one CUDA graph, which spares the host thousands of launches."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

Result = TypeVar("Result")


@dataclass
class _Recording:
    inputs: list[Any]
    graph: torch.cuda.CUDAGraph | None = None
    result: Any = field(default=None)


class Replay:
    """Runs a step plainly the first time, records it the second, and from then on replays it.

    A step must not wait for the device, and all that changes between calls must be in its
    arguments or in tensors that are updated in place. Tensors and floats may change freely, and a
    float reaches the step as a tensor. Any other change of arguments makes a new recording. A
    result is valid only until the next call.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self._device, self._enabled = device, enabled
        self._recordings: dict[Hashable, _Recording] = {}
        self._memory = torch.cuda.graph_pool_handle() if enabled else None

    def __call__(self, step: Callable[..., Result], *arguments: Any) -> Result:
        if not self._enabled:
            return step(*arguments)
        values, structure = tree_flatten(arguments)
        key = step.__name__, *map(_signature, values)
        is_new = key not in self._recordings
        if is_new:
            self._recordings[key] = _Recording([self._holder(value) for value in values])
        recording = self._recordings[key]
        for holder, value in zip(recording.inputs, values, strict=True):
            if isinstance(value, Tensor):
                holder.copy_(value)
            elif isinstance(value, float):
                holder.fill_(value)

        def run() -> Result:
            result = step(*tree_unflatten(recording.inputs, structure))
            return tree_map_only(Tensor, Tensor.detach, result)

        with torch.cuda.device(self._device):
            if is_new:
                return self._aside(run)
            if recording.graph is None:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, self._memory, _stream(self._device), "thread_local"):
                    recording.result = run()
                recording.graph = graph
            recording.graph.replay()
        return recording.result

    def _holder(self, value: Any) -> Any:
        if isinstance(value, float):
            return torch.empty((), dtype=torch.float32, device=self._device)
        return torch.empty_like(value) if isinstance(value, Tensor) else value

    def _aside(self, run: Callable[[], Result]) -> Result:
        """On the stream that will record, so that kernels and workspaces are ready for it."""
        stream, current = _stream(self._device), torch.cuda.current_stream()
        stream.wait_stream(current)
        with torch.cuda.stream(stream):
            result = run()
        current.wait_stream(stream)
        return result


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return float if isinstance(value, float) else value


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for the whole process, since cuBLAS keeps a workspace for every stream it has seen."""
    return torch.cuda.Stream(device)
