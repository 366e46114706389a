"""The commands that get a machine and an account ready: `build` and `doctor`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from .. import api
from ..doctor import examine, policies, usual_job
from ..terminal import plain
from .common import json_option, print_json, read_job, region_option, set_option

_COLOURS = {"ok": "green", "failed": "red", "warning": "yellow", "unknown": "yellow"}


@click.command()
@click.argument("target", metavar="[JOB|cpu|gpu]", type=click.Path(), required=False)
@click.option("--push", is_flag=True, help="Send it to ECR, and print its URIs.")
@region_option
@click.option("--requirements", type=click.Path(), help="Packages to add. [default: the job's]")
@click.option("--project", metavar="NAME", help="The name gains -for-NAME.")
@click.option("--framework", metavar="NAME", help="torch or tensorflow alone, which is smaller.")
@click.option("--cuda", metavar="13|12", help="12 suits older drivers and V100s. [default: 13]")
@click.option("--no-efa", is_flag=True, help="Leave EFA out of the gpu image.")
@click.option("--efa-url", metavar="URL", help="A mirror of AWS's EFA installer.")
@click.option("--efa-sha256", metavar="DIGEST", help="Its checksum, if it is of another version.")
@click.option("--shared-ssh-key", is_flag=True, help="Only for SDK v3's own MPI driver.")
@click.option("--repository", metavar="NAME", help="In ECR. [default: trainshed]")
@click.option("--registry", metavar="HOST", help="Another address of the account's registry.")
@click.option("--dry-run", is_flag=True, help="Print what would be done.")
@json_option
def build(target: str | None, as_json: bool, **options: str | bool | None) -> None:
    """Build the image that a job file names, with the job's requirements, or a plain one.

    The default is job.yaml, or else cpu. With --push, a job's image is the one that `submit` uses.
    """
    built = api.build(target, **options)
    if as_json:
        print_json([each._asdict() for each in built])
        return
    for each in built:
        click.echo("\n".join(each.uris or [each.image]))


@click.command()
@click.argument("job", type=click.Path(path_type=Path), required=False)
@set_option
@region_option
@click.option("--policy", is_flag=True, help="Print the least IAM policies for the job instead.")
@json_option
def doctor(
    job: Path | None, changes: Sequence[str], region: str | None, policy: bool, as_json: bool
) -> None:
    """Check that this machine and your AWS account can run JOB, by default job.yaml.

    It changes nothing. The exit code is 1 if a check has failed.
    """
    file = read_job(job or usual_job(), changes, {"sagemaker.region": region})
    if policy:
        print_json(policies(file))
        return
    checks = []
    for check in examine(file):
        checks.append(check)
        if not as_json:
            state = click.style(f"{check.state:8}", fg=_COLOURS[check.state])
            click.echo(f"{state} {check.name:12} {plain(check.detail)}")
    if as_json:
        print_json([check._asdict() for check in checks])
    sys.exit(int(any(check.state == "failed" for check in checks)))
