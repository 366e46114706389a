"""`trainshed predict` and `trainshed serve`, which answer on this machine."""

import http.client
import json
import signal
import sys
from collections.abc import Mapping
from functools import partial

import click

from ...contract.errors import JobError
from ...contract.machine import free_port
from ..api import find_job
from ..serving.inputs import read_input
from ..serving.local import HOST, opened_model, running
from ..terminal import harmless, say
from .common import region_option, variables_option

_model_argument = click.argument("model", metavar="RUN_OR_JOB")
_image_option = click.option("--image", help="The image that serves. [default: the job's]")
_engine_option = click.option(
    "--engine",
    type=click.Choice(["auto", "docker", "processes"]),
    default="auto",
    help="Use a container, or this Python. [default: a container, if Docker answers]",
)
_FOR_ONE_REQUEST = {
    "SAGEMAKER_MODEL_SERVER_WORKERS": "1",
    "SAGEMAKER_MODEL_SERVER_TIMEOUT": "3600",
    "SAGEMAKER_MAX_PAYLOAD_IN_MB": "0",
}


@click.command()
@_model_argument
@click.argument("given", metavar="INPUT")
@click.option("--content-type", help="INPUT's type. [default: by its name]")
@click.option("--accept", default="*/*", help="The answer's type, such as text/csv.")
@click.option("--verbose", "-v", is_flag=True, help="Show the server's log.")
@_image_option
@_engine_option
@variables_option
@region_option
def predict(
    model: str,
    given: str,
    content_type: str | None,
    accept: str,
    verbose: bool,
    image: str | None,
    engine: str,
    variables: Mapping[str, str],
    region: str | None,
) -> None:
    """Print a model's answer to INPUT: a text, JSON, a file, or - for standard input.

    RUN_OR_JOB is a run's folder, a SageMaker job's name, a model's folder or a model.tar.gz.
    """
    body, content_type = read_input(given, content_type)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    variables = {**_FOR_ONE_REQUEST, **variables}
    show = _show_log if verbose else lambda _: None
    with (
        opened_model(model, partial(find_job, region=region)) as opened,
        running(opened, engine, image, free_port(), variables, show) as server,
    ):
        try:
            _print_answer(server.post(body, {"Content-Type": content_type, "Accept": accept}))
        except (OSError, http.client.HTTPException) as error:
            raise JobError(f"The answer broke off: {error!r}. --verbose shows the log.") from None


@click.command()
@_model_argument
@click.option(
    "--port", type=click.IntRange(1, 65535), default=8080, help="On 127.0.0.1. [default: 8080]"
)
@_image_option
@_engine_option
@variables_option
@region_option
def serve(
    model: str,
    port: int,
    image: str | None,
    engine: str,
    variables: Mapping[str, str],
    region: str | None,
) -> None:
    """Serve a model to this machine only, until Ctrl-C.

    RUN_OR_JOB is a run's folder, a SageMaker job's name, a model's folder or a model.tar.gz.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            opened_model(model, partial(find_job, region=region)) as opened,
            running(opened, engine, image, port, variables, _show_log) as server,
        ):
            click.echo(f"http://{HOST}:{port}/invocations")
            say("Send requests to that address. Ctrl-C stops the server.")
            server.wait()
            raise server.ending()
    except KeyboardInterrupt:
        say("The server is stopped.")


def _print_answer(response: http.client.HTTPResponse) -> None:
    if response.status >= 400:
        message = response.read().decode(errors="replace")
        if message.startswith('{"error": {"message":'):
            message = json.loads(message)["error"]["message"]
        raise JobError(f"The answer is {response.status}: {message}")
    is_shown, last = sys.stdout.isatty(), b"\n"
    while part := response.read1():
        sys.stdout.buffer.write(last := harmless(part) if is_shown else part)
        sys.stdout.flush()
    if is_shown and not last.endswith(b"\n"):
        click.echo()


def _show_log(chunk: bytes) -> None:
    click.echo(harmless(chunk), err=True, nl=False)
