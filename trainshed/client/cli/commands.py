"""The table of commands. A command's file is loaded when it is used, so that --help is quick."""

import importlib
import sys
from typing import NamedTuple

import click
from click.shell_completion import CompletionItem

from ... import __version__
from ...contract.errors import JobError, suggest
from ...contract.verdict import FAILED
from ..terminal import say


class Listed(NamedTuple):
    module: str
    """The file in this folder that defines the command, under the command's own name."""
    summary: str
    example: str
    """What follows the command's name."""


GROUPS = {
    "Start a project": {
        "init": Listed("project", "Write a project, or a job file for your script.", "-t trainer"),
        "build": Listed("account", "Build the image, and send it to ECR.", "job.yaml --push"),
        "doctor": Listed("account", "Check this machine and the AWS account.", "job.yaml"),
    },
    "Train": {
        "plan": Listed("plan", "Print what each host would run.", "job.yaml --gpus 8"),
        "run": Listed("rehearse", "Run a job on this machine.", "job.yaml --hosts 2"),
        "submit": Listed("submit", "Send a job to SageMaker, and follow it.", "job.yaml"),
        "resume": Listed("revisit", "Go on from the checkpoints.", "NAME --set epochs=20"),
    },
    "Follow a job": {
        "list": Listed("listing", "List SageMaker's jobs, or this folder's runs.", "--local"),
        "status": Listed("jobs", "Print the state of a run or a job.", "NAME"),
        "logs": Listed("jobs", "Print the logs of a run or a job.", "NAME --follow"),
        "stop": Listed("jobs", "Stop a run or a job.", "NAME"),
        "report": Listed("jobs", "Write a page about a run or a job.", "NAME -o page.html"),
        "shell": Listed("revisit", "Open a shell on a job's host.", "NAME --host algo-2"),
    },
    "Find the best model": {
        "sweep": Listed(
            "sweeping", "Try several values, and rank them.", "job.yaml --vary lr=0.1,0.01"
        ),
        "compare": Listed("sweeping", "Show what differed between runs.", "NAME OTHER"),
        "download": Listed("revisit", "Fetch a model, output or checkpoints.", "NAME -o model"),
        "clean": Listed("cleaning", "Free the disk that runs take.", "--checkpoints --dry-run"),
    },
    "Use a model": {
        "predict": Listed("predicting", "Print a model's answer to one input.", 'NAME "A text."'),
        "serve": Listed("predicting", "Serve a model on this machine.", "NAME --port 8080"),
        "deploy": Listed("deploying", "Make a SageMaker endpoint for a model.", "NAME --dry-run"),
        "undeploy": Listed("deploying", "Delete an endpoint, and end its bill.", "NAME"),
        "transform": Listed("deploying", "Answer files in a batch job.", "NAME reviews.jsonl"),
    },
    "Set up your editor and shell": {
        "schema": Listed("project", "Print the job file's JSON Schema.", "> job.schema.json"),
        "completion": Listed("completion", "Print a script that completes commands.", "bash"),
    },
}
COMMANDS = {name: listed for group in GROUPS.values() for name, listed in group.items()}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:  # A shell is completing the line.
                return None
            ctx.fail(f"No such command {cmd_name!r}.{suggest(cmd_name, COMMANDS)}")
        module = importlib.import_module(f".{COMMANDS[cmd_name].module}", __package__)
        command: click.Command = getattr(module, cmd_name)
        command.epilog = f"\b\nExample:\n  {_example(cmd_name)}"
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for task, group in GROUPS.items():
            with formatter.section(task):
                for name, listed in group.items():
                    formatter.write(f"  {name:{width}}  {listed.summary}\n")
                    formatter.write(f"  {'':{width}}    $ {_example(name)}\n")

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """click's own would load every command, for its summary."""
        names = [name for name in COMMANDS if name.startswith(incomplete)]
        items = [CompletionItem(name, help=COMMANDS[name].summary) for name in names]
        return items + click.Command.shell_complete(self, ctx, incomplete)


def _example(name: str) -> str:
    return f"trainshed {name} {COMMANDS[name].example}".rstrip()


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="trainshed")
def commands() -> None:
    """Rehearse a training job on this machine, and send the same file to SageMaker."""


def main() -> None:
    try:
        commands()
    except JobError as error:
        say(str(error))
        sys.exit(FAILED)
