"""Reading COCO files and masks, and moving their annotations with the pixels."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from archferry import InputError
from archferry.data.annotated import canvas_for, entries_of, hold_out_annotated
from archferry.data.coco import read_coco
from archferry.data.kinds import kinds_of
from archferry.data.masks import IGNORED, read_masks
from archferry.data.scenes import Variation
from archferry.data.stores import Geometry
from archferry.trainers.labelled_data import load_labelled

FILE = "annotations/instances_train2017.json"


def edit(root, change, name=FILE):
    content = json.loads((root / name).read_text())
    change(content)
    (root / name).write_text(json.dumps(content))


def by_name(images):
    names = (images.store.name(index).rpartition("/")[2] for index in images.indices)
    return dict(zip(names, (annotation for _, annotation in entries_of(images)), strict=True))


def masks_of(root, ignore_label=255):
    return read_masks("masks", root, ignore_label)


def test_ordinary_oddities_of_coco_files_are_read(coco_folder, tmp_path):
    def change(content):
        content["annotations"] = [
            {"image_id": 7, "category_id": 40, "bbox": [4, 2, -3, 4]},
            {"image_id": "7", "category_id": 20.0, "bbox": ["5", 6, 7.5, 8], "iscrowd": 1},
            {"image_id": 8, "category_id": 20, "bbox": [9, 9, 0, 5]},
            {"image_id": 8, "category_id": 20, "bbox": []},
        ]
        content["images"][1]["file_name"] = r"C:\labelling\8.png"
        content["images"].append({"id": 11, "file_name": "e\u0301.png"})

    edit(coco_folder(tmp_path), change)
    shutil.copy(tmp_path / "train2017/8.png", tmp_path / "train2017/\u00e9.png")
    data = read_coco("boxes", tmp_path)
    found = by_name(data.train)
    assert data.classes == ("square", "disc")
    assert found["7.png"].xywh.tolist() == [[1, 2, 3, 4], [5, 6, 7.5, 8]]
    assert found["7.png"].labels.tolist() == [1, 0]
    assert found["7.png"].is_crowd.tolist() == [False, True]
    assert [len(found[f"{number}.png"].xywh) for number in (8, 9, 10)] == [0, 0, 0]


@pytest.fixture(scope="module")
def reference(coco_folder, tmp_path_factory):
    root = coco_folder(tmp_path_factory.mktemp("boxes"), train=0, val=1)
    return root, read_coco("boxes", root).fingerprint()


@given(st.sets(st.integers(0, 10**12), min_size=2, max_size=2), st.randoms(use_true_random=False))
def test_ids_and_their_order_change_nothing(reference, ids, random):
    root, fingerprint = reference

    def renumber(content):
        new = dict(zip((c["id"] for c in content["categories"]), ids, strict=True))
        for category in content["categories"]:
            category["id"] = new[category["id"]]
        for found in content["annotations"]:
            found["category_id"] = new[found["category_id"]]
        random.shuffle(content["images"])
        random.shuffle(content["categories"])

    edit(root, renumber, "annotations/instances_val2017.json")
    assert read_coco("boxes", root).fingerprint() == fingerprint


@pytest.mark.parametrize(
    ("images", "annotations"),
    [
        ("{split}", "{split}/_annotations.coco.json"),
        ("images/{split}", "annotations/{split}.json"),
        ("images", "{split}.json"),
        ("{split}/data", "{split}/labels.json"),
        ("unpacked/images/{split}", "unpacked/annotations/instances_{split}.json"),
    ],
)
def test_other_coco_layouts(reference, tmp_path, images, annotations):
    root, _ = reference
    for split in ("train", "val"):
        folder, file = (tmp_path / name.format(split=split) for name in (images, annotations))
        folder.mkdir(parents=True, exist_ok=True)
        file.parent.mkdir(exist_ok=True)
        content = json.loads((root / f"annotations/instances_{split}2017.json").read_text())
        for image in content["images"]:
            old, image["file_name"] = image["file_name"], f"{split}-{image['file_name']}"
            shutil.copy(root / f"{split}2017" / old, folder / image["file_name"])
        file.write_text(json.dumps(content), encoding="utf-8-sig")
    assert kinds_of(str(tmp_path)) == ["detection"]
    assert load_labelled(str(tmp_path), "detection").fingerprint() == reference[1]


def test_roboflows_parent_category_is_no_class(coco_folder, tmp_path):
    def change(content):
        for category in content["categories"]:
            category["supercategory"] = "disc"
        content["categories"].append({"id": 0, "name": "disc", "supercategory": "none"})

    edit(coco_folder(tmp_path), change)
    assert read_coco("boxes", tmp_path).classes == ("square", "disc")


def test_what_is_left_out_or_looks_wrong_is_told(coco_folder, mask_folder, tmp_path, caplog):
    boxes, masks = coco_folder(tmp_path / "a", train=0, default=1), mask_folder(tmp_path / "b")
    edit(boxes, lambda content: content["annotations"][0].update(bbox=[60, 20, 90, 50]))
    shutil.copytree(masks / "train", masks / "val")
    read_coco("boxes", boxes)
    masks_of(masks)
    for words in ("instances_default2017.json: its name", "1 of the 8 boxes", "val: no masks"):
        assert words in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["images"][2].update(file_name="gone.jpg"), "gone.jpg is missing"),
        (lambda c: c["images"][2].update(file_name="gone/7.png"), "found as the same file"),
        (lambda c: c["images"][0].update(width=50), r"7\.png is 96x64 when upright, not 50x64"),
        (lambda c: c["annotations"][3].update(category_id=5), r"annotations\[3\]: category 5"),
        (lambda c: c["annotations"][3].update(image_id=5), "no image has the id 5"),
        (lambda c: c["annotations"][1].update(bbox=[1, 2, 3]), r"\['annotations'\]\[1\]\['bbox'\]"),
        (lambda c: c["images"][1].update(id=7), "image id 7 is used 2 times"),
        (lambda c: c.pop("categories"), r"\['categories'\]: Field required"),
        (lambda c: [a.update(bbox=[0.1, 0.2, 0.5, 0.5]) for a in c["annotations"]], "in pixels"),
        (lambda c: c.update(annotations=[]), "No train image .* has an object"),
    ],
)
def test_bad_coco_files_are_named(coco_folder, tmp_path, change, message):
    edit(coco_folder(tmp_path), change)
    with pytest.raises(InputError, match=message):
        hold_out_annotated(read_coco("boxes", tmp_path), 0.1, 0)


@pytest.mark.parametrize("kept", [(7, 8), (9, 10), (7, 10), (8, 9)])
def test_a_made_validation_split_has_an_object_to_score(coco_folder, tmp_path, kept):
    def change(content):
        content["annotations"] = [a for a in content["annotations"] if a["image_id"] in kept]

    edit(coco_folder(tmp_path), change)
    data = hold_out_annotated(read_coco("boxes", tmp_path), 0.1, 0)
    train, valid = by_name(data.train), by_name(data.valid)
    assert sorted([*train, *valid]) == ["10.png", "7.png", "8.png", "9.png"]
    assert [sum(len(b.xywh) for b in split.values()) for split in (train, valid)] == [2, 2]


def test_other_json_files_and_folder_names_leave_class_folders_as_they_are(tmp_path):
    for name in ("masks", "faces"):
        (tmp_path / name).mkdir()
        Image.new("L", (4, 4)).save(tmp_path / name / "a.png")
    (tmp_path / "annotations.json").write_text('{"annotations": [{"category_id": 1}]}')
    assert kinds_of(str(tmp_path)) == ["classification"]


@pytest.mark.parametrize(
    ("images", "masks", "mode"),
    [
        ("train/images", "train/masks", "P"),
        ("images/training", "annotations/training", "RGB"),
        ("images", "labels", "I;16"),
        ("JPEGImages", "SegmentationClass", "P"),
        ("train_images", "train_masks", "L"),
        ("unpacked/train", "unpacked/trainannot", "L"),
    ],
)
def test_mask_layouts_and_modes_give_the_same_data(mask_folder, tmp_path, images, masks, mode):
    plain, other = mask_folder(tmp_path / "plain"), tmp_path / "other"
    shutil.copytree(plain / "train", other / images)
    (other / masks).mkdir(parents=True)
    for path in (plain / "trainannot").iterdir():
        mask = Image.open(path).convert(mode)
        if mode == "P":
            mask.putpalette([200, 10, 10, 0, 0, 0, 7, 250, 9])
        mask.save(other / masks / path.name)
    assert kinds_of(str(other)) == ["segmentation"]
    assert load_labelled(str(other), "segmentation").fingerprint() == masks_of(plain).fingerprint()


def test_masks_beside_their_images_are_named_by_roboflows_list(mask_folder, tmp_path):
    plain, other = mask_folder(tmp_path / "plain"), tmp_path / "other"
    (plain / "classes.txt").write_text("background\nsquare\ndisc")
    shutil.copytree(plain / "train", other / "train")
    for path in (plain / "trainannot").iterdir():
        shutil.copy(path, other / "train" / f"{path.stem}_mask.png")
    listed = "Pixel Value, Class\n0, background\n1, square\n2, disc"
    (other / "train/_classes.csv").write_text(listed)
    assert masks_of(other).fingerprint() == masks_of(plain).fingerprint()


def test_a_mask_is_turned_upright_like_its_image(mask_folder, tmp_path):
    upright = masks_of(mask_folder(tmp_path)).fingerprint()
    (exif := Image.Exif())[0x0112] = 3
    for path in (tmp_path / "train/0.png", tmp_path / "trainannot/0.png"):
        Image.open(path).rotate(180).save(path.with_stem("with_mask"), exif=exif)
        path.unlink()
    assert masks_of(tmp_path).fingerprint() == upright


def test_the_ignored_label_adds_no_classes(mask_folder, tmp_path):
    Image.new("L", (96, 64), 20).save(mask_folder(tmp_path) / "trainannot/0.png")
    assert masks_of(tmp_path, ignore_label=20).classes == ("0", "1", "2")


def test_classes_are_named_ignored_and_read_from_black_and_white(mask_folder, tmp_path):
    first = mask_folder(tmp_path) / "trainannot/0.png"
    drawn = np.asarray(Image.open(first)).astype(int)
    assert masks_of(tmp_path).classes == ("0", "1", "2")
    (tmp_path / "classes.txt").write_text("ground\r\nsquare\r\ndisc\r\n", encoding="utf-8-sig")
    data = masks_of(tmp_path, ignore_label=0)
    assert data.classes == ("square", "disc")
    assert np.array_equal(by_name(data.train)["0.png"].read(), drawn - 1)
    (tmp_path / "classes.txt").unlink()
    for path in first.parent.iterdir():
        Image.open(path).point(lambda value: 255 * (value > 0)).save(path)
    assert np.array_equal(by_name(masks_of(tmp_path).train)["0.png"].read(), drawn > 0)


@pytest.mark.parametrize("above", ["", "{}_trainvaltest"])
def test_cityscapes_ids_become_its_nineteen_classes(tmp_path, above):
    ids = np.arange(34, dtype=np.uint8)[None]
    for split in ("train", "val", "test"):
        for top, ending in [("leftImg8bit", ""), ("gtFine", "_labelIds"), ("gtFine", "_color")]:
            folder = tmp_path / above.format(top) / top / split / "ulm"
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(ids).save(folder / f"ulm_000001_000019_{top}{ending}.png")
    data = masks_of(tmp_path)
    ((_, mask),) = entries_of(data.valid)
    # The table of cityscapesScripts' labels.py.
    scored = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]
    assert mask.read()[0].tolist() == [scored.index(n) if n in scored else IGNORED for n in ids[0]]
    assert (data.classes[0], data.classes[18], data.test) == ("road", "bicycle", None)


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("train/1.png", None, r"trainannot/1\.png has no image"),
        ("valannot/1.png", None, r"val/1\.png has no mask"),
        ("trainannot/2.png", Image.new("L", (9, 8)), r"2\.png is 9x8, and its image 96x64"),
        ("trainannot/2.png", Image.new("L", (96, 64), 200), r"2\.png has the label 200"),
        ("valannot/3.png", Image.new("L", (96, 64), 3), r"valannot/3\.png has the label 3"),
        ("valannot/3.png", Image.new("RGB", (96, 64), "red"), r"3\.png: it holds colours"),
    ],
)
def test_bad_masks_are_named(mask_folder, tmp_path, name, replacement, message):
    (mask_folder(tmp_path, train=0, val=1) / name).unlink()
    if replacement:
        replacement.save(tmp_path / name)
    with pytest.raises(InputError, match=message):
        masks_of(tmp_path)


def test_the_canvas_holds_every_image_in_whole_strides(mask_folder, tmp_path):
    images = masks_of(mask_folder(tmp_path)).train
    assert canvas_for(images, 200, enlarge=True) == Geometry(3, 160, 224)
    assert canvas_for(images, 200, enlarge=False) == Geometry(3, 64, 96)


@given(st.integers(0, 2**31 - 1))
def test_boxes_masks_and_pixels_move_together(seed):
    labels = np.zeros((50, 70), dtype=np.int32)
    labels[10:40, 15:45] = 1
    view = Variation(64, 64, zoom=2, flip=True).draw((70, 50), Geometry(3, 64, 96), seed)
    moved = view.of_labels(labels)
    pixels = view.of_image(Image.fromarray(100 + 100 * labels.astype(np.uint8)), Image.NEAREST)
    assert np.array_equal(pixels // 100, moved + 1)
    (box,) = view.of_boxes(np.array([[15.0, 10, 30, 30]]))
    rows, columns = np.nonzero(moved == 1)
    if len(rows):
        assert box == pytest.approx(
            [min(columns), min(rows), max(columns) + 1, max(rows) + 1], abs=1
        )
    else:
        assert min(box[2:] - box[:2]) < 1
