"""Where pixels come from: an array in memory, or image files that are decoded when needed."""

import hashlib
import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
from PIL import Image, ImageOps

from archferry.core.errors import InputError

MAX_PIXELS = 80_000_000
"""Per image. It is checked in the file's header, before anything is decoded."""

_SCAN_SIDE = 256
_THREADS = min(16, os.cpu_count() or 1)
_FILES_PER_ROUND = 4096

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Geometry:
    """The form in which a network sees images.

    An image loses ``border`` of its size on each side, is cropped about its centre to this
    aspect ratio, and is resized bilinearly: Pillow's ``ImageOps.fit``.
    """

    channels: int
    height: int
    width: int
    border: float = 0.0

    def fit(self, image: Image.Image) -> np.ndarray:
        image = image.convert("L" if self.channels == 1 else "RGB")
        size = (self.width, self.height)
        fitted = ImageOps.fit(image, size, Image.Resampling.BILINEAR, bleed=self.border)
        return np.asarray(fitted).reshape(self.height, self.width, self.channels)

    def capped(self, side: int, square: bool = False) -> "Geometry":
        """This geometry, shrunk if need be so that no side is longer than ``side``."""
        sides = [min(self.height, self.width)] * 2 if square else [self.height, self.width]
        scale = min(1, side / max(sides))
        height, width = (max(1, round(length * scale)) for length in sides)
        return Geometry(self.channels, height, width)


class ImageStore(Protocol):
    """Images in an order that owes nothing to their labels."""

    geometry: Geometry
    """The images' own size and channels; for mixed sizes, a square of the median shorter side."""
    digest: str

    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """How the user would find this image."""

    def read(self, indices: np.ndarray, geometry: Geometry) -> np.ndarray:
        """uint8 pixels, shaped (images, height, width, channels)."""


class ArrayStore:
    def __init__(self, pixels: np.ndarray, origin: str) -> None:
        self._pixels = np.ascontiguousarray(pixels)
        self._origin = origin
        _, height, width, channels = pixels.shape
        self.geometry = Geometry(channels, height, width)
        self.digest = _digest(self._pixels).hex()

    def __len__(self) -> int:
        return len(self._pixels)

    def name(self, index: int) -> str:
        return f"{self._origin}[{index}]"

    def read(self, indices: np.ndarray, geometry: Geometry) -> np.ndarray:
        pixels = self._pixels[indices]
        if geometry == self.geometry:
            return pixels
        planes = pixels[..., 0] if self.geometry.channels == 1 else pixels
        return np.stack([geometry.fit(Image.fromarray(plane)) for plane in planes])


@dataclass(frozen=True)
class ScannedFile:
    path: Path
    digest: bytes
    size: tuple[int, int]
    is_grey: bool


class FileStore:
    """Image files, sorted by their pixels so that names, formats and folders change nothing."""

    def __init__(self, files: Iterable[ScannedFile], root: Path) -> None:
        scanned = sorted(files, key=lambda file: file.digest)
        self.paths = [file.path for file in scanned]
        self._root = root
        self.digest = hashlib.sha256(b"".join(file.digest for file in scanned)).hexdigest()
        width, height = scanned[0].size
        if any(file.size != (width, height) for file in scanned):
            height = width = int(np.median([min(file.size) for file in scanned]))
        self.geometry = Geometry(1 if all(file.is_grey for file in scanned) else 3, height, width)

    def __len__(self) -> int:
        return len(self.paths)

    def name(self, index: int) -> str:
        # An annotation file may name images outside the root.
        relative = Path(os.path.relpath(self.paths[index], self._root)).as_posix()
        return os.fsencode(relative).decode(errors="replace")

    def read(self, indices: np.ndarray, geometry: Geometry) -> np.ndarray:
        side = math.ceil(max(geometry.height, geometry.width) / (1 - 2 * geometry.border))
        paths = [self.paths[index] for index in indices]
        return np.stack(in_threads(lambda path: geometry.fit(open_image(path, side)[0]), paths))


def scan_files(paths: Sequence[Path]) -> list[ScannedFile]:
    """Decode every file once, and name all that cannot be read."""
    results = in_threads(_scan, paths)
    problems = [result for result in results if isinstance(result, str)]
    if problems:
        raise InputError(
            f"{len(problems)} image file(s) cannot be used. Repair or remove them:\n  "
            + "\n  ".join(problems)
        )
    return [result for result in results if isinstance(result, ScannedFile)]


def open_image(path: Path, side: int) -> tuple[Image.Image, tuple[int, int]]:
    """An upright 8-bit grey or RGB image, and its full (width, height).

    A large JPEG is decoded at a reduced scale that keeps at least ``side`` pixels each way.
    """
    with Image.open(path) as file:
        if file.width * file.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        full_size = file.size
        file.draft(None, (side, side))
        stored_size = file.size
        upright = ImageOps.exif_transpose(file)
    width, height = full_size if upright.size == stored_size else full_size[::-1]
    return plain_colours(upright), (width, height)


def plain_colours(image: Image.Image) -> Image.Image:
    """Any Pillow mode as 8-bit grey or RGB. Transparent pixels show white."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        peak = values.max()
        is_16_bit = image.mode.startswith("I;16") or peak > 255
        white = 65535 if is_16_bit else 1 if image.mode == "F" and peak <= 1 else 255
        return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _scan(path: Path) -> ScannedFile | str:
    try:
        image, size = open_image(path, _SCAN_SIDE)
    except Image.DecompressionBombError:
        return f"{path}: more than the limit of {MAX_PIXELS:,} pixels"
    except Image.UnidentifiedImageError:
        return f"{path}: not an image in a format that Pillow reads"
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        return f"{path}: {error}"
    pixels = np.asarray(image.convert("RGB"))
    return ScannedFile(path, _digest(pixels), size, bool((pixels == pixels[..., :1]).all()))


def _digest(pixels: np.ndarray) -> bytes:
    return hashlib.sha256(
        repr(pixels.shape).encode() + hashlib.sha256(pixels.data).digest()
    ).digest()


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    results: list[Result] = []
    # Pillow warns about odd metadata in images that it reads correctly.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(_THREADS) as pool:
        # Rounds bound the queue, and chunks keep hand-overs between threads rare.
        for start in range(0, len(items), _FILES_PER_ROUND):
            part = items[start : start + _FILES_PER_ROUND]
            size = math.ceil(len(part) / _THREADS)
            chunks = [part[first : first + size] for first in range(0, len(part), size)]
            for done in pool.map(lambda chunk: [function(item) for item in chunk], chunks):
                results += done
    return results
