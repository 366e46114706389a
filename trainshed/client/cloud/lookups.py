"""Asks AWS whether what a job names is there, before anything is uploaded or paid for."""

import contextlib
import itertools
import json
import re
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...contract.efa import SECURITY_GROUP_RULE
from ...contract.errors import JobError
from ...contract.hyperparameters import Hyperparameters
from ...contract.settings import read_settings
from ...supervise.code.s3 import split_uri
from ..jobfile.document import Keys
from ..jobfile.job_file import JobFile
from ..terminal import say
from . import rules
from .aws import Aws, Denied, Missing, explained
from .rules import Outlook, architecture, check_image, has_gpus, instance_types, training_types
from .s3 import as_folder, names_beginning
from .target import ECR_IMAGE, Target, image_keys

CUDA_LABEL = "trainshed.cuda"
_MAX_CONFIG_BYTES = 8 * 2**20
_TIMEOUT = 30
_RULE_FIELDS = {"inbound": "IpPermissions", "outbound": "IpPermissionsEgress"}


class _Build(NamedTuple):
    architecture: str
    labels: Mapping[str, str]


def look_up(file: JobFile, target: Target, outlook: Outlook, aws: Aws) -> None:
    with _if_allowed():
        check_image_in_ecr(file, target, aws)
    for keys, uri in inputs_in_s3(file).items():
        with _if_allowed():
            check_prefix(file, keys, uri, aws)
    for keys, uri in outputs_in_s3(file).items():
        with _if_allowed():
            check_bucket(file, keys, uri, aws)
    _check_instances(file, target, outlook, aws)


def inputs_in_s3(file: JobFile) -> dict[Keys, str]:
    channels = file.channels.items()
    uris: dict[Keys, str] = {("channels", name, "s3"): c.s3 for name, c in channels if c.s3}
    if isinstance(file.source, str):
        uris["source",] = file.source
    return uris


def outputs_in_s3(file: JobFile) -> dict[Keys, str]:
    """Those that the job file names itself."""
    given = {key: getattr(file.sagemaker, key) for key in ("output", "checkpoints", "tensorboard")}
    return {("sagemaker", key): uri for key, uri in given.items() if isinstance(uri, str)}


def has_default_bucket(target: Target, aws: Aws) -> bool:
    """Anyone can take a bucket's name, so its owner is checked before code goes there."""
    bucket, s3 = split_uri(target.output)[0], aws.client("s3")
    try:
        with explained(f"use the bucket {bucket}", "s3:ListBucket"):
            s3.list_objects_v2(Bucket=bucket, MaxKeys=1, ExpectedBucketOwner=target.account)
    except Denied as error:
        raise Denied(f"{error} sagemaker.output names another bucket.") from None
    except Missing:
        return False
    return True


def ensure_default_bucket(target: Target, aws: Aws) -> None:
    if has_default_bucket(target, aws):
        return
    bucket, s3 = split_uri(target.output)[0], aws.client("s3")
    say(f"Creating the bucket {bucket}, since sagemaker.output names none.")
    place = {"CreateBucketConfiguration": {"LocationConstraint": target.region}}
    with explained(f"create the bucket {bucket}", "s3:CreateBucket"):
        s3.create_bucket(Bucket=bucket, **({} if target.region == "us-east-1" else place))


@contextlib.contextmanager
def _if_allowed() -> Iterator[None]:
    try:
        yield
    except Denied as error:  # The job's role may well see what the caller cannot.
        say(f"Warning: {error}")


@contextlib.contextmanager
def _looking(
    file: JobFile, at: Keys, thing: str, permission: str, hint: str = ""
) -> Iterator[None]:
    try:
        with explained(f"look for {thing}", permission):
            yield
    except Missing:
        raise file.places.error(at, f"{thing} does not exist.{hint}") from None
    except Denied:
        raise Denied(f"{thing} is not checked, since you lack {permission}.") from None


def check_bucket(file: JobFile, at: Keys, uri: str, aws: Aws) -> None:
    bucket, key = split_uri(uri)
    hint = f" Create it: aws s3 mb s3://{bucket} --region {aws.region}"
    with _looking(file, at, f"the bucket {bucket}", "s3:ListBucket", hint):
        aws.client("s3").list_objects_v2(Bucket=bucket, Prefix=as_folder(key), MaxKeys=1)


def check_prefix(file: JobFile, at: Keys, uri: str, aws: Aws) -> None:
    bucket, key = split_uri(uri)
    with _looking(file, at, uri, "s3:ListBucket", " Correct the URI, or upload the data."):
        found = list(itertools.islice(names_beginning(aws, bucket, key), 2))
        if not found:
            raise Missing
        folder = as_folder(key)
        others = [] if folder == key else [each for each in found if each != folder]
        if others and (folder in found or any(names_beginning(aws, bucket, folder))):
            raise file.places.error(
                at,
                f"{uri} also matches {others[0]}, which SageMaker would add to the folder's files. "
                "End it with / to leave that out, or give --no-lookups to take both.",
            )


def image_labels(aws: Aws, image: str) -> Mapping[str, str] | None:
    """Those of its build for x86, or nothing if they cannot be read."""
    try:
        with explained(f"look for the image {image}", "ecr:BatchGetImage"):
            content = _manifest(aws, image)
            if digest := _digests_by_architecture(content).get("amd64"):
                content = _manifest(aws, image, digest)
            build = _read_build(aws, image, content) if "config" in content else None
    except Missing:
        raise JobError(f"The image {image} does not exist. Name another with --image.") from None
    except Denied as error:  # The role may well see what the caller cannot.
        say(f"Warning: the image is not checked. {error}")
        return None
    return build.labels if build else None


def check_image_in_ecr(file: JobFile, target: Target, aws: Aws, is_thorough: bool = False) -> None:
    """Unless it `is_thorough`, it reads how the image was built only for unusual instances."""
    hint = " Push it: `trainshed build --push` does so for trainshed's images."
    thing = f"the image {target.image}"
    types = list(instance_types(file))
    with _looking(file, image_keys(file), thing, "ecr:BatchGetImage", hint):
        content = _manifest(aws, target.image)
        if types and (digests := _digests_by_architecture(content)):
            check_image(file, list(digests))
            content = _manifest(aws, target.image, digests[architecture(types[0])])
    if "config" not in content or not (is_thorough or any(map(_suits_few_images, types))):
        return
    with _looking(file, image_keys(file), "the image's build", "ecr:GetDownloadUrlForLayer"):
        if build := _read_build(aws, target.image, content):
            check_image(file, [build.architecture], build.labels.get(CUDA_LABEL) or "")


def _parts(image: str) -> tuple[re.Match[str], dict[str, str]]:
    """Those of its name, and ECR's arguments for its repository."""
    parts = ECR_IMAGE.fullmatch(image)
    if not parts:
        raise JobError(
            f"SageMaker takes images from ECR, and {image} is not the name of one there."
        )
    return parts, {"registryId": parts["account"], "repositoryName": parts["repository"]}


def _manifest(aws: Aws, image: str, digest: str | None = None) -> Any:
    parts, repository = _parts(image)
    digest = digest or parts["digest"]
    wanted = {"imageDigest": digest} if digest else {"imageTag": parts["tag"] or "latest"}
    found = aws.client("ecr").batch_get_image(**repository, imageIds=[wanted])["images"]
    if not found:
        raise Missing
    return json.loads(found[0]["imageManifest"])


def _digests_by_architecture(manifest: Any) -> dict[str, str]:
    """An index has an image for each platform, and attestations, whose platform is unknown."""
    digests = {
        each.get("platform", {}).get("architecture", "unknown"): each["digest"]
        for each in manifest.get("manifests", [])
    }
    digests.pop("unknown", None)
    return digests


def _suits_few_images(name: str) -> bool:
    return name.startswith((rules.V100, *rules.NEURON)) or architecture(name) != "amd64"


def _read_build(aws: Aws, image: str, manifest: Any) -> _Build | None:
    address = aws.client("ecr").get_download_url_for_layer(
        **_parts(image)[1], layerDigest=manifest["config"]["digest"]
    )
    try:
        with urllib.request.urlopen(address["downloadUrl"], timeout=_TIMEOUT) as response:
            build = json.loads(response.read(_MAX_CONFIG_BYTES))
        return _Build(build["architecture"], build["config"].get("Labels") or {})
    except (OSError, ValueError, KeyError) as error:
        say(f"Warning: the image's architecture and CUDA version are not checked: {error}")
        return None


def _check_instances(file: JobFile, target: Target, outlook: Outlook, aws: Aws) -> None:
    """EC2 is asked only where the answer matters."""
    on_gpus = list(filter(has_gpus, training_types(file)))
    may_use_efa = bool(on_gpus and file.hosts > 1 and target.security_groups)
    if not (outlook.refusals or file.sagemaker.volume_kms_key or may_use_efa):
        return
    for name in instance_types(file):
        try:
            with explained(f"describe {name}", "ec2:DescribeInstanceTypes"):
                answer = aws.client("ec2").describe_instance_types(InstanceTypes=[name[3:]])
        except (Denied, Missing) as error:
            say(f"Warning: the GPUs, disks and EFA of {name} are not checked. {error}")
            continue
        for facts in answer["InstanceTypes"]:
            gpus = sum(each["Count"] for each in facts.get("GpuInfo", {}).get("Gpus", []))
            if gpus in outlook.refusals and name in training_types(file):
                raise outlook.refusals[gpus]
            if file.sagemaker.volume_kms_key and facts.get("InstanceStorageSupported"):
                problem = f"{name} has disks of its own, for which SageMaker takes no key."
                raise file.places.error(("sagemaker", "volume_kms_key"), problem)
            if may_use_efa and name in on_gpus and facts.get("NetworkInfo", {}).get("EfaSupported"):
                _check_security_groups(file, name, list(target.security_groups), aws)


def _check_security_groups(file: JobFile, instance_type: str, ids: list[str], aws: Aws) -> None:
    at, named = ("sagemaker", "security_groups"), " or ".join(ids)
    thing = f"the security group {named}"
    with _if_allowed(), _looking(file, at, thing, "ec2:DescribeSecurityGroups"):
        groups = aws.client("ec2").describe_security_groups(GroupIds=ids)["SecurityGroups"]
        lacking = [
            direction
            for direction, field in _RULE_FIELDS.items()
            if not any(_opens_to(rule, ids) for group in groups for rule in group.get(field, []))
        ]
        if not lacking:
            return
        problem = (
            f"NCCL would hang on the EFA of {instance_type}, for lack of an "
            f"{' and an '.join(lacking)} rule in {named}. {SECURITY_GROUP_RULE}"
        )
        settings = read_settings(Hyperparameters(file.hyperparameters), file.environment)
        if instance_type.startswith("ml.p") or settings.require_efa:
            raise file.places.error(at, f"{problem} --no-lookups submits the job anyway.")
        # SageMaker gives no adapter to some of the smaller types that EC2 lists as having one.
        say(f"Warning: {problem}")


def _opens_to(rule: Any, ids: list[str]) -> bool:
    """EFA's traffic has no IP addresses, so only a rule that names a group can match it."""
    is_for_all_traffic = rule["IpProtocol"] == "-1"
    peers = rule.get("UserIdGroupPairs", [])
    return is_for_all_traffic and any(peer.get("GroupId") in ids for peer in peers)
