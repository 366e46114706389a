"""Opens an image as RGB, the way up that its annotations have it."""

from pathlib import Path
from typing import Any

from PIL import ExifTags, ImageOps

from trainshed.contract.errors import JobError

from ..shared.images import in_eight_bits, open_image

_ON_ITS_SIDE = (5, 6, 7, 8)


def check_size(path: Path, stated: tuple[int, int] | None, annotations: Path) -> tuple[int, int]:
    """Reads only the header. Returns the width and height that the boxes refer to."""
    with open_image(path) as image:
        width, height = image.size
        if stated in (None, image.size):
            return width, height
        if (
            stated == (height, width)
            and image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE
        ):
            return height, width
    assert stated
    raise JobError(
        f"{path} is {width}x{height}, but {annotations.name} has its boxes for "
        f"{stated[0]}x{stated[1]}."
    )


def read_image(path: Path, size: tuple[int, int]) -> Any:
    with open_image(path) as stored:
        image = stored if stored.size == size else ImageOps.exif_transpose(stored)
        # A palette's transparency converts only by way of RGBA.
        return (image.convert("RGBA") if image.mode == "P" else in_eight_bits(image)).convert("RGB")
