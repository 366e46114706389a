"""served_map.py DATA: starts `serve`, and prints the mAP of its answers for DATA/val."""

import json
import subprocess
import sys
import urllib.request
from base64 import b64encode
from pathlib import Path

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

data = Path(sys.argv[1])
truth = COCO(data / "annotations" / "instances_val.json")
truth.dataset.setdefault("info", {})
for annotation in truth.anns.values():
    annotation.update(iscrowd=0, area=annotation["bbox"][2] * annotation["bbox"][3])
server = subprocess.Popen(
    ["env", "SAGEMAKER_MODEL_SERVER_WORKERS=1", "serve"], stdout=subprocess.PIPE, text=True
)
for line in server.stdout:
    print(line, end="")
    if "Ready on port" in line:
        break
detections = []
for image in truth.imgs.values():
    content = b64encode((data / "val" / image["file_name"]).read_bytes()).decode()
    body = json.dumps({"inputs": content, "parameters": {"threshold": 0}}).encode()
    for found in json.load(urllib.request.urlopen("http://127.0.0.1:8080/invocations", body)):
        left, top, right, bottom = found["box"].values()
        assert found["label"] == truth.cats[found["category_id"]]["name"]
        box = [left, top, right - left, bottom - top]
        detections.append(found | {"image_id": image["id"], "bbox": box})
server.terminate()
evaluator = COCOeval(truth, truth.loadRes(detections), "bbox")
evaluator.evaluate()
evaluator.accumulate()
evaluator.summarize()
print("served map", evaluator.stats[0])
