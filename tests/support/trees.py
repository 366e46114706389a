"""An /opt/ml tree for one host."""

import json
import textwrap
from pathlib import Path

from trainshed.contract.job import read_job
from trainshed.contract.layout import Layout
from trainshed.contract.machine import Machine
from trainshed.dispatch.plan import make_plan

PROJECT = Path(__file__).parents[2]


class Tree(Layout):
    def write(
        self,
        hyperparameters=None,
        host="algo-1",
        hosts=None,
        channels=None,
        script=None,
        **resource,
    ):
        """`channels` maps a name to its folder, or to None for an empty one."""
        self.config.mkdir(parents=True, exist_ok=True)
        self.data.mkdir(exist_ok=True)
        hyperparameters = {key: str(value) for key, value in (hyperparameters or {}).items()}
        if script is not None:
            self.code.mkdir(exist_ok=True)
            (self.code / "main.py").write_text(textwrap.dedent(script))
            hyperparameters["sagemaker_program"] = '"main.py"'
        for name, folder in (channels or {}).items():
            if folder is None:
                (self.data / name).mkdir(exist_ok=True)
            else:
                (self.data / name).unlink(missing_ok=True)
                (self.data / name).symlink_to(folder)
        modes = {name: {"TrainingInputMode": "File"} for name in channels or {}}
        resource = {"current_host": host, "hosts": hosts or [host]} | resource
        self.hyperparameters.write_text(json.dumps(hyperparameters))
        self.input_data_config.write_text(json.dumps(modes))
        self.resource_config.write_text(json.dumps(resource))
        return self

    def start_with(self, name, text):
        """Makes that file the entry point. main.py, if there is one, is for it to start."""
        self.code.mkdir(exist_ok=True)
        (self.code / name).write_text(textwrap.dedent(text))
        sent = json.loads(self.hyperparameters.read_text()) | {"sagemaker_program": name}
        self.hyperparameters.write_text(json.dumps(sent))
        return self

    def plan(self, environment=None, cpus=8, gpus=0, interfaces=("lo", "eth0"), **machine):
        job = read_job(self, environment or {})
        return make_plan(job, Machine(cpus, gpus, interfaces, "/env/bin/python", **machine))

    @property
    def reason(self):
        return self.failure.read_text()

    @property
    def headline(self):
        return self.reason.splitlines()[0]

    @property
    def job_record(self):
        (file,) = self.record("any").parent.glob("*.json")
        return json.loads(file.read_text())

    @property
    def results(self):
        return json.loads((self.output_data / "results.json").read_text())

    @property
    def history(self):
        lines = (self.output_data / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]
