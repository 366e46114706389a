"""Lets mpirun wire the ranks together, while each host's `train` still owns its own.

mpirun starts a proxy for each rank, which hands the rank's MPI variables to the local `train`.
That starts the worker, so its environment, signals and log are handled as under any other engine.
"""

import json
import math
import os
import socket
import struct
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ...contract.errors import JobError
from ...contract.job import Job
from ...dispatch.plan import Plan, Worker
from ...dispatch.script import LAUNCHERS
from ..diagnose.remedies import NEEDS_IMAGE
from ..events import Inbox, LaunchEvent, RankOffered, SshCalled
from ..link.sockets import address_mismatch, is_loopback, listen, serve
from ..log import say
from ..process.child import Process, Role
from ..process.reaper import Children
from . import ssh

_HOSTNAME_LIBRARY = Path(sys.prefix, "lib", "libhostname.so")
"""Where the image has one. It makes gethostname answer with the variable CURRENT_HOST."""
_MAX_OFFER_BYTES = 2**20
_LAUNCH_TIMEOUT = 300.0
_ATTEMPT_VARIABLE = "OMPI_MCA_job_attempt"
"""mpirun hands it to its ranks, so that a late offer of an earlier attempt's can be told."""


class Mpi:
    """A launch, with the members that Direct describes."""

    why_late = (
        "mpirun did not start this host's ranks in time.\nCheck that the security group lets the "
        "job's hosts reach each other on all ports."
    )

    def __init__(self, job: Job, plan: Plan, folder: Path, children: Children, inbox: Inbox):
        self._job = job
        self._plan = plan
        self._folder = folder
        self._children = children
        self._inbox = inbox
        self._hosts = plan.program.team.hosts
        self._me = job.cluster.current_host
        self._leads = self._me == self._hosts[0]
        # Hosts that are processes on one machine need no SSH, but do need a socket each.
        self._is_one_machine = len(self._hosts) == 1 or all(map(is_loopback, self._hosts))
        self._path = plan.variables["PATH"]
        try:
            self._mpirun = ssh.find_tool("mpirun", self._path, "openmpi-bin")
        except JobError:
            if plan.program.is_built_in:  # With MPI alone, it would next lack Horovod.
                raise JobError(f"There is no mpirun here. {NEEDS_IMAGE}") from None
            raise
        self._socket_name = f"trainshed-mpi-{job.settings.link_port}"
        if len(job.cluster.hosts) == 1:
            self._socket_name += f"-{os.getpid()}"
        self._proxies: list[socket.socket] = []
        self._sshd: list[str] = []
        self.public_key = ""
        self.deadline = math.inf
        self._attempt = ""
        self._listen_for_proxies()
        if not self._is_one_machine:
            key = ssh.make_key(folder, self._path)
            if self._leads:
                self.public_key = key
            else:
                self._sshd = [ssh.find_tool("sshd", self._path, "openssh-server"), "-i", "-e"]
                # Listening already, so that mpirun can call before this host has the key.
                self._ssh_server = listen(self._me, job.settings.ssh_port, "trainshed_ssh_port")

    def begin(
        self, plan: Plan, environment: dict[str, str], leaders_key: str, attempt: int
    ) -> Sequence[Worker]:
        self._plan, self._attempt = plan, str(attempt)
        self.deadline = time.monotonic() + _LAUNCH_TIMEOUT
        if self._leads:
            self._start_mpirun(environment | {_ATTEMPT_VARIABLE: self._attempt})
        elif self._sshd and "-f" not in self._sshd:  # After a restart, it is already served.
            for_daemon = {"PATH": self._path, **self._hostname_variables({})}
            config = ssh.write_server_config(self._folder, leaders_key, for_daemon)
            self._sshd += ["-f", str(config)]
            serve(self._ssh_server, self._screen_caller)
        return ()

    def handle(self, event: LaunchEvent, environment: dict[str, str]) -> Worker | None:
        if isinstance(event, SshCalled):
            with event.connection as caller:
                sshd = Process(
                    Role.BYSTANDER, "sshd", self._sshd, {}, self._folder, "[sshd] ", caller
                )
                self._children.add(sshd)
        elif event.variables.get(_ATTEMPT_VARIABLE) == self._attempt and self._plan.workers:
            return self._worker_for(event, environment)
        return None

    def release(self) -> None:
        """mpirun would only complain of ranks and hosts that have left without it."""
        for process in self._children.running(Role.MPIRUN, Role.BYSTANDER):
            for relay in process.relays:
                relay.is_muted = True
            process.kill()
        while self._proxies:
            self._proxies.pop().close()

    def _worker_for(self, offer: RankOffered, environment: dict[str, str]) -> Worker:
        theirs = offer.variables
        rank = int(theirs["OMPI_COMM_WORLD_RANK"])
        index = int(theirs["OMPI_COMM_WORLD_LOCAL_RANK"]) % self._plan.program.processes
        # mpirun spreads the leader's parameters, but an interface's name is each host's own.
        interface = "OMPI_MCA_btl_tcp_if_include"
        own = {interface: environment[interface]} if interface in environment else {}
        planned = self._plan.workers[index % len(self._plan.workers)].variables
        hostname = self._hostname_variables(environment)
        variables = {**theirs, **own, **hostname, **planned, "RANK": str(rank)}
        return Worker(rank, variables, offer.cpus)

    def _start_mpirun(self, environment: dict[str, str]) -> None:
        each, total = self._plan.program.processes, self._plan.world_size
        slots = [f"localhost:{total}"]
        defaults = {"OMPI_MCA_orte_tmpdir_base": str(self._folder)}
        if not self._is_one_machine:
            slots = [f"{host}:{each}" for host in self._hosts]
            config = ssh.write_client_config(self._folder, self._job.settings.ssh_port)
            defaults |= {
                "OMPI_MCA_plm_rsh_agent": ssh.find_tool("ssh", self._path, "openssh-client"),
                "OMPI_MCA_plm_rsh_args": f"-F {config}",
                # Only the leader has the key.
                "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
                "OMPI_MCA_orte_keep_fqdn_hostnames": "1",
            }
        proxy = [sys.executable, "-I", "-S", str(LAUNCHERS / "mpi_proxy.py"), self._socket_name]
        proxy.append(str(each if self._is_one_machine else 0))
        command = [self._mpirun, "--allow-run-as-root", "--host", ",".join(slots)]
        command += ["-np", str(total), *self._plan.program.distribution.mpi_options, *proxy]
        environment = defaults | environment | self._hostname_variables(environment)
        folder = self._plan.program.folder
        mpirun = Process(Role.MPIRUN, "mpirun", command, environment, folder, "[mpirun] ")
        self._children.add(mpirun)

    def _hostname_variables(self, environment: dict[str, str]) -> dict[str, str]:
        """SageMaker's containers may all be called `aws`. Scripts tell hosts apart by name."""
        if self._is_one_machine or not _HOSTNAME_LIBRARY.exists():
            return {}
        preload = " ".join(filter(None, [str(_HOSTNAME_LIBRARY), environment.get("LD_PRELOAD")]))
        return {"LD_PRELOAD": preload, "CURRENT_HOST": self._me}

    def _listen_for_proxies(self) -> None:
        server = socket.socket(socket.AF_UNIX)
        number = self._hosts.index(self._me) if self._is_one_machine else 0
        server.bind(f"\0{self._socket_name}-{number}")
        server.listen(1024)
        serve(server, self._read_offer)

    def _read_offer(self, proxy: socket.socket, _address: object) -> None:
        # An abstract socket has no permissions of its own.
        credentials = proxy.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] != os.getuid():
            proxy.close()
            return
        self._proxies.append(proxy)
        with proxy.makefile("rb") as reader:
            self._inbox.put(RankOffered(**json.loads(reader.readline(_MAX_OFFER_BYTES))))

    def _screen_caller(self, connection: socket.socket, address: tuple[str, int]) -> None:
        objection = self._job.settings.link_check and address_mismatch(self._hosts[0], address[0])
        if objection:
            say(f"Refused an SSH connection from {address[0]}: {objection}.")
            connection.close()
        else:
            self._inbox.put(SshCalled(connection))
