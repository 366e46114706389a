"""Trains through SDK v2's local mode: v2.py IMAGE FOLDER HOSTS DISTRIBUTION ENVIRONMENT."""

import json
import sys

from sagemaker.local import LocalSession
from sagemaker.pytorch import PyTorch

image, folder, hosts, distribution, environment = sys.argv[1:]
session = LocalSession(default_bucket="unused")
session.config = {"local": {"local_code": True, "container_root": f"{folder}/root"}}
PyTorch(
    entry_point="main.py",
    source_dir=f"{folder}/code",
    image_uri=image,
    role="arn:aws:iam::123456789012:role/unused",
    instance_type="local",
    instance_count=int(hosts),
    distribution={
        "none": None,
        "torch": {"torch_distributed": {"enabled": True}},
        "mpi": {"mpi": {"enabled": True, "processes_per_host": 1}},
    }[distribution],
    hyperparameters={"word": "two words", "version": "1.10"},
    environment=json.loads(environment),
    output_path=f"file://{folder}/result",
    sagemaker_session=session,
).fit({"training": f"file://{folder}/data"})
