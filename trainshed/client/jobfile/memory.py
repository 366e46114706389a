"""Whether a built-in model fits in the GPUs of the job's instance type."""

from collections.abc import Iterator

from ...dispatch.declaration import GIB
from ...dispatch.plan import Plan
from .job_file import JobFile
from .rehearsal import container_rehearsal

_FOUR_AND_EIGHT = {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8}
_TWO_FOUR_AND_EIGHT = {"12xlarge": 2, "24xlarge": 4, "48xlarge": 8}
_FAMILIES = {
    "g4dn": (15, {"12xlarge": 4}),
    "g5": (22, _FOUR_AND_EIGHT),
    "g6": (22, _FOUR_AND_EIGHT),
    "g6e": (44, _FOUR_AND_EIGHT),
    "g7": (32, _TWO_FOUR_AND_EIGHT),
    "g7e": (96, _TWO_FOUR_AND_EIGHT),
    "p3": (16, {"8xlarge": 4, "16xlarge": 8}),
    "p3dn": (32, {"24xlarge": 8}),
    "p4d": (40, {"24xlarge": 8}),
    "p4de": (80, {"24xlarge": 8}),
    "p5": (80, {"48xlarge": 8}),
    "p5e": (140, {"48xlarge": 8}),
    "p5en": (140, {"48xlarge": 8}),
    "p6-b200": (179, {"48xlarge": 8}),
    "p6-b300": (268, {"48xlarge": 8}),
}
"""A GPU's GiB, and the sizes that have more than one GPU."""


def memory_notes(file: JobFile, plan: Plan) -> Iterator[str]:
    """For each instance type whose GPUs are known, or else for the plan's own processes."""
    if not plan.program.estimate_memory:
        return
    channels = {name: each.local for name, each in file.channels.items() if each.local}
    estimate = plan.program.estimate_memory(channels)
    if estimate is None:
        yield "Memory: there is no estimate, since the model's size is not known here."
        return
    known = list(_known_gpus(file))
    for instance_type, count, gibibytes in known:
        program = container_rehearsal(file, cpus=8, gpus=count * file.hosts).check().program
        if program.estimate_memory and (there := program.estimate_memory(channels)):
            yield f"Memory on {instance_type}: {there.describe()}"
            if warning := there.warning(gibibytes * GIB):
                yield f"Warning: {warning}"
    if not known:
        yield f"Memory: {estimate.describe()}"


def _known_gpus(file: JobFile) -> Iterator[tuple[str, int, int]]:
    """Each instance type that may train, with the number of its GPUs and their GiB."""
    options, groups = file.sagemaker, file.sagemaker.instance_groups
    of_groups = [groups[name].instance_type for name in options.training_groups or groups]
    for instance_type in dict.fromkeys([*options.instance_type, *of_groups]):
        family, _, size = instance_type.removeprefix("ml.").partition(".")
        if family in _FAMILIES:
            gibibytes, counts = _FAMILIES[family]
            yield instance_type, counts.get(size, 1), gibibytes
