"""Pages' images, as the small squares that the models look at."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..shared.images import in_eight_bits, open_image


def pack_thumbnail(file: Path, page_number: int, side: int) -> "np.ndarray":
    """Compressed, since paper is mostly white. Of a TIFF file with several pages, the right one."""
    with open_image(file) as opened:
        if opened.format == "TIFF" and opened.n_frames > 1:
            opened.seek(page_number - 1)
        image = _on_white(in_eight_bits(ImageOps.exif_transpose(opened)))
    pixels = image.resize((side, side), Image.Resampling.BILINEAR).tobytes()
    return np.frombuffer(zlib.compress(pixels, 1), np.uint8)


def unpack_thumbnail(packed: "np.ndarray", side: int) -> "np.ndarray":
    return np.frombuffer(zlib.decompress(packed), np.uint8).reshape(side, side, 3).copy()


def _on_white(image: "Image.Image") -> "Image.Image":
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
