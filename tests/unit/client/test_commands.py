"""The table of commands: its help, its completion, and the JSON of `plan` and `schema`."""

import json
import shlex

import pytest
from click.testing import CliRunner

from support.client import SECRET
from support.trees import PROJECT
from trainshed.client.cli.commands import COMMANDS, GROUPS, commands


def invoke(*words, **variables):
    return CliRunner().invoke(commands, words, prog_name="trainshed", env=variables)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_example_is_in_both_helps_and_fits_its_options(name):
    example = f"trainshed {name} {COMMANDS[name].example}".strip()
    assert example in invoke("--help").output
    assert example in invoke(name, "--help").output
    command = commands.get_command(None, name)
    words = shlex.split(COMMANDS[name].example.partition(">")[0])
    context = command.context_class(command)
    assert command.make_parser(context).parse_args(words)[1] == []


def test_help_is_grouped_by_task_and_fits_a_terminal():
    lines = invoke("--help").output.splitlines()
    assert [line[:-1] for line in lines if line.endswith(":")] == ["Options", *GROUPS]
    assert max(map(len, lines)) <= 80


def test_a_mistyped_command_gets_the_nearest():
    result = invoke("sumbit")
    assert (result.exit_code, "Did you mean 'submit'?" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("line", "offered"),
    [("sub", "submit"), ("submit --dry", "--dry-run"), ("init -t light", "lightning")],
)
def test_the_shell_is_offered_commands_options_and_templates(line, offered):
    words = {"COMP_WORDS": f"trainshed {line}", "COMP_CWORD": str(len(line.split()))}
    assert invoke(_TRAINSHED_COMPLETE="bash_complete", **words).output == f"plain,{offered}\n"
    assert "_TRAINSHED_COMPLETE=zsh_complete" in invoke("completion", "zsh").output


def test_plan_as_json_has_each_process_and_no_secret(write):
    job = f"script: a.py\ndistribution: torch\nhosts: 2\nhyperparameters: {{hf_token: {SECRET}}}"
    write({"job.yaml": job, "a.py": ""})
    output = invoke("plan", "job.yaml", "--gpus=2", "--json").output
    hosts = json.loads(output)["hosts"]
    assert [[each["rank"] for each in host["processes"]] for host in hosts] == [[0, 1], [2, 3]]
    assert hosts[1]["command"][-2] == "--hf_token"
    assert SECRET not in output


def test_the_published_schema_is_that_of_the_declarations():
    published = json.loads((PROJECT / "docs/job.schema.json").read_text())
    remedy = "Run: trainshed schema >docs/job.schema.json"
    assert json.loads(invoke("schema").output) == published, remedy
