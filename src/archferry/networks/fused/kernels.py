"""The Triton kernels. Each runs several rows of the table at once, one per index of grid axis 2.

Axis 0 shares out tiles of pixels and axis 1 blocks of channels. Only tile sizes and alignment are
compiled in, so a new cell needs no new kernel. Sums are kept in the type of `weights`.
"""

import triton
import triton.language as tl

from archferry.networks.fused.rows import Field, Mode

# Constants are part of the key under which Triton caches a compiled kernel.
_FIELDS = tl.constexpr(" ".join(Field.__members__))
_SCALED = tl.constexpr(Mode.SCALED.value)
_DEPTHWISE = tl.constexpr(Mode.DEPTHWISE.value)
_MEAN = tl.constexpr(Mode.MEAN.value)
_MAX = tl.constexpr(Mode.MAX.value)
_ROW = tl.constexpr(len(Field))
_EPSILON = tl.constexpr(1e-5)
_LOWEST = tl.constexpr(float("-inf"))

_kernel = triton.jit(do_not_specialize=["first"])


@triton.constexpr_function
def _position(fields, field):
    return fields.split().index(field)


@triton.jit
def _get(row, field: tl.constexpr, ALIGN: tl.constexpr = 1):
    """Dividing and multiplying shows the compiler that wide loads are safe."""
    return tl.load(row + _position(_FIELDS, field)).to(tl.int32) // ALIGN * ALIGN


@triton.jit
def _map(arena, row, field: tl.constexpr, ALIGN: tl.constexpr):
    """Its first element and its pitch."""
    entry = row + _position(_FIELDS, field)
    return arena + tl.load(entry) // ALIGN * ALIGN, tl.load(entry + 1).to(tl.int32) // ALIGN * ALIGN


@triton.jit
def _at(place, pixel, channel):
    start, pitch = place
    return start + pixel.to(tl.int64) * pitch + channel


@triton.jit
def _geometry(row):
    sizes = _get(row, "HEIGHT"), _get(row, "WIDTH")
    source_sizes = _get(row, "SOURCE_HEIGHT"), _get(row, "SOURCE_WIDTH")
    steps = _get(row, "UP"), _get(row, "DOWN"), _get(row, "ORIGIN"), _get(row, "STEP")
    return sizes, source_sizes, steps


@triton.jit
def _corner(pixel, geometry):
    """The first source row of each pixel's image, and the row and column of its first tap."""
    sizes, source_sizes, steps = geometry
    up, _down, origin, _step = steps
    line = pixel // sizes[1]
    image = line // sizes[0]
    top = ((line - image * sizes[0]) << up) + origin
    return image * source_sizes[0], top, ((pixel - line * sizes[1]) << up) + origin


@triton.jit
def _tap(position, index, geometry, axis: tl.constexpr):
    """Where a tap falls along one axis of the source, and whether there is a pixel there."""
    _sizes, source_sizes, steps = geometry
    _up, down, _origin, step = steps
    spread = position + index * step
    place = spread >> down
    return place, ((spread & down) == 0) & (place.to(tl.uint32) < source_sizes[axis].to(tl.uint32))


@triton.jit
def _patches(source, pixel, is_pixel, column, channels, kernel, geometry):
    """Columns of the matrix that has one row per target pixel: every tap's every channel."""
    tap = column // channels
    first_line, top, left = _corner(pixel, geometry)
    y, has_y = _tap(top, tap // kernel, geometry, 0)
    x, has_x = _tap(left, tap % kernel, geometry, 1)
    place = _at(source, (first_line + y) * geometry[1][1] + x, column % channels)
    return tl.load(place, is_pixel & has_y & has_x & (column < kernel * kernel * channels), 0.0)


@triton.jit
def _rectify(x):
    return tl.where(x < 0, tl.zeros_like(x), x)


@_kernel
def dense(
    table, first, arena, weights, rounded, gradients, sums, keeps,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
    DEPTH: tl.constexpr, RECTIFIED: tl.constexpr,
):  # fmt: skip
    """A convolution, with its result's statistics, or the gradient of its input."""
    row = table + (first + tl.program_id(2)) * _ROW
    pixels, channels = _get(row, "PIXELS"), _get(row, "CHANNELS", ALIGN)
    if (tl.program_id(0) * PIXELS >= pixels) | (tl.program_id(1) * CHANNELS >= channels):
        return
    source, target = _map(arena, row, "SOURCE", ALIGN), _map(arena, row, "TARGET", ALIGN)
    other, masked = _map(arena, row, "OTHER", ALIGN), _get(row, "MASKED")
    source_channels, kernel = _get(row, "SOURCE_CHANNELS", ALIGN), _get(row, "KERNEL")
    geometry, statistics = _geometry(row), _get(row, "STATISTICS")
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    weight = rounded + _get(row, "WEIGHT", ALIGN) + channel[None, :]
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
            before = tl.load(_at(other, pixel, channel[None, :]), inside, 0.0)
            stored = tl.where(before > 0, stored, tl.zeros_like(stored))
        tl.store(_at(target, pixel, channel[None, :]), stored, inside)
    if statistics != 0:
        place = sums + statistics + channel
        tl.atomic_add(place, total, channel < channels, sem="relaxed")
        tl.atomic_add(place + _get(row, "GAP"), squares, channel < channels, sem="relaxed")


@_kernel
def dense_weights(
    table, first, arena, weights, rounded, gradients, sums, keeps,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
    DEPTH: tl.constexpr, RECTIFIED: tl.constexpr,
):  # fmt: skip
    """A convolution's weight gradient. TARGET holds the gradient of its result."""
    row = table + (first + tl.program_id(2)) * _ROW
    pixels, channels = _get(row, "PIXELS"), _get(row, "CHANNELS", ALIGN)
    source_channels, kernel = _get(row, "SOURCE_CHANNELS", ALIGN), _get(row, "KERNEL")
    depth, blocks = kernel * kernel * source_channels, tl.maximum(tl.cdiv(channels, CHANNELS), 1)
    if (tl.program_id(0) * PIXELS >= pixels) | (tl.program_id(1) // blocks * DEPTH >= depth):
        return
    source, target = _map(arena, row, "SOURCE", ALIGN), _map(arena, row, "TARGET", ALIGN)
    geometry = _geometry(row)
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
        upstream = tl.load(
            _at(target, pixel, channel), (pixel < pixels) & (channel < channels), 0.0
        )
        result = tl.dot(tl.trans(x), upstream, result, input_precision="ieee", out_dtype=real)
    place = gradients + _get(row, "WEIGHT", ALIGN) + column[:, None] * channels + channel
    tl.atomic_add(place, result, (column[:, None] < depth) & (channel < channels), sem="relaxed")


@triton.jit
def _slide(
    row, arena, weights, ALIGN: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
    MODE: tl.constexpr, MOST_TAPS: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    channels, kernel, geometry = _get(row, "CHANNELS", ALIGN), _get(row, "KERNEL"), _geometry(row)
    source, other = _map(arena, row, "SOURCE", ALIGN), _map(arena, row, "OTHER", ALIGN)
    pixel = (tl.program_id(0) * PIXELS + tl.arange(0, PIXELS))[:, None]
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    inside = (pixel < _get(row, "PIXELS")) & (channel < channels)
    first_line, top, left = _corner(pixel, geometry)
    weight = weights + _get(row, "WEIGHT", ALIGN) + channel
    real: tl.constexpr = weights.dtype.element_ty
    floor = tl.where(_get(row, "RECTIFIED") != 0, 0.0, _LOWEST).to(real)
    finds_maximum: tl.constexpr = MODE == _MAX and not BACKWARD
    result = tl.full([PIXELS, CHANNELS], _LOWEST if finds_maximum else 0.0, real)
    winner = tl.zeros([PIXELS, CHANNELS], real)
    for i in range(kernel):
        y, has_y = _tap(top, i, geometry, 0)
        for j in tl.static_range(MOST_TAPS):
            x, has_x = _tap(left, j, geometry, 1)
            read, tap = (first_line + y) * geometry[1][1] + x, i * kernel + j
            present = inside & has_y & has_x
            if MODE == _MEAN:
                present &= j < kernel
            value = tl.load(_at(source, read, channel), present, 0.0).to(real)
            if MODE == _DEPTHWISE:
                if not BACKWARD:
                    value = tl.maximum(value, floor, tl.PropagateNan.ALL)
                result += value * tl.load(weight + tap * channels, channel < channels, 0.0)
            elif finds_maximum:
                wins = present & (value > result)  # The first of equal values, as in torch.
                result, winner = tl.where(wins, value, result), tl.where(wins, tap, winner)
            elif MODE == _MAX:
                won = tl.load(_at(other, read, channel), present, 0.0).to(real) == tap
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
        tl.store(_at(other, pixel, channel), winner, inside)
    if MODE == _DEPTHWISE and BACKWARD:  # noqa: SIM102 (The outer test is made at compile time.)
        if _get(row, "MASKED") != 0:
            result = tl.where(tl.load(_at(other, pixel, channel), inside, 0.0) > 0, result, 0.0)
    tl.store(_at(_map(arena, row, "TARGET", ALIGN), pixel, channel), result, inside)


@triton.jit
def _share(top, left, kernel, sizes, real: tl.constexpr):
    """One over the number of a window's pixels that lie inside the image."""
    rows = tl.minimum(top + kernel, sizes[0]) - tl.maximum(top, 0)
    columns = tl.minimum(left + kernel, sizes[1]) - tl.maximum(left, 0)
    return 1 / tl.maximum(rows * columns, 1).to(real)


@_kernel
def window(
    table, first, arena, weights, rounded, gradients, sums, keeps,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """A depthwise convolution or a pooling, or the gradient of its input."""
    row = table + (first + tl.program_id(2)) * _ROW
    if tl.program_id(0) * PIXELS >= _get(row, "PIXELS"):
        return
    mode = _get(row, "MODE")
    if mode == _MAX:
        _slide(row, arena, weights, ALIGN, PIXELS, CHANNELS, _MAX, 3, BACKWARD)
    elif mode == _MEAN:
        _slide(row, arena, weights, ALIGN, PIXELS, CHANNELS, _MEAN, 3, BACKWARD)
    elif _get(row, "KERNEL") == 3:
        _slide(row, arena, weights, ALIGN, PIXELS, CHANNELS, _DEPTHWISE, 3, BACKWARD)
    else:
        _slide(row, arena, weights, ALIGN, PIXELS, CHANNELS, _DEPTHWISE, 5, BACKWARD)


@triton.jit
def _correlate(
    row, arena, gradients, i, block,
    ALIGN: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr, KERNEL: tl.constexpr,
):  # fmt: skip
    pixels, channels, geometry = _get(row, "PIXELS"), _get(row, "CHANNELS", ALIGN), _geometry(row)
    source, target = _map(arena, row, "SOURCE", ALIGN), _map(arena, row, "TARGET", ALIGN)
    channel = block * CHANNELS + tl.arange(0, CHANNELS)
    real: tl.constexpr = gradients.dtype.element_ty
    floor = tl.where(_get(row, "RECTIFIED") != 0, 0.0, _LOWEST).to(real)
    totals = (tl.zeros([PIXELS, CHANNELS], real),) * KERNEL
    for start in range(tl.program_id(0) * PIXELS, pixels, tl.num_programs(0) * PIXELS):
        pixel = (start + tl.arange(0, PIXELS))[:, None]
        inside = (pixel < pixels) & (channel[None, :] < channels)
        upstream = tl.load(_at(target, pixel, channel[None, :]), inside, 0.0).to(real)
        first_line, top, left = _corner(pixel, geometry)
        y, has_y = _tap(top, i, geometry, 0)
        updated = ()
        for j in tl.static_range(KERNEL):
            x, has_x = _tap(left, j, geometry, 1)
            place = _at(source, (first_line + y) * geometry[1][1] + x, channel[None, :])
            value = tl.load(place, inside & has_y & has_x, 0.0).to(real)
            updated += (totals[j] + tl.maximum(value, floor) * upstream,)
        totals = updated
    weight = gradients + _get(row, "WEIGHT") + i * KERNEL * channels + channel
    for j in tl.static_range(KERNEL):
        total = tl.sum(totals[j], 0)
        tl.atomic_add(weight + j * channels, total, channel < channels, sem="relaxed")


@_kernel
def window_weights(
    table, first, arena, weights, rounded, gradients, sums, keeps,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    """A depthwise convolution's weight gradient, one line of its taps per program."""
    row = table + (first + tl.program_id(2)) * _ROW
    kernel, blocks = _get(row, "KERNEL"), tl.maximum(tl.cdiv(_get(row, "CHANNELS"), CHANNELS), 1)
    i, block = tl.program_id(1) // blocks, tl.program_id(1) % blocks
    if i >= kernel:
        return
    if kernel == 3:
        _correlate(row, arena, gradients, i, block, ALIGN, PIXELS, CHANNELS, 3)
    else:
        _correlate(row, arena, gradients, i, block, ALIGN, PIXELS, CHANNELS, 5)


@triton.jit
def _spread(row, sums, channel, channels, pixels, ALIGN: tl.constexpr):
    """Each channel's mean and inverse deviation, which are 0 and 1 for a term without a norm."""
    statistics = _get(row, "STATISTICS", ALIGN)
    known = (channel < channels) & (statistics != 0)
    mean = tl.load(sums + statistics + channel, known, 0.0) / pixels
    square = tl.load(sums + statistics + channels + channel, known, 0.0) / pixels
    inverse = tl.rsqrt(tl.maximum(square - mean * mean, 0.0) + _EPSILON)
    return mean, tl.where(statistics != 0, inverse, 1.0)


@triton.jit
def _kept(x, row, keeps, pixel, pixels):
    keep = _get(row, "KEEP")
    if keep != 0:
        image = pixel // (_get(row, "HEIGHT") * _get(row, "WIDTH"))
        x *= tl.load(keeps + keep - 1 + image, pixel < pixels, 0.0)
    return x


@_kernel
def combine(
    table, first, arena, weights, rounded, gradients, sums, keeps,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    """A sum of terms, each of which has a row of its own."""
    row = table + (first + tl.program_id(2)) * _ROW
    pixels, channels = _get(row, "PIXELS"), _get(row, "CHANNELS", ALIGN)
    if tl.program_id(0) * PIXELS >= pixels:
        return
    pixel = (tl.program_id(0) * PIXELS + tl.arange(0, PIXELS))[:, None]
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    inside = (pixel < pixels) & (channel < channels)
    real: tl.constexpr = weights.dtype.element_ty
    result = tl.zeros([PIXELS, CHANNELS], real)
    first_term = _get(row, "FIRST_TERM")
    for index in range(first_term, first_term + _get(row, "TERMS")):
        term = table + index * _ROW
        mode = _get(term, "MODE")
        place = _at(_map(arena, term, "SOURCE", ALIGN), pixel, channel)
        value = tl.load(place, inside & (mode != 0), 0.0).to(real)
        if mode == _SCALED:
            mean, inverse = _spread(term, sums, channel, channels, pixels, ALIGN)
            scale = tl.load(weights + _get(term, "SCALE", ALIGN) + channel, channel < channels)
            shift = tl.load(weights + _get(term, "SHIFT", ALIGN) + channel, channel < channels)
            value = value * (scale * inverse) + (shift - mean * scale * inverse)
            value = _kept(value, term, keeps, pixel, pixels)
        result += value
    tl.store(_at(_map(arena, row, "TARGET", ALIGN), pixel, channel), result, inside)


@_kernel
def moments(
    table, first, arena, weights, rounded, gradients, sums, keeps,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    """Per channel, the sum of SOURCE and of SOURCE times OTHER."""
    row = table + (first + tl.program_id(2)) * _ROW
    pixels, channels = _get(row, "PIXELS"), _get(row, "CHANNELS", ALIGN)
    if tl.program_id(0) * PIXELS >= pixels:
        return
    source, other = _map(arena, row, "SOURCE", ALIGN), _map(arena, row, "OTHER", ALIGN)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    real: tl.constexpr = weights.dtype.element_ty
    total, products = tl.zeros([PIXELS, CHANNELS], real), tl.zeros([PIXELS, CHANNELS], real)
    for start in range(tl.program_id(0) * PIXELS, pixels, tl.num_programs(0) * PIXELS):
        pixel = (start + tl.arange(0, PIXELS))[:, None]
        inside = (pixel < pixels) & (channel[None, :] < channels)
        value = tl.load(_at(source, pixel, channel[None, :]), inside, 0.0)
        factor = tl.load(_at(other, pixel, channel[None, :]), inside, 0.0)
        kept = _kept(value.to(real), row, keeps, pixel, pixels)
        total += kept
        products += kept * factor.to(real)
    place = sums + _get(row, "MOMENTS") + channel
    tl.atomic_add(place, tl.sum(total, 0), channel < channels, sem="relaxed")
    tl.atomic_add(place + channels, tl.sum(products, 0), channel < channels, sem="relaxed")


@_kernel
def distribute(
    table, first, arena, weights, rounded, gradients, sums, keeps,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    """From a sum's gradient in SOURCE, those of one term's map, scale and shift."""
    row = table + (first + tl.program_id(2)) * _ROW
    pixels, channels = _get(row, "PIXELS"), _get(row, "CHANNELS", ALIGN)
    if tl.program_id(0) * PIXELS >= pixels:
        return
    pixel = (tl.program_id(0) * PIXELS + tl.arange(0, PIXELS))[:, None]
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    inside = (pixel < pixels) & (channel < channels)
    real: tl.constexpr = weights.dtype.element_ty
    normalised = _get(row, "STATISTICS") != 0
    upstream = tl.load(_at(_map(arena, row, "SOURCE", ALIGN), pixel, channel), inside, 0.0)
    x = tl.load(_at(_map(arena, row, "OTHER", ALIGN), pixel, channel), inside & normalised, 0.0)
    mean, inverse = _spread(row, sums, channel, channels, pixels, ALIGN)
    place = sums + _get(row, "MOMENTS", ALIGN) + channel
    for_shift = tl.load(place, channel < channels, 0.0)
    for_scale = (tl.load(place + channels, channel < channels, 0.0) - mean * for_shift) * inverse
    scale = _get(row, "SCALE", ALIGN) + channel
    factor = tl.load(weights + scale, channel < channels, 0.0) * inverse
    slope = tl.where(normalised, for_scale * inverse / pixels, 0.0)
    level = tl.where(normalised, for_shift / pixels, 0.0) - mean * slope
    kept = _kept(upstream.to(real), row, keeps, pixel, pixels)
    result = factor * (kept - level - x.to(real) * slope)
    tl.store(_at(_map(arena, row, "TARGET", ALIGN), pixel, channel), result, inside)
    if tl.program_id(0) == 0:
        shift = _get(row, "SHIFT", ALIGN) + channel
        tl.atomic_add(gradients + scale, for_scale, channel < channels, sem="relaxed")
        tl.atomic_add(gradients + shift, for_shift, channel < channels, sem="relaxed")
