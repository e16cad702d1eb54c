import bz2
import gzip
import pickle
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.io import savemat

from archferry import InputError
from archferry.data.arrays import from_arrays
from archferry.data.load import load_images
from archferry.data.splits import draw, hold_out
from archferry.data.stores import Geometry

CLASSES = ["big dog", "café", "train"]


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)


def write_classes(root, images, labels, classes=CLASSES):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        save(root / classes[label] / f"{index}.png", image)
    return root


def pixels(images):
    return images.read(images.store.geometry)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_messy_folder_gives_what_a_clean_one_gives(tmp_path, stripes, channels):
    images, labels = stripes(18, channels=channels)
    images = images.squeeze()
    write_classes(tmp_path / "clean" / "train", images, labels)
    write_classes(tmp_path / "clean" / "val", images[:3], labels[:3])
    messy = tmp_path / "messy" / "wrapper"
    names = [unicodedata.normalize("NFD", name) for name in CLASSES]
    write_classes(messy / "Validation", images[:3], labels[:3], names)
    turned = Image.Exif()
    turned[274] = 6
    for index, (array, label) in enumerate(zip(images, labels, strict=True)):
        image, stem = Image.fromarray(array), messy / "TRAIN" / names[label] / f"é {99 - index}"
        rgb = np.array(image.convert("RGB")).reshape(-1, 3)
        colours, entries = np.unique(rgb, axis=0, return_inverse=True)
        palette = Image.fromarray(entries.reshape(8, 8).astype(np.uint8))
        palette.putpalette(colours.tobytes())
        deep = Image.fromarray(array.astype(np.uint16) * 257) if channels == 1 else image
        variant, suffix, options = [
            (image.convert("RGBA"), ".PNG", {}),
            (image.convert("CMYK"), ".tif", {}),
            (palette, ".png", {}),
            (deep, ".png", {}),
            (image.rotate(90), ".png", {"exif": turned}),
            (image, ".BMP", {}),
        ][index % 6]
        save(stem.with_suffix(suffix), variant, **options)
    for clutter in ("__MACOSX/a/._1.png", ".DS_Store", "TRAIN/.ipynb_checkpoints/1.png", "a.txt"):
        for path in (messy / clutter, messy / "TRAIN" / "train" / clutter):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("not an image")
    clean, found = load_images(tmp_path / "clean"), load_images(tmp_path / "messy")
    assert (found.classes, found.geometry) == (tuple(CLASSES), Geometry(channels, 8, 8))
    assert found.fingerprint() == clean.fingerprint()
    assert np.array_equal(pixels(found.train), pixels(clean.train))


def test_labels_follow_their_images_and_a_class_may_be_called_train(tmp_path, stripes):
    images, labels = stripes(12)
    data = load_images(write_classes(tmp_path, images, labels))
    truth = {image.tobytes(): label for image, label in zip(images, labels, strict=True)}
    assert [truth[image.tobytes()] for image in pixels(data.train)] == data.train.labels.tolist()


@pytest.mark.parametrize(
    ("train", "test", "other"),
    [
        ("train_set", "test_set", None),
        ("Training Data", "TestSet", None),
        ("train", "test_images", "previews"),
        ("train/train", "test/test", None),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred/seg_pred"),
    ],
)
def test_split_folders_as_archives_name_them(tmp_path, stripes, train, test, other):
    write_classes(tmp_path / train, *stripes(9))
    write_classes(tmp_path / test, *stripes(6, seed=1))
    if other:
        save(tmp_path / other / "0.png", stripes(1)[0][0])
    data = load_images(tmp_path)
    assert (list(data.classes), len(data.train), len(data.test)) == (CLASSES, 9, 6)


@pytest.mark.parametrize("inside", ["", "/day"])
@pytest.mark.parametrize(
    "classes", [["bullet_train", "car", "test_tube"], ["freight train", "toy train"]]
)
def test_classes_may_have_a_splits_word_in_their_names(tmp_path, stripes, classes, inside):
    write_classes(tmp_path, *stripes(12, classes=len(classes)), [c + inside for c in classes])
    data = load_images(tmp_path)
    assert (list(data.classes), len(data.train)) == (classes, 12)


def test_results_inside_the_images_are_no_class(tmp_path, stripes):
    images, labels = stripes(12)
    before = load_images(write_classes(tmp_path, images, labels)).fingerprint()
    for folder, names in (
        ("runs/a", ["run.json", "config.yaml"]),
        ("runs/model", ["model.json", "model.onnx"]),
        ("train/found", ["run.json", "config.yaml"]),
    ):
        save(tmp_path / folder / "curves.png", images[0])
        for name in names:
            (tmp_path / folder / name).touch()
    assert load_images(tmp_path).fingerprint() == before


def test_mixed_sizes_are_cropped_to_a_square_and_transparency_shows_white(tmp_path):
    for index, size in enumerate([(10, 30), (40, 12), (900, 600)]):
        save(tmp_path / f"{index}.png", Image.new("RGBA", size))
    data = load_images(tmp_path)
    assert data.train.labels is None
    assert np.array_equal(pixels(data.train), np.full((3, 12, 12, 1), 255))


def test_a_class_missing_from_one_split_shifts_no_label(tmp_path, stripes):
    write_classes(tmp_path / "train", *stripes(6))
    write_classes(tmp_path / "test", stripes(2)[0], [2, 2])
    (tmp_path / "test" / "big dog").mkdir()
    assert load_images(tmp_path).test.labels.tolist() == [2, 2]


@pytest.mark.parametrize("place", ["train/owl", "test/owl/1.png"])
def test_a_class_without_training_images_is_named(tmp_path, stripes, place):
    write_classes(tmp_path / "train", *stripes(6))
    save(tmp_path / place, stripes(1)[0][0]) if "png" in place else (tmp_path / place).mkdir()
    with pytest.raises(InputError, match="no training images of class 'owl'"):
        load_images(tmp_path)


def test_all_unusable_files_are_named_and_a_huge_one_is_not_decoded(tmp_path, stripes):
    folder = write_classes(tmp_path, *stripes(6, side=32)) / "train"
    good = (folder / "2.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + good[24:29]
    (folder / "huge.png").write_bytes(
        good[:12] + header + struct.pack(">I", zlib.crc32(header)) + good[33:]
    )
    (folder / "cut.png").write_bytes(good[:200])
    (folder / "empty.jpg").touch()
    with pytest.raises(InputError, match=r"(?s)3 image.*cut.png.*empty.jpg.*huge.png.*80,000,000"):
        load_images(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda images: images / 255,
        lambda images: images.astype(np.int64),
        lambda images: images.astype(np.uint16) * 257,
        lambda images: images.transpose(0, 3, 1, 2),
    ],
)
def test_arrays_in_other_forms_give_the_same_pixels(npz, stripes, change):
    images = stripes()[0]
    assert np.array_equal(pixels(load_images(npz("a", {"images": change(images)})).train), images)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": None}, "no `images`"),
        ({"images": np.zeros((60, 64))}, "images of shape"),
        ({"images": np.full((60, 8, 8), -1.0)}, "without normalising"),
        ({"images": np.full((60, 8, 8), np.nan)}, "pixel values from nan"),
        ({"labels": np.zeros(59)}, "one class per image"),
        ({"labels": np.full(60, 0.5)}, "whole numbers"),
        ({"classes": ["a", "b"]}, "must index a name"),
        ({"classes": ["a", "b", "c", "d"]}, "no training images of class 'd'"),
        ({"labels": np.array([object()] * 60)}, "Cannot read"),
    ],
)
def test_wrong_arrays_are_explained(npz, arrays, message):
    with pytest.raises(InputError, match=message):
        load_images(npz("wrong", arrays))


def write_mnist(root, images, labels):
    (raw := root / "MNIST" / "raw").mkdir(parents=True)
    for name, array in (("images-idx3", images[..., 0]), ("labels-idx1", labels.astype(np.uint8))):
        content = (
            struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        )
        (raw / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(content))
        (raw / f"t10k-{name}-ubyte").write_bytes(content)


def write_usps(root, images, labels):
    lines = [
        f"{label + 1} " + " ".join(f"{i + 1}:{x / 127.5 - 1:.6f}" for i, x in enumerate(image.flat))
        for image, label in zip(images, labels, strict=True)
    ]
    for name in ("usps.bz2", "usps.t.bz2"):
        (root / name).write_bytes(bz2.compress("\n".join(lines).encode()))


def write_svhn(root, images, labels):
    content = {"X": images.transpose(1, 2, 3, 0), "y": np.where(labels, labels, 10)[:, None]}
    for split in ("train", "test"):
        savemat(root / f"{split}_32x32.mat", content)


def write_pickles(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(pickle.dumps(content, protocol=2))


def write_cifar10(root, images, labels):
    rows = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
    files = {
        f"data_batch_{part + 1}": {"data": rows[where], "labels": labels[where].tolist()}
        for part, where in enumerate(np.split(np.arange(len(rows)), 5))
    }
    files["test_batch"] = {"data": rows, "labels": labels.tolist()}
    files["batches.meta"] = {"label_names": ["0", "1", "2"]}
    write_pickles(root / "cifar-10-batches-py", files)


def write_cifar100(root, images, labels):
    rows = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
    batch = {"data": rows, "fine_labels": labels.tolist()}
    files = {"train": batch, "test": batch}
    files["meta"] = {"fine_label_names": ["0", "1", "2"]}
    write_pickles(root / "cifar-100-python", files)


@pytest.mark.parametrize(
    ("write", "side", "channels"),
    [
        (write_mnist, 28, 1),
        (write_usps, 16, 1),
        (write_svhn, 32, 3),
        (write_cifar10, 32, 3),
        (write_cifar100, 32, 3),
    ],
)
def test_torchvision_layouts(tmp_path, stripes, write, side, channels):
    images, labels = stripes(10, side, channels)
    write(tmp_path, images, labels)
    data = load_images(tmp_path)
    assert data.classes == ("0", "1", "2")
    for split in (data.train, data.test):
        assert np.array_equal(pixels(split), images)
        assert np.array_equal(split.labels, labels)


def test_a_folder_of_several_sets_needs_a_choice(tmp_path, stripes):
    write_svhn(tmp_path, *stripes(10, 32))
    write_mnist(tmp_path, *stripes(10, 28, 1))
    with pytest.raises(InputError, match=r"mnist:.* or svhn:"):
        load_images(tmp_path)
    assert load_images(f"svhn:{tmp_path}").geometry == Geometry(3, 32, 32)


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    write_pickles(tmp_path / "cifar-100-python", {"train": MakesAFile()})
    with pytest.raises(InputError, match="not plain data"):
        load_images(tmp_path)
    assert not (tmp_path / "made").exists()


def test_mnist_m_is_the_difference_of_digit_and_photograph(npz, stripes, tmp_path):
    save(tmp_path / "photos" / "plain.png", Image.new("RGB", (20, 30), (200, 10, 90)))
    blended = load_images(f"mnist-m:{npz('digits', channels=1)}+{tmp_path / 'photos'}")
    images, labels = stripes(channels=1)
    assert np.array_equal(pixels(blended.train), abs(images - np.array([200, 10, 90])))
    assert np.array_equal(blended.train.labels, labels)


def test_built_in_domains_hold_out_the_same_digits():
    plain, blended = load_images("digits"), load_images("digits-m")
    assert sum(len(split) for _, split in plain.splits()) == 1797
    assert np.array_equal(plain.test.labels, blended.test.labels)
    assert hold_out(plain, 0.1, 0.1) is plain


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.floats(0, 1), st.integers(0, 99))
def test_a_stratified_draw_is_a_partition_in_proportion(sizes, share, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    images = from_arrays("test", np.zeros((len(labels), 2, 2), np.uint8), labels)
    count = round(share * len(labels))
    drawn, rest = draw(images, count, seed, stratified=True)
    assert len(drawn) == count
    assert sorted([*drawn.indices, *rest.indices]) == list(range(len(labels)))
    counts = np.bincount(drawn.labels, minlength=len(sizes))
    # Some one share, rounded for each class, explains every count.
    assert ((counts - 0.5) / sizes).max() <= ((counts + 0.5) / sizes).min()
