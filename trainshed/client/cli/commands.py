"""The table of commands. A command's file is loaded when it is used, so that --help is quick."""

import importlib
import sys
from typing import NamedTuple

import click

from ... import __version__
from ...contract.errors import JobError
from ...contract.verdict import FAILED
from ..terminal import say


class Listed(NamedTuple):
    module: str
    """The file in this folder that defines the command, under the command's own name."""
    summary: str


COMMANDS = {
    "run": Listed("rehearse", "Run a job on this machine."),
    "plan": Listed("rehearse", "Print what each host would run."),
    "submit": Listed("submit", "Send a job to SageMaker, and follow it."),
    "status": Listed("jobs", "Print the state of a run or a job."),
    "logs": Listed("jobs", "Print the logs of a run or a job."),
    "stop": Listed("jobs", "Stop a run or a job."),
    "report": Listed("jobs", "Write a page about a run or a job."),
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f".{COMMANDS[cmd_name].module}", __package__)
        command: click.Command = getattr(module, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, listed.summary) for name, listed in COMMANDS.items()])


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
