"""`train` sets torchrun's variables itself, so they are compared with the real one's."""

import json
import os
import subprocess
import sys

from support.processes import PATIENCE
from trainshed.contract.machine import free_port

TWO = ["algo-1", "algo-2"]


def test_rank_variables_are_those_of_the_real_torchrun(tree, tmp_path):
    dump = "import json, os; json.dump(dict(os.environ), open(os.environ['RANK'], 'w'))"
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--no-python"]
    inherited = {"PATH": os.defpath, "LANG": "C.UTF-8"}
    agents = [
        subprocess.Popen(
            [*command, f"--node-rank={n}", sys.executable, "-c", dump], cwd=tmp_path, env=inherited
        )
        for n in (0, 1)
    ]
    assert [agent.wait(PATIENCE) for agent in agents] == [0, 0]
    about_the_agent = {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE"}
    for host in TWO:
        plan = tree.write({"trainshed_processes_per_host": 2}, host, TWO, script="").plan()
        for worker in plan.workers:
            ours = {**plan.variables, **worker.variables}
            theirs = json.loads((tmp_path / str(worker.rank)).read_text())
            added = theirs.keys() - inherited.keys() - about_the_agent
            assert {"RANK", "LOCAL_WORLD_SIZE"} < added <= ours.keys()
            differing = {name for name in added if ours[name] != theirs[name]}
            assert differing == {"MASTER_ADDR", "MASTER_PORT"}
