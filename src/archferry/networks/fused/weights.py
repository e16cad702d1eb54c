"""Lays a network's parameters out in one vector, each in the order in which its kernel reads it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from archferry.networks.fused.graph import Gate

ALIGNMENT = 8
"""Elements in the widest load."""

_ZERO, _ONE, _FIRST_GATE = range(3)


class WeightLayout:
    """The vector is one gather from 0, 1, the gates and the parameters, joined in that order."""

    def __init__(self, gates: int, options: int) -> None:
        self.parameters: list[Tensor] = []
        self._options = options
        self._starts: dict[Tensor, int] = {}
        self._joined_size = _FIRST_GATE + gates
        self._pieces: list[np.ndarray] = []
        self._offsets: dict[object, int] = {}
        self._size = 0

    def filter(self, weight: Tensor, transposed: bool = False) -> int:
        """By tap, then by the channel read, then by the channel written."""
        key = id(weight), transposed
        if key not in self._offsets:
            written, read, height, width = weight.shape
            positions = self._positions(weight).reshape(written, height * width, read)
            self._append(key, positions.transpose((1, 0, 2) if transposed else (1, 2, 0)))
        return self._offsets[key]

    def scale(self, scale: Tensor | Gate | None, channels: int) -> int:
        if isinstance(scale, Gate):
            return self._repeated(_FIRST_GATE + scale.edge * self._options + scale.option, channels)
        return self._repeated(_ONE, channels) if scale is None else self._vector(scale)

    def shift(self, shift: Tensor | None, channels: int) -> int:
        return self._repeated(_ZERO, channels) if shift is None else self._vector(shift)

    def index(self) -> Tensor:
        return torch.from_numpy(np.concatenate([np.zeros(ALIGNMENT, np.int32), *self._pieces]))

    def join(self, constants: Tensor, gates: Tensor) -> Tensor:
        parts = (part.permute(0, 2, 3, 1) if part.dim() == 4 else part for part in self.parameters)
        return torch.cat([constants, gates.flatten(), *(part.reshape(-1) for part in parts)])

    def split(self, joined: Tensor, gates_shape: Sequence[int]) -> list[Tensor]:
        """Undoes `join` without a copy: the gates, then each parameter."""
        sizes = [parameter.numel() for parameter in self.parameters]
        _, gates, *parts = joined.split([_FIRST_GATE, int(np.prod(gates_shape)), *sizes])
        return [gates.view(gates_shape)] + [
            part.view(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2)
            if like.dim() == 4
            else part
            for part, like in zip(parts, self.parameters, strict=True)
        ]

    @property
    def joined_size(self) -> int:
        return self._joined_size

    def _vector(self, parameter: Tensor) -> int:
        if id(parameter) not in self._offsets:
            self._append(id(parameter), self._positions(parameter))
        return self._offsets[id(parameter)]

    def _repeated(self, position: int, channels: int) -> int:
        key = "repeated", position, channels
        if key not in self._offsets:
            self._append(key, np.full(channels, position, np.int32))
        return self._offsets[key]

    def _positions(self, parameter: Tensor) -> np.ndarray:
        if parameter not in self._starts:
            self._starts[parameter] = self._joined_size
            self._joined_size += parameter.numel()
            self.parameters.append(parameter)
        return self._starts[parameter] + np.arange(parameter.numel(), dtype=np.int32)

    def _append(self, key: object, positions: np.ndarray) -> None:
        self._offsets[key] = ALIGNMENT + self._size
        padding = np.zeros(-positions.size % ALIGNMENT, np.int32)
        self._pieces += [positions.ravel(), padding]
        self._size += positions.size + padding.size
