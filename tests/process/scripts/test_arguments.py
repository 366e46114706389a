"""The forms of a script's arguments, judged by the parsers that they are for."""

import argparse
import json
import subprocess
import sys

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given
from hypothesis import strategies as st

from trainshed.client.jobfile.job_file import read_job_file
from trainshed.client.jobfile.rehearsal import container_rehearsal
from trainshed.contract.errors import JobError


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arguments")
    (folder / "main.py").touch()

    def of(hyperparameters, settings):
        text = f"script: main.py\nsettings: {settings}\nhyperparameters: {hyperparameters}"
        (folder / "job.yaml").write_text(text)
        plan = container_rehearsal(read_job_file(folder / "job.yaml"), 1, 0).check()
        assert json.loads(plan.variables["SM_USER_ARGS"]) == list(plan.program.command[3:])
        return list(plan.program.command[3:])

    return of


def test_the_default_is_the_toolkits_form(arguments):
    words = arguments("{layers: [q, v], model: {depth: 3}, seed: null}", "{}")
    assert words == ["--layers", "['q', 'v']", "--model", "depth=3", "--seed", ""]


def test_argparse_reads_lists_mappings_and_positional_words(arguments):
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("--modules", nargs="+")
    parser.add_argument("--versions", nargs="*")
    parser.add_argument("--shift", type=float)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--more", type=json.loads)
    parser.add_argument("--packing", action="store_true")
    words = arguments(
        "{modules: [q_proj, v proj], versions: [1.10, 2], shift: -1e-4, seed: null,"
        " more: {reentrant: false}, packing: true}",
        "{argument_style: argparse, bare_flags: [packing], arguments: [my data]}",
    )
    assert vars(parser.parse_args(words)) == {
        "data": "my data",
        "modules": ["q_proj", "v proj"],
        "versions": ["1.10", "2"],
        "shift": -1e-4,
        "seed": 7,
        "more": {"reentrant": False},
        "packing": True,
    }


@pytest.mark.parametrize("words", ["[fit, 1.10, 'a b', $HOME, '*']", "fit 1.10 'a b' $HOME *"])
def test_verbatim_words_come_first_and_are_not_expanded(arguments, words):
    sent = arguments("{lr: 1}", f"\n  arguments: {words}")
    assert sent == ["fit", "1.10", "a b", "$HOME", "*", "--lr", "1"]


def test_a_hydra_program_gets_the_values_of_the_job_file(arguments, tmp_path):
    config = "{rate: 1, model: {depth: 1, width: 8, bias: 1}, layers: [], old: 1, note: a, seed: 1}"
    (tmp_path / "base.yaml").write_text(config)
    (tmp_path / "main.py").write_text(
        "import hydra, json, omegaconf\n"
        "show = lambda c: print(json.dumps(omegaconf.OmegaConf.to_container(c, resolve=True)))\n"
        "hydra.main(version_base=None, config_path='.')(show)()"
    )
    words = arguments(
        """{rate: 1e-4, model: {depth: 3, +norm: False, ~bias: null}, ~old: null, seed: null,
        layers: [q, '2', 3, {a: 'b, c'}], note: "it's a, b=c", +version: "'1.10'",
        +typed: '[a,b]', +twice: '${model.depth}', +empty: ''}""",
        "{argument_style: hydra, arguments: [--config-name, base]}",
    )
    printed = subprocess.check_output([sys.executable, "main.py", *words], cwd=tmp_path)
    assert json.loads(printed) == {
        "rate": 1e-4,
        "model": {"depth": 3, "width": 8, "norm": False},
        "layers": ["q", "2", 3, {"a": "b, c"}],
        "note": "it's a, b=c",
        "seed": None,
        "version": "1.10",
        "typed": ["a", "b"],
        "twice": 3,
        "empty": "",
    }


@given(st.text("a \\'\",:=[]{}()$é\n"))
@example("a\\")
def test_hydra_gets_back_any_text(arguments, text):
    (word,) = arguments(json.dumps({"key": [text]}), "{argument_style: hydra}")
    assert OverridesParser.create().parse_override(word).value() == [text]


@pytest.mark.parametrize(
    ("hyperparameters", "settings", "message"),
    [
        ("{}", '{arguments: "it\'s"}', "line 2: trainshed_arguments: expected .* quotes"),
        ('{a: ["\\0"]}', "{argument_style: argparse}", "line 3: .*'a' holds a NUL"),
    ],
)
def test_words_that_cannot_be_sent_are_refused(arguments, hyperparameters, settings, message):
    with pytest.raises(JobError, match=message):
        arguments(hyperparameters, settings)


def test_a_built_in_model_takes_no_verbatim_words(tree):
    with pytest.raises(JobError, match="trainshed_arguments applies only to a script"):
        tree.write({"trainshed_model": "selftest", "trainshed_arguments": "fit"}).plan()
