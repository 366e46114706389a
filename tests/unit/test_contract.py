import dataclasses
import json
import random
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from support.trees import PROJECT
from trainshed.contract.config_files import MAX_CONFIG_BYTES
from trainshed.contract.errors import JobError
from trainshed.contract.hyperparameters import Hyperparameters
from trainshed.contract.job import read_job
from trainshed.contract.machine import count_cpus
from trainshed.contract.record import Event, Record


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_is_read_however_it_was_saved(tree, encoding):
    text = '{\r\n"name": "Bäcker", "version": 1.10, "on": true, "list": [1, "a"]\r\n}\r\n'
    tree.write().hyperparameters.write_bytes(text.encode(encoding))
    assert read_job(tree, {}).hyperparameters.sent == {
        "name": "Bäcker",
        "version": "1.10",
        "on": "true",
        "list": '[1, "a"]',
    }


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("hyperparameters.json", "", "is empty"),
        ("hyperparameters.json", '{"a": "1",\n"b"}', "line 2"),
        ("hyperparameters.json", "[]", "must hold a JSON object"),
        ("hyperparameters.json", '{"a": "1", "a": "2"}', "'a' appears twice"),
        ("hyperparameters.json", '{"a": "x\\u0000"}', "'a' holds a NUL"),
        ("hyperparameters.json", '{"a=b": "1"}', "'a=b' cannot be the name"),
        pytest.param("hyperparameters.json", "[" * 100_000, "not valid JSON", id="deep"),
        pytest.param("hyperparameters.json", " " * (MAX_CONFIG_BYTES + 1), "8 MiB", id="large"),
        ("inputdataconfig.json", '{"..": {}}', "not a channel name"),
        ("inputdataconfig.json", '{"training": "File"}', "must be an object"),
        ("resourceconfig.json", '{"hosts": ["a"]}', "current_host is missing"),
        ("resourceconfig.json", '{"current_host": "a", "hosts": "a"}', "must be a list"),
        ("resourceconfig.json", '{"current_host": "a", "hosts": ["a", "a"]}', "twice"),
        ("resourceconfig.json", '{"current_host": "a", "hosts": ["a", "../b"]}', "not a host name"),
        ("resourceconfig.json", '{"current_host": "c", "hosts": ["a"]}', "'c' is not in hosts"),
        (
            "resourceconfig.json",
            '{"current_host": "a", "hosts": ["a"], "instance_groups": [1]}',
            "instance_groups",
        ),
    ],
)
def test_a_bad_config_file_is_named_with_its_fault(tree, file, content, cause):
    (tree.write().config / file).write_text(content)
    with pytest.raises(JobError) as error:
        read_job(tree, {})
    headline = str(error.value).splitlines()[0]
    assert file in headline
    assert cause in headline


@pytest.mark.parametrize("sent", ["adam", '"adam"', '"\\"adam\\""'])
def test_text_has_no_quotes_however_often_it_was_encoded(sent):
    assert Hyperparameters({"optimizer": sent}).text("optimizer") == "adam"


@given(st.text())
def test_a_script_gets_back_any_text_that_the_sdk_encoded(text):
    assert Hyperparameters({"key": json.dumps(text)}).decoded("key") == text


def test_twelve_hosts_have_one_order_however_they_are_listed(tree):
    names = [f"algo-{number}" for number in range(1, 13)]
    for listed in (sorted(names), random.Random(0).sample(names, 12)):
        assert read_job(tree.write(hosts=listed), {}).cluster.hosts == tuple(names)


def test_a_hyperparameter_beats_a_variable_as_a_setting(tree):
    tree.write({"trainshed_stop_grace": '"5"'})
    environment = {"TRAINSHED_STOP_GRACE": "7", "TRAINSHED_FAILURE_GRACE": "3"}
    settings = read_job(tree, environment).settings
    assert (settings.stop_grace, settings.failure_grace, settings.start_timeout) == (5, 3, 3600)


@pytest.mark.parametrize(
    ("hyperparameters", "environment", "message"),
    [
        ({"trainshed_stop_grce": 1}, {}, "trainshed_stop_grce is not .* mean 'stop_grace'"),
        ({}, {"TRAINSHED_MODLE": "x"}, "TRAINSHED_MODLE is not .* mean 'model'"),
        ({"trainshed_stop_grace": "nan"}, {}, "trainshed_stop_grace: expected a number"),
        ({"trainshed_processes_per_host": 0}, {}, "whole number from 1 to 1024"),
    ],
)
def test_a_bad_setting_is_an_error(tree, hyperparameters, environment, message):
    with pytest.raises(JobError, match=message):
        read_job(tree.write(hyperparameters), environment)


def test_the_checkpoint_folder_follows_its_config_file(tree):
    assert read_job(tree.write(), {}).checkpoints == tree.checkpoints
    tree.checkpoint_config.write_text('{"LocalPath": "/state"}')
    assert str(read_job(tree, {}).checkpoints) == "/state"


@pytest.mark.parametrize(
    ("files", "limited"),
    [
        ({"cpu.max": "50000 100000\n"}, True),
        ({"cpu.max": "max 100000\n"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, False),
    ],
)
def test_cpus_are_counted_within_the_quota(tmp_path, files, limited):
    (tmp_path / "cpu").mkdir()
    cores = count_cpus(tmp_path)
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert count_cpus(tmp_path) == (1 if limited else cores)


@pytest.mark.parametrize(
    ("stored", "kind"),
    [
        ({"event": "Failure: KeyError"}, "failure"),
        ({"event": "Warning: no model"}, "warning"),
        ({"event": "Starting main.py: one process."}, "note"),
        ({"event": "Warning: a script's own words", "kind": "exited"}, "exited"),
    ],
)
def test_an_event_that_version_0_1_0_stored_gets_its_kind(stored, kind):
    assert Event(time=1.0, **stored).kind == kind


def test_a_record_that_version_0_1_0_stored_opens_whole():
    with tarfile.open(next(PROJECT.glob("tests/**/run_of_0.1.0.tar.xz"))) as archive:
        stored = json.load(archive.extractfile("run/output/trainshed/algo-1.json"))
    opened = dataclasses.asdict(TypeAdapter(Record).validate_python(stored))
    timeline = [event | {"kind": "note", "pids": []} for event in stored["timeline"]]
    assert {key: opened[key] for key in stored} == stored | {"timeline": timeline}
