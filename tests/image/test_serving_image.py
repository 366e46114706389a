"""`docker run IMAGE serve`, and the commands that start it."""

import json
import subprocess
import textwrap

import pytest

from support.containers import IMAGE, docker
from support.processes import BIN, PATIENCE

pytestmark = pytest.mark.container

HANDLER = """
    import os, sys
    def model_fn(model_dir):
        return {"is_writable": os.access(model_dir, os.W_OK), "parent": os.getppid()}
    def transform_fn(model, body, content_type, accept):
        return {**model, "body": body, "python": sys.prefix}
"""


def test_predict_answers_from_the_image_that_a_run_used(run, tmp_path):
    handler = textwrap.dedent(HANDLER)
    script = f"""
        import os
        os.mkdir("/opt/ml/model/code")
        open("/opt/ml/model/code/inference.py", "w").write({handler!r})
    """
    assert run(script, "--engine", "docker").wait() == 0
    command = [BIN / "trainshed", "predict", tmp_path / "run", "[1]"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "is_writable": False,
        "parent": 1,
        "body": "[1]",
        "python": "/opt/trainshed/frameworks",
    }


def test_the_container_says_that_it_takes_a_port_and_stops_cleanly(network, tree):
    (tree.model / "code").mkdir(parents=True)
    (tree.model / "code" / "inference.py").write_text(textwrap.dedent(HANDLER))
    options = ["--env=SAGEMAKER_BIND_TO_PORT=9123"]
    container = network.start(tree, command=["serve"], options=options)
    container.wait_for("Ready on port 9123.")
    labels = json.loads(docker("inspect", "--format={{json .Config.Labels}}", IMAGE).stdout)
    assert labels["com.amazonaws.sagemaker.capabilities.accept-bind-to-port"] == "true"
    docker("stop", container.name)
    assert container.wait() == 0
