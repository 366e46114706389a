"""Serves in SDK v2's local mode: v2_serving.py IMAGE FOLDER PORT BUCKET."""

import json
import sys
from pathlib import Path

import numpy as np
from sagemaker.local import LocalSession
from sagemaker.local.image import _SageMakerContainer
from sagemaker.pytorch import PyTorchModel

image, folder, port, bucket = sys.argv[1:]
describe_host = _SageMakerContainer._create_docker_host


def on_loopback(*arguments):
    """The SDK would publish the port on every interface."""
    return describe_host(*arguments) | {"ports": [f"127.0.0.1:{port}:8080"]}


def stay_on_loopback(event, arguments):
    """Some of the SDK's look-ups ignore AWS_ENDPOINT_URL."""
    if event == "socket.getaddrinfo" and arguments[0] not in ("localhost", "127.0.0.1"):
        sys.exit(f"The SDK wanted to reach {arguments[0]}.")


sys.addaudithook(stay_on_loopback)
_SageMakerContainer._create_docker_host = on_loopback
session = LocalSession(default_bucket=bucket)
local = {"local_code": True, "container_root": f"{folder}/root", "serving_port": int(port)}
session.config = {"local": local}
model = PyTorchModel(
    model_data=f"file://{folder}/model.tar.gz",
    entry_point="main.py",
    source_dir=f"{folder}/code",
    image_uri=image,
    role="arn:aws:iam::123456789012:role/unused",
    model_server_workers=1,
    env={"AWS_EC2_METADATA_DISABLED": "true"},
    sagemaker_session=session,
)
predictor = model.deploy(1, "local")
try:
    answer = predictor.predict(np.float32([[1, 2], [3, 4]]))
finally:
    predictor.delete_endpoint()
Path(folder, "result", "answer.json").write_text(json.dumps(answer.tolist()))
transformer = model.transformer(
    1, "local", output_path=f"file://{folder}/result", accept="text/csv"
)
transformer.transform(
    f"file://{folder}/data", content_type="text/csv", split_type="Line", logs=False
)
