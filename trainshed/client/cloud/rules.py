"""What is wrong with a job and can be known without asking AWS, beyond the API's limits."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...contract.errors import JobError
from ...dispatch.catalog import built_in_models
from ...dispatch.plan import Plan
from ...supervise.code.s3 import split_uri
from ..jobfile.document import Keys
from ..jobfile.job_file import JobFile
from ..jobfile.rehearsal import container_rehearsal
from ..jobfile.replay import CODE_CHANNEL
from ..jobfile.schema import DAY
from ..script_metrics import USUAL_DEFINITIONS
from ..terminal import say
from .s3 import is_directory_bucket
from .target import ECR_IMAGE, Target, image_keys

_MAX_RUN = 28 * DAY
_MAX_METRICS = 40
_GPU_COUNTS = (8, 4, 2, 1)
_ANY_CPUS = 8
K80, V100 = "ml.p2.", "ml.p3"
NEURON = ("ml.trn", "ml.inf")
_VPC_KEYS = (
    "sagemaker.subnets and sagemaker.security_groups "
    "(or SAGEMAKER_SUBNET_IDS and SAGEMAKER_SECURITY_GROUP_IDS)"
)


class Outlook(NamedTuple):
    plan: Plan
    refusals: dict[int, JobError]
    """By the number of GPUs on a host that would bring each about."""


def instance_types(file: JobFile) -> dict[str, Keys]:
    """Each that the job may get, in the order of preference, with the key that names it."""
    options = file.sagemaker
    if options.instance_type:
        return dict.fromkeys(options.instance_type, ("sagemaker", "instance_type"))
    return {
        group.instance_type: ("sagemaker", "instance_groups", name, "instance_type")
        for name, group in options.instance_groups.items()
    }


def training_types(file: JobFile) -> list[str]:
    """The instance types of the hosts that train."""
    options = file.sagemaker
    chosen = [options.instance_groups[name].instance_type for name in options.training_groups]
    return chosen or list(instance_types(file))


def has_gpus(instance_type: str) -> bool:
    return re.match(r"ml\.[gp]\d", instance_type) is not None


def architecture(instance_type: str) -> str:
    """As Docker names it. NVIDIA's Grace is the gb of p6e-gb200, and Graviton the g of c7g."""
    return "arm64" if re.match(r"ml\.(\w+-gb\d|[a-z]+\d+g)", instance_type) else "amd64"


def plan_ahead(file: JobFile) -> Outlook:
    """A type's name does not tell its GPUs, so only what fails with any number is refused."""
    plans, refusals = [], {}
    for gpus in _GPU_COUNTS if any(map(has_gpus, training_types(file))) else (0,):
        try:
            plans.append(container_rehearsal(file, _ANY_CPUS, gpus * file.hosts).check())
        except JobError as error:
            refusals[gpus] = error
    if not plans:
        raise next(iter(refusals.values()))
    return Outlook(plans[0], refusals)


def metrics_to_define(file: JobFile, plan: Plan) -> dict[str, str]:
    """The job file's own replace others of the same name, and those others get the room left."""
    own, offered = file.sagemaker.metrics, USUAL_DEFINITIONS
    if plan.program.is_built_in:
        model = next(each for each in built_in_models().values() if each.name == plan.program.name)
        offered = dict(model.metrics)
    usual = [(name, regex) for name, regex in offered.items() if name not in own]
    return own | dict(usual[: max(0, _MAX_METRICS - len(own))])


def check_options(file: JobFile) -> None:
    if file.is_request:
        raise JobError(f"{file.path} is a request, which `run` replays. `submit` takes a job file.")
    for option, problem in _conflicts(file):
        raise file.places.error(("sagemaker", option), problem)
    if file.script and file.sagemaker.network_isolation and CODE_CHANNEL in file.channels:
        problem = f"under network_isolation the source needs the name {CODE_CHANNEL}. Rename it."
        raise file.places.error(("channels", CODE_CHANNEL), problem)


def check_target(file: JobFile, target: Target) -> None:
    if bool(target.subnets) != bool(target.security_groups):
        given = "subnets" if target.subnets else "security_groups"
        raise file.places.error(("sagemaker", given), f"a VPC needs both {_VPC_KEYS}.")
    for name in () if target.subnets else target.file_systems:
        problem = f"{name} is on a file system, which only a job in its VPC reaches."
        raise file.places.error(("channels", name), f"{problem} Set {_VPC_KEYS}.")
    image = ECR_IMAGE.fullmatch(target.image)
    assert image
    if image["repository"].rpartition("/")[2] == "trainshed":
        without_project = (image["tag"] or "").partition("-for-")[0]
        _check_our_image(file, target.image, tag_words=without_project.split("-"))
    for name in instance_types(file):
        if name.startswith((K80, V100)):
            say(
                f"Warning: AWS has retired {name}'s family from EC2, so the job may never get a "
                "host. ml.g5, ml.g6e and ml.p4d are current."
            )


def check_image(file: JobFile, architectures: Sequence[str], build: str = "") -> None:
    """`build` is known only of trainshed's own images: cpu, or the version of CUDA."""
    has_cuda = build not in ("", "cpu")
    for name, keys in instance_types(file).items():
        if architecture(name) not in architectures:
            problem = (
                f"{name} runs {architecture(name)} images, and this one is for "
                f"{' and '.join(architectures)}. Use another instance type, or another image."
            )
        elif build and name.startswith(NEURON):
            problem = (
                f"this image cannot use the chips of {name}, and would train on its "
                "CPUs. Use an instance type with GPUs, or your own image with AWS's Neuron SDK."
            )
        elif has_cuda and name.startswith(K80):
            problem = f"{name} has K80 GPUs, which CUDA {build} does not support."
        elif has_cuda and name.startswith(V100) and build != "12":
            keys = image_keys(file) if image_keys(file) in file.places else keys
            problem = (
                f"{name} has V100 GPUs, for which a CUDA {build} image has no kernels. "
                "Use trainshed:gpu-cuda12, or a newer instance type."
            )
        else:
            continue
        raise file.places.error(keys, problem)


def _check_our_image(file: JobFile, image: str, tag_words: list[str]) -> None:
    if tag_words[0] == "gpu":
        is_12 = "cuda12" in tag_words or "tensorflow" in tag_words  # TensorFlow has no other build.
        check_image(file, ["amd64"], "12" if is_12 else "13")
    elif tag_words[0] == "cpu":
        check_image(file, ["amd64"], "cpu")
        if any(map(has_gpus, training_types(file))):
            problem = f"{image} cannot use the GPUs that you would pay for."
            if not file.sagemaker.image:  # It is the default, or was named for rehearsals.
                remedy = "Set sagemaker.image to trainshed:gpu, or to this image if you mean it."
                raise file.places.error(("image",), f"{problem} {remedy}")
            say(f"Warning: {problem}")


def _conflicts(file: JobFile) -> Iterator[tuple[str, str]]:
    options = file.sagemaker
    if bool(options.instance_type) == bool(options.instance_groups):
        yield "instance_type", "give either sagemaker.instance_type or sagemaker.instance_groups."
    if len(set(options.instance_type)) < len(options.instance_type):
        yield "instance_type", "name each instance type only once."
    if options.spot and options.instance_type[1:]:
        yield "spot", "SageMaker takes a list of instance types only for a job that is not spot."
    if options.training_plan and options.instance_type[1:]:
        yield "training_plan", "a training plan has one instance type. Name only that."
    if options.training_plan and options.spot:
        yield "spot", "a training plan's instances are reserved, so they cannot be spot."
    if options.training_plan and options.max_cost:
        yield "max_cost", "a training plan is paid for in advance. Limit the job with max_run."
    if options.max_run > _MAX_RUN:
        yield "max_run", "SageMaker runs a job for at most 28 days."
    if options.spot and not options.checkpoints:
        yield "spot", "without checkpoints, an interruption loses all work. Leave them on."
    if options.max_wait is not None and not options.spot:
        yield "max_wait", "max_wait applies only to a spot job."
    if options.max_wait is not None and options.max_wait < options.max_run:
        yield "max_wait", f"max_wait includes the run, so it must be at least {options.max_run} s."
    if options.kms_key and is_directory_bucket(split_uri(options.output or "")[0]):
        yield "kms_key", "SageMaker takes no key for output that goes to a directory bucket."
    if options.keep_alive and options.spot:
        yield "keep_alive", "SageMaker keeps no warm pool of spot instances."
    if options.keep_alive and options.instance_groups:
        yield "keep_alive", "SageMaker keeps no warm pool of instance groups."
