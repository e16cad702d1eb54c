"""How the host tells a kernel what to do: a `Form` that is compiled in, and rows of a table."""

from dataclasses import dataclass
from enum import IntEnum, auto


@dataclass(frozen=True)
class Form:
    """What all rows of one launch share. It depends on widths and sizes, never on the cell."""

    channels: int
    height: int
    width: int
    source_channels: int = 0
    source_height: int = 0
    source_width: int = 0
    up: int = 0
    """Tap i of target line y reads source line ((y << up) + ORIGIN + i * STEP) >> down."""
    down: int = 0
    kernel: int = 0
    """A dense convolution's. Windows of all sizes share a launch."""
    rectified: bool = False
    """Whether a dense convolution follows a ReLU."""
    backward: bool = False

    align: int = 1
    """Every offset and pitch is a multiple of this."""
    rows: int = 0
    """A tile is `rows` by `lanes`, and a matrix product takes `depth` terms at a time."""
    lanes: int = 0
    depth: int = 0
    late: bool = False
    flatten: bool = False


class Field(IntEnum):
    """Maps are offsets into the arena, and a pitch is the distance between two of their pixels."""

    IMAGES = 0
    """The batch's size. A row of zeros does nothing."""
    TARGET = auto()
    TARGET_PITCH = auto()
    SOURCE = auto()
    SOURCE_PITCH = auto()
    OTHER = auto()
    """A second map: the forward pass's input, or which tap held each maximum."""
    OTHER_PITCH = auto()
    MODE = auto()
    KERNEL = auto()
    ORIGIN = auto()
    STEP = auto()
    WEIGHT = auto()
    RECTIFIED = auto()
    STATISTICS = auto()
    """Where a map's sums per channel are, or 0. Its sums of squares are GAP further on."""
    GAP = auto()
    MOMENTS = auto()
    """Where the sums of SOURCE go, followed by those of SOURCE times OTHER."""
    SCALE = auto()
    SHIFT = auto()
    KEEP = auto()
    """Where each image's drop-path factor is, plus one, or 0."""
    FIRST_TERM = auto()
    TERMS = auto()


class Mode(IntEnum):
    PLAIN = 1
    SCALED = auto()
    DEPTHWISE = auto()
    MEAN = auto()
    MAX = auto()
