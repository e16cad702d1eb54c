"""Batches a level's steps into kernel launches, and writes the table that they read."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from archferry.networks.fused.graph import Map
from archferry.networks.fused.rows import Field, Form
from archferry.networks.fused.schedule import Arena, Level
from archferry.networks.fused.steps import Choice, Row, Step, Sums
from archferry.networks.fused.tiling import Tiled, tile
from archferry.networks.fused.weights import ALIGNMENT


class Launch(NamedTuple):
    kernel: str
    first: int
    """Its first slot in the table."""
    tiled: Tiled


class Table:
    """A slot holds a row for each option of one edge, and the draw picks which of them runs."""

    def __init__(self, arena: Arena, options: int, multiprocessors: int) -> None:
        self._arena, self._options, self._multiprocessors = arena, options, multiprocessors
        self.rows = [[0] * len(Field)]
        self.slots: list[list[int]] = []
        self.edges: list[int] = []

    def launches(self, level: Level) -> list[Launch]:
        batches: dict[tuple[str, Form], list[Step]] = defaultdict(list)
        for step in level:
            batches[step.kernel, replace(step.form, align=_alignment(step))].append(step)
        return [self._launch(*key, steps) for key, steps in batches.items()]

    def _launch(self, kernel: str, form: Form, steps: list[Step]) -> Launch:
        entries = []
        for step in steps:
            first, count = self._add_slots(step.terms)
            entries.append((step.row | {Field.FIRST_TERM: first, Field.TERMS: count}, step.choice))
        first, count = self._add_slots(entries)
        images, size = np.max([self._encode(step.row) for step in steps], 0)[
            [Field.IMAGES, Field.KERNEL]
        ]
        return Launch(
            kernel, first, tile(kernel, form, int(images), count, size, self._multiprocessors)
        )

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


def _alignment(step: Step) -> int:
    """The widest load that suits every map of the step."""
    sizes = [
        size
        for row in (step.row, *(term for term, _ in step.terms))
        for value in row.values()
        if isinstance(value, Map)
        for size in (value.start, value.shape.channels, value.root.shape.channels)
    ]
    return math.gcd(ALIGNMENT, *sizes)
