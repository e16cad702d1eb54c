"""The table through which the host tells the kernels what to do: one row of integers per task.

Maps are offsets into the arena, and a pitch is the distance between two pixels of a map. A row of
zeros does nothing.
"""

from enum import IntEnum, auto


class Field(IntEnum):
    PIXELS = 0
    """The count over the batch, of the map that the task walks over: its target."""
    CHANNELS = auto()
    HEIGHT = auto()
    WIDTH = auto()
    TARGET = auto()
    TARGET_PITCH = auto()
    SOURCE = auto()
    SOURCE_PITCH = auto()
    OTHER = auto()
    """A second map: the forward pass's input, or the position of each maximum."""
    OTHER_PITCH = auto()
    MODE = auto()

    SOURCE_CHANNELS = auto()
    SOURCE_HEIGHT = auto()
    SOURCE_WIDTH = auto()
    KERNEL = auto()
    UP = auto()
    """Tap i of target row h reads source row ((h << UP) + ORIGIN + i * STEP) >> DOWN."""
    DOWN = auto()
    ORIGIN = auto()
    STEP = auto()
    WEIGHT = auto()
    RECTIFIED = auto()
    """The source is read through a ReLU."""
    MASKED = auto()
    """The result is zero wherever OTHER is not positive: a ReLU's gradient."""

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
