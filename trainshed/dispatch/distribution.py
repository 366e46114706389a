"""Which distribution a job asks for, from the keys that either SageMaker SDK sends."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..contract.code import closed_library_advice
from ..contract.errors import JobError, bad_value
from ..contract.job import Job
from ..contract.settings import MAX_PROCESSES_PER_HOST
from ..contract.values import boolean, whole_number

T = TypeVar("T")

DISTRIBUTION_KEYS = {
    "parameter_server": "sagemaker_parameter_server_enabled",
    "mpi": "sagemaker_mpi_enabled",
    "pytorchddp": "sagemaker_pytorch_ddp_enabled",
    "torch": "sagemaker_torch_distributed_enabled",
    "dataparallel": "sagemaker_distributed_dataparallel_enabled",
    "mirrored": "sagemaker_multi_worker_mirrored_strategy_enabled",
}
"""In sagemaker-training's order of precedence."""

_MPI_OPTION_KEYS = {
    "mpi": "sagemaker_mpi_custom_mpi_options",
    "pytorchddp": "sagemaker_distributed_dataparallel_custom_mpi_options",
    "dataparallel": "sagemaker_distributed_dataparallel_custom_mpi_options",
}
_COMPILER_KEYS = (
    "sagemaker_pytorch_xla_multi_worker_enabled",
    "sagemaker_training_compiler_enabled",
)
_PLACEMENT_OPTIONS = {
    *("c", "n", "np", "N", "npernode", "pernode", "npersocket"),
    *("H", "host", "hostfile", "machinefile", "rankfile", "rf"),
}
_process_count = whole_number(1, MAX_PROCESSES_PER_HOST)


class WarningNote(str):
    """A note of the plan's that the job record keeps among its warnings."""

    warning: str

    def __new__(cls, warning: str) -> "WarningNote":
        note = super().__new__(cls, f"Warning: {warning}")
        note.warning = warning
        return note


class Distribution(NamedTuple):
    name: str = "none"
    """One of DISTRIBUTION_KEYS, or "none"."""
    total_processes: int | None = None
    mpi_options: tuple[str, ...] = ()
    variables: Mapping[str, str] = {}
    """What the MPI options export."""
    notes: tuple[str, ...] = ()
    needs_mpirun: bool = False
    """For the two that replace SMDDP. The toolkit starts them with mpirun, and code may use it."""
    first_task: str = "master"
    """For parameter servers: the first host's name in TF_CONFIG."""
    has_coordinator: bool = False
    """Whether that host drives the others, which only serve it and never end by themselves."""
    lends_server: bool = False
    """Whether those others run a plain server, because the script starts none."""
    has_store: bool = True
    """For torch: whether `train` serves the store. Otherwise rank 0 or the code's launcher does."""

    @property
    def replaces_smddp(self) -> bool:
        return self.name in ("pytorchddp", "dataparallel")

    @property
    def engine(self) -> str:
        if self.replaces_smddp:
            return "mpi" if self.needs_mpirun else "torch"
        return self.name


def read_distribution(job: Job) -> Distribution:
    _refuse_closed_features(job)
    asked = [name for name, key in DISTRIBUTION_KEYS.items() if platform_value(job, key, boolean)]
    if len(job.cluster.hosts) == 1 and asked[:1] == ["parameter_server"]:
        del asked[0]  # As in sagemaker-training, one host needs none.
    if not asked and job.driver_distribution:
        return _from_driver_file(job)
    if not asked:
        return Distribution("torch" if (job.settings.processes_per_host or 1) > 1 else "none")
    name, notes = asked[0], []
    text = platform_value(job, _MPI_OPTION_KEYS[name], str) if name in _MPI_OPTION_KEYS else None
    options, variables = _split_mpi_options(text or "", _MPI_OPTION_KEYS.get(name, ""))
    if name in ("pytorchddp", "dataparallel"):
        notes.append(f"The {name} distribution runs on torch.distributed, without AWS's SMDDP.")
    if "mp_parameters" in job.hyperparameters.sent:
        advice = closed_library_advice("smdistributed.modelparallel")
        notes.append(f"mp_parameters only goes to the script: {advice}")
    total = platform_value(job, "sagemaker_mpi_num_processes", whole_number(1))
    return Distribution(name, total if name == "mpi" else None, options, variables, tuple(notes))


def mpi_for_built_in(job: Job) -> Distribution:
    key = _MPI_OPTION_KEYS["mpi"]
    options, variables = _split_mpi_options(platform_value(job, key, str) or "", key)
    return Distribution("mpi", None, options, variables)


def requested_processes(job: Job) -> int | None:
    """The count for each host that an SDK sent, if any."""
    if count := job.driver_distribution.get("process_count_per_node"):
        try:
            return _process_count(str(count))
        except ValueError as expected:
            raise JobError(
                f"distributed.json: process_count_per_node must be {expected}, not {count!r}."
            ) from None
    return platform_value(job, "sagemaker_mpi_num_of_processes_per_host", _process_count)


def platform_value(job: Job, key: str, parse: Callable[[str], T]) -> T | None:
    text = job.hyperparameters.text(key)
    try:
        return parse(text) if text else None
    except ValueError as expected:
        raise bad_value(key, text or "", str(expected)) from None


def _from_driver_file(job: Job) -> Distribution:
    """SDK v3 writes no type into the file, so its keys must tell."""
    config = job.driver_distribution
    if config.get("smp"):
        raise JobError(f"distributed.json asks for smp: {closed_library_advice('torch.sagemaker')}")
    if "mpi_additional_options" in config:
        listed = config["mpi_additional_options"] or []
        if not isinstance(listed, list):
            raise JobError("distributed.json: mpi_additional_options must be a list.")
        options, variables = _split_mpi_options(" ".join(map(str, listed)), "distributed.json")
        return Distribution("mpi", None, options, variables)
    if config.keys() <= {"process_count_per_node", "smp"}:
        return Distribution("torch")
    raise JobError(
        f"distributed.json is for a driver of your own, with {', '.join(config)}. "
        "Under a tuner, use Torchrun or MPI."
    )


def _refuse_closed_features(job: Job) -> None:
    for key in _COMPILER_KEYS:
        if platform_value(job, key, boolean):
            raise JobError(
                f"{key}: SageMaker Training Compiler is one of AWS's closed libraries. "
                "Use torch.compile with torch_distributed, or TensorFlow's jit_compile.",
                hyperparameter=key,
            )


def _split_mpi_options(text: str, origin: str) -> tuple[tuple[str, ...], dict[str, str]]:
    """Exports are taken out: each host sets them itself, which keeps them off a command line."""
    try:
        words = iter(shlex.split(text))
    except ValueError as error:
        raise JobError(
            f"{origin}: {text!r} cannot be split into options: {error}.", hyperparameter=origin
        ) from None
    options: list[str] = []
    variables = {}
    for word in words:
        if word in ("-x", "--x"):
            name, has_value, value = next(words, "").partition("=")
            if has_value and name:
                variables[name] = value
        elif word.partition("=")[0] == "--NCCL_DEBUG":
            variables["NCCL_DEBUG"] = word.partition("=")[2] or next(words, "")
        else:
            options.append(word)
    _refuse_placement(options, origin)
    return tuple(options), variables


def _refuse_placement(options: Sequence[str], origin: str) -> None:
    for word in options:
        if word.startswith("-") and word.lstrip("-") in _PLACEMENT_OPTIONS:
            raise JobError(
                f"{origin}: {word} would change the hosts or the number of processes. "
                "Use processes_per_host, or sagemaker_mpi_num_processes.",
                hyperparameter=origin,
            )
