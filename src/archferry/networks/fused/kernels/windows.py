"""Filters that keep the channels apart: depthwise convolutions and poolings."""

import triton
import triton.language as tl

from archferry.networks.fused.kernels.access import (
    at,
    corner,
    geometry_of,
    jit_kernel,
    map_in,
    number,
    own_row,
    own_tile,
    tap_at,
)
from archferry.networks.fused.rows import Mode

_DEPTHWISE = tl.constexpr(Mode.DEPTHWISE.value)
_MEAN = tl.constexpr(Mode.MEAN.value)
_MAX = tl.constexpr(Mode.MAX.value)
_LOWEST = tl.constexpr(float("-inf"))


@triton.jit
def _slide(
    row, arena, weights, ALIGN: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
    MODE: tl.constexpr, MOST_TAPS: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    channels, kernel = number(row, "CHANNELS", ALIGN), number(row, "KERNEL")
    geometry = geometry_of(row)
    source, other = map_in(arena, row, "SOURCE", ALIGN), map_in(arena, row, "OTHER", ALIGN)
    pixel, channel = own_tile(PIXELS, CHANNELS)
    inside = (pixel < number(row, "PIXELS")) & (channel < channels)
    first_line, top, left = corner(pixel, geometry)
    weight = weights + number(row, "WEIGHT", ALIGN) + channel
    real: tl.constexpr = weights.dtype.element_ty
    floor = tl.where(number(row, "RECTIFIED") != 0, 0.0, _LOWEST).to(real)
    finds_maximum: tl.constexpr = MODE == _MAX and not BACKWARD
    result = tl.full([PIXELS, CHANNELS], _LOWEST if finds_maximum else 0.0, real)
    winner = tl.zeros([PIXELS, CHANNELS], real)
    for i in range(kernel):
        y, has_y = tap_at(top, i, geometry, 0)
        for j in tl.static_range(MOST_TAPS):
            x, has_x = tap_at(left, j, geometry, 1)
            read, tap = (first_line + y) * geometry[1][1] + x, i * kernel + j
            present = inside & has_y & has_x
            if MODE == _MEAN:
                present &= j < kernel
            value = tl.load(at(source, read, channel), present, 0.0).to(real)
            if MODE == _DEPTHWISE:
                if not BACKWARD:
                    value = tl.maximum(value, floor, tl.PropagateNan.ALL)
                result += value * tl.load(weight + tap * channels, channel < channels, 0.0)
            elif finds_maximum:
                wins = present & (value > result)  # The first of equal values, as in torch.
                result, winner = tl.where(wins, value, result), tl.where(wins, tap, winner)
            elif MODE == _MAX:
                won = tl.load(at(other, read, channel), present, 0.0).to(real) == tap
                result += tl.where(won, value, 0.0)
            elif BACKWARD:
                _up, down, padding, _step = geometry[2]
                y0, x0 = (y << down) - padding, (x << down) - padding
                result += value * _share(y0, x0, kernel, geometry[0], real)
            else:
                result += value
    if MODE == _MEAN and not BACKWARD:
        result *= _share(top, left, kernel, geometry[1], real)
    if finds_maximum:
        tl.store(at(other, pixel, channel), winner, inside)
    if MODE == _DEPTHWISE and BACKWARD:  # noqa: SIM102 (The outer test is made at compile time.)
        if number(row, "MASKED") != 0:
            result = tl.where(tl.load(at(other, pixel, channel), inside, 0.0) > 0, result, 0.0)
    tl.store(at(map_in(arena, row, "TARGET", ALIGN), pixel, channel), result, inside)


@triton.jit
def _share(top, left, kernel, sizes, real: tl.constexpr):
    """One over the number of a window's pixels that lie inside the image."""
    rows = tl.minimum(top + kernel, sizes[0]) - tl.maximum(top, 0)
    columns = tl.minimum(left + kernel, sizes[1]) - tl.maximum(left, 0)
    return 1 / tl.maximum(rows * columns, 1).to(real)


@jit_kernel
def window(
    table, first, arena, weights, rounded, gradients, sums, keeps,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """A depthwise convolution or a pooling, or the gradient of its input."""
    row = own_row(table, first)
    if tl.program_id(0) * PIXELS >= number(row, "PIXELS"):
        return
    mode = number(row, "MODE")
    if mode == _MAX:
        _slide(row, arena, weights, ALIGN, PIXELS, CHANNELS, _MAX, 3, BACKWARD)
    elif mode == _MEAN:
        _slide(row, arena, weights, ALIGN, PIXELS, CHANNELS, _MEAN, 3, BACKWARD)
    elif number(row, "KERNEL") == 3:
        _slide(row, arena, weights, ALIGN, PIXELS, CHANNELS, _DEPTHWISE, 3, BACKWARD)
    else:
        _slide(row, arena, weights, ALIGN, PIXELS, CHANNELS, _DEPTHWISE, 5, BACKWARD)


@triton.jit
def _correlate(
    row, arena, gradients, i, block,
    ALIGN: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr, KERNEL: tl.constexpr,
):  # fmt: skip
    pixels, channels = number(row, "PIXELS"), number(row, "CHANNELS", ALIGN)
    geometry = geometry_of(row)
    source, target = map_in(arena, row, "SOURCE", ALIGN), map_in(arena, row, "TARGET", ALIGN)
    channel = block * CHANNELS + tl.arange(0, CHANNELS)
    real: tl.constexpr = gradients.dtype.element_ty
    floor = tl.where(number(row, "RECTIFIED") != 0, 0.0, _LOWEST).to(real)
    totals = (tl.zeros([PIXELS, CHANNELS], real),) * KERNEL
    for start in range(tl.program_id(0) * PIXELS, pixels, tl.num_programs(0) * PIXELS):
        pixel = (start + tl.arange(0, PIXELS))[:, None]
        inside = (pixel < pixels) & (channel[None, :] < channels)
        upstream = tl.load(at(target, pixel, channel[None, :]), inside, 0.0).to(real)
        first_line, top, left = corner(pixel, geometry)
        y, has_y = tap_at(top, i, geometry, 0)
        updated = ()
        for j in tl.static_range(KERNEL):
            x, has_x = tap_at(left, j, geometry, 1)
            place = at(source, (first_line + y) * geometry[1][1] + x, channel[None, :])
            value = tl.load(place, inside & has_y & has_x, 0.0).to(real)
            updated += (totals[j] + tl.maximum(value, floor) * upstream,)
        totals = updated
    weight = gradients + number(row, "WEIGHT") + i * KERNEL * channels + channel
    for j in tl.static_range(KERNEL):
        total = tl.sum(totals[j], 0)
        tl.atomic_add(weight + j * channels, total, channel < channels, sem="relaxed")


@jit_kernel
def window_weights(
    table, first, arena, weights, rounded, gradients, sums, keeps,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    """A depthwise convolution's weight gradient, one line of its taps per program."""
    row = own_row(table, first)
    kernel = number(row, "KERNEL")
    blocks = tl.maximum(tl.cdiv(number(row, "CHANNELS"), CHANNELS), 1)
    i, block = tl.program_id(1) // blocks, tl.program_id(1) % blocks
    if i >= kernel:
        return
    if kernel == 3:
        _correlate(row, arena, gradients, i, block, ALIGN, PIXELS, CHANNELS, 3)
    else:
        _correlate(row, arena, gradients, i, block, ALIGN, PIXELS, CHANNELS, 5)
