"""Runs a traced network's launches as one differentiable function."""

from collections.abc import Callable, Sequence
from functools import cache
from subprocess import CalledProcessError
from typing import Any

import numpy as np
import torch
from torch import Tensor

from archferry.networks.fused.graph import Gate, Map
from archferry.networks.fused.launches import Launch, Table
from archferry.networks.fused.schedule import Arena, levels
from archferry.networks.fused.steps import Passes, Wanted
from archferry.networks.fused.trace import trace
from archferry.networks.fused.weights import WeightLayout


@cache
def kernels_can_be_built() -> bool:
    """They are for NVIDIA cards. Triton comes with torch on Linux, and needs a C compiler."""
    if torch.version.cuda is None:
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except (ImportError, RuntimeError, OSError, CalledProcessError):
        return False
    return True


class Fused:
    """Runs one module's method in training, with maps stored as `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._programs: dict[tuple[Any, ...], _Program] = {}

    def __call__(
        self, method: Any, x: Tensor, gates: Tensor | None = None, chosen: Tensor | None = None
    ) -> list[Tensor]:
        """The feature maps that `method(x)` or, in a supernet, `method(x, gates)` returns.

        With `chosen`, only that option of each edge runs, as indexed by the last axis of `gates`.
        The kernels read the choice on the device, so one CUDA graph serves every draw.
        """
        inputs = [x], [] if gates is None else [gates], method.__self__.parameters()
        records = torch.is_grad_enabled()
        wanted = Wanted(*(records and any(t.requires_grad for t in group) for group in inputs))
        key = x.shape, wanted, chosen is None
        if key not in self._programs:
            self._programs[key] = _Program(
                method, x, gates, chosen is not None, wanted, self._dtype
            )
        program = self._programs[key]
        parameters = program.weights.parameters if wanted.weights else ()
        gates = program.constants[:0] if gates is None else gates
        outputs = _Pass.apply(program, chosen, x, gates, *parameters)
        return [
            y.relu() if rectified else y
            for y, rectified in zip(outputs, program.rectified, strict=True)
        ]


class _Program:
    """All that is worked out once for a network and a size of batch."""

    def __init__(
        self,
        network: Callable[..., Sequence[Tensor]],
        x: Tensor,
        gates: Tensor | None,
        exclusive: bool,
        wanted: Wanted,
        dtype: torch.dtype,
    ) -> None:
        self.dtype, device = dtype, x.device
        symbols = () if gates is None else (_symbols(gates.shape),)
        self.graph, self.rectified = trace(lambda x: network(x, *symbols), x.shape, exclusive)
        count, options = (0, 1) if gates is None else (gates.numel(), gates.shape[-1])
        self.weights = WeightLayout(count, options)
        self.passes = Passes(self.graph, self.weights, wanted)
        both = levels(self.passes.forward), levels(self.passes.backward)
        self.arena = Arena(self.graph, self.passes, *both)
        cores = torch.cuda.get_device_properties(device).multi_processor_count if x.is_cuda else 1
        table = Table(self.arena, options, cores)
        self.forward, self.backward = (
            [launch for level in one for launch in table.launches(level)] for one in both
        )
        self._rows, self._slots, self._edges = (
            torch.from_numpy(part).to(device) for part in table.arrays()
        )
        self._fixed_table = None if exclusive else self._rows[self._slots[:, 0]]
        self.index = self.weights.index().to(device)
        self.constants = torch.tensor(
            [0, 1], dtype=torch.promote_types(dtype, torch.float32), device=device
        )
        self._running = [
            item for item in self.graph.running if item.source in self.passes.statistics
        ]
        places = [
            (self.passes.statistics[item.source].offset + channel, shape.channels, shape.pixels)
            for item in self._running
            for shape in [item.source.shape]
            for channel in range(shape.channels)
        ]
        self._running_places = torch.from_numpy(np.array(places, np.int64).T.copy()).to(device)

    def table(self, chosen: Tensor | None) -> Tensor:
        if chosen is None:
            assert self._fixed_table is not None
            return self._fixed_table
        return self._rows[self._slots.gather(1, chosen.flatten()[self._edges, None])[:, 0]]

    def view(self, arena: Tensor, value: Map) -> Tensor:
        offset, pitch = self.arena.place(value)
        height, width = value.shape[2:]
        return arena.as_strided(
            value.shape, (height * width * pitch, 1, width * pitch, pitch), offset
        )

    def update_running_statistics(self, sums: Tensor) -> None:
        if not self._running:
            return
        place, gap, count = self._running_places
        mean = sums[place] / count
        variance = (sums[place + gap] - count * mean * mean).clamp(min=0) / (count - 1).clamp(min=1)
        buffers = [item.mean for item in self._running] + [item.variance for item in self._running]
        batch = torch.cat([mean, variance]).split([len(buffer) for buffer in buffers])
        (momentum,) = {item.momentum for item in self._running}
        torch._foreach_lerp_(buffers, batch, momentum)


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, program: _Program, chosen: Tensor | None, x: Tensor, gates: Tensor, *_: Tensor
    ) -> tuple[Tensor, ...]:
        graph = program.graph
        weights = program.weights.join(program.constants, gates).index_select(0, program.index)
        gradients, sums = torch.zeros_like(weights), weights.new_zeros(program.passes.sums_size)
        keeps = weights
        if graph.drop_paths:
            shape = (len(graph.drop_paths), len(x))
            keeps = graph.drop_paths[0].factors(shape, x.device).to(weights.dtype)
        arena = x.new_empty(program.arena.size, dtype=program.dtype)
        program.view(arena, graph.input).copy_(x)
        buffers = arena, weights, weights.to(program.dtype), gradients, sums, keeps
        table = program.table(chosen)
        _launch(program.forward, table, buffers)
        program.update_running_statistics(sums)
        ctx.program, ctx.gates_shape, ctx.state = program, gates.shape, (table, buffers)
        return tuple(_copy(program.view(arena, output)) for output in graph.outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        program, (table, buffers) = ctx.program, ctx.state
        del ctx.state  # This pass overwrites the maps, so it cannot be repeated.
        arena, _, _, gradients, _, _ = buffers
        for value, gradient in zip(program.passes.output_gradients, upstream, strict=True):
            program.view(arena, value).copy_(gradient)
        _launch(program.backward, table, buffers)
        joined = gradients.new_zeros(program.weights.joined_size)
        joined.index_add_(0, program.index, gradients)
        for_input = program.passes.input_gradient
        results = [None, None, for_input and _copy(program.view(arena, for_input))]
        results += program.weights.split(joined, ctx.gates_shape)
        return tuple(results[: len(ctx.needs_input_grad)])


def _launch(launches: list[Launch], table: Tensor, buffers: Sequence[Tensor]) -> None:
    from archferry.networks.fused import kernels

    with torch.cuda.device_of(table):
        for kernel, grid, first, options in launches:
            getattr(kernels, kernel)[grid](table, first, *buffers, **options)


def _copy(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.channels_last)


def _symbols(shape: Sequence[int]) -> list[Any]:
    """Nested lists of `Gate`s in the shape of the gates' tensor."""
    gates = np.empty(shape, object)
    for position in range(gates.size):
        gates.flat[position] = Gate(*divmod(position, shape[-1]))
    return gates.tolist()
