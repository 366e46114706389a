"""What outlasts this host's attempts: the plan, the workspace, and the means to start a worker."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..contract.builtin_protocol import WORKSPACE_VARIABLE, Workspace
from ..contract.code import Entry
from ..contract.job import Job
from ..contract.machine import Machine, free_port
from ..contract.settings import VARIABLE_PREFIX
from ..contract.verdict import read_own_failure
from ..dispatch.defaults import MASTER_PORT
from ..dispatch.plan import Plan, Worker, make_plan
from ..dispatch.script import LAUNCHERS
from .code.helpers import ready_entry, start_preparing, start_syncing
from .diagnose.remains import Kind, Output, Remains
from .events import Inbox, NamesAwaited
from .journal import Journal
from .launch.direct import Direct
from .link.messages import Ready
from .link.sockets import in_background, is_loopback, usable_interfaces, wait_for_names
from .log import masked, say
from .monitor.watch import Watch
from .process.child import Process, Role
from .process.rank_files import PATH_VARIABLE, PREFIX_VARIABLE, RankFiles
from .process.reaper import Children
from .process.resources import count_oom_kills, is_full
from .process.tree import read_text
from .process.worker import ScriptWorker, WorkerProcess
from .process.workspace import make_temporary_folder, remove_folder

if TYPE_CHECKING:
    from .launch.mpi import Mpi
    from .monitor.nccl import NcclWatch
    from .monitor.stacks import Sampler


class Workers:
    def __init__(
        self, job: Job, machine: Machine, plan: Plan, inbox: Inbox, journal: Journal
    ) -> None:
        self.job = job
        self.plan = plan
        self._machine = machine
        self._inbox = inbox
        self._journal = journal
        self._workspace = Workspace(make_temporary_folder())
        self._setup_failure = self._workspace.folder / "setup.failure"
        self.children = Children(self._workspace.folder)
        self.launch: Direct | Mpi = Direct()
        self.nccl: NcclWatch | None = None
        gpu = next((each.name for each in machine.gpu_details.visible), "")
        self.watch = Watch(job, self._workspace, journal, gpu)
        self._sampler: Sampler | None = None
        self._entry: Entry | None = None
        self._logged_notes: tuple[str, ...] = ()
        self._oom_kills_before = count_oom_kills()

    @property
    def has_oom_kill(self) -> bool:
        """Whether the kernel has killed a process for lack of memory, during this attempt."""
        return count_oom_kills() > self._oom_kills_before

    def prepare(self) -> bool:
        """Whether the code is ready. If not, a SETUP process has begun to fetch and install it."""
        setup = start_preparing(self.job, self._machine, self.plan, self._setup_failure)
        if setup:
            self.children.add(setup)
        return setup is None

    def offer(self) -> Ready:
        """Completes the plan for the code that is now there, and returns what the leader needs."""
        job, me = self.job, self.job.cluster.current_host
        if job.script:
            self._entry = ready_entry(self.plan.program.folder, job.script)
            self.plan = make_plan(job, self._machine, self._entry)
        program, engine = self.plan.program, self.plan.program.distribution.engine
        if engine == "mpi" and isinstance(self.launch, Direct):
            from .launch.mpi import Mpi

            self.launch = Mpi(job, self.plan, self._workspace.folder, self.children, self._inbox)
        port = 0
        if me == program.team.leader:
            # Connections to the last attempt's port may linger, and a laptop may run other jobs.
            is_local = len(job.cluster.hosts) == 1 or is_loopback(me)
            may_vary = self._journal.restarts or (is_local and engine != "none")
            port = free_port(0 if may_vary else MASTER_PORT)
        compares_gpus = self.plan.trains and engine != "none" and job.settings.gpu_check
        return Ready(
            team=program.team.leader,
            processes=program.processes if self.plan.trains else 0,
            gpus=self._machine.gpus if compares_gpus else -1,
            port=port,
            key=self.launch.public_key,
        )

    def resolve_names(self) -> bool:
        """Whether the workers can start at once. If not, NamesAwaited follows.

        A name may resolve on one host well before it does on another.
        """
        job, program = self.job, self.plan.program
        if len(job.cluster.hosts) == 1 or self._journal.restarts or not job.settings.link_check:
            return True
        if job.environment.get("SM_STUDIO_LOCAL_MODE", "").lower() == "true":
            return True
        is_torch = program.distribution.engine == "torch"
        names = (program.team.leader,) if is_torch else job.cluster.hosts
        timeout = job.settings.start_timeout
        in_background(lambda: self._inbox.put(NamesAwaited(wait_for_names(names, timeout))))
        return False

    def start_services(self, master_port: int) -> dict[str, str]:
        """Starts all that must be there before the workers, and returns their environment."""
        cluster = self.job.cluster
        if len(cluster.hosts) > 1 and cluster.interface not in self._machine.interfaces:
            # Now that the hosts have met, it is known which network joins them.
            interfaces = usable_interfaces(cluster.interface, cluster.current_host)
            self._machine = self._machine._replace(interfaces=interfaces)
            self.plan = make_plan(self.job, self._machine, self._entry)
        for note in self.plan.notes:
            if note not in self._logged_notes:
                say(note)
        self._logged_notes = self.plan.notes
        is_across_hosts = self.plan.trains and len(self.plan.program.team.hosts) > 1
        if is_across_hosts and self._machine.gpus and not self.nccl:
            from .monitor.nccl import NcclWatch

            self.nccl = NcclWatch(self.job, self.plan)
        if sync := start_syncing(self.job, self.plan):
            self.children.add(sync)
        if gpu_monitor := self.watch.begin(self.plan):
            self.children.add(gpu_monitor)
        environment, folder = self._environment(master_port), self.plan.program.folder
        for name, command, variables in self.plan.services:
            own = {**environment, **variables}
            self.children.add(Process(Role.SERVICE, name, command, own, folder, f"[{name}] "))
        return environment

    def start(self, worker: Worker, shared: dict[str, str]) -> WorkerProcess:
        program, files = self.plan.program, RankFiles(self._workspace, worker.rank)
        environment = {**shared, **worker.variables, PREFIX_VARIABLE: files.prefix}
        folders = environment.get("PYTHONPATH", "").split(os.pathsep)
        ours = [folder for folder in folders if folder.startswith(str(LAUNCHERS))]
        environment[PATH_VARIABLE] = os.pathsep.join(ours)
        if "TORCHELASTIC_RESTART_COUNT" in worker.variables:
            environment["TORCHELASTIC_RESTART_COUNT"] = str(self._journal.restarts)
        # The first rank's lines stay as they are, so that anchored metric regexes match.
        tag = "" if worker.variables.get("LOCAL_RANK", "0") == "0" else f"[rank {worker.rank}] "
        if program.is_built_in:
            environment[WORKSPACE_VARIABLE] = str(self._workspace.folder)
            process = WorkerProcess(program, environment, tag, files)
        else:
            kept = (self.job.layout.model, self.job.checkpoints)
            process = ScriptWorker(program, environment, tag, files, kept)
        self.children.add(process)
        if worker.cpus:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(process.pid, worker.cpus)
        return process

    def sample(self, running: Sequence[WorkerProcess]) -> None:
        """Posts Sampled, in a while."""
        from .monitor.stacks import Sampler

        sampler = self._sampler or Sampler(self.plan.program.folder, self._workspace.folder)
        self._sampler = sampler
        ranks = [(each.files, each.roots) for each in running if self.plan.trains]
        in_background(lambda: self._inbox.put(sampler.take(ranks)))

    def remains(self, process: Process, status: int) -> Remains:
        """All that diagnosis may know. `status` is the process's, or the one it will end with."""
        import tempfile

        job, program = self.job, self.plan.program
        written = (job.checkpoints, job.layout.model, job.layout.output, tempfile.gettempdir())
        kinds: dict[Role, Kind] = {Role.SETUP: "setup", Role.MPIRUN: "mpirun"}
        remains = Remains(
            kind=kinds.get(process.role, "service"),
            name=process.name,
            status=status,
            host=job.cluster.current_host,
            pid=process.pid,
            time=time.time(),
            outputs=[Output(masked(relay.tail), relay.last_heard) for relay in process.relays],
            code=program.folder,
            is_built_in=program.is_built_in,
            channels=list(job.channels),
            was_overdue=process.was_killed,
            has_oom_kill=self.has_oom_kill,
            full_disks=[str(folder) for folder in written if is_full(Path(folder))],
            is_shared_memory_full=is_full(Path("/dev/shm")),
        )
        if process.role is Role.SETUP:
            account = masked(read_text(self._setup_failure))
            return remains._replace(own_account=account, is_refusal=True)
        if not isinstance(process, WorkerProcess):
            return remains
        files, refusal = process.files, process.files.refusal()
        is_script = isinstance(process, ScriptWorker)
        account = refusal or (read_own_failure(job.layout) if is_script else files.failure())
        return remains._replace(
            kind="script" if is_script else "model",
            rank=process.rank,
            step=files.last_step(),
            reports=files.exit_reports(),
            crash=files.crash(),
            own_account=masked(account),
            is_refusal=bool(refusal),
        )

    def sweep(self) -> None:
        """Forgets an earlier attempt, whose processes have all ended."""
        self.children.sweep()
        for file in (*self._workspace.folder.glob("rank-*"), self.job.layout.failure):
            file.unlink(missing_ok=True)
        self._oom_kills_before = count_oom_kills()

    def clean_up(self) -> None:
        self.children.clean_up()
        remove_folder(self._workspace.folder)

    def _environment(self, master_port: int) -> dict[str, str]:
        inherited = self.job.environment.items()
        environment = {key: text for key, text in inherited if not key.startswith(VARIABLE_PREFIX)}
        environment |= self.plan.variables
        environment[PREFIX_VARIABLE] = str(self._workspace.folder / "service")
        if self.nccl:
            environment |= self.nccl.variables()
        if self.plan.variables.get("MASTER_PORT") == str(MASTER_PORT):
            environment["MASTER_PORT"] = str(master_port)
        environment["SM_MASTER_PORT"] = environment["MASTER_PORT"]
        return environment
