"""How kernels read their row of the table and find the pixels of a map."""

from dataclasses import astuple
from functools import cache

import triton
import triton.language as tl

from archferry.networks.fused.rows import Field, Form

# As a constant, the order of the fields is in the key under which Triton caches a kernel.
_FIELDS = tl.constexpr(" ".join(Field.__members__))
_ROW = tl.constexpr(len(Field))

kernel = triton.jit(do_not_specialize=["first"])


@triton.constexpr_function
def _position(fields, field):
    return fields.split().index(field)


@triton.jit
def row_at(table, index):
    return table + index * _ROW


@triton.jit
def get(row, field: tl.constexpr, ALIGN: tl.constexpr = 1):
    """Dividing and multiplying shows the compiler that wide loads are safe."""
    return tl.load(row + _position(_FIELDS, field)).to(tl.int32) // ALIGN * ALIGN


@triton.jit
def get_map(arena, row, field: tl.constexpr, T: tl.constexpr):
    """Its first element and its pitch."""
    entry = row + _position(_FIELDS, field)
    pitch = tl.load(entry + 1).to(tl.int32) // T.align * T.align
    return arena + tl.load(entry) // T.align * T.align, pitch


@triton.jit
def at(place, pixel, channel):
    start, pitch = place
    return (start + channel) + pixel.to(tl.int64) * pitch


@triton.jit
def tap(position, offset, SIZE: tl.constexpr, T: tl.constexpr):
    """Where a tap falls along one axis of the source, and whether there is a pixel there."""
    spread = (position << T.up) + offset
    place = spread >> T.down
    return place, ((spread & T.down) == 0) & (place.to(tl.uint32) < SIZE)


@triton.jit
def at_least(x, floor):
    """The maximum, kept in the type of `x`: Triton's own would widen bfloat16 first."""
    floor = tl.zeros_like(x) + floor.to(x.dtype)
    if x.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            "max.NaN.bf16x2 $0, $1, $2;", "=r,r,r", [x, floor], tl.bfloat16, True, 2
        )
    else:
        return tl.maximum(x, floor, tl.PropagateNan.ALL)


@cache
def as_constants(form: Form) -> Form:
    """The compiler, unlike the interpreter, needs each field marked as a constant itself."""
    return form if triton.knobs.runtime.interpret else Form(*map(tl.constexpr, astuple(form)))
