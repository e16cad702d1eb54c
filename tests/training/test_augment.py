import numpy as np
import pytest
import torch

from archferry.data import augment
from archferry.data.arrays import from_arrays
from archferry.data.batches import Batches


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_every_shift_and_mirror_occurs_and_nothing_else():
    image = torch.rand(2, 8, 16)
    padded = torch.nn.functional.pad(image, (2, 2, 1, 1))
    crops = [padded[:, top : top + 8, left : left + 16] for top in range(3) for left in range(5)]
    expected = torch.stack(crops + [crop.flip(2) for crop in crops])
    found = augment.shift_and_flip(image.expand(600, -1, -1, -1), shift=0.125, flip=True)
    assert torch.equal(found.unique(dim=0), expected.unique(dim=0))


def test_cutout_covers_one_box_that_the_border_may_clip():
    covered = augment.cut_out(torch.ones(300, 1, 32, 32), 0.5, torch.zeros(1, 1, 1))[:, 0] == 0
    heights, widths = covered.any(2).sum(1), covered.any(1).sum(1)
    assert torch.equal(covered.sum((1, 2)), heights * widths)
    assert set(heights.tolist()) == set(range(8, 17))


@pytest.mark.parametrize(
    ("rotate", "count"), [(augment.rotate_one_way, 40), (augment.rotate_all_ways, 160)]
)
def test_a_rotation_label_undoes_its_rotation(rotate, count):
    images = torch.rand(40, 3, 5, 5)
    turned, labels = rotate(images)
    assert (len(turned), set(labels.tolist())) == (count, {0, 1, 2, 3})
    for index, (image, label) in enumerate(zip(turned, labels.tolist(), strict=True)):
        assert np.array_equal(np.rot90(image.numpy(), -label, (1, 2)), images[index % 40])


def test_resized_crops_cover_8_to_100_percent():
    ramp = torch.linspace(0, 1, 64)
    image = torch.stack([ramp.expand(64, 64), ramp.expand(64, 64).T])
    crops = augment.resized_crop(image.expand(500, -1, -1, -1), 64, 64)
    areas = (crops.amax((2, 3)) - crops.amin((2, 3))).prod(1)
    assert [areas.min().item(), areas.max().item()] == pytest.approx([0.08, 1], abs=0.04)


def test_jitter_keeps_grey_grey_and_within_its_strength():
    jittered = augment.jitter_colours(torch.full((500, 3, 2, 2), 0.5), 0.4)
    assert jittered.std((1, 2, 3)).max() < 1e-5
    assert [jittered.min().item(), jittered.max().item()] == pytest.approx([0.3, 0.7], abs=0.01)


@pytest.mark.parametrize("resident_gb", [0, 1])
def test_batches_cycle_evenly_and_keep_images_with_their_labels(resident_gb):
    pixels = np.arange(10, dtype=np.uint8).reshape(10, 1, 1, 1).repeat(2, 1)
    images = from_arrays("test", pixels, np.arange(10))
    held = Batches(images, images.store.geometry, torch.device("cpu"), resident_gb)
    batches = list(held.shuffled(batch_size=4, steps=5))
    assert torch.cat([batch.labels for batch in batches]).bincount().tolist() == [2] * 10
    for batch in batches:
        torch.testing.assert_close(batch.images[:, 0, 0, 0], batch.labels / 255)
