"""How a kernel finds its row of the table, its tile, and the pixels under a filter's taps."""

import triton
import triton.language as tl

from archferry.networks.fused.rows import Field

# Constants are part of the key under which Triton caches a compiled kernel.
_FIELDS = tl.constexpr(" ".join(Field.__members__))
ROW = tl.constexpr(len(Field))

jit_kernel = triton.jit(do_not_specialize=["first"])


@triton.jit
def own_row(table, first):
    return table + (first + tl.program_id(2)) * ROW


@triton.jit
def own_tile(PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    """A column of pixels and a line of channels."""
    pixel = (tl.program_id(0) * PIXELS + tl.arange(0, PIXELS))[:, None]
    return pixel, (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]


@triton.constexpr_function
def _position(fields, field):
    return fields.split().index(field)


@triton.jit
def number(row, field: tl.constexpr, ALIGN: tl.constexpr = 1):
    """Dividing and multiplying shows the compiler that wide loads are safe."""
    return tl.load(row + _position(_FIELDS, field)).to(tl.int32) // ALIGN * ALIGN


@triton.jit
def map_in(arena, row, field: tl.constexpr, ALIGN: tl.constexpr):
    """Its first element and its pitch."""
    entry = row + _position(_FIELDS, field)
    return arena + tl.load(entry) // ALIGN * ALIGN, tl.load(entry + 1).to(tl.int32) // ALIGN * ALIGN


@triton.jit
def at(place, pixel, channel):
    start, pitch = place
    return start + pixel.to(tl.int64) * pitch + channel


@triton.jit
def geometry_of(row):
    sizes = number(row, "HEIGHT"), number(row, "WIDTH")
    source_sizes = number(row, "SOURCE_HEIGHT"), number(row, "SOURCE_WIDTH")
    steps = number(row, "UP"), number(row, "DOWN"), number(row, "ORIGIN"), number(row, "STEP")
    return sizes, source_sizes, steps


@triton.jit
def corner(pixel, geometry):
    """The first source row of each pixel's image, and the row and column of its first tap."""
    sizes, source_sizes, steps = geometry
    up, _down, origin, _step = steps
    line = pixel // sizes[1]
    image = line // sizes[0]
    top = ((line - image * sizes[0]) << up) + origin
    return image * source_sizes[0], top, ((pixel - line * sizes[1]) << up) + origin


@triton.jit
def tap_at(position, index, geometry, axis: tl.constexpr):
    """Where a tap falls along one axis of the source, and whether there is a pixel there."""
    _sizes, source_sizes, steps = geometry
    _up, down, _origin, step = steps
    spread = position + index * step
    place = spread >> down
    return place, ((spread & down) == 0) & (place.to(tl.uint32) < source_sizes[axis].to(tl.uint32))
