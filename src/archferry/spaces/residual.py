"""CATCH's Residual Block space: a ResNet of bottleneck blocks, cut into stages in two ways."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from archferry.core.errors import InputError
from archferry.core.space import Decision, Design, Space

RUNS = 4
_MAX_WIDTH, _MAX_DEPTH = 1024, 400
_LIST = r"\[(\d{1,4}(?:,\d{1,4}){3})\]"
_PATTERN = re.compile(rf"Residual\(width=(\d{{1,5}}),stages={_LIST},channels={_LIST}\)")


@dataclass(frozen=True)
class ResidualNet:
    """Both lists cut the same blocks into four runs."""

    width: int
    stages: tuple[int, ...]
    """The map halves between these runs."""
    channels: tuple[int, ...]
    """The width doubles between these."""

    def __str__(self) -> str:
        lists = f"stages={list(self.stages)}, channels={list(self.channels)}"
        return f"Residual(width={self.width}, {lists})"

    @classmethod
    def parse(cls, text: str) -> "ResidualNet":
        if match := _PATTERN.fullmatch("".join(text.split())):
            width, stages, channels = (tuple(map(int, part.split(","))) for part in match.groups())
            fits = 2 <= width[0] <= _MAX_WIDTH and sum(stages) == sum(channels) <= _MAX_DEPTH
            if fits and min(stages + channels) > 0:
                return cls(width[0], stages, channels)
        raise InputError(
            f"{text!r} is not a residual network. One looks like {CATCH_NETS['catch-net-a']}: a "
            f"width of 2 to {_MAX_WIDTH}, and four positive numbers in each list, with equal sums."
        )


CATCH_NETS = {
    "catch-net-a": ResidualNet(64, (2, 7, 8, 3), (5, 4, 8, 3)),
    "catch-net-b": ResidualNet(64, (8, 5, 8, 4), (3, 10, 8, 4)),
    "catch-net-c": ResidualNet(64, (5, 4, 5, 6), (1, 8, 5, 6)),
    "catch-net-d": ResidualNet(64, (1, 8, 5, 6), (2, 7, 7, 4)),
}
"""The appendix's Table 9."""


class ResidualSpace(Space):
    """The decisions are the width, the depth, and the first three runs of each list."""

    def __init__(
        self, widths: Sequence[int] = (48, 56, 64, 72), depths: Sequence[int] = (15, 20, 25, 30)
    ) -> None:
        for name, values, least, most in (
            ("widths", widths, 2, _MAX_WIDTH),
            ("depths", depths, RUNS, _MAX_DEPTH),
        ):
            if not values or not all(isinstance(v, int) and least <= v <= most for v in values):
                raise InputError(f"{name} is {values!r}. List whole numbers, {least} to {most}.")
        lengths = tuple(range(1, max(depths) - RUNS + 2))
        runs = [
            Decision(f"{kind}_{n}", lengths) for kind in ("stage", "channel") for n in (1, 2, 3)
        ]
        sizes = [
            Decision(n, tuple(sorted(set(v)))) for n, v in (("width", widths), ("depth", depths))
        ]
        super().__init__("residual", sizes + runs)
        self._depths = np.array(self.decisions[1].options)

    def mask(self, prefixes: np.ndarray) -> np.ndarray:
        step = prefixes.shape[1]
        if step < 2:
            return super().mask(prefixes)
        run = (step - 2) % (RUNS - 1)
        used = (prefixes[:, step - run :] + 1).sum(1)
        # Each later run needs a block.
        longest = self._depths[prefixes[:, 1]] - used - (RUNS - 1 - run)
        return np.array(self.decisions[step].options) <= longest[:, None]

    def format(self, design: Design) -> str:
        width, depth, *runs = self.choices(design).values()
        stages, channels = ((*part, depth - sum(part)) for part in (runs[:3], runs[3:]))
        return str(ResidualNet(width, stages, channels))

    def parse(self, text: str) -> Design:
        net = ResidualNet.parse(text)
        values = (net.width, sum(net.stages), *net.stages[:3], *net.channels[:3])
        return self.design({d.name: value for d, value in zip(self.decisions, values, strict=True)})

    @classmethod
    def described(cls, description: dict[str, Any]) -> "ResidualSpace":
        """The inverse of `describe`."""
        return cls(description["decisions"]["width"], description["decisions"]["depth"])


def small_residual_space() -> ResidualSpace:
    """Ranges for images of about 32 pixels, small enough to search on a CPU."""
    return ResidualSpace(widths=(4, 8, 12, 16), depths=(4, 6, 8, 10))
