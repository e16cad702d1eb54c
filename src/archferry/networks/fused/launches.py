"""Batches a level's steps into kernel launches, and writes the table that they read."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from archferry.networks.fused.graph import Map
from archferry.networks.fused.rows import Field
from archferry.networks.fused.schedule import Arena, Level, operands
from archferry.networks.fused.steps import Choice, Row, Step, Sums
from archferry.networks.fused.weights import ALIGNMENT


class Tiling(NamedTuple):
    elements: int
    """In one tile of pixels by channels, or for a matrix product, its pixels."""
    warps: int
    programs: int | None = None
    """Per multiprocessor, if each loops over tiles so as to add to the totals only once."""
    depth: int | None = None
    stages: int = 1
    widest: int = 64
    tight: bool = False
    """Whether to narrow the tile rather than leave many of its channels empty."""


# The fastest of twelve sets on an H200, over the three kinds of network.
TILINGS = {
    "dense": Tiling(128, 4, programs=8, depth=32),
    "dense_weights": Tiling(128, 4, programs=4, depth=32, stages=2),
    "window": Tiling(1024, 4, tight=True),
    "window_weights": Tiling(1024, 4, programs=16, widest=16),
    "combine": Tiling(2048, 4),
    "moments": Tiling(2048, 4, programs=4),
    "distribute": Tiling(4096, 4),
}

_NARROWEST = 16


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, int, int]
    first: int
    """Its first slot in the table."""
    options: dict[str, Any]


class Table:
    """A slot holds a row for each option of one edge, and the draw picks which of them runs."""

    def __init__(self, arena: Arena, options: int, multiprocessors: int) -> None:
        self._arena, self._options, self._multiprocessors = arena, options, multiprocessors
        self.rows = [[0] * len(Field)]
        self.slots: list[list[int]] = []
        self.edges: list[int] = []

    def launches(self, level: Level) -> list[Launch]:
        batches: dict[Hashable, list[Step]] = defaultdict(list)
        for step in level:
            batches[step.kernel, step.flags, _block(step), _alignment(step)].append(step)
        return [self._launch(steps) for steps in batches.values()]

    def _launch(self, steps: list[Step]) -> Launch:
        entries = []
        for step in steps:
            first, count = self._add_slots(step.terms)
            entries.append((step.row | {Field.FIRST_TERM: first, Field.TERMS: count}, step.choice))
        first, count = self._add_slots(entries)
        kernel, channels = steps[0].kernel, _block(steps[0])
        tiling = TILINGS[kernel]
        pixels = tiling.elements if tiling.depth else tiling.elements // channels
        options = dict(steps[0].flags, PIXELS=pixels, CHANNELS=channels, ALIGN=_alignment(steps[0]))
        options |= {"num_warps": tiling.warps, "num_stages": tiling.stages}
        options |= {"DEPTH": tiling.depth} if tiling.depth else {}
        tiles = max(math.ceil(_number(step, Field.PIXELS) / pixels) for step in steps)
        blocks = max(_blocks(step) for step in steps)
        if tiling.programs:
            tiles = min(tiles, math.ceil(tiling.programs * self._multiprocessors / blocks / count))
        return Launch(kernel, (tiles, blocks, count), first, options)

    def _add_slots(self, entries: Sequence[tuple[Row, Choice | None]]) -> tuple[int, int]:
        first = len(self.slots)
        shared: dict[Hashable, list[int]] = {}
        taken: Counter[Choice] = Counter()
        for row, choice in entries:
            self.rows.append(self._encode(row))
            if choice is None:
                self.slots.append([len(self.rows) - 1] * self._options)
                self.edges.append(0)
                continue
            taken[choice] += 1
            key = choice.node, choice.gate.edge, taken[choice]
            if key not in shared:
                shared[key] = [0] * self._options
                self.slots.append(shared[key])
                self.edges.append(choice.gate.edge)
            shared[key][choice.gate.option] = len(self.rows) - 1
        return first, len(self.slots) - first

    def _encode(self, row: Row) -> list[int]:
        numbers = [0] * len(Field)
        for field, value in row.items():
            if isinstance(value, Map):
                numbers[field : field + 2] = self._arena.place(value)
            else:
                numbers[field] = value.offset if isinstance(value, Sums) else value
        return numbers

    def arrays(self) -> list[np.ndarray]:
        return [np.array(part, np.int64) for part in (self.rows, self.slots, self.edges)]


def _number(step: Step, field: Field) -> int:
    value = step.row[field]
    assert isinstance(value, int)
    return value


def _block(step: Step) -> int:
    """How many channels a tile spans."""
    channels, tiling = _number(step, Field.CHANNELS), TILINGS[step.kernel]
    block = min(tiling.widest, max(_NARROWEST, 1 << (channels - 1).bit_length()))
    while tiling.tight and block > _NARROWEST and -channels % block > channels / 4:
        block //= 2
    return block


def _blocks(step: Step) -> int:
    blocks = math.ceil(_number(step, Field.CHANNELS) / _block(step))
    if step.kernel == "window_weights":
        return blocks * _number(step, Field.KERNEL)
    if step.kernel == "dense_weights":
        depth = _number(step, Field.KERNEL) ** 2 * _number(step, Field.SOURCE_CHANNELS)
        return blocks * math.ceil(depth / (TILINGS[step.kernel].depth or 1))
    return blocks


def _alignment(step: Step) -> int:
    """The widest load that suits every map of the step."""
    sizes = [
        size
        for value in operands(step)
        if isinstance(value, Map)
        for size in (value.start, value.shape.channels, value.root.shape.channels)
    ]
    return math.gcd(ALIGNMENT, *sizes)
