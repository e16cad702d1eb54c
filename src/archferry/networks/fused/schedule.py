"""Orders steps into levels that can run at once, and gives every map a place in one arena."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from archferry.networks.fused.graph import Graph, Map
from archferry.networks.fused.steps import Passes, Step, Sums

Level = list[Step]

_CACHE_LINE = 64
"""In elements."""


def operands(step: Step) -> Iterator[Map | Sums]:
    for row in (step.row, *(term for term, _ in step.terms)):
        for value in row.values():
            if not isinstance(value, int):
                yield value


def levels(steps: Sequence[Step]) -> list[Level]:
    """Each step runs as soon as all that it reads has been written."""
    found: dict[int, Level] = defaultdict(list)
    written: dict[Map | Sums | None, int] = {}
    parts_written: dict[Map | Sums, int] = defaultdict(int)
    for step in steps:
        level = max(
            max(written.get(read, 0), written.get(getattr(read, "whole", None), 0))
            or parts_written[read]
            for read in operands(step)
        )
        found[level].append(step)
        for result in step.writes:
            written[result] = level + 1
            if isinstance(result, Map) and result.whole:
                parts_written[result.whole] = max(parts_written[result.whole], level + 1)
    return [found[level] for level in sorted(found)]


class Arena:
    """A map's space is reused after its last reader, and the options of an edge share theirs."""

    def __init__(
        self, graph: Graph, passes: Passes, forward: list[Level], backward: list[Level]
    ) -> None:
        self._blocks: dict[Map, Hashable] = {}
        self._claims: Counter[Hashable] = Counter()
        self._sizes: dict[Hashable, int] = {}
        touched = [
            [self._block(graph.input)],
            *map(self._touched, forward),
            [self._block(value) for value in (*graph.outputs, *passes.output_gradients)],
            *map(self._touched, backward),
            [self._block(passes.input_gradient)] if passes.input_gradient else [],
        ]
        last_use = {block: moment for moment, blocks in enumerate(touched) for block in blocks}
        self.size = 0
        self._offsets: dict[Hashable, int] = {}
        free: dict[int, list[int]] = defaultdict(list)
        for moment, blocks in enumerate(touched):
            for block in blocks:
                if block not in self._offsets:
                    spare = free[self._sizes[block]]
                    self._offsets[block] = spare.pop() if spare else self._grow(self._sizes[block])
            for block in dict.fromkeys(blocks):
                if last_use[block] == moment:
                    free[self._sizes[block]].append(self._offsets[block])

    def place(self, value: Map) -> tuple[int, int]:
        """The offset of its first element, and the pitch."""
        return self._offsets[self._blocks[value.root]] + value.start, value.root.shape.channels

    def _touched(self, level: Level) -> list[Hashable]:
        return [
            self._block(value, step if value in step.writes else None)
            for step in level
            for value in operands(step)
            if isinstance(value, Map)
        ]

    def _block(self, value: Map, writer: Step | None = None) -> Hashable:
        root = value.root
        if root not in self._blocks:
            size = -(-root.shape.pixels * root.shape.channels // _CACHE_LINE) * _CACHE_LINE
            block: Hashable = root
            if writer and (choice := writer.choice):
                self._claims[choice, size] += 1
                block = choice.node, choice.gate.edge, size, self._claims[choice, size]
            self._blocks[root], self._sizes[block] = block, size
        return self._blocks[root]

    def _grow(self, size: int) -> int:
        self.size += size
        return self.size - size
