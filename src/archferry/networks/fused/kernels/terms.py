"""Sums of terms, with their norms, gates and drop-path factors."""

import triton
import triton.language as tl

from archferry.networks.fused.kernels.access import (
    ROW,
    at,
    jit_kernel,
    map_in,
    number,
    own_row,
    own_tile,
)
from archferry.networks.fused.rows import Mode

_SCALED = tl.constexpr(Mode.SCALED.value)
_EPSILON = tl.constexpr(1e-5)


@triton.jit
def _spread(row, sums, channel, channels, pixels, ALIGN: tl.constexpr):
    """Each channel's mean and inverse deviation, which are 0 and 1 for a term without a norm."""
    statistics = number(row, "STATISTICS", ALIGN)
    known = (channel < channels) & (statistics != 0)
    mean = tl.load(sums + statistics + channel, known, 0.0) / pixels
    square = tl.load(sums + statistics + channels + channel, known, 0.0) / pixels
    inverse = tl.rsqrt(tl.maximum(square - mean * mean, 0.0) + _EPSILON)
    return mean, tl.where(statistics != 0, inverse, 1.0)


@triton.jit
def _kept(x, row, keeps, pixel, pixels):
    keep = number(row, "KEEP")
    if keep != 0:
        image = pixel // (number(row, "HEIGHT") * number(row, "WIDTH"))
        x *= tl.load(keeps + keep - 1 + image, pixel < pixels, 0.0)
    return x


@jit_kernel
def combine(
    table, first, arena, weights, rounded, gradients, sums, keeps,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    """A sum of terms, each of which has a row of its own."""
    row = own_row(table, first)
    pixels, channels = number(row, "PIXELS"), number(row, "CHANNELS", ALIGN)
    if tl.program_id(0) * PIXELS >= pixels:
        return
    pixel, channel = own_tile(PIXELS, CHANNELS)
    inside = (pixel < pixels) & (channel < channels)
    real: tl.constexpr = weights.dtype.element_ty
    result = tl.zeros([PIXELS, CHANNELS], real)
    first_term = number(row, "FIRST_TERM")
    for index in range(first_term, first_term + number(row, "TERMS")):
        term = table + index * ROW
        mode = number(term, "MODE")
        place = at(map_in(arena, term, "SOURCE", ALIGN), pixel, channel)
        value = tl.load(place, inside & (mode != 0), 0.0).to(real)
        if mode == _SCALED:
            mean, inverse = _spread(term, sums, channel, channels, pixels, ALIGN)
            scale = tl.load(weights + number(term, "SCALE", ALIGN) + channel, channel < channels)
            shift = tl.load(weights + number(term, "SHIFT", ALIGN) + channel, channel < channels)
            value = value * (scale * inverse) + (shift - mean * scale * inverse)
            value = _kept(value, term, keeps, pixel, pixels)
        result += value
    tl.store(at(map_in(arena, row, "TARGET", ALIGN), pixel, channel), result, inside)


@jit_kernel
def moments(
    table, first, arena, weights, rounded, gradients, sums, keeps,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    """Per channel, the sum of SOURCE and of SOURCE times OTHER."""
    row = own_row(table, first)
    pixels, channels = number(row, "PIXELS"), number(row, "CHANNELS", ALIGN)
    if tl.program_id(0) * PIXELS >= pixels:
        return
    source, other = map_in(arena, row, "SOURCE", ALIGN), map_in(arena, row, "OTHER", ALIGN)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    real: tl.constexpr = weights.dtype.element_ty
    total, products = tl.zeros([PIXELS, CHANNELS], real), tl.zeros([PIXELS, CHANNELS], real)
    for start in range(tl.program_id(0) * PIXELS, pixels, tl.num_programs(0) * PIXELS):
        pixel = (start + tl.arange(0, PIXELS))[:, None]
        inside = (pixel < pixels) & (channel[None, :] < channels)
        value = tl.load(at(source, pixel, channel[None, :]), inside, 0.0)
        factor = tl.load(at(other, pixel, channel[None, :]), inside, 0.0)
        kept = _kept(value.to(real), row, keeps, pixel, pixels)
        total += kept
        products += kept * factor.to(real)
    place = sums + number(row, "MOMENTS") + channel
    tl.atomic_add(place, tl.sum(total, 0), channel < channels, sem="relaxed")
    tl.atomic_add(place + channels, tl.sum(products, 0), channel < channels, sem="relaxed")


@jit_kernel
def distribute(
    table, first, arena, weights, rounded, gradients, sums, keeps,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    """From a sum's gradient in SOURCE, those of one term's map, scale and shift."""
    row = own_row(table, first)
    pixels, channels = number(row, "PIXELS"), number(row, "CHANNELS", ALIGN)
    if tl.program_id(0) * PIXELS >= pixels:
        return
    pixel, channel = own_tile(PIXELS, CHANNELS)
    inside = (pixel < pixels) & (channel < channels)
    real: tl.constexpr = weights.dtype.element_ty
    normalised = number(row, "STATISTICS") != 0
    upstream = tl.load(at(map_in(arena, row, "SOURCE", ALIGN), pixel, channel), inside, 0.0)
    x = tl.load(at(map_in(arena, row, "OTHER", ALIGN), pixel, channel), inside & normalised, 0.0)
    mean, inverse = _spread(row, sums, channel, channels, pixels, ALIGN)
    place = sums + number(row, "MOMENTS", ALIGN) + channel
    for_shift = tl.load(place, channel < channels, 0.0)
    for_scale = (tl.load(place + channels, channel < channels, 0.0) - mean * for_shift) * inverse
    scale = number(row, "SCALE", ALIGN) + channel
    factor = tl.load(weights + scale, channel < channels, 0.0) * inverse
    slope = tl.where(normalised, for_scale * inverse / pixels, 0.0)
    level = tl.where(normalised, for_shift / pixels, 0.0) - mean * slope
    kept = _kept(upstream.to(real), row, keeps, pixel, pixels)
    result = factor * (kept - level - x.to(real) * slope)
    tl.store(at(map_in(arena, row, "TARGET", ALIGN), pixel, channel), result, inside)
    if tl.program_id(0) == 0:
        shift = number(row, "SHIFT", ALIGN) + channel
        tl.atomic_add(gradients + scale, for_scale, channel < channels, sem="relaxed")
        tl.atomic_add(gradients + shift, for_shift, channel < channels, sem="relaxed")
