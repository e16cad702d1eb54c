"""Random changes to whole batches, on their device, with each image drawing its own.

Images are floats in 0..1, shaped (batch, channels, height, width). Where they are a ``part``
of a batch, the whole batch's random numbers are drawn, so cutting it up changes no image.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from archferry.data.batches import Batch, Part

ROTATIONS = 4

_CROP_AREA = (0.08, 1.0)
_CROP_LOG_ASPECT = math.log(4 / 3)
_LUMA = (0.299, 0.587, 0.114)


def shift_and_flip(images: Tensor, shift: float, flip: bool, part: Part | None = None) -> Tensor:
    """Pad with black by ``shift`` of each side, crop at random, and mirror half of the images."""
    if not shift and not flip:
        return images
    count, channels, height, width = images.shape
    pad_rows, pad_columns = round(shift * height), round(shift * width)
    padding = (0, 0, pad_columns, pad_columns, pad_rows, pad_rows)
    padded = functional.pad(images.permute(0, 2, 3, 1), padding)
    rows = _steps(images, height) + _integers(images, part, 2 * pad_rows + 1)
    columns = _steps(images, width) + _integers(images, part, 2 * pad_columns + 1)
    if flip:
        columns = torch.where(_integers(images, part, 2).bool(), columns.flip(1), columns)
    rows = rows + _steps(images, count).T * padded.shape[1]
    pixels = rows[:, :, None] * padded.shape[2] + columns[:, None, :]
    cropped = padded.reshape(-1, channels).index_select(0, pixels.flatten())
    return cropped.view(count, height, width, channels).permute(0, 3, 1, 2)


def resized_crop(images: Tensor, height: int, width: int, part: Part | None = None) -> Tensor:
    """Inception's crop: 8 % to all of the area, at an aspect ratio from 3:4 to 4:3."""
    area = _uniform(images, part, *_CROP_AREA).flatten()
    aspect = _uniform(images, part, -_CROP_LOG_ASPECT, _CROP_LOG_ASPECT).flatten().exp()
    extent = torch.stack([area * aspect, area / aspect], dim=1).sqrt().clamp(max=1)
    centre = (1 - extent) * (2 * _uniform(images, part, 0, 1, columns=2).flatten(1) - 1)
    transform = torch.cat([torch.diag_embed(extent), centre[..., None]], dim=2)
    grid = functional.affine_grid(transform, [*images.shape[:2], height, width], False)
    return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def jitter_colours(images: Tensor, strength: float, part: Part | None = None) -> Tensor:
    """Scale brightness, contrast and saturation by 1 ± ``strength``; turn hue by half as much."""

    def stretch(images: Tensor, about: Tensor | float) -> Tensor:
        factor = _uniform(images, part, 1 - strength, 1 + strength)
        return (about + factor * (images - about)).clamp(0, 1)

    images = stretch(images, 0.0)
    images = stretch(images, _grey(images).mean((2, 3), keepdim=True))
    if images.shape[1] == 1:
        return images
    images = stretch(images, _grey(images))
    # Hue is the angle about the grey axis of the RGB cube.
    angle = _uniform(images, part, -math.pi * strength, math.pi * strength)
    axis = images.mean(1, keepdim=True)
    across = (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)
    return (axis + angle.cos() * (images - axis) + angle.sin() * across).clamp(0, 1)


def cut_out(images: Tensor, share: float, fill: Tensor, part: Part | None = None) -> Tensor:
    """Cover a box of ``share`` of each side, centred on a random pixel, with ``fill``."""

    def covered(side: int) -> Tensor:
        length = round(share * side)
        offsets = _steps(images, side) - _integers(images, part, side) + length // 2
        return (offsets >= 0) & (offsets < length)

    rows, columns = covered(images.shape[2]), covered(images.shape[3])
    return torch.where(rows[:, None, :, None] & columns[:, None, None, :], fill, images)


def rotate_all_ways(images: Tensor) -> Batch:
    """Rot-4: four copies of each square image, labelled by their quarter turns."""
    turned = torch.cat([images.rot90(turns, (2, 3)) for turns in range(ROTATIONS)])
    return Batch(turned, _steps(images, len(turned))[0] // len(images))


def rotate_one_way(images: Tensor) -> Batch:
    """Rot-1: each square image at one random angle, labelled by its quarter turns."""
    labels = _integers(images, None, ROTATIONS)
    turned = images
    for turns in range(1, ROTATIONS):
        turned = torch.where(
            (labels == turns)[..., None, None], images.rot90(turns, (2, 3)), turned
        )
    return Batch(turned, labels[:, 0])


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return _LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue


def _steps(images: Tensor, count: int) -> Tensor:
    return torch.arange(count, device=images.device)[None]


def _integers(images: Tensor, part: Part | None, limit: int) -> Tensor:
    start, stop, total = part or (0, len(images), len(images))
    return torch.randint(limit, (total, 1), device=images.device)[start:stop]


def _uniform(
    images: Tensor, part: Part | None, low: float, high: float, columns: int = 1
) -> Tensor:
    start, stop, total = part or (0, len(images), len(images))
    return images.new_empty(total, columns, 1, 1).uniform_(low, high)[start:stop]
