"""Trains through SDK v3's local mode: v3.py IMAGE FOLDER HOSTS ROUTE ENVIRONMENT."""

import json
import sys

from sagemaker.train.configs import Compute, InputData, SourceCode
from sagemaker.train.distributed import MPI, Torchrun
from sagemaker.train.model_trainer import Mode, ModelTrainer

image, folder, hosts, route, environment = sys.argv[1:]
hyperparameters = {"word": "two words", "version": "1.10"}
if route.startswith("driver"):
    source = SourceCode(source_dir=f"{folder}/code", entry_script="main.py")
else:
    source = SourceCode(source_dir=f"{folder}/code", command="exec train")
    hyperparameters |= {
        "sagemaker_program": "main.py",
        "sagemaker_submit_directory": "/opt/ml/input/data/code",
        "sagemaker_mpi_enabled": route == "mpi",
    }
ModelTrainer(
    training_image=image,
    training_mode=Mode.LOCAL_CONTAINER,
    local_container_root=f"{folder}/result",
    compute=Compute(instance_type="local_cpu", instance_count=int(hosts)),
    source_code=source,
    distributed={
        "driver-torch": Torchrun(process_count_per_node=1),
        "driver-mpi": MPI(process_count_per_node=1),
    }.get(route),
    hyperparameters=hyperparameters,
    environment=json.loads(environment),
).train([InputData(channel_name="training", data_source=f"{folder}/data")])
