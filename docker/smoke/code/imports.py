"""The job that ends a build: `train` must start it under MPI, and the frameworks must load."""

import importlib
import os
import subprocess
from pathlib import Path

from trainshed.dispatch.catalog import built_in_models

MODULES = {"torch": "torch, fairseq, horovod.torch", "tensorflow": "tensorflow, horovod.tensorflow"}

# Without MPI's variables, so that these processes are not taken for this rank.
environment = {
    name: value for name, value in os.environ.items() if not name.startswith(("OMPI", "PMIX"))
}
for link in sorted(Path("/opt/trainshed/dispatcher/frameworks").iterdir()):
    check = f"import {MODULES[link.name]}; print('{link.name}', {link.name}.__version__)"
    subprocess.run([link.resolve() / "bin" / "python", "-c", check], check=True, env=environment)
print("MPI has", importlib.import_module("mpi4py.MPI").COMM_WORLD.size, "rank")
print("Built-in models:", ", ".join(model.name for model in built_in_models().values()))
# Without a model, the job would end with a warning.
Path(os.environ["SM_MODEL_DIR"], "checked").touch()
print("The image has passed its check.")
