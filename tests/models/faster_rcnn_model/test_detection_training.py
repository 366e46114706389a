"""The faster-rcnn model in the image, which alone has TensorFlow and Horovod."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from make_shapes import write_shapes
from PIL import Image
from safetensors.numpy import load_file

from support.coco import FIT, write_subset
from support.containers import Network, docker
from support.logged import scores_without_definition
from support.processes import BIN, Logged
from support.samples import captured_request, sample
from support.sync import on_new_hosts
from support.trees import PROJECT, Tree
from support.weights import largest_difference
from trainshed_models.faster_rcnn.declaration import MODEL

pytestmark = pytest.mark.container

COCO = {"coco": None}
CHECKS = {"checks": Path(__file__).with_name("in_image")}
EXAMPLE = PROJECT / "examples" / "faster-rcnn"
TINY = {
    "trainshed_model": "faster-rcnn",
    "backbone": "tiny",
    "pyramid_width": 8,
    "image_size": 64,
    "proposals": 16,
    "rois_per_image": 8,
    "batch_size_per_device": 1,
    "warmup_steps": 2,
    "max_steps": 3,
    "log_frequency": 1,
}


def in_image(script, *arguments):
    return ["python", f"/opt/ml/input/data/checks/{script}", *arguments]


def weights(tree):
    return load_file(max(tree.checkpoints.iterdir()) / "weights.safetensors")


def column(tree, name):
    return [row[name] for row in tree.history if name in row]


@pytest.fixture(scope="module")
def odd_data(tmp_path_factory):
    """Greyscale, CMYK, an empty image, a crowd, and boxes with no area or beyond the edge."""
    folder = tmp_path_factory.mktemp("odd")
    write_shapes(folder, train=7, validation=5)
    # On plain ground, proposals tie, and rounding alone would decide which are taken.
    for number, file in enumerate(sorted(folder.rglob("*.png"))):
        pixels = np.asarray(Image.open(file).convert("RGB")) // 2
        noise = np.random.default_rng(number).integers(128, size=pixels.shape, dtype=np.uint8)
        Image.fromarray(pixels + noise).save(file)
    for split in ("train", "val"):
        file = folder / "annotations" / f"instances_{split}.json"
        document = json.loads(file.read_text())
        for image, mode in zip(document["images"], ("L", "CMYK"), strict=False):
            picture = Image.open(folder / split / image["file_name"]).convert(mode)
            image["file_name"] += ".jpg"
            picture.save(folder / split / image["file_name"])
        odd = [
            {"bbox": [9, 9, 0, 0]},
            {"bbox": [80, 80, 500, 500]},
            {"bbox": [0, 0, 50, 50], "iscrowd": 1},
        ]
        document["annotations"] = [box for box in document["annotations"] if box["image_id"] != 2]
        document["annotations"] += [{"image_id": 3, "category_id": 2} | box for box in odd]
        file.write_text(json.dumps(document))
    return {"coco": folder}


@pytest.fixture(scope="module")
def keras_weights(tmp_path_factory):
    """The run that compares the backbones, and the file that Keras wrote in it."""
    network = Network(tmp_path_factory.mktemp("keras"))
    tree = Tree(network.folder / "ml").write()
    tree.model.mkdir()
    try:
        command = in_image("backbones.py", "/opt/ml/model")
        return network.start(tree, mounts=CHECKS, command=command).wait(), tree.model
    finally:
        network.remove()


def test_anchors_coding_matching_nms_and_roi_align_give_the_values_worked_out(network, tree):
    container = network.start(tree.write(), mounts=CHECKS, command=in_image("geometry.py"))
    assert container.wait() == 0
    assert container.log.count("passed check_") == 6


def test_the_backbone_equals_keras_and_transformers_own(keras_weights):
    assert keras_weights[0] == 0


def test_the_example_learns_and_its_saved_model_stands_alone(network, tree, tmp_path):
    command = [BIN / "trainshed", "run", EXAMPLE / "job.yaml", "--engine=docker"]
    run = Logged([*command, "--output", tmp_path / "run"], tmp_path / "log")
    assert run.wait() == 0
    assert "the backbone starts from scratch" in run.log
    results = json.loads((tmp_path / "run/output/results.json").read_text())
    assert results["map_50"] > 0.8
    assert (results["samples"], results["world_size"]) == (9, 2)
    assert len(list((tmp_path / "run/output/pictures").glob("*.jpg"))) == 8

    with tarfile.open(tmp_path / "run" / "model.tar.gz") as model:
        model.extractall(tree.write().model, filter="data")
    names = json.loads((tree.model / "categories.json").read_text())
    command = in_image("use_model.py", "/opt/ml/model", "/opt/ml/input/data/coco/val/00.png")
    container = network.start(tree, mounts=CHECKS | {"coco": EXAMPLE / "data"}, command=command)
    assert container.wait() == 0
    found = json.loads(re.search("found (.*)", container.log)[1])
    assert "".join(map(chr, found["category_names"])) == names[str(found["category_ids"][0])]
    left, top, right, bottom = found["boxes"][0]
    truth = json.loads((EXAMPLE / "data/annotations/instances_val.json").read_text())["annotations"]
    assert (
        0,
        found["category_ids"][0],
        pytest.approx([left, top, right - left, bottom - top], abs=6),
    ) in [(box["image_id"], box["category_id"], box["bbox"]) for box in truth]

    command = in_image("served_map.py", "/opt/ml/input/data/coco")
    container = network.start(tree, mounts=CHECKS | {"coco": EXAMPLE / "data"}, command=command)
    assert container.wait() == 0
    assert float(re.search("served map (.*)", container.log)[1]) == pytest.approx(results["map"])


def test_it_fits_a_few_real_images(network, tree, tmp_path):
    write_subset(sample("data/coco"), tmp_path / "few", slice(2, 6))
    sent = FIT | {
        "pyramid_width": 32,
        "image_size": 128,
        "max_steps": 300,
        "schedule_epoch_steps": 23,
    }
    sent |= {"warmup_steps": 30, "base_learning_rate": 0.1, "proposals": 64, "rois_per_image": 32}
    assert (
        network.start(tree.write(sent, channels=COCO), mounts={"coco": tmp_path / "few"}).wait()
        == 0
    )
    assert tree.results["map_50"] >= 0.7


def test_four_ranks_on_two_containers_give_one_processs_weights(network, tree, odd_data):
    sent = TINY | {"use_rcnn_bn": "true", "ls": 0.1, "flip_probability": 0.5}
    one = network.start(
        tree.write(sent | {"batch_size_per_device": 4}, channels=COCO), mounts=odd_data
    )
    assert one.wait() == 0
    assert "7 images in /opt/ml/input/data/coco/train, 1 of them empty" in one.log
    assert "1 are crowds and 1 are thinner than a pixel" in one.log
    trees = network.trees(2, sent | {"num_workers_per_host": 2}, channels=COCO)
    assert network.run(*trees, mounts=odd_data, root=True) == [0, 0]
    assert "All 4 ranks hold equal weights" in network.last[0].log
    assert largest_difference(weights(tree), weights(trees[0])) < 1e-4
    assert column(trees[0], "loss") == pytest.approx(column(tree, "loss"), rel=1e-4)
    assert trees[0].results == pytest.approx(tree.results | {"world_size": 4}, abs=1e-3)
    assert tree.results["samples"] == 5
    assert not scores_without_definition(MODEL, tree.history)
    assert weights(tree)["head/0/norm/mean"].any()
    assert set(column(tree, "traces")) == {1}


def test_docker_stop_resumes_to_exactly_the_unbroken_result(network, tmp_path, odd_data):
    sent = TINY | {"max_steps": 9999, "log_frequency": 7, "use_conv": "false"}
    sent |= {"validate_frequency": 9999, "checkpoint_frequency": 9999}
    trees = network.trees(2, sent, channels=COCO)
    with on_new_hosts(trees):
        containers = network.start_all(trees, mounts=odd_data, root=True)
        containers[0].wait_for("metrics: step=7 ")
        docker("stop", "-t", "120", containers[1].name)
        assert [container.wait() for container in containers] == [143, 143]
    assert (trees[0].model / "saved_model.pb").exists()
    sent["max_steps"] = 9 + int(re.search(r"Stopping at step (\d+)", containers[0].log)[1])
    trees = network.trees(2, sent, channels=COCO)
    with on_new_hosts(trees):
        assert network.run(*trees, mounts=odd_data, root=True) == [0, 0]
    assert "Resuming from" in network.last[0].log

    unbroken = Tree(tmp_path / "unbroken").write(sent | {"num_workers_per_host": 2}, channels=COCO)
    assert network.start(unbroken, mounts=odd_data).wait() == 0
    assert largest_difference(weights(trees[0]), weights(unbroken)) == 0
    assert column(trees[0], "loss") == column(unbroken, "loss")


def test_other_ranks_go_on_to_the_same_weights_but_other_images_do_not(network, tree, odd_data):
    sent = TINY | {"max_steps": 4, "checkpoint_frequency": 2, "use_conv": "false"}
    first = sent | {"batch_size_per_device": 3}
    assert network.run(tree.write(first, channels=COCO), mounts=odd_data) == [0]
    # Two ranks share a step of three images, so one of them has a row to fill.
    moved = shutil.copytree(odd_data["coco"], network.folder / "moved", copy_function=shutil.copy)
    resumed = Tree(network.folder / "resumed")
    resumed.write(first | {"num_workers_per_host": 2}, channels=COCO)
    shutil.copytree(tree.checkpoints / "000001-step-2", resumed.checkpoints / "000001-step-2")
    assert network.run(resumed, mounts={"coco": moved}) == [0]
    assert "The batch size stays the checkpoint's 3 in all" in network.last[0].log
    assert largest_difference(weights(tree), weights(resumed)) < 1e-4
    assert column(resumed, "loss") == pytest.approx(column(tree, "loss"), rel=1e-4)

    image = max(moved.glob("train/*.png"))
    Image.open(image).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(image)
    assert network.run(tree.write(first | {"ls": 0.1}, channels=COCO), mounts={"coco": moved}) == [
        255
    ]
    assert "other training data; its ls is 0.0, and this job's is 0.1" in tree.headline


def test_the_captured_request_runs_on_a_tar_and_keras_weights(
    network, tree, keras_weights, odd_data
):
    request = captured_request("frcnn")
    sent = json.loads(request.read_text())["HyperParameters"] | {"trainshed_model": "faster-rcnn"}
    sent |= {name: TINY[name] for name in ("pyramid_width", "image_size", "proposals", "max_steps")}
    tree.write(sent | {"num_workers_per_host": 2}, channels={"coco": None, "weights": None})
    with tarfile.open(tree.data / "coco" / "coco.tar", "w") as tar:
        tar.add(odd_data["coco"], "coco")
    container = network.start(tree, mounts={"weights": keras_weights[1]})
    assert container.wait() == 0
    assert "The backbone starts from /opt/ml/input/data/weights/resnet50_weights" in container.log
    for name in ("configuration", "s3_path", "instance_name", "instance_type", "instance_count"):
        assert f"Hyperparameter {name!r} is not needed" in container.log
    assert (tree.results["samples"], tree.results["world_size"]) == (5, 2)
    assert weights(tree)["head/0/kernel"].shape == (3, 3, 8, 32)


def test_half_precision_and_label_smoothing_change_the_losses(network, tmp_path, odd_data):
    plain, changed = (
        Tree(tmp_path / name).write(
            TINY | {"use_conv": "false", "max_steps": 8} | sent, channels=COCO
        )
        for name, sent in (("plain", {}), ("changed", {"precision": "fp16", "ls": 0.9}))
    )
    assert [c.wait() for c in [network.start(t, mounts=odd_data) for t in (plain, changed)]] == [
        0,
        0,
    ]
    first, other = (tree.history[0]["rpn_class_loss"] for tree in (plain, changed))
    assert first != other == pytest.approx(first, rel=0.01)
    # With nine tenths of the target spread evenly over four classes, it cannot fall below this.
    assert column(plain, "class_loss")[-1] < 1.37 < min(column(changed, "class_loss"))
    assert column(changed, "grad_norm")[-1] > 0
