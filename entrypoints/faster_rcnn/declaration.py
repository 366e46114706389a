"""The faster-rcnn model's declaration."""

from dataclasses import dataclass
from pathlib import Path

from trainshed.contract.settings import MAX_PROCESSES_PER_HOST
from trainshed.contract.values import boolean, number, one_of, whole_number
from trainshed.dispatch.declaration import (
    ChannelUse,
    Export,
    Model,
    Options,
    option,
    options_of,
    result_options_of,
)

from ..shared.common_options import HOROVOD_METRICS, HorovodOptions
from ..shared.metric_names import metric_regexes
from . import original_job

_COUNT = whole_number(1)
_SIDE = whole_number(32, 4096)
LOSSES = ("rpn_class_loss", "rpn_box_loss", "class_loss", "box_loss")
SCORES = ("map", "map_50", "map_75", "map_small", "map_medium", "map_large")


@dataclass(frozen=True)
class DetectorOptions(HorovodOptions):
    schedule: str = option(
        one_of("1x", "cosine"),
        "1x",
        "`1x` divides the rate by 10 after 8 and 10 epochs. `cosine` restarts every 12.",
        shapes_result=True,
    )
    base_learning_rate: float = option(
        number(0), 0.015, "The peak, for a step of 8 images.", shapes_result=True
    )
    warmup_steps: int = option(
        whole_number(0), 500, "The schedule begins after these.", shapes_result=True
    )
    warmup_init_lr_scale: float = option(
        number(0, exclusive=True),
        3.0,
        "Warm-up starts at the peak divided by this.",
        shapes_result=True,
    )
    batch_size_per_device: int = option(whole_number(1, 64), 2, "Images for each rank in a step.")
    num_workers_per_host: int | None = option(
        whole_number(1, MAX_PROCESSES_PER_HOST),
        None,
        "Ranks on each host. By default, one for each GPU.",
    )
    epochs: int = option(_COUNT, 13, "Passes over the training images.")
    max_steps: int | None = option(
        _COUNT, None, "Train for this many steps, whatever `epochs` says."
    )
    schedule_epoch_steps: int | None = option(
        _COUNT,
        None,
        "The steps that `schedule` takes for an epoch. By default, a real epoch's.",
        shapes_result=True,
    )
    fp16: bool = option(boolean, True, "Mixed precision on a GPU. False is `precision=fp32`.")
    use_conv: bool = option(boolean, True, "Two convolutions in the box head, or two dense layers.")
    use_rcnn_bn: bool = option(boolean, False, "Batch norm in the box head, over all the ranks.")
    ls: float = option(
        number(0, 1), 0.0, "Label smoothing in the box classifier.", shapes_result=True
    )
    max_grad_norm: float = option(
        number(0), 0.0, "For the averaged gradient. 0 turns clipping off.", shapes_result=True
    )
    backbone: str | None = option(
        one_of("resnet50", "resnet18", "tiny"),
        None,
        "`resnet50`, `resnet18` or `tiny`. By default that of `weights`, else `resnet50`.",
    )
    pyramid_width: int | None = option(
        whole_number(8, 1024),
        None,
        "By default 256, or 64 for `tiny`. The box head is four times as wide.",
    )
    image_size: int = option(
        _SIDE, 800, "Images are scaled so that their short side has this.", shapes_result=True
    )
    max_image_size: int | None = option(
        _SIDE,
        None,
        "The limit for their long side. By default 1333 for 800, and in proportion.",
        shapes_result=True,
    )
    anchor_size: float = option(
        number(2, 512), 32, "On the finest level. Each next one doubles it."
    )
    proposals: int = option(
        whole_number(1, 20_000),
        2000,
        "For each image, after NMS. Six times as many go into it.",
        shapes_result=True,
    )
    rois_per_image: int = option(
        whole_number(4, 4096), 512, "Proposals that train the box head.", shapes_result=True
    )
    flip_probability: float = option(
        number(0, 1), 0.5, "Of mirroring a training image.", shapes_result=True
    )
    train_annotations: str | None = option(
        str, None, "A file in the channel. By default, found by name."
    )
    validation_annotations: str | None = option(str, None, "Likewise. It may be the same file.")
    train_images: str | None = option(
        str, None, "A folder in the channel. By default, found by name."
    )
    validation_images: str | None = option(str, None, "Likewise.")
    exif_orientation: str = option(
        one_of("auto", "upright", "stored"),
        "auto",
        "Whether the boxes are for the `upright` photo or its `stored` pixels.",
        shapes_result=True,
    )
    log_frequency: int = option(_COUNT, 50, "Steps between lines of the log.")
    validate_frequency: int | None = option(
        _COUNT, None, "Steps between evaluations. By default, an epoch."
    )
    checkpoint_frequency: int | None = option(
        _COUNT, None, "Steps between checkpoints. By default, an epoch."
    )
    seed: int = option(
        whole_number(0, 2**32),
        0,
        "For new weights, the order and the sampling.",
        shapes_result=True,
    )


def _check(given: Options, _world_size: int) -> None:
    options = given.read(DetectorOptions)
    if options.max_image_size and options.max_image_size < options.image_size:
        raise given.refusal("max-image-size", " is less than image_size.")
    original_job.check_precision(given, options.fp16, options.precision)


def _is_export(folder: Path) -> bool:
    return (folder / "saved_model.pb").is_file() and (folder / "categories.json").is_file()


MODEL = Model(
    name="faster-rcnn",
    framework="tensorflow",
    engine="mpi",
    export=Export(_is_export, "tensorflow"),
    telltale_keys=frozenset({"base-learning-rate", "batch-size-per-device"}),
    processes_option="num-workers-per-host",
    result_options=result_options_of(DetectorOptions),
    check=_check,
    channels=(
        ChannelUse("coco", "Images and their COCO annotations, as a folder or coco.tar."),
        ChannelUse(
            "weights", "Keras's ResNet-50 .h5 file, or a Hugging Face ResNet.", required=False
        ),
    ),
    options=(*options_of(DetectorOptions), *original_job.NOT_NEEDED_OPTIONS),
    metrics=metric_regexes("loss", *LOSSES, *HOROVOD_METRICS, *(f"eval_{n}" for n in SCORES)),
)
