"""COCO data as people have it, the schedule, and what is refused. None of this needs TensorFlow."""

import gzip
import json
import shutil
import tarfile
from types import SimpleNamespace

import numpy as np
import pytest
from make_shapes import write_shapes
from PIL import Image

from trainshed.contract.errors import JobError
from trainshed_models.faster_rcnn.data import open_data
from trainshed_models.faster_rcnn.declaration import MODEL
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
    assert read_image(*train.examples[0][:2]) != read_image(*validation.examples[0][:2])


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
        read_image(path, (64, 64))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "jpg"), ("CMYK", "jpg"), ("RGBA", "png"), ("LA", "png"), ("I;16", "png")],
)
def test_every_colour_mode_gives_its_grey(tmp_path, mode, suffix):
    grey = Image.new("L", (8, 6), 100)
    image = Image.new(mode, grey.size, 100 * 257) if mode == "I;16" else grey.convert(mode)
    image.save(tmp_path / f"a.{suffix}")
    pixels = np.asarray(read_image(tmp_path / f"a.{suffix}", (8, 6)))
    assert pixels.shape == (6, 8, 3)
    assert pixels == pytest.approx(100, abs=2)


def test_a_photo_on_its_side_is_turned_as_its_boxes_are(coco):
    upright = Image.open(coco / "train/00.png").convert("RGB")
    exif = Image.Exif()
    exif[274] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(coco / "train/00.png", exif=exif)
    example = read(coco)[0].examples[0]
    assert read_image(example.path, example.size).tobytes() == upright.tobytes()


@pytest.mark.parametrize(
    ("schedule", "step", "share"),
    [("1x", 1, 1 / 4), ("1x", 6, 5 / 8), ("1x", 810, 1), ("1x", 811, 0.1), ("1x", 1011, 0.01),
     ("cosine", 11, 1), ("cosine", 611, 0.5), ("cosine", 1211, 1)],
)  # fmt: skip
def test_the_schedule_counts_from_the_end_of_warm_up(schedule, step, share):
    sent = {"schedule": schedule, "warmup_steps": "10", "warmup_init_lr_scale": "4"}
    own = MODEL.parse_options(sent.items()).own
    assert learning_rate(own, step, 16, 100) == pytest.approx(2 * 0.015 * share)


def test_its_own_option_gives_the_processes(tree):
    sent = {"base_learning_rate": 0.01, "batch_size_per_device": 2, "num_workers_per_host": 3}
    tree.write(sent | {"sagemaker_mpi_num_of_processes_per_host": 8}, channels={"coco": None})
    plan = tree.plan()
    assert (plan.program.name, plan.world_size) == ("faster-rcnn", 3)
