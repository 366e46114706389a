"""`trainshed deploy`, `undeploy` and `transform`, which serve a job's model on SageMaker."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from ...contract.errors import JobError
from ...contract.verdict import FAILED
from ...supervise.code.s3 import split_uri
from ..api import find_job
from ..cloud import s3
from ..cloud.aws import Aws, explained
from ..cloud.description import masked
from ..cloud.job import SageMakerJob
from ..cloud.target import unique_name
from ..serving.inputs import type_of_file
from ..serving.requests import Choices, Deployment
from ..serving.resources import Resources
from ..source.files import channel_files
from ..terminal import say
from .common import json_option, print_json, region_option, variables_option

_SHARED_OPTIONS = (
    click.argument("job"),
    click.option(
        "--instance-type",
        help="The hardware. [default: ml.g4dn.xlarge if the job had GPUs, else ml.m5.xlarge]",
    ),
    click.option("--instances", type=click.IntRange(1), default=1, help="How many. [default: 1]"),
    click.option("--image", help="An image in ECR. [default: the job's]"),
    click.option("--role", help="An IAM role's ARN. [default: the job's]"),
    variables_option,
    region_option,
    click.option("--dry-run", is_flag=True, help="Print the requests, and create nothing."),
    click.option("--detach", "-d", is_flag=True, help="Do not wait."),
    click.option("--lookups/--no-lookups", default=True, help="Ask ECR what the image can do."),
    json_option,
)


def _shared_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_SHARED_OPTIONS):
        command = option(command)
    return command


@click.command()
@_shared_options
@click.option("--name", help="The endpoint's name. [default: the job's]")
def deploy(
    job: str,
    region: str | None,
    name: str | None,
    dry_run: bool,
    detach: bool,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Make an endpoint for the model of the SageMaker job JOB. It is billed until `undeploy`."""
    trained, choices = _sagemaker_job(job, region), Choices(**chosen)
    deployment = Deployment(trained, trained.aws, choices)
    resources = Resources(trained.aws, name or trained.name)
    requests = deployment.for_endpoint(resources.name)
    billing = (
        f"billed for {choices.instances} x {deployment.instance_type}, used or not, until you "
        f"run: {resources.undeploy_command}"
    )
    if dry_run:
        print_json(masked(requests, choices.secrets))
        say(f"Nothing was created. The endpoint would be {billing}")
        return
    resources.create(requests)
    say(f"The endpoint {resources.name} is starting, which takes some minutes. It is {billing}")
    with _detaching(f"The endpoint goes on, and is {billing}"):
        state, reason = ("Creating", "") if detach else resources.wait_for("Endpoint")
    facts = {"endpoint": resources.name, "region": trained.aws.region, "state": state}
    facts |= {"instance_type": deployment.instance_type, "reason": reason}
    _print(facts | {"instances": choices.instances}, resources.name, as_json)
    if state not in ("Creating", "InService"):
        say(f"The endpoint's state is {state}: {reason}\nRemove it: {resources.undeploy_command}")
        sys.exit(FAILED)


@click.command()
@click.argument("name")
@region_option
@json_option
def undeploy(name: str, region: str | None, as_json: bool) -> None:
    """Delete the endpoint NAME, which ends its bill. The model's files stay in S3."""
    aws = Aws(region)
    deleted = Resources(aws, name).delete()
    if not deleted:
        raise JobError(
            f"There is no endpoint {name} in {aws.region}. Check --region and AWS_PROFILE."
        )
    _print(
        {"endpoint": name, "deleted": deleted}, f"Deleted {name}: {', '.join(deleted)}.", as_json
    )


@click.command()
@_shared_options
@click.argument("source", metavar="INPUT")
@click.option("--output", help="The folder in S3 for the answers. [default: beside the job's]")
@click.option("--content-type", help="The type of INPUT's files. [default: by their names]")
@click.option("--accept", help="The answers' type, such as text/csv.")
def transform(
    job: str,
    region: str | None,
    source: str,
    output: str | None,
    content_type: str | None,
    accept: str | None,
    dry_run: bool,
    detach: bool,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Answer every file of INPUT with the model of the SageMaker job JOB, in a batch job.

    INPUT is an s3:// prefix, or a file or folder to upload. Each file gives NAME.out in S3.
    """
    trained, choices = _sagemaker_job(job, region), Choices(**chosen)
    aws = trained.aws
    deployment, resources = (
        Deployment(trained, aws, choices),
        Resources(aws, unique_name(trained.name)),
    )
    results = deployment.description["OutputDataConfig"]
    own_folder = f"{results['S3OutputPath'].rstrip('/')}/{resources.name}"
    if not source.startswith("s3://") and not Path(source).exists():
        raise JobError(f"There is no file or folder {source}.")
    files = {} if source.startswith("s3://") else channel_files(Path(source))
    names = list(files) or _first_keys(aws, source)
    source, output = f"{own_folder}/input/" if files else source, output or f"{own_folder}/output/"
    content_type = content_type or _one_type(names)
    requests = deployment.for_transform(resources.name, source, output, content_type, accept)
    if dry_run:
        print_json(masked(requests, choices.secrets))
        return
    if files:
        s3.upload(aws, files, source, results.get("KmsKeyId"), resume=False)
    resources.create(requests)
    say(f"The transform job {resources.name} is starting. It is billed while it runs.")
    stop = f"aws sagemaker stop-transform-job --transform-job-name {resources.name}"
    with _detaching(f"The job goes on. To stop it: {stop} --region {aws.region}"):
        state, reason = ("InProgress", "") if detach else resources.wait_for("TransformJob")
    facts = {"transform": resources.name, "state": state, "output": output, "reason": reason}
    _print(facts, output, as_json)
    if not detach:
        resources.delete()
    if state not in ("InProgress", "Completed"):
        say(f"The transform job's state is {state}. {reason}")
        sys.exit(FAILED)


def _sagemaker_job(text: str, region: str | None) -> SageMakerJob:
    job = find_job(text, region)
    if not isinstance(job, SageMakerJob):
        raise JobError(
            f"{text} is a run on this machine, which `trainshed serve` and `trainshed predict` "
            "take. This command needs a job that ran on SageMaker."
        )
    return job


def _first_keys(aws: Aws, uri: str) -> list[str]:
    keys = []
    if uri.startswith("s3://"):
        bucket, prefix = split_uri(uri)
        with explained(f"list {uri}", "s3:ListBucket"):
            listed = aws.client("s3").list_objects_v2(Bucket=bucket, Prefix=prefix)
        keys = [each["Key"] for each in listed.get("Contents", []) if each["Size"]]
    if not keys:
        raise JobError(f"{uri} has no files.")
    return keys


def _one_type(names: list[str]) -> str:
    """A transform job sends every file with one type."""
    examples = {type_of_file(name): name for name in names}
    if None not in examples and all(str(kind).startswith("image/") for kind in examples):
        return "application/x-image" if len(examples) > 1 else str(*examples)
    if None in examples or len(examples) > 1:
        raise JobError(
            f"The names do not show one type: {', '.join(examples.values())}. Give --content-type."
        )
    return str(*examples)


@contextlib.contextmanager
def _detaching(note: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, JobError):
        say(note)
        raise


def _print(facts: dict[str, Any], text: str, as_json: bool) -> None:
    if as_json:
        print_json(facts)
    else:
        click.echo(text)
