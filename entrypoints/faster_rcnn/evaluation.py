"""Scores detections with COCO's own evaluator, and draws them on their images."""

import contextlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import ImageColor, ImageDraw, ImageFont
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from .data import Data, Example
from .declaration import SCORES
from .images import read_image

Detections = Mapping[str, Any]

_LEAST_SCORE = 0.5
_GOLDEN_ANGLE = 137


def score(data: Data, found: Mapping[int, Detections]) -> dict[str, float]:
    """`found` is by the example's place. This prints the evaluator's usual summary."""
    truth, detections = [], []
    for image, example in enumerate(data.examples):
        objects = _rows(example.boxes, example.categories, example.is_crowd, example.areas)
        for box, category, is_crowd, area in objects:
            record = {"image_id": image, "category_id": category, "bbox": box}
            truth.append(record | {"iscrowd": is_crowd, "area": area})
        own = _rows(found[image]["boxes"], found[image]["category_ids"], found[image]["scores"])
        for (left, top, right, bottom), category, confidence in own:
            box = [left, top, right - left, bottom - top]
            record = {"image_id": image, "category_id": category, "bbox": box}
            detections.append(record | {"score": confidence, "area": box[2] * box[3]})
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(_indexed(data, truth), _indexed(data, detections), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
    evaluator.summarize()
    figures = zip(SCORES, evaluator.stats.tolist(), strict=False)
    return {name: value for name, value in figures if value >= 0}  # It is -1 with no such object.


def draw(example: Example, found: Detections, path: Path) -> None:
    image = read_image(example.path, example.orientation)
    pen, unit = ImageDraw.Draw(image), max(1, max(image.size) // 320)
    font = ImageFont.load_default(max(10, 6 * unit))
    columns = (found[key] for key in ("boxes", "scores", "category_ids", "category_names"))
    for box, score, category, name in reversed(list(zip(*columns, strict=True))):
        if score >= _LEAST_SCORE:
            colour = ImageColor.getrgb(f"hsv({int(category) * _GOLDEN_ANGLE % 360}, 70%, 100%)")
            label, corner = f"{name.decode()} {score:.2f}", (box[0] + unit, box[1])
            pen.rectangle(box.tolist(), outline=colour, width=unit)
            pen.rectangle(pen.textbbox(corner, label, font), fill=colour)
            pen.text(corner, label, "black", font)
    path.parent.mkdir(exist_ok=True)
    image.save(path, quality=90)


def _rows(*columns: Any) -> Any:
    return zip(*(column.tolist() for column in columns), strict=True)


def _indexed(data: Data, records: list[dict[str, Any]]) -> Any:
    """Not by loadRes, which fails on an empty list."""
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(data.examples))],
        "categories": [{"id": key} for key in data.categories],
        # The evaluator takes a match with id 0 for no match.
        "annotations": [record | {"id": key} for key, record in enumerate(records, 1)],
    }
    coco.createIndex()
    return coco
