"""Fits a distribution to what the script's code turns out to do."""

import re
import shlex

from ..contract.code import Entry
from ..contract.job import Job
from ..contract.team import Team
from .distribution import Distribution, WarningNote, requested_processes


def fit_to_code(
    job: Job, entry: Entry, team: Team, distribution: Distribution, processes: int
) -> tuple[Distribution, int]:
    """The distribution, and the processes on each host."""
    if distribution.replaces_smddp:
        distribution = _with_mpirun_if_used(job, entry, distribution)
    if distribution.engine == "parameter_server":
        return _with_coordinator_if_used(entry, distribution), processes
    if distribution.engine in ("torch", "mpi"):
        return _around_launcher(job, entry, team, distribution, processes)
    return distribution, processes


def _with_mpirun_if_used(job: Job, entry: Entry, distribution: Distribution) -> Distribution:
    from shutil import which

    from ..contract.imports import imports_mpi

    # Much code imports Horovod only if it is there, and runs well in an image without MPI.
    if which("mpirun", path=job.environment.get("PATH")) and imports_mpi(entry):
        note = "The code imports mpi4py or Horovod, so mpirun starts the ranks."
        return _noting(distribution._replace(needs_mpirun=True), note)
    if options := shlex.join(distribution.mpi_options):
        return _noting(distribution, f"Without mpirun, these options have no effect: {options}")
    return distribution


def _with_coordinator_if_used(entry: Entry, distribution: Distribution) -> Distribution:
    """ParameterServerStrategy refuses the toolkit's `master`, which other scripts count on."""
    from ..contract.imports import reachable_sources

    code = re.sub(r"#.*", "", "\n".join(reachable_sources(entry)))
    if "ParameterServerStrategy" not in code or re.search(r"(tf|v1|tensorflow)[._]estimator", code):
        return distribution
    # Such a script renames the task itself, unless it takes either name.
    renames = re.search(r"""(\[|\.pop\()["']master["'][\])]""", code)
    distribution = distribution._replace(
        first_task="master" if renames else "chief",
        has_coordinator=True,
        lends_server=not re.search(r"\bServer\(", code),
    )
    note = (
        "The code uses ParameterServerStrategy, so the job ends when the first host's script does."
    )
    return _noting(distribution, note)


def _around_launcher(
    job: Job, entry: Entry, team: Team, distribution: Distribution, processes: int
) -> tuple[Distribution, int]:
    from ..contract.launcher import changes_python, find_launcher

    launcher = find_launcher(entry)
    if not launcher:
        return distribution._replace(has_store=not changes_python(entry)), processes
    distribution = distribution._replace(has_store=False)  # The launcher may want the port.
    starts = f"{launcher.file} starts {launcher.name}"
    counts = (
        job.settings.processes_per_host,
        requested_processes(job),
        distribution.total_processes,
    )
    # With one process of its own, accelerate only passes on the rank that it is given.
    is_asked_for = any(counts) or re.search(r"--num.processes[ =]1\b", launcher.text)
    if processes > 1 and (is_asked_for or not launcher.is_certain):
        warning = WarningNote(
            f"{starts}, and the {distribution.name} distribution runs it {processes} "
            "times on each host. If that is not meant, set trainshed_processes_per_host to 1."
        )
        return _noting(distribution, warning), processes
    if processes > 1:
        distribution = _noting(distribution, f"{starts}, so it runs once on each host.")
    hosts = len(team.hosts)
    # accelerate learns of the hosts from an adapter.
    knows_hosts = re.search(r"(?i)nnodes|num.nodes|hostfile", launcher.text)
    if knows_hosts or launcher.name.startswith("accelerate"):
        return distribution, 1
    if launcher.name != "deepspeed" and not re.search(r"standalone|rdzv", launcher.text):
        return _telling_torchrun(job, team, distribution, processes), 1
    if hosts > 1:
        warning = WarningNote(
            f"{starts} without the job's {hosts} hosts, so each will train a model of its "
            "own. Make the trainer itself the entry point, or give the launcher the hosts."
        )
        distribution = _noting(distribution, warning)
    return distribution, 1


def _telling_torchrun(
    job: Job, team: Team, distribution: Distribution, processes: int
) -> Distribution:
    """It reads the defaults of its options from these variables."""
    defaults = {"PET_NPROC_PER_NODE": str(processes)}
    if len(team.hosts) > 1 and job.cluster.current_host in team.hosts:
        defaults |= {
            "PET_NNODES": str(len(team.hosts)),
            "PET_NODE_RANK": str(team.hosts.index(job.cluster.current_host)),
            "PET_MASTER_ADDR": team.leader,
        }
    defaults = {name: value for name, value in defaults.items() if name not in job.environment}
    return distribution._replace(variables={**defaults, **distribution.variables})


def _noting(distribution: Distribution, note: str) -> Distribution:
    return distribution._replace(notes=(*distribution.notes, note))
