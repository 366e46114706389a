"""A built-in model as a program."""

from functools import partial

from ..contract import builtin_protocol
from ..contract.errors import JobError, bad_value
from ..contract.job import Job
from ..contract.machine import Machine
from ..contract.settings import MAX_PROCESSES_PER_HOST
from ..contract.team import find_team
from .catalog import choose_model
from .declaration import Model, Options
from .distribution import Distribution, mpi_for_built_in, requested_processes
from .program import Program


def built_in_program(job: Job, machine: Machine) -> Program:
    module, model = choose_model(job)
    team = find_team(job, is_distributed=False)
    texts = {key: job.hyperparameters.text(key) for key in job.hyperparameters.user_keys}
    given = [(key, text) for key, text in texts.items() if text is not None]
    options = model.parse_options(given)
    if job.cluster.current_host in team.hosts:
        model.check_channels(job.channels)
    if job.settings.framework not in (None, model.framework):
        raise JobError(
            f"trainshed_framework: the {model.name} model runs on {model.framework}.",
            hyperparameter="trainshed_framework",
        )
    python = machine.python_for(model.framework)
    asked_for = (
        options.own[model.processes_option]
        if model.processes_option
        else _share_of_world(job, model, options, len(team.hosts))
    )
    processes = (
        job.settings.processes_per_host
        or asked_for
        or requested_processes(job)
        or machine.gpus
        or 1
    )
    world_size = processes * len(team.hosts)
    if model.check:
        model.check(options, world_size)
    known = {use.name for use in model.channels}
    notes = [
        f"The {model.name} model does not read channel {name!r}, unless an option points there."
        for name in job.channels
        if name not in known
    ]
    if asked_for not in (None, processes):
        overridden = model.processes_option or model.world_size_option
        notes.append(f"trainshed_processes_per_host overrides {overridden}.")
    distribution = mpi_for_built_in(job) if model.engine == "mpi" else Distribution(model.engine)
    estimate = model.estimate_memory
    return Program(
        name=model.name,
        is_built_in=True,
        distribution=distribution,
        team=team,
        processes=processes,
        python=python,
        # A script's arguments would do, but they flatten objects and rewrite lists.
        command=(python, "-m", module, *(f"--{key}={text}" for key, text in given)),
        folder=job.layout.root,
        variables={
            **distribution.variables,
            builtin_protocol.CHECKPOINTS_VARIABLE: str(job.built_in_checkpoints),
            builtin_protocol.MISMATCH_VARIABLE: job.settings.on_checkpoint_mismatch or "refuse",
            builtin_protocol.TENSORBOARD_VARIABLE: str(job.layout.tensorboard),
            builtin_protocol.START_TIMEOUT_VARIABLE: str(job.settings.start_timeout),
        },
        notes=tuple(notes),
        estimate_memory=partial(estimate, options, world_size) if estimate else None,
    )


def _share_of_world(job: Job, model: Model, options: Options, hosts: int) -> int | None:
    if model.world_size_option is None or options.own[model.world_size_option] is None:
        return None
    world_size: int = options.own[model.world_size_option]
    fits = world_size % hosts == 0 and world_size <= hosts * MAX_PROCESSES_PER_HOST
    if not fits and not job.settings.processes_per_host:
        raise bad_value(
            options.spelling[model.world_size_option],
            str(world_size),
            f"a multiple of the {hosts} hosts, with at most {MAX_PROCESSES_PER_HOST} on each",
        )
    return world_size // hosts
