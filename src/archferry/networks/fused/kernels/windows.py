"""Depthwise convolutions and poolings.

These are bound by instructions, not memory. So a thread takes a strip: the pixels of one column
that lie one dilation apart, whose windows overlap and are loaded only once. `T.depth` is a strip's
length, which is 1 under a stride.
"""

import triton
import triton.language as tl

from archferry.networks.fused.kernels.reading import at, at_least, get, get_map, kernel, row_at, tap
from archferry.networks.fused.rows import Mode

_DEPTHWISE = tl.constexpr(Mode.DEPTHWISE.value)
_MEAN = tl.constexpr(Mode.MEAN.value)
_MAX = tl.constexpr(Mode.MAX.value)
_LOWEST = tl.constexpr(float("-inf"))


@triton.constexpr_function
def _strips_per_image(form):
    """An even number in each column, which suits both dilations."""
    return -(-form.height // (2 * form.depth)) * 2 * form.width


@triton.jit
def _strip(index, step, T: tl.constexpr):
    """The image, the first line and the column of each strip."""
    line = index % _strips_per_image(T) // T.width
    odd = step - 1
    top = (line >> odd) * (T.depth << odd) + (line & odd)
    return index // _strips_per_image(T), top, index % T.width


@triton.jit
def _source_pixel(strip, i, j, origin, step, T: tl.constexpr):
    """What tap (i, j) of a strip's first pixel reads, and whether it exists."""
    image, top, left = strip
    y, has_y = tap(top, origin + i * step, T.source_height, T)
    x, has_x = tap(left, origin + j * step, T.source_width, T)
    return (image * T.source_height + y) * T.source_width + x, has_y & has_x, y, x


@triton.jit
def _target_pixel(strip, r, step, T: tl.constexpr):
    image, top, left = strip
    return (image * T.height + top + r * step) * T.width + left, top + r * step < T.height


@triton.jit
def _share(top, left, size, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, real: tl.constexpr):
    """One over the number of a window's pixels that lie inside the image."""
    lines = tl.minimum(top + size, HEIGHT) - tl.maximum(top, 0)
    columns = tl.minimum(left + size, WIDTH) - tl.maximum(left, 0)
    return 1 / tl.maximum(lines * columns, 1).to(real)


@triton.jit
def _slide(row, arena, weights, MODE: tl.constexpr, TAPS: tl.constexpr, T: tl.constexpr):
    source, other = get_map(arena, row, "SOURCE", T), get_map(arena, row, "OTHER", T)
    size, origin, step = get(row, "KERNEL"), get(row, "ORIGIN"), get(row, "STEP")
    element = tl.program_id(0) * T.lanes + tl.arange(0, T.lanes)
    channel, strip = element % T.channels, _strip(element // T.channels, step, T)
    inside, rectified = strip[0] < get(row, "IMAGES"), get(row, "RECTIFIED") != 0
    weight = weights + get(row, "WEIGHT", T.align) + channel
    real: tl.constexpr = weights.dtype.element_ty
    finds_maximum: tl.constexpr = MODE == _MAX and not T.backward
    results = (tl.full([T.lanes], _LOWEST if finds_maximum else 0.0, real),) * T.depth
    winners = (tl.zeros([T.lanes], tl.int32),) * T.depth
    for j in range(size):
        values, winning_taps, factors = (), (), ()
        for i in tl.static_range(T.depth + TAPS - 1):
            read, present, y, x = _source_pixel(strip, i, j, origin, step, T)
            if MODE == _MEAN and T.depth == 1:
                present &= i < size
            place = at(source, read, channel)
            value = tl.load(place, inside & present, _LOWEST if finds_maximum else 0.0)
            if MODE == _DEPTHWISE and not T.backward:
                value = at_least(value, tl.where(rectified, 0.0, _LOWEST))
            value = value.to(real)
            if MODE == _MEAN and T.backward:
                padding = origin + size - 1
                top, left = (y << T.down) - padding, (x << T.down) - padding
                value *= _share(top, left, size, T.height, T.width, real)
            if MODE == _MAX and T.backward:
                winning_taps += (tl.load(at(other, read, channel), inside & present, 0.0).to(real),)
            if MODE == _DEPTHWISE and i < TAPS:
                factors += (tl.load(weight + (i * TAPS + j) * T.channels),)
            values += (value,)
        new_results, new_winners = (), ()
        for r in tl.static_range(T.depth):
            result, winner = results[r], winners[r]
            for i in tl.static_range(TAPS):
                value, index = values[r + i], i * TAPS + j
                if MODE == _DEPTHWISE:
                    result += value * factors[i]
                elif MODE == _MEAN:
                    result += value
                elif T.backward:  # Backwards, the taps are mirrored.
                    result += tl.where(winning_taps[r + i] == TAPS * TAPS - 1 - index, value, 0.0)
                else:  # Of equal values torch takes the first.
                    wins = (value > result) | ((value == result) & (index < winner))
                    result, winner = tl.where(wins, value, result), tl.where(wins, index, winner)
            new_results, new_winners = new_results + (result,), new_winners + (winner,)  # noqa: RUF005
        results, winners = new_results, new_winners
    target = get_map(arena, row, "TARGET", T)
    for r in tl.static_range(T.depth):
        pixel, exists = _target_pixel(strip, r, step, T)
        result = results[r]
        if MODE == _MEAN and not T.backward:
            top, left = ((strip[1] + r) << T.up) + origin, (strip[2] << T.up) + origin
            result *= _share(top, left, size, T.source_height, T.source_width, real)
        if MODE == _DEPTHWISE and T.backward:
            before = tl.load(at(other, pixel, channel), inside & exists & rectified, 1.0)
            result = tl.where(before > 0, result, 0.0)
        if finds_maximum:
            tl.store(at(other, pixel, channel), winners[r].to(real), inside & exists)
        tl.store(at(target, pixel, channel), result, inside & exists)


@kernel
def window(table, first, arena, weights, rounded, gradients, sums, keeps, T: tl.constexpr):
    """A depthwise convolution or a pooling, or the gradient of its input."""
    row = row_at(table, first + tl.program_id(2))
    mode, size = get(row, "MODE"), get(row, "KERNEL")
    if mode == _MAX:
        _slide(row, arena, weights, _MAX, 3, T)
    elif mode == _MEAN:
        _slide(row, arena, weights, _MEAN, 3, T)
    elif size == 3:
        _slide(row, arena, weights, _DEPTHWISE, 3, T)
    elif size == 5:
        _slide(row, arena, weights, _DEPTHWISE, 5, T)


@triton.jit
def _correlate(
    row, arena, gradients, block, first, COLUMNS: tl.constexpr, TAPS: tl.constexpr, T: tl.constexpr
):
    """The gradient of `COLUMNS` columns of taps, from the column `first` on."""
    source, target = get_map(arena, row, "SOURCE", T), get_map(arena, row, "TARGET", T)
    images, origin, step = get(row, "IMAGES"), get(row, "ORIGIN"), get(row, "STEP")
    floor = tl.where(get(row, "RECTIFIED") != 0, 0.0, _LOWEST)
    channels = block * T.lanes + tl.arange(0, T.lanes)
    channel = channels[None, :]
    real: tl.constexpr = gradients.dtype.element_ty
    totals = (tl.zeros([T.rows, T.lanes], real),) * (COLUMNS * TAPS)
    tiles = tl.cdiv(images * _strips_per_image(T), T.rows)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        strip = _strip((tile * T.rows + tl.arange(0, T.rows))[:, None], step, T)
        inside = (strip[0] < images) & (channel < T.channels)
        upstream, new_totals = (), ()
        for r in tl.static_range(T.depth):
            pixel, exists = _target_pixel(strip, r, step, T)
            upstream += (tl.load(at(target, pixel, channel), inside & exists, 0.0).to(real),)
        for j in tl.static_range(COLUMNS):
            values = ()
            for i in tl.static_range(T.depth + TAPS - 1):
                read, present, _y, _x = _source_pixel(strip, i, first + j, origin, step, T)
                value = tl.load(at(source, read, channel), inside & present, 0.0)
                values += (at_least(value, floor).to(real),)
            for i in tl.static_range(TAPS):
                total = totals[j * TAPS + i]
                for r in tl.static_range(T.depth):
                    total += values[r + i] * upstream[r]
                new_totals += (total,)
        totals = new_totals
    weight = gradients + get(row, "WEIGHT") + first * T.channels + channels
    for j in tl.static_range(COLUMNS):
        for i in tl.static_range(TAPS):
            place, summed = weight + (i * TAPS + j) * T.channels, tl.sum(totals[j * TAPS + i], 0)
            tl.atomic_add(place, summed, channels < T.channels, sem="relaxed")


@kernel
def window_weights(table, first, arena, weights, rounded, gradients, sums, keeps, T: tl.constexpr):
    """A depthwise convolution's weight gradient. TARGET holds the gradient of its result."""
    row = row_at(table, first + tl.program_id(2))
    size = get(row, "KERNEL")
    blocks: tl.constexpr = (T.channels + T.lanes - 1) // T.lanes
    column, block = tl.program_id(1) // blocks, tl.program_id(1) % blocks
    if size == 5:  # Its 25 totals would not fit in registers, so five programs share them.
        _correlate(row, arena, gradients, block, column, 1, 5, T)
    elif (size == 3) & (column == 0):
        _correlate(row, arena, gradients, block, column, 3, 3, T)
