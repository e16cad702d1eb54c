"""How each kernel's work is cut into tiles and shared among programs."""

import math
from dataclasses import replace
from typing import NamedTuple

from archferry.networks.fused.rows import Form

_WARP = 32
_NARROW = 32
_NARROWEST = 16
"""A matrix product's least side."""


class Tiling(NamedTuple):
    warps: int
    rows: int = 0
    depth: int = 0
    programs: int = 0
    """Per multiprocessor, for kernels that loop over tiles so as to add to totals only once."""
    stages: int = 1
    widest: int = 64
    tight: bool = False
    align: int = 8
    late: bool = False
    flatten: bool = False


TILINGS = {
    "dense": Tiling(4, rows=128, depth=32, programs=8),
    "dense_weights": Tiling(4, rows=128, depth=32, programs=4, stages=2),
    "window": Tiling(4, depth=4),
    "window_weights": Tiling(4, depth=4, programs=4, tight=True, align=4),
    "combine": Tiling(4, rows=4),
    "moments": Tiling(4, rows=2, programs=4),
    "distribute": Tiling(4, rows=4),
}


class Tiled(NamedTuple):
    form: Form
    grid: tuple[int, int, int]
    warps: int
    stages: int


def tile(
    kernel: str, form: Form, images: int, slots: int, largest_kernel: int, multiprocessors: int
) -> Tiled:
    tiling = TILINGS[kernel]
    if form.channels <= _NARROW:
        tiling = TILINGS.get(f"narrow {kernel}", tiling)
    form = replace(
        form, align=min(form.align, tiling.align), late=tiling.late, flatten=tiling.flatten
    )
    one_load = tiling.warps * _WARP * form.align
    block = _channel_block(form.channels, tiling)
    blocks, work = math.ceil(form.channels / block), images * form.height * form.width
    if kernel.startswith("window"):
        length = 1 if form.up or form.down else min(tiling.depth, math.ceil(form.height / 2))
        form = replace(form, depth=length)
        work = images * math.ceil(form.height / (2 * length)) * 2 * form.width
    match kernel:
        case "dense" | "dense_weights":
            terms = form.kernel**2 * form.source_channels
            form = replace(form, rows=tiling.rows, lanes=block, depth=_side(terms, tiling.depth))
            blocks *= math.ceil(terms / form.depth) if kernel == "dense_weights" else 1
        case "window_weights":
            form = replace(form, rows=max(1, one_load // block), lanes=block)
        case "moments":
            form = replace(form, rows=max(1, tiling.rows * one_load // block), lanes=block)
        case _:
            form = replace(form, rows=tiling.rows or 1, lanes=one_load)
            tiles = math.ceil(math.ceil(work / form.rows) * form.channels / form.lanes)
            return Tiled(form, (tiles, 1, slots), tiling.warps, tiling.stages)
    programs = math.ceil(tiling.programs * multiprocessors / blocks / slots)
    blocks *= 5 if kernel == "window_weights" and largest_kernel == 5 else 1
    grid = min(math.ceil(work / form.rows), programs), blocks, slots
    return Tiled(form, grid, tiling.warps, tiling.stages)


def _side(length: int, most: int) -> int:
    return min(most, max(_NARROWEST, 1 << (length - 1).bit_length()))


def _channel_block(channels: int, tiling: Tiling) -> int:
    block = _side(channels, tiling.widest)
    while tiling.tight and block > _NARROWEST and -channels % block > channels / 4:
        block //= 2
    return block
