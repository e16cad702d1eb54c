"""Sums of normalised, gated and dropped terms, and their gradients."""

import triton
import triton.language as tl

from archferry.networks.fused.kernels.reading import at, get, get_map, kernel, row_at
from archferry.networks.fused.rows import Mode
from archferry.networks.fused.weights import ALIGNMENT

_SCALED = tl.constexpr(Mode.SCALED.value)
_REPEATS = tl.constexpr(ALIGNMENT)
_EPSILON = tl.constexpr(1e-5)


@triton.jit
def _tile(pixels, T: tl.constexpr):
    """Lanes run on across pixels, so none idles at any width. Each keeps to one channel."""
    element = (tl.program_id(0) * T.lanes + tl.arange(0, T.lanes))[None, :]
    span = tl.cdiv(pixels, T.rows)
    pixel = element // T.channels + span * tl.arange(0, T.rows)[:, None]
    return element, pixel, (element // T.channels < span) & (pixel < pixels)


@triton.jit
def _spread(row, sums, channel, pixels, T: tl.constexpr):
    """Each channel's mean and inverse deviation, which are 0 and 1 for a term without a norm."""
    statistics = get(row, "STATISTICS", T.align)
    share = 1 / pixels.to(sums.dtype.element_ty)
    mean = tl.load(sums + statistics + channel, statistics != 0, 0.0) * share
    square = tl.load(sums + statistics + T.channels + channel, statistics != 0, 0.0) * share
    inverse = tl.rsqrt(tl.maximum(square - mean * mean, 0.0) + _EPSILON)
    return mean, tl.where(statistics != 0, inverse, 1.0)


@triton.jit
def _kept(x, keep, keeps, pixel, element, inside, T: tl.constexpr):
    """Each factor is repeated, so that it loads like the map and threads need not trade values."""
    if keep != 0:
        image = keep - 1 + pixel // (T.height * T.width)
        x *= tl.load(keeps + image * _REPEATS + element % T.align, inside, 0.0)
    return x


@kernel
def combine(table, first, arena, weights, rounded, gradients, sums, keeps, T: tl.constexpr):
    """A sum of terms, each of which has a row of its own."""
    row = row_at(table, first + tl.program_id(2))
    pixels = get(row, "IMAGES") * (T.height * T.width)
    if pixels == 0:
        return
    element, pixel, inside = _tile(pixels, T)
    channel, target = element % T.channels, get_map(arena, row, "TARGET", T)
    real: tl.constexpr = weights.dtype.element_ty
    result = tl.zeros([T.rows, T.lanes], real)
    first_term = get(row, "FIRST_TERM")
    for index in range(first_term, first_term + get(row, "TERMS")):
        term = row_at(table, index)
        mode, source = get(term, "MODE"), get_map(arena, term, "SOURCE", T)
        value = tl.load(at(source, pixel, channel), inside & (mode != 0), 0.0)
        if mode == _SCALED:
            mean, inverse = _spread(term, sums, channel, pixels, T)
            scale = tl.load(weights + get(term, "SCALE", T.align) + channel) * inverse
            shift = tl.load(weights + get(term, "SHIFT", T.align) + channel) - mean * scale
            scaled = value.to(real) * scale + shift
            result += _kept(scaled, get(term, "KEEP"), keeps, pixel, element, inside, T)
        else:
            result += value.to(real)
    tl.store(at(target, pixel, channel), result, inside)


@kernel
def moments(table, first, arena, weights, rounded, gradients, sums, keeps, T: tl.constexpr):
    """Per channel, the sum of SOURCE and of SOURCE times OTHER."""
    row = row_at(table, first + tl.program_id(2))
    pixels, keep = get(row, "IMAGES") * (T.height * T.width), get(row, "KEEP")
    if pixels == 0:
        return
    source, other = get_map(arena, row, "SOURCE", T), get_map(arena, row, "OTHER", T)
    channel = tl.program_id(1) * T.lanes + tl.arange(0, T.lanes)
    real: tl.constexpr = weights.dtype.element_ty
    total, products = tl.zeros([T.rows, T.lanes], real), tl.zeros([T.rows, T.lanes], real)
    for tile in range(tl.program_id(0), tl.cdiv(pixels, T.rows), tl.num_programs(0)):
        pixel = (tile * T.rows + tl.arange(0, T.rows))[:, None]
        inside = (pixel < pixels) & (channel[None, :] < T.channels)
        value = tl.load(at(source, pixel, channel[None, :]), inside, 0.0)
        factor = tl.load(at(other, pixel, channel[None, :]), inside, 0.0)
        kept = _kept(value.to(real), keep, keeps, pixel, channel[None, :], inside, T)
        total += kept
        products += kept * factor.to(real)
    place = sums + get(row, "MOMENTS") + channel
    tl.atomic_add(place, tl.sum(total, 0), channel < T.channels, sem="relaxed")
    tl.atomic_add(place + T.channels, tl.sum(products, 0), channel < T.channels, sem="relaxed")


@kernel
def distribute(table, first, arena, weights, rounded, gradients, sums, keeps, T: tl.constexpr):
    """From a sum's gradient in SOURCE, those of one term's map, scale and shift."""
    row = row_at(table, first + tl.program_id(2))
    pixels = get(row, "IMAGES") * (T.height * T.width)
    if pixels == 0:
        return
    element, pixel, inside = _tile(pixels, T)
    channel, normalised = element % T.channels, get(row, "STATISTICS") != 0
    real: tl.constexpr = weights.dtype.element_ty
    upstream = tl.load(at(get_map(arena, row, "SOURCE", T), pixel, channel), inside, 0.0)
    x = tl.load(at(get_map(arena, row, "OTHER", T), pixel, channel), inside & normalised, 0.0)
    mean, inverse = _spread(row, sums, channel, pixels, T)
    place = sums + get(row, "MOMENTS", T.align) + channel
    for_shift = tl.load(place)
    for_scale = (tl.load(place + T.channels) - mean * for_shift) * inverse
    scale = get(row, "SCALE", T.align) + channel
    share = tl.where(normalised, 1 / pixels.to(real), 0.0)
    slope = for_scale * inverse * share
    level = for_shift * share - mean * slope
    kept = _kept(upstream.to(real), get(row, "KEEP"), keeps, pixel, element, inside, T)
    result = tl.load(weights + scale) * inverse * (kept - level - x.to(real) * slope)
    tl.store(at(get_map(arena, row, "TARGET", T), pixel, channel), result, inside)
    if tl.program_id(0) * T.lanes < T.channels:
        shift = get(row, "SHIFT", T.align) + channel
        tl.atomic_add(gradients + scale, for_scale, element < T.channels, sem="relaxed")
        tl.atomic_add(gradients + shift, for_shift, element < T.channels, sem="relaxed")
