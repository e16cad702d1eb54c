"""Dense convolutions, as matrix products."""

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
    tap_at,
)


@triton.jit
def _patches(source, pixel, is_pixel, column, channels, kernel, geometry):
    """Columns of the matrix that has one row per target pixel: every tap's every channel."""
    tap = column // channels
    first_line, top, left = corner(pixel, geometry)
    y, has_y = tap_at(top, tap // kernel, geometry, 0)
    x, has_x = tap_at(left, tap % kernel, geometry, 1)
    place = at(source, (first_line + y) * geometry[1][1] + x, column % channels)
    return tl.load(place, is_pixel & has_y & has_x & (column < kernel * kernel * channels), 0.0)


@triton.jit
def _rectify(x):
    return tl.where(x < 0, tl.zeros_like(x), x)


@jit_kernel
def dense(
    table, first, arena, weights, rounded, gradients, sums, keeps,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
    DEPTH: tl.constexpr, RECTIFIED: tl.constexpr,
):  # fmt: skip
    """A convolution, with its result's statistics, or the gradient of its input."""
    row = own_row(table, first)
    pixels, channels = number(row, "PIXELS"), number(row, "CHANNELS", ALIGN)
    if (tl.program_id(0) * PIXELS >= pixels) | (tl.program_id(1) * CHANNELS >= channels):
        return
    source, target = map_in(arena, row, "SOURCE", ALIGN), map_in(arena, row, "TARGET", ALIGN)
    other, masked = map_in(arena, row, "OTHER", ALIGN), number(row, "MASKED")
    source_channels, kernel = number(row, "SOURCE_CHANNELS", ALIGN), number(row, "KERNEL")
    geometry, statistics = geometry_of(row), number(row, "STATISTICS")
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    weight = rounded + number(row, "WEIGHT", ALIGN) + channel[None, :]
    depth = kernel * kernel * source_channels
    real: tl.constexpr = weights.dtype.element_ty
    total, squares = tl.zeros([CHANNELS], real), tl.zeros([CHANNELS], real)
    for start in range(tl.program_id(0) * PIXELS, pixels, tl.num_programs(0) * PIXELS):
        pixel = (start + tl.arange(0, PIXELS))[:, None]
        result = tl.zeros([PIXELS, CHANNELS], real)
        for block in range(0, tl.cdiv(depth, DEPTH)):
            column = block * DEPTH + tl.arange(0, DEPTH)
            x = _patches(
                source, pixel, pixel < pixels, column[None, :], source_channels, kernel, geometry
            )
            if RECTIFIED:
                x = _rectify(x)
            has_weight = (column[:, None] < depth) & (channel[None, :] < channels)
            w = tl.load(weight + column[:, None] * channels, has_weight, 0.0)
            result = tl.dot(x, w, result, input_precision="ieee", out_dtype=real)
        inside = (pixel < pixels) & (channel[None, :] < channels)
        stored = result.to(arena.dtype.element_ty)
        if statistics != 0:
            total += tl.sum(stored.to(real), 0)
            squares += tl.sum(stored.to(real) * stored.to(real), 0)
        if masked != 0:
            before = tl.load(at(other, pixel, channel[None, :]), inside, 0.0)
            stored = tl.where(before > 0, stored, tl.zeros_like(stored))
        tl.store(at(target, pixel, channel[None, :]), stored, inside)
    if statistics != 0:
        place = sums + statistics + channel
        tl.atomic_add(place, total, channel < channels, sem="relaxed")
        tl.atomic_add(place + number(row, "GAP"), squares, channel < channels, sem="relaxed")


@jit_kernel
def dense_weights(
    table, first, arena, weights, rounded, gradients, sums, keeps,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
    DEPTH: tl.constexpr, RECTIFIED: tl.constexpr,
):  # fmt: skip
    """A convolution's weight gradient. TARGET holds the gradient of its result."""
    row = own_row(table, first)
    pixels, channels = number(row, "PIXELS"), number(row, "CHANNELS", ALIGN)
    source_channels, kernel = number(row, "SOURCE_CHANNELS", ALIGN), number(row, "KERNEL")
    depth, blocks = kernel * kernel * source_channels, tl.maximum(tl.cdiv(channels, CHANNELS), 1)
    if (tl.program_id(0) * PIXELS >= pixels) | (tl.program_id(1) // blocks * DEPTH >= depth):
        return
    source, target = map_in(arena, row, "SOURCE", ALIGN), map_in(arena, row, "TARGET", ALIGN)
    geometry = geometry_of(row)
    channel = (tl.program_id(1) % blocks * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    column = tl.program_id(1) // blocks * DEPTH + tl.arange(0, DEPTH)
    real: tl.constexpr = weights.dtype.element_ty
    result = tl.zeros([DEPTH, CHANNELS], real)
    for start in range(tl.program_id(0) * PIXELS, pixels, tl.num_programs(0) * PIXELS):
        pixel = (start + tl.arange(0, PIXELS))[:, None]
        x = _patches(
            source, pixel, pixel < pixels, column[None, :], source_channels, kernel, geometry
        )
        if RECTIFIED:
            x = _rectify(x)
        upstream = tl.load(at(target, pixel, channel), (pixel < pixels) & (channel < channels), 0.0)
        result = tl.dot(tl.trans(x), upstream, result, input_precision="ieee", out_dtype=real)
    place = gradients + number(row, "WEIGHT", ALIGN) + column[:, None] * channels + channel
    tl.atomic_add(place, result, (column[:, None] < depth) & (channel < channels), sem="relaxed")
