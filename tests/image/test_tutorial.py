"""docs/tutorial.md's commands, in one shell, print what the page shows. moto stands in for AWS."""

import json
import os
import re
import subprocess

import pytest
from tutorial import stand_in_for_the_clone, steps

from support.containers import IMAGE
from support.processes import BIN, PATIENCE

END = "-- end of a step --"


@pytest.mark.container
def test_the_tutorial(moto, tmp_path):
    repository, _, tag = IMAGE.partition(":")
    manifest = {"mediaType": "application/vnd.oci.image.manifest.v1+json", "layers": []}
    ecr = moto.client("ecr")
    ecr.create_repository(repositoryName=repository)
    ecr.put_image(repositoryName=repository, imageTag=tag, imageManifest=json.dumps(manifest))
    stand_in_for_the_clone(tmp_path)
    script = ""
    for step in steps():
        script += f"{step.commands}echo; echo '{END}'\n"
        if "trainshed init" in step.commands:
            script += f"echo 'image: {IMAGE}' >>job.yaml\n"
    variables = {"PATH": f"{BIN}:{os.environ['PATH']}", "AWS_ENDPOINT_URL": moto.url}
    shell = subprocess.run(
        ["bash", "-c", script],
        cwd=tmp_path,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=3 * PATIENCE,
    )

    for step, output in zip(steps(), shell.stdout.split(END)[:-1], strict=True):
        lines = iter(output.splitlines())
        for shown in step.shown.splitlines():
            pattern = ".*".join(map(re.escape, shown.split("...")))
            assert any(re.fullmatch(pattern, line) for line in lines), f"{shown}\n{output}"
    name = re.search(r"^reviews-\S+$", shell.stdout, re.M)[0]
    job = moto.client("sagemaker").describe_training_job(TrainingJobName=name)
    assert (job["ResourceConfig"]["InstanceCount"], job["EnableManagedSpotTraining"]) == (2, True)
