"""A space is a fixed list of decisions with a mask. Everything else is written over the mask."""

import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from archferry.core.errors import InputError, unknown

Design = tuple[int, ...]
"""The index of the chosen option, for each decision."""

MAX_DECISIONS = 256
MAX_OPTIONS = 4096
"""Over all the decisions of a space together."""


@dataclass(frozen=True)
class Decision:
    name: str
    options: tuple[Any, ...]


class Wiring(NamedTuple):
    """How a cell is put together. An operation has the same code wherever it stands."""

    operations: Sequence[Hashable]
    paths: Sequence[Sequence[Hashable]]
    """The operations along each route from input to output, without identities."""


class Space:
    """Subclasses may override `mask`, `canonical`, `simplest`, `wiring`, `format` and `parse`."""

    def __init__(self, name: str, decisions: Sequence[Decision]) -> None:
        self.name = name
        self.decisions = tuple(decisions)
        self.sizes = np.array([len(decision.options) for decision in decisions], dtype=np.int64)
        if not 0 < len(decisions) <= MAX_DECISIONS or self.sizes.sum() > MAX_OPTIONS:
            raise InputError(
                f"The space has {len(decisions)} decisions and {self.sizes.sum()} options. It "
                f"needs 1 to {MAX_DECISIONS} decisions, with at most {MAX_OPTIONS} options in all."
            )
        self.offsets = np.cumsum(self.sizes) - self.sizes
        self.one_hot_size = int(self.sizes.sum())

    def mask(self, prefixes: np.ndarray) -> np.ndarray:
        """Which options of decision k may follow each prefix: (n, k) indices to (n, options).

        Every legal prefix must have at least one legal option.
        """
        count, step = prefixes.shape
        return np.ones((count, self.sizes[step]), dtype=bool)

    def canonical(self, design: Design) -> Design:
        """One spelling for all spellings of the same network. A search evaluates each once."""
        return design

    def simplest(self, design: Design) -> Design:
        """The key shared by equivalent designs: the cheapest that computes the same function."""
        return self.canonical(design)

    def wiring(self, design: Design) -> Wiring | None:
        """If the design is a graph of operations: its structure, which CATCH learns from."""
        return None

    def format(self, design: Design) -> str:
        return json.dumps(self.choices(design), ensure_ascii=False)

    def parse(self, text: str) -> Design:
        try:
            choices = json.loads(text)
        except ValueError:
            choices = None
        if not isinstance(choices, dict):
            example = self.format(next(self.designs()))
            raise InputError(f"{text!r} is not a design of this space. One looks like {example}.")
        return self.design(choices)

    def choices(self, design: Design) -> dict[str, Any]:
        pairs = zip(self.decisions, design, strict=True)
        return {decision.name: decision.options[index] for decision, index in pairs}

    def design(self, choices: Mapping[str, Any]) -> Design:
        """The inverse of `choices`."""
        indices = []
        for decision, index_of in zip(self.decisions, self._option_indices, strict=True):
            if decision.name not in choices:
                raise InputError(f"{dict(choices)} has no choice for {decision.name!r}. Add one.")
            index = index_of.get(option_key(choices[decision.name]))
            if index is None:
                raise unknown(f"{decision.name} option", choices[decision.name], decision.options)
            indices.append(index)
        return tuple(indices)

    @cached_property
    def _option_indices(self) -> list[dict[str, int]]:
        return [
            {option_key(option): index for index, option in enumerate(decision.options)}
            for decision in self.decisions
        ]

    def describe(self) -> dict[str, Any]:
        """JSON that names the space and lists its decisions in order."""
        decisions = {decision.name: decision.options for decision in self.decisions}
        return {"name": self.name, "decisions": json.loads(json.dumps(decisions))}

    def is_legal(self, design: Design) -> bool:
        row = np.array([design], dtype=np.int64)
        return len(design) == len(self.sizes) and all(
            0 <= index < self.sizes[step] and self.mask(row[:, :step])[0, index]
            for step, index in enumerate(design)
        )

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """(count, decisions) random designs."""
        return self.repair(np.full((count, len(self.sizes)), -1), rng)

    def mutate(self, designs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Change one decision of each design, and redraw later ones that this makes illegal."""
        rows = np.arange(len(designs))
        changeable = [self.mask(designs[:, :step]).sum(1) > 1 for step in range(len(self.sizes))]
        steps = draw(np.stack(changeable, axis=1), rng)
        avoided = np.full_like(designs, -1)
        avoided[rows, steps] = designs[rows, steps]
        return self.repair(designs, rng, avoided)

    def repair(
        self, preferred: np.ndarray, rng: np.random.Generator, avoided: np.ndarray | None = None
    ) -> np.ndarray:
        """Keep each preferred option where it is legal and not avoided; draw the others."""
        designs = np.zeros_like(preferred)
        for step, size in enumerate(self.sizes):
            options = np.arange(size)
            legal = self.mask(designs[:, :step])
            if avoided is not None:
                others = legal & (options != avoided[:, step, None])
                legal = np.where(others.any(1, keepdims=True), others, legal)
            kept = legal & (options == preferred[:, step, None])
            designs[:, step] = draw(np.where(kept.any(1, keepdims=True), kept, legal), rng)
        return designs

    def designs(self, rng: np.random.Generator | None = None) -> Iterator[Design]:
        """Every legal design, lazily and depth first; `rng` shuffles each decision's options."""
        stack: list[Design] = [()]
        while stack:
            prefix = stack.pop()
            if len(prefix) == len(self.sizes):
                yield prefix
                continue
            legal = np.flatnonzero(self.mask(np.array([prefix], dtype=np.int64))[0])
            order = legal[::-1] if rng is None else rng.permutation(legal)
            stack.extend((*prefix, index) for index in order.tolist())

    def one_hot(self, designs: np.ndarray) -> np.ndarray:
        """(n, k) designs or prefixes as (n, one_hot_size), with zeros for undecided steps."""
        encoded = np.zeros((len(designs), self.one_hot_size), dtype=np.float32)
        np.put_along_axis(encoded, designs + self.offsets[: designs.shape[1]], 1, axis=1)
        return encoded


def option_key(option: Any) -> str:
    """Options are equal when their JSON is, except that 16.0 is 16. True is not 1."""
    option = option.item() if isinstance(option, np.generic) else option
    return json.dumps(int(option) if isinstance(option, float) and option.is_integer() else option)


def draw(allowed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each row, the index of one of its true entries, uniformly."""
    return np.where(allowed, rng.random(allowed.shape), -1).argmax(1)


def as_designs(rows: np.ndarray) -> list[Design]:
    return [tuple(row) for row in rows.tolist()]
