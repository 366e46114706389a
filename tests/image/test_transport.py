"""What `train` makes of NCCL's log. The script stands in for NCCL, and a folder for sysfs."""

import json

import pytest

from support.hardware import A100, write_infiniband, write_nvidia_smi
from trainshed.contract.efa import SECURITY_GROUP_RULE
from trainshed.supervise.diagnose.remedies import LEFT_EARLY
from trainshed.supervise.monitor.nccl import with_init

SCRIPT = """
    import os, time
    lines = {lines!r}
    assert os.environ["NCCL_DEBUG"] == "INFO"
    with open(os.environ.get("NCCL_DEBUG_FILE", "/dev/stdout").replace("%p", "7"), "a") as log:
        for line in lines if "INIT" in os.environ.get("NCCL_DEBUG_SUBSYS", "INIT") else []:
            print("algo-1:7:9 [0] NCCL", line, file=log)
    if os.path.exists(counter := "/sys/class/infiniband/efa_0/ports/1/hw_counters/tx_bytes"):
        open(counter, "w").write("5001000")
    time.sleep({seconds})
    if {error!r}:
        raise RuntimeError({error!r})
"""
SOCKET = ["WARN NET/OFI Unable to find a protocol that worked.", "INFO Using network Socket"]
EFA = ["INFO NET/OFI Selected Provider is efa (found 4 nics)", "INFO Using network Libfabric"]
OTHER = [
    "INFO NET/OFI Selected provider is tcp, fabric is 10.0.0.0/16",
    "INFO Using network Libfabric",
]


def run(network, lines, has_efa=True, sent=None, options=(), seconds=0, error=""):
    sent = {"sagemaker_torch_distributed_enabled": "true", **(sent or {})}
    trees = network.trees(2, sent, script=SCRIPT.format(lines=lines, seconds=seconds, error=error))
    nvidia_smi, hosts = write_nvidia_smi(network.folder, [A100]), []
    for tree in trees:
        write_infiniband(
            tree.root / "sys",
            "efa_0" if has_efa else "ib0",
            "0x1d0f" if has_efa else "0x15b3",
            tx_bytes=1000,
        )
        volumes = [f"-v{nvidia_smi}:/usr/bin/nvidia-smi", f"-v{tree.root}/sys/class:/sys/class"]
        hosts.append(network.start(tree, tree.root.name, options=[*volumes, *options]))
    return [host.wait() for host in hosts], trees[1], hosts[1].log


@pytest.mark.container
@pytest.mark.parametrize("options", [(), ("--env=NCCL_DEBUG=INFO",)])
def test_efa_is_reported_with_its_bytes(network, options):
    codes, tree, log = run(network, EFA, sent={"trainshed_require_efa": 1}, options=options)
    assert codes == [0, 0]
    assert "NCCL uses EFA (Libfabric, provider efa)" in log
    assert "EFA sent 5,000,000 bytes" in log
    assert ("NCCL INFO" in log) == bool(options)
    assert json.loads(tree.record("algo-2").read_text())["network"]["efa"]["tx_bytes"] == 5_000_000


@pytest.mark.container
@pytest.mark.parametrize(
    ("lines", "has_efa", "said"),
    [
        (SOCKET, True, "Warning: NCCL fell back to TCP (Socket)"),
        (
            OTHER,
            True,
            "Warning: NCCL fell back to another network than EFA (Libfabric, provider tcp)",
        ),
        (SOCKET, False, "trainshed: NCCL uses TCP (Socket)."),
    ],
)
def test_tcp_is_a_warning_only_where_there_is_efa(network, lines, has_efa, said):
    codes, _, log = run(network, lines, has_efa)
    assert codes == [0, 0]
    assert said in log
    assert "security group" not in log
    assert ("Unable to find a protocol" in log) == (lines == SOCKET)


@pytest.mark.container
@pytest.mark.parametrize(("seconds", "options"), [(0, ["--env=NCCL_DEBUG_SUBSYS=NET"]), (9999, [])])
def test_require_efa_ends_a_job_that_falls_back(network, seconds, options):
    sent = {"trainshed_require_efa": 1}
    codes, tree, _ = run(network, SOCKET, sent=sent, seconds=seconds, options=options)
    assert codes == [255, 255]
    assert "trainshed_require_efa: NCCL fell back to TCP" in tree.headline


@pytest.mark.parametrize(
    ("given", "needed"),
    [("NET", "NET,INIT"), ("init,net", "init,net"), ("ALL", "ALL"), ("^COLL", "^COLL"),
     ("^init,COLL", "^COLL"), ("^ALL", "INIT")],
)  # fmt: skip
def test_the_subsystem_that_names_the_network_is_always_logged(given, needed):
    assert with_init(given) == needed


@pytest.mark.container
@pytest.mark.parametrize("has_efa", [True, False])
def test_a_hang_names_the_security_group_only_on_efa(network, has_efa):
    sent = {"trainshed_hang_timeout": 2}
    _, tree, _ = run(network, EFA if has_efa else SOCKET, has_efa, sent, seconds=9999)
    assert "The job hung" in tree.headline
    assert tree.reason.count(SECURITY_GROUP_RULE) == has_efa


@pytest.mark.container
def test_an_unreachable_peer_on_efa_is_not_taken_for_one_that_left(network):
    sent = {"trainshed_require_efa": 1}
    _, tree, log = run(network, [], sent=sent, error="ncclRemoteError: a network error")
    assert SECURITY_GROUP_RULE in tree.reason
    assert LEFT_EARLY not in tree.reason
    assert "trainshed_require_efa had none to check" in log
