"""This host's share of the job: starting the workers, and ending them."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..contract.builtin_protocol import ABORT_SIGNAL, WORKSPACE_VARIABLE, Workspace
from ..contract.code import Entry
from ..contract.errors import JobError
from ..contract.job import Job
from ..contract.machine import Machine, free_port
from ..contract.settings import VARIABLE_PREFIX
from ..dispatch.defaults import MASTER_PORT
from ..dispatch.plan import Plan, Worker, make_plan
from ..dispatch.script import LAUNCHERS
from .code.helpers import ready_entry, start_preparing, start_syncing
from .events import Inbox, NamesAwaited, RankOffered, SshCalled
from .journal import Journal
from .link.sockets import in_background, is_loopback, usable_interfaces, wait_for_names
from .log import say
from .machine_signs import count_oom_kills
from .observer import Observer
from .process.child import Children, Process, Role
from .process.descendants import Descendants
from .process.rank_files import PATH_VARIABLE, PREFIX_VARIABLE
from .process.reaper import MARK_VARIABLE, Keeper
from .process.workspace import make_temporary_folder, remove_folder

if TYPE_CHECKING:
    from .launch.mpi import Mpi
    from .monitor.nccl import TransportWatch

_MPI_LAUNCH_TIMEOUT = 300.0
_MPI_ATTEMPT_VARIABLE = "OMPI_MCA_job_attempt"
"""mpirun hands it to its ranks, so that a late offer of an earlier attempt's can be told."""


class Workers:
    def __init__(
        self, job: Job, machine: Machine, plan: Plan, inbox: Inbox, journal: Journal
    ) -> None:
        self._journal = journal
        self.job = job
        self.plan = plan
        self._machine = machine
        self._inbox = inbox
        self._workspace = Workspace(make_temporary_folder())
        self.children = Children(Keeper(self._workspace.folder))
        self.observer = Observer(
            job.layout, self._workspace, self.children, plan.program.is_built_in
        )
        self._entry: Entry | None = None
        self._mpi: Mpi | None = None
        self.transport: TransportWatch | None = None
        self._master_port = MASTER_PORT
        self._leaders_key = ""
        self._has_said_notes = False
        self.reset(restarts=0)

    def reset(self, restarts: int) -> None:
        """Forgets an earlier attempt, whose processes have all ended."""
        self.awaited = 0
        """How many workers are due, but not yet started."""
        self.launch_deadline = math.inf
        self.is_released = self._is_launched = self._is_ending = self._is_stopping = False
        self.oom_kills_before = count_oom_kills()
        self._restarts = restarts
        self._early_events: list[RankOffered | SshCalled] = []
        if restarts:
            self.children.sweep()
            for file in (*self._workspace.folder.glob("rank-*"), self.job.layout.failure):
                file.unlink(missing_ok=True)

    @property
    def deadline(self) -> float:
        return min(self.launch_deadline, self.children.deadline)

    @property
    def is_clear(self) -> bool:
        """Whether nothing of an attempt is left."""
        return all(process.role is Role.COMPANION for process in self.children.running())

    def prepare(self) -> bool:
        """Whether the code is ready. If not, a SETUP process has begun to fetch and install it."""
        if setup := start_preparing(
            self.job, self._machine, self.plan, self.observer.setup_failure_file
        ):
            self.children.add(setup)
        return setup is None

    def offer(self) -> dict[str, Any]:
        """Completes the plan for the code that is now there, and returns what the leader needs."""
        program, me = self.plan.program, self.job.cluster.current_host
        if not program.is_built_in:
            self._entry = ready_entry(program.folder, program.name)
            self.plan = make_plan(self.job, self._machine, self._entry)
            program = self.plan.program
        if program.distribution.engine == "mpi" and not self._mpi:
            from .launch.mpi import Mpi

            self._mpi = Mpi(self.job, self.plan, self._workspace.folder, self.children, self._inbox)
        # Connections to the last attempt's port may linger, and a laptop may run other jobs.
        is_local = len(self.job.cluster.hosts) == 1 or is_loopback(me)
        may_vary = self._restarts or (is_local and program.distribution.engine != "none")
        usual = 0 if may_vary else MASTER_PORT
        port = free_port(usual) if me == program.team.leader else 0
        shares_gpus = self.plan.trains and program.distribution.engine != "none"
        return {
            "gpus": self._machine.gpus if shares_gpus and self.job.settings.gpu_check else -1,
            "team": program.team.leader,
            "processes": program.processes if self.plan.trains else 0,
            "port": port,
            "key": self._mpi.public_key if self._mpi else "",
        }

    def start(self, master_port: int, leaders_key: str) -> None:
        self._master_port, self._leaders_key = master_port, leaders_key
        self.awaited = len(self.plan.workers)
        if names := self._names_needed():
            in_background(self._await_names, names, self._restarts)
        else:
            self._launch()

    def handle(self, event: NamesAwaited | RankOffered | SshCalled) -> None:
        if self._is_ending:
            return
        match event:
            case NamesAwaited() if event.restarts != self._restarts:
                pass
            case RankOffered() if event.variables.get(_MPI_ATTEMPT_VARIABLE) != str(self._restarts):
                pass
            case NamesAwaited(None):
                self._launch()
            case NamesAwaited(host):
                raise JobError(f"The name {host} did not resolve within trainshed_start_timeout.")
            case RankOffered() | SshCalled() if not self._is_launched:
                self._early_events.append(event)  # The leader's mpirun can be ahead of this host.
            case SshCalled() if self._mpi:
                self._mpi.answer(event)
            case RankOffered() if self._mpi and self.awaited:
                process = self._start_worker(self._mpi.worker_for(event, self._environment()))
                with contextlib.suppress(OSError):  # Whatever binding mpirun was asked for.
                    os.sched_setaffinity(process.pid, event.cpus)

    def ask_to_stop(self) -> None:
        self._end_launch()
        self._is_stopping = True
        for process in self._unfinished():
            process.ask_to_stop(self.job.settings.stop_grace)
        for process in self.children.running(Role.SETUP):
            process.signal_group(signal.SIGTERM, self.job.settings.failure_grace)
        self.children.look()

    def abort(self, spared: Sequence[Process] = ()) -> None:
        """`spared` workers are failing by themselves, and may be saving on their way out."""
        self._end_launch()
        is_built_in, grace = self.plan.program.is_built_in, self.job.settings.failure_grace
        if self._is_stopping and not is_built_in:
            return  # A script may well be able to save without its peers.
        for process in self._unfinished():
            if process in spared:
                process.allow(grace)
            elif is_built_in:
                process.signal_group(ABORT_SIGNAL, grace)
            else:
                process.ask_to_stop(grace)
        for process in self.children.running(Role.SETUP):
            process.signal_group(signal.SIGTERM, grace)
        self.children.look()

    def release(self, is_final: bool) -> None:
        """Ends what only served the workers."""
        settings = self.job.settings
        for process in self.children.running(Role.COMPANION) if is_final else []:
            if process.kill_at == math.inf:
                process.signal_group(signal.SIGTERM, settings.stop_grace)
        if self.is_released:
            return
        self.is_released = True
        if not self._is_ending:
            self.abort()
        if self._mpi:
            self._mpi.release()
        for process in self.children.running(Role.SERVICE, Role.BYSTANDER):
            process.signal_group(signal.SIGTERM, settings.failure_grace)

    def clean_up(self) -> None:
        self.children.clean_up()
        remove_folder(self._workspace.folder)

    def _unfinished(self) -> list[Process]:
        workers = [process for process in self.children.all if process.role is Role.WORKER]
        return [process for process in workers if process.is_running or process.has_leftovers]

    def _await_names(self, names: Sequence[str], restarts: int) -> None:
        unresolved = wait_for_names(names, self.job.settings.start_timeout)
        self._inbox.put(NamesAwaited(unresolved, restarts))

    def _names_needed(self) -> tuple[str, ...]:
        """A name may resolve on one host well before it does on another."""
        cluster, program = self.job.cluster, self.plan.program
        in_studio = self.job.environment.get("SM_STUDIO_LOCAL_MODE", "").lower() == "true"
        if (
            len(cluster.hosts) == 1
            or in_studio
            or self._restarts
            or not self.job.settings.link_check
        ):
            return ()
        return (program.team.leader,) if program.distribution.engine == "torch" else cluster.hosts

    def _launch(self) -> None:
        self._is_launched = True
        cluster = self.job.cluster
        if len(cluster.hosts) > 1 and cluster.interface not in self._machine.interfaces:
            # Now that the hosts have met, it is known which network joins them.
            interfaces = usable_interfaces(cluster.interface, cluster.current_host)
            self._machine = replace(self._machine, interfaces=interfaces)
            self.plan = make_plan(self.job, self._machine, self._entry)
        for note in () if self._has_said_notes else self.plan.notes:
            say(note)
        self._has_said_notes = True
        is_across_hosts = self.plan.trains and len(self.plan.program.team.hosts) > 1
        if is_across_hosts and self._machine.gpus and not self.transport:
            from .monitor.nccl import TransportWatch

            self.transport = TransportWatch(self.job, self.plan)
        if sync := start_syncing(self.job, self.plan):
            self.children.add(sync)
        for service in self.plan.services:
            place = (self._environment() | dict(service.variables), self.plan.program.folder)
            tag = f"[{service.name}] "
            self.children.add(Process(Role.SERVICE, service.name, service.command, *place, tag=tag))
        if not self._mpi:
            for worker in self.plan.workers:
                self._start_worker(worker)
            return
        attempt = {_MPI_ATTEMPT_VARIABLE: str(self._restarts)}
        self._mpi.start(self._leaders_key, self._environment() | attempt)
        if self.awaited:
            self.launch_deadline = time.monotonic() + _MPI_LAUNCH_TIMEOUT
        while self._early_events:
            self.handle(self._early_events.pop(0))

    def _start_worker(self, worker: Worker) -> Process:
        program = self.plan.program
        environment = self._environment() | dict(worker.variables)
        evidence = self.observer.evidence(worker.rank)
        environment[PREFIX_VARIABLE] = str(evidence.prefix)
        folders = environment.get("PYTHONPATH", "").split(os.pathsep)
        environment[PATH_VARIABLE] = os.pathsep.join(
            f for f in folders if f.startswith(str(LAUNCHERS))
        )
        if "TORCHELASTIC_RESTART_COUNT" in worker.variables:
            environment["TORCHELASTIC_RESTART_COUNT"] = str(self._restarts)
        # The first rank's lines stay as they are, so that anchored metric regexes match.
        tag = "" if worker.variables.get("LOCAL_RANK", "0") == "0" else f"[rank {worker.rank}] "
        place = (environment, program.folder, worker.rank, tag)
        process = self.children.add(Process(Role.WORKER, program.name, program.command, *place))
        if not program.is_built_in:
            kept = (self.job.layout.model, self.job.checkpoints)
            process.descendants = Descendants(process.pid, evidence, kept)
        self.awaited -= 1
        if not self.awaited:
            self.launch_deadline = math.inf
            running = self.children.running(Role.WORKER)
            running.sort(key=lambda each: each.rank or 0)
            listed = ", ".join(f"{each.title} as process {each.pid}" for each in running)
            self._journal.tell(f"Started {listed}.", "started", [each.pid for each in running])
        return process

    def _end_launch(self) -> None:
        self._is_ending = True
        self.awaited, self.launch_deadline = 0, math.inf

    def _environment(self) -> dict[str, str]:
        inherited = self.job.environment.items()
        environment = {key: text for key, text in inherited if not key.startswith(VARIABLE_PREFIX)}
        environment |= self.plan.variables
        environment[MARK_VARIABLE] = f"{self._workspace.folder}/"
        environment |= self.transport.variables() if self.transport else {}
        if self.plan.variables.get("MASTER_PORT") == str(MASTER_PORT):
            environment["MASTER_PORT"] = str(self._master_port)
        environment["SM_MASTER_PORT"] = environment["MASTER_PORT"]
        if self.plan.program.is_built_in:
            environment[WORKSPACE_VARIABLE] = str(self._workspace.folder)
        return environment
