"""Which network NCCL really takes between the hosts, and how much EFA carries."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...contract.efa import find_efa_devices, read_counters
from ...contract.errors import JobError
from ...contract.job import Job
from ...dispatch.hardware import nccl_log_is_readable
from ...dispatch.plan import Plan
from ..journal import Journal
from ..log import say
from ..process.child import Process

_NETWORK = re.compile(r"NCCL INFO Using network ([\w ]+)")
_PROVIDER = re.compile(r"NET/OFI Selected provider is ([\w;-]+)", re.IGNORECASE)
_MOST_BYTES_AT_ONCE = 2**22


def with_init(subsystems: str) -> str:
    """An NCCL_DEBUG_SUBSYS that also logs INIT, under which NCCL names its network."""
    names = subsystems.removeprefix("^").upper().split(",")
    if not subsystems.startswith("^"):
        return subsystems if "INIT" in names or "ALL" in names else f"{subsystems},INIT"
    # It lists those that are left out.
    return "INIT" if "ALL" in names else "^" + ",".join(name for name in names if name != "INIT")


class NcclWatch:
    """For a host that trains on GPUs together with others."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self._requires_efa = job.settings.require_efa
        self._own = {**job.environment, **plan.program.variables}
        host = job.cluster.current_host
        self._folder = job.layout.record(host).with_name(f"{host}-nccl")
        for stale in self._folder.glob("*.log"):  # Of an earlier run in the same tree.
            stale.unlink()
        self._offsets: dict[Path, int] = {}
        self._devices = find_efa_devices()
        self._counters = read_counters(self._devices)
        self._provider = ""
        self._networks: list[str] = []

    def variables(self) -> dict[str, str]:
        """NCCL names its network only among hundreds of other lines, so those go to files."""
        variables = {}
        if "NCCL_DEBUG_SUBSYS" in self._own and nccl_log_is_readable(self._own):
            variables["NCCL_DEBUG_SUBSYS"] = with_init(self._own["NCCL_DEBUG_SUBSYS"])
        if not self._own.keys() & {"NCCL_DEBUG", "NCCL_DEBUG_FILE"}:
            self._folder.mkdir(parents=True, exist_ok=True)
            variables |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(self._folder / "%p.log")}
        return variables

    def check(self, processes: Iterable[Process], journal: Journal) -> None:
        """Reads what NCCL has written since the last time, to its files or to their output."""
        queues = [relay.nccl_lines for process in processes for relay in process.relays]
        logged = [queue.popleft() for queue in queues for _ in range(len(queue))]
        for line in (*logged, *self._new_lines()):
            if provider := _PROVIDER.search(line):
                self._provider = provider[1]
            elif network := _NETWORK.search(line):
                self._note(network[1].strip(), journal)

    def conclude(self, journal: Journal) -> dict[str, Any]:
        """Says what EFA carried, and returns the job record's entry."""
        with contextlib.suppress(JobError):  # The verdict is already given.
            self.check((), journal)
        after = read_counters(self._devices)
        carried = {name: after[name] - before for name, before in self._counters.items()}
        if not nccl_log_is_readable(self._own):
            journal.tell("The job's own NCCL_DEBUG settings hide which network NCCL took.")
        elif self._requires_efa and not self._networks:
            journal.warn(
                "NCCL never named its network, so trainshed_require_efa had none to check."
            )
        if self._devices:
            journal.tell(
                f"EFA sent {carried['tx_bytes']:,} bytes, and received {carried['rx_bytes']:,}."
            )
        return {"nccl": self._networks, "efa_devices": len(self._devices), "efa": carried}

    def _note(self, network: str, journal: Journal) -> None:
        is_libfabric = "Libfabric" in network or network == "OFI"
        is_efa = is_libfabric and (self._provider or "efa").startswith("efa")
        if is_libfabric and self._provider:
            network = f"{network}, provider {self._provider}"
        if network in self._networks:
            return
        self._networks.append(network)
        name = "EFA" if is_efa else "TCP" if network == "Socket" else "another network than EFA"
        if is_efa or not (self._devices or self._requires_efa):
            journal.tell(f"NCCL uses {name} ({network}).")
            return
        problem = (
            f"NCCL fell back to {name} ({network}), although this host has EFA.\nBuild the image "
            "without --no-efa, and leave NCCL_NET, NCCL_NET_PLUGIN and FI_PROVIDER unset."
        )
        if self._requires_efa:
            raise JobError(f"trainshed_require_efa: {problem}")
        journal.warn(f"{problem} trainshed_require_efa would end the job.")

    def _new_lines(self) -> list[str]:
        lines = []
        for path in sorted(self._folder.glob("*.log")):
            with contextlib.suppress(OSError), path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                whole = b"".join(file.read(_MOST_BYTES_AT_ONCE).rpartition(b"\n")[:2])
                self._offsets[path] = self._offsets.get(path, 0) + len(whole)
                lines += whole.decode(errors="replace").splitlines()
        for warning in dict.fromkeys(line for line in lines if " NCCL WARN " in line):
            say(warning)
        return lines
