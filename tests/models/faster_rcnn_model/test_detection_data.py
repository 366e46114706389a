"""COCO data as people have it, the schedule, and what is refused. None of this needs TensorFlow."""

import gzip
import json
import shutil
import tarfile
from types import SimpleNamespace

import numpy as np
import pytest
from make_shapes import write_shapes
from PIL import Image, ImageOps

from trainshed.contract.errors import JobError
from trainshed_models.faster_rcnn.data import open_data
from trainshed_models.faster_rcnn.declaration import MODEL, DetectorOptions
from trainshed_models.faster_rcnn.images import read_image
from trainshed_models.faster_rcnn.schedule import learning_rate

TRAIN, VALIDATION = "annotations/instances_train.json", "annotations/instances_val.json"


@pytest.fixture
def coco(tmp_path):
    write_shapes(tmp_path / "coco", train=10, validation=3)
    return tmp_path / "coco"


def read(folder, **sent):
    def once_per_host(name, fill):
        scratch = folder.parent / "scratch" / name
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        fill(scratch)
        return scratch

    options = MODEL.parse_options(sent.items())
    run = SimpleNamespace(
        channels={"coco": folder}, options=options, say=print, once_per_host=once_per_host
    )
    return open_data(run)


def test_spaces_around_a_name_do_not_make_another_category(coco):
    document = json.loads((coco / VALIDATION).read_text())
    names = {each["id"]: each["name"] for each in document["categories"]}
    document["categories"][0]["name"] += " "
    (coco / VALIDATION).write_text(json.dumps(document))
    assert read(coco)[1].categories == names


def pixels_of(example):
    return read_image(example.path, example.orientation)


def digests(folder, **sent):
    return [split.digest() for split in read(folder, **sent)]


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def move(coco, **moves):
    for old, new in moves.values():
        (coco / new).parent.mkdir(parents=True, exist_ok=True)
        (coco / old).rename(coco / new)


def as_tar(coco):
    with tarfile.open(coco.parent / "coco.tar", "w") as tar:
        tar.add(coco, "coco")
    shutil.rmtree(coco)
    move(coco.parent, tar=("coco.tar", "coco/coco.tar"))


def as_roboflow(coco):
    move(
        coco,
        a=("val", "valid"),
        b=(TRAIN, "train/_annotations.coco.json"),
        c=(VALIDATION, "valid/_annotations.coco.json"),
    )


def with_images_elsewhere(coco):
    move(coco, a=("train", "images/train"), b=("val", "images/val"))


def with_other_tasks(coco):
    (coco / "annotations/captions_train.json").write_text("{}")
    (coco / "annotations/._instances_train.json").write_text("junk")


def with_windows_paths_and_text_numbers(coco):
    def change(document):
        for image in document["images"]:
            image |= {"file_name": f"C:\\data\\{image['file_name']}", "width": None}
        for box in document["annotations"]:
            box |= {"image_id": str(box["image_id"]), "bbox": list(map(str, box["bbox"]))}

    edit(coco / TRAIN, change)


def as_gzipped_utf16(coco):
    text = (coco / TRAIN).read_text().replace("\n", "\r\n")
    (coco / f"{TRAIN}.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    (coco / TRAIN).unlink()


@pytest.mark.parametrize(
    "vary",
    [
        as_tar,
        as_roboflow,
        with_images_elsewhere,
        with_other_tasks,
        with_windows_paths_and_text_numbers,
        as_gzipped_utf16,
    ],
)
def test_an_ordinary_variation_gives_the_same_data(coco, vary):
    before = digests(coco)
    vary(coco)
    assert digests(coco) == before
    train, validation = read(coco)
    assert pixels_of(train.examples[0]) != pixels_of(validation.examples[0])


def test_a_lone_file_is_split_and_a_named_one_is_taken(coco):
    assert len(set(digests(coco, validation_annotations="instances_train.json"))) == 1
    (coco / VALIDATION).unlink()
    move(coco, a=(TRAIN, "result.json"), b=("train", "photos/2020"))
    shutil.rmtree(coco / "val")
    train, validation = ({each.path.name for each in split.examples} for split in read(coco))
    assert (len(train), len(validation), train & validation) == (9, 1, set())


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        (
            "annotations",
            {"image_id": 77},
            r"train.json, annotations\[1\] \(id 2\): image_id 77 is not",
        ),
        ("annotations", {"category_id": 3}, r"annotations\[1\] \(id 2\): category_id 3 is not"),
        ("annotations", {"bbox": [1, 2, -3, 4]}, r"bbox is \[1, 2, -3, 4\], but expected"),
        ("annotations", {"bbox": None}, "bbox is None"),
        ("images", {"file_name": "gone.png"}, "lists the image gone.png, which is not in .*train"),
        ("images", {"file_name": "../../../../etc/passwd"}, "lists the image ../.*, which is not"),
        ("images", {"id": 0}, "the id 0 occurs twice"),
        (
            "images",
            {"width": 500},
            r"01.png is \d+x\d+, but instances_train.json has its boxes for 500x",
        ),
        ("categories", {"name": "box"}, "Category 5 is 'square' in .*val.json, but 'box' in"),
    ],
)
def test_a_bad_record_is_named(coco, key, change, cause):
    edit(coco / TRAIN, lambda document: document[key][1].update(change))
    with pytest.raises(JobError, match=cause):
        read(coco)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("val/01.png", b"<html>", "val/01.png is not a readable image: its format is unknown"),
        (TRAIN, b'{"images": [\n{"id": 1,}', "instances_train.json, line 2, column"),
        (TRAIN, b"[]", "is not a JSON object"),
        (TRAIN, b"{}", "has no list of categories"),
        ("annotations/train2.json", b"{}", "Set train_annotations to one"),
    ],
)
def test_a_bad_file_is_named(coco, file, content, cause):
    (coco / file).write_bytes(content)
    with pytest.raises(JobError, match=cause):
        read(coco)


def test_an_image_that_is_cut_short_is_named_when_it_is_read(tmp_path):
    path = tmp_path / "cut.jpg"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(JobError, match=r"cut\.jpg is not a readable image: .*truncated"):
        read_image(path, 1)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "jpg"), ("CMYK", "jpg"), ("RGBA", "png"), ("LA", "png"), ("I;16", "png")],
)
def test_every_colour_mode_gives_its_grey(tmp_path, mode, suffix):
    grey = Image.new("L", (8, 6), 100)
    image = Image.new(mode, grey.size, 100 * 257) if mode == "I;16" else grey.convert(mode)
    image.save(tmp_path / f"a.{suffix}")
    pixels = np.asarray(read_image(tmp_path / f"a.{suffix}", 1))
    assert pixels.shape == (6, 8, 3)
    assert pixels == pytest.approx(100, abs=2)


def write_frames(folder, orientation=1, size=(60, 40), suffix="jpg"):
    folder.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[274] = orientation
    for number in range(3):
        Image.effect_noise(size, 50).save(folder / f"{number}.{suffix}", exif=exif)


def write_boxes(file, box=(1, 1, 9, 9), stated=(), name="{}.jpg"):
    sides = dict(zip(("width", "height"), stated, strict=False))
    images = [{"id": n, "file_name": name.format(n), **sides} for n in range(3)]
    boxes = [{"image_id": n, "category_id": 1, "bbox": box} for n in range(3)]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"categories": [{"id": 1}], "images": images, "annotations": boxes}))


@pytest.mark.parametrize(
    ("file", "folder", "name"),
    [
        ("labels/{}.json", "{}_frames", "{}.jpg"),
        ("{}_coco.json", "{}", "{}.jpg"),
        ("annotations/instances_{}2017.json", "images/{}", "{}.jpg"),
        ("{}.json", "sets/{}/rgb", "rgb/{}.jpg"),
        ("{}/labels.json", "{}/data", "C:/photos/{}.jpg"),
    ],
)
def test_each_split_takes_its_own_folder_where_names_repeat(tmp_path, capsys, file, folder, name):
    root = tmp_path / "coco"
    for other in (folder.format("test"), "images", "backup"):
        write_frames(root / other)
    for split in ("train", "val"):
        write_frames(root / folder.format(split))
        write_boxes(root / file.format(split), name=name)
    found = [{each.path.parent for each in data.examples} for data in read(root)]
    assert found == [{root / folder.format("train")}, {root / folder.format("val")}]
    assert (
        f"3 images in {root}/{folder.format('val').removesuffix('/rgb')},"
        in capsys.readouterr().out
    )


def test_a_tie_between_folders_is_refused_until_an_option_settles_it(tmp_path):
    root = tmp_path / "coco"
    write_boxes(root / "result.json")
    write_frames(root / "left")
    write_frames(root / "right")
    with pytest.raises(JobError, match=r"any of left, right\. Set train_images"):
        read(root)
    assert read(root, train_images="right")[0].examples[0].path.parent == root / "right"


def test_a_split_without_its_folder_does_not_borrow_the_others(tmp_path):
    root = tmp_path / "coco"
    write_frames(root / "train")
    write_boxes(root / "train.json")
    write_boxes(root / "val.json", box=(5, 5, 9, 9))
    with pytest.raises(JobError, match=r"different boxes for .*train/0\.jpg"):
        read(root)
    assert len(read(root, validation_images="train")[1].examples) == 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_read_as_a_viewer_shows_it(tmp_path, orientation, suffix):
    write_frames(tmp_path / "coco", orientation, suffix=suffix)
    write_boxes(tmp_path / "coco/result.json", name="{}." + suffix)
    example = read(tmp_path / "coco")[0].examples[0]
    with example.path.open("rb") as file, Image.open(file) as stored:
        shown = ImageOps.exif_transpose(stored).convert("RGB")
    assert (example.size, pixels_of(example).tobytes()) == (shown.size, shown.tobytes())


@pytest.mark.parametrize(
    ("box", "stated", "option", "is_turned"),
    [
        ((1, 1, 9, 9), (60, 40), "auto", True),
        ((1, 1, 9, 9), (40, 60), "auto", True),
        ((1, 45, 9, 9), (60, 40), "auto", True),
        ((45, 1, 9, 9), (60, 40), "auto", False),
        ((35, 1, 19, 9), (60, 40), "upright", True),
        ((1, 1, 9, 9), (), "stored", False),
    ],
)
def test_boxes_or_the_option_choose_the_stored_pixels_for_both_splits(
    tmp_path, capsys, box, stated, option, is_turned
):
    root = tmp_path / "coco"
    write_frames(root / "train", 6)
    write_boxes(root / "train.json", box, stated)
    write_frames(root / "val", 3)
    write_boxes(root / "val.json")
    sideways, upside_down = (data.examples[0] for data in read(root, exif_orientation=option))
    assert sideways.size == pixels_of(sideways).size == ((40, 60) if is_turned else (60, 40))
    assert upside_down.orientation == (3 if is_turned else 1)
    assert f"{6 * is_turned} of the 6 photos with an EXIF rotation" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("schedule", "step", "share"),
    [("1x", 1, 1 / 4), ("1x", 6, 5 / 8), ("1x", 810, 1), ("1x", 811, 0.1), ("1x", 1011, 0.01),
     ("cosine", 11, 1), ("cosine", 611, 0.5), ("cosine", 1211, 1)],
)  # fmt: skip
def test_the_schedule_counts_from_the_end_of_warm_up(schedule, step, share):
    options = DetectorOptions(schedule=schedule, warmup_steps=10, warmup_init_lr_scale=4)
    assert learning_rate(options, step, 16, 100) == pytest.approx(2 * 0.015 * share)


def test_its_own_option_gives_the_processes(tree):
    sent = {"base_learning_rate": 0.01, "batch_size_per_device": 2, "num_workers_per_host": 3}
    tree.write(sent | {"sagemaker_mpi_num_of_processes_per_host": 8}, channels={"coco": None})
    plan = tree.plan()
    assert (plan.program.name, plan.world_size) == ("faster-rcnn", 3)
