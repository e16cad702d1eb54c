"""Ordinary convolutions, as matrix products whose left side is gathered on the way in."""

import triton
import triton.language as tl

from archferry.networks.fused.kernels.reading import at, at_least, get, get_map, kernel, row_at, tap


@triton.jit
def _patches(source, origin, pixel, pixels, column, RECTIFIED: tl.constexpr, T: tl.constexpr):
    """Columns of the matrix that has one row per target pixel: every tap's every channel."""
    present = (pixel < pixels) & (column < T.kernel * T.kernel * T.source_channels)
    if T.kernel == 1 and T.up + T.down == 0:
        patches = tl.load(at(source, pixel, column), present, 0.0)
    else:
        index, line = column // T.source_channels, pixel // T.width
        y, has_y = tap(line % T.height, origin + index // T.kernel, T.source_height, T)
        x, has_x = tap(pixel % T.width, origin + index % T.kernel, T.source_width, T)
        read = (line // T.height * T.source_height + y) * T.source_width + x
        place = at(source, read, column % T.source_channels)
        patches = tl.load(place, present & has_y & has_x, 0.0)
    if RECTIFIED:
        patches = at_least(patches, tl.zeros([], tl.float32))
    return patches


@kernel
def dense(table, first, arena, weights, rounded, gradients, sums, keeps, T: tl.constexpr):
    """A convolution and its result's statistics, or the gradient of its input."""
    row = row_at(table, first + tl.program_id(2))
    pixels = get(row, "IMAGES") * (T.height * T.width)
    if pixels == 0:
        return
    source, target = get_map(arena, row, "SOURCE", T), get_map(arena, row, "TARGET", T)
    other, origin = get_map(arena, row, "OTHER", T), get(row, "ORIGIN")
    channels = tl.program_id(1) * T.lanes + tl.arange(0, T.lanes)
    channel = channels[None, :]
    weight = rounded + get(row, "WEIGHT", T.align) + channel
    depth: tl.constexpr = T.kernel * T.kernel * T.source_channels
    real: tl.constexpr = weights.dtype.element_ty
    total = tl.zeros([T.rows if T.late else 1, T.lanes], real)
    squares = tl.zeros([T.rows if T.late else 1, T.lanes], real)
    for tile in tl.range(
        tl.program_id(0), tl.cdiv(pixels, T.rows), tl.num_programs(0), flatten=T.flatten
    ):
        pixel = (tile * T.rows + tl.arange(0, T.rows))[:, None]
        result = tl.zeros([T.rows, T.lanes], real)
        for block in range((depth + T.depth - 1) // T.depth):
            column = block * T.depth + tl.arange(0, T.depth)
            rectified: tl.constexpr = T.rectified and not T.backward
            x = _patches(source, origin, pixel, pixels, column[None, :], rectified, T)
            has_weight = (column[:, None] < depth) & (channel < T.channels)
            w = tl.load(weight + column[:, None] * T.channels, has_weight, 0.0)
            result = tl.dot(x, w, result, input_precision="ieee", out_dtype=real)
        inside = (pixel < pixels) & (channel < T.channels)
        stored = result.to(arena.dtype.element_ty)
        if not T.backward:
            # Of the rounded values, or a nearly constant map's norm would magnify the rounding.
            result = stored.to(real)
            if T.late:
                total += result
                squares += result * result
            else:
                total += tl.sum(result, 0, keep_dims=True)
                squares += tl.sum(result * result, 0, keep_dims=True)
        if T.backward and T.rectified:
            before = tl.load(at(other, pixel, channel), inside, 0.0)
            stored = tl.where(before > 0, stored, tl.zeros_like(stored))
        tl.store(at(target, pixel, channel), stored, inside)
    if not T.backward:
        statistics = get(row, "STATISTICS")
        place, wanted = sums + statistics + channels, (channels < T.channels) & (statistics != 0)
        tl.atomic_add(place, tl.sum(total, 0), wanted, sem="relaxed")
        tl.atomic_add(place + get(row, "GAP"), tl.sum(squares, 0), wanted, sem="relaxed")


@kernel
def dense_weights(table, first, arena, weights, rounded, gradients, sums, keeps, T: tl.constexpr):
    """A convolution's weight gradient. TARGET holds the gradient of its result."""
    row = row_at(table, first + tl.program_id(2))
    pixels = get(row, "IMAGES") * (T.height * T.width)
    if pixels == 0:
        return
    source, target = get_map(arena, row, "SOURCE", T), get_map(arena, row, "TARGET", T)
    origin = get(row, "ORIGIN")
    blocks: tl.constexpr = (T.channels + T.lanes - 1) // T.lanes
    channel = (tl.program_id(1) % blocks * T.lanes + tl.arange(0, T.lanes))[None, :]
    column = tl.program_id(1) // blocks * T.depth + tl.arange(0, T.depth)
    real: tl.constexpr = weights.dtype.element_ty
    result = tl.zeros([T.depth, T.lanes], real)
    for tile in range(tl.program_id(0), tl.cdiv(pixels, T.rows), tl.num_programs(0)):
        pixel = (tile * T.rows + tl.arange(0, T.rows))[:, None]
        x = _patches(source, origin, pixel, pixels, column[None, :], T.rectified, T)
        inside = (pixel < pixels) & (channel < T.channels)
        upstream = tl.load(at(target, pixel, channel), inside, 0.0)
        result = tl.dot(tl.trans(x), upstream, result, input_precision="ieee", out_dtype=real)
    place = gradients + get(row, "WEIGHT", T.align) + column[:, None] * T.channels + channel
    has_weight = column[:, None] < T.kernel * T.kernel * T.source_channels
    tl.atomic_add(place, result, has_weight & (channel < T.channels), sem="relaxed")
