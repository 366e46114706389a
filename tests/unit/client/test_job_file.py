import json
import pickle

import pytest

from trainshed.client.jobfile.document import JobFileError, Place
from trainshed.client.jobfile.job_file import read_job_file
from trainshed.client.jobfile.overrides import from_text
from trainshed.client.jobfile.rehearsal import container_rehearsal
from trainshed.client.jobfile.schema import JobSpec
from trainshed.contract.errors import JobError


def read(folder, text, encoding="utf-8", changes=()):
    (folder / "my job.yaml").write_bytes(text.encode(encoding))
    return read_job_file(folder / "my job.yaml", [*map(from_text, changes)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_stay_as_they_were_typed(tmp_path, encoding):
    text = "hyperparameters: {lr: 1e-4, lang: no, version: 1.10, day: 2020-01-02, mode: 0644}\r\n"
    assert read(tmp_path, text, encoding).hyperparameters == {
        "lr": "1e-4",
        "lang": "no",
        "version": "1.10",
        "day": "2020-01-02",
        "mode": "0644",
    }


def test_lists_and_mappings_become_json(tmp_path):
    text = "hyperparameters:\n  a: [1, '2', no, {b: true}]\n  c:\n  <<: {a: 0, d: 1}"
    sent = read(tmp_path, text).hyperparameters
    assert {key: json.loads(value) for key, value in sent.items()} == {
        "a": [1, "2", "no", {"b": True}],
        "c": None,
        "d": 1,
    }


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "go.py").touch()
    text = "script: go.py\ndistribution: torch\nchannels: {x: data/}\nsettings: {stop_grace: 5}"
    file = read(tmp_path, text)
    assert (file.name, file.source) == ("my-job", tmp_path)
    assert file.channels["x"].local == tmp_path / "data"
    assert file.hyperparameters == {
        "sagemaker_program": "go.py",
        "sagemaker_torch_distributed_enabled": "true",
        "trainshed_stop_grace": "5",
    }


def test_set_changes_one_value_and_keeps_its_spelling(tmp_path):
    text = """
        hyperparameters: &shared {lr: 1, depth: 2}
        environment: *shared
        channels: {a: s3://abc/a}
    """
    changes = [
        *("lr=1e-4", "hyperparameters.model.size=1.10", "hyperparameters.tags=[no, 2]"),
        *("hyperparameters.note=[draft] a: b # c", "channels.a.mode=fastfile"),
        *("sagemaker.max_run=1.5h", "hyperparameters.mask=[!a, b]"),
    ]
    file = read(tmp_path, text, changes=changes)
    assert file.hyperparameters == {
        "lr": "1e-4",
        "depth": "2",
        "model.size": "1.10",
        "tags": '["no", 2]',
        "note": "[draft] a: b # c",
        "mask": "[!a, b]",
    }
    assert file.environment == {"lr": "1", "depth": "2"}
    assert (file.channels["a"].s3, file.channels["a"].mode) == ("s3://abc/a", "FastFile")
    assert file.sagemaker.max_run == 5400


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("host=2", "--set host: 'host' is not a key here. Did you mean 'hosts'"),
        ("seed=1", "--set seed: .* A hyperparameter of that name is hyperparameters.seed"),
        ("spot=true", "--set spot: .* Did you mean sagemaker.spot"),
        ("max_restarts=1", "--set max_restarts: .* Did you mean settings.max_restarts"),
        ("sagemaker.spot=2", "--set sagemaker.spot: spot: expected true or false"),
        ("hosts", "--set: expected KEY=VALUE"),
    ],
)
def test_a_fault_in_set_is_not_blamed_on_the_file(tmp_path, change, message):
    with pytest.raises(JobError, match=f"^{message}"):
        read(tmp_path, "name: a", changes=[change])


def test_what_a_section_lacks_is_not_blamed_on_a_set_of_its_other_key(tmp_path):
    file = read(tmp_path, "name: a", changes=["sagemaker.spot=true"])
    assert file.places.error(("sagemaker", "role"), "").place == (str(file.path), None)


@pytest.mark.parametrize(("name", "remedy"), [("job.yaml", "trainshed init"), (".", "a folder")])
def test_a_path_that_is_no_job_file_gets_a_remedy(tmp_path, name, remedy):
    with pytest.raises(JobError, match=remedy):
        read_job_file(tmp_path / name)


_BOMB = "hyperparameters:\n  a0: &a0 [x, x]\n" + "".join(
    f"  a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40)
)
_MERGES = "hyperparameters:\n  a0: &a0 {x: 1}\n" + "".join(
    f"  a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 25)
)
_LONG_TEXT = f"hyperparameters:\n  a: &a {'x' * 20_000}\n  b: [{'*a, ' * 60}]"
_LONG_KEY = f"hyperparameters:\n  a: &a {'x' * 20_000}\n  b: [{'{*a : 1}, ' * 60}]"
_MANY_KEYS = "environment:\n" + "".join(f"  A{n}: 1\n" for n in range(1001))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("- a", "line 1: expected keys with values"),
        ("name: a\n\thosts: 2", "line 2: not valid YAML"),
        ("name: a\nhost: 2", "line 2: 'host' is not a key .* mean 'hosts'"),
        ("name: a\nhyperparams:\n  a: 1", "line 2: 'hyperparams' is not a key"),
        ("name: a\nname: b", "line 2: 'name' appears twice"),
        ("image: null", "line 1: image needs a single value"),
        ("name: my_job", "name: expected up to 63 letters"),
        ("\nhosts: two", "line 2: hosts: expected a whole number"),
        ("model: fairseq\nscript: a.py", "line 2: give either"),
        ("model: fairseq\ndistribution: torch", "line 2: distribution applies only to a script"),
        ("script: a.py", r"there is no .*a\.py"),
        ("channels:\n  training: nowhere", "line 2: training: expected a folder or a file at"),
        ("channels:\n  a: https://example.com/a", "line 2: s3: expected a URI like s3://"),
        ("channels:\n  a:\n    s3: s3://abc\n    mood: File", "line 4: 'mood' .* mean 'mode'"),
        ("channels:\n  a:\n    s3: s3://abc\n    mode: Fast", "line 4: mode: expected one of"),
        ("channels:\n  a:\n    fsx: /a\n    sharded: yes", "line 4: a: sharded applies only to"),
        ("channels:\n  a: {s3: s3://abc, efs: /a}", "line 2: a: give one of s3, fsx and efs"),
        ("channels:\n  a:", "line 2: a: give one of"),
        ("channels:\n  a: [x]", "line 2: a: expected keys with values"),
        ("channels:\n  a: {s3: s3://abc, groups: [gpu]}", "line 2: .* has no group 'gpu'"),
        ("sagemaker:\n  spot: true\n  max-run: 1h", "line 3: 'max-run' .* mean 'max_run'"),
        ("sagemaker:\n  spot: maybe", "line 2: spot: expected true or false"),
        ("sagemaker:\n  max_run: 2 weeks", "line 2: max_run: expected a time such as"),
        ("sagemaker:\n  subnets:\n    - a\n    -", "line 2: subnets: .* no empty item"),
        ("sagemaker:\n  role: [a]", "line 2: role: expected a single value"),
        ("sagemaker:\n  metrics:\n    loss: 'loss=.*'", r"line 3: loss: .* with a \(group\)"),
        ("sagemaker:\n  instance_groups:\n    a: {hosts: 2}", "line 3: a needs the key instance_"),
        ("hosts: 3\nsagemaker: {instance_groups: {a: {instance_type: x}}}", "line 1: .* have 1 "),
        ("script: a.py\nsource: {git: a, branch: b}", "line 2: 'branch' is not a key"),
        ("environment: {A-B: 1}", "'A-B' must be a variable's name"),
        ("hyperparameters: {a: &a [*a]}", "contains itself"),
        ("hyperparameters:\n  a: !text", "line 2: ! begins a YAML tag.* in quotes"),
        ("hyperparameters: !include other.yaml", "line 1: ! begins a YAML tag"),
        ("hyperparameters:\n  a: &text\n", "line 2: & begins a YAML anchor.* in quotes"),
        ("hyperparameters:\n  a: *text", "line 2: . begins an alias.* in quotes"),
        ('name: "\\UFFFFFFFF"', "not valid YAML"),
        ("hosts: 1e999", "hosts: expected a whole number"),
        ("sagemaker: {metrics: {a: '(a){99999999999}'}}", "a: expected a regular expression"),
        pytest.param(_BOMB, "expands to more than 100,000 values", id="aliases"),
        pytest.param(_MERGES, "expands to more than 100,000 values", id="merges"),
        pytest.param(_LONG_TEXT, "expands to more than 1 MiB", id="long text"),
        pytest.param(_LONG_KEY, "expands to more than 1 MiB", id="long key"),
        pytest.param("name: " + "[" * 5000, "nested more than 64 deep", id="depth"),
        pytest.param(_MANY_KEYS, "has 1,001 keys", id="keys"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(JobError, match=f"my job.yaml.*{message}"):
        read(tmp_path, text)


def test_yamls_own_tags_are_read(tmp_path):
    sent = read(tmp_path, "hyperparameters: {a: !!float 1e-4, b: [!!str 2, 2]}").hyperparameters
    assert sent == {"a": "1e-4", "b": '["2", 2]'}


def test_set_and_python_values_meet_the_limits_too(tmp_path):
    doubled, endless = ["x"], []
    endless.append(endless)
    for _ in range(40):
        doubled = [doubled, doubled]
    for value, message in ((doubled, "100,000 values"), (endless, "itself"), (10**5000, "digits")):
        with pytest.raises(JobError, match=message):
            read_job_file({"hyperparameters": {"a": value}})
    for changes, message in (
        ([f"hyperparameters.a{n}={'x' * 100_000}" for n in range(11)], "1 MiB"),
        ([f"hyperparameters.a=[&a {'x' * 20_000}, {'*a, ' * 60}]"], "1 MiB"),
        (["sagemaker" + ".a" * 5000 + "=1"], "deeper than any key"),
    ):
        with pytest.raises(JobError, match=message):
            read(tmp_path, "name: a", changes=changes)


@pytest.mark.parametrize(
    "text",
    [
        "hyperparameters: {password: !hunter22 }",
        "hyperparameters: {password: *hunter22}",
        "environment: {PASSWORD=hunter22: [a]}",
        "script: a.py\nsource: https://me:hunter22@git.invalid/a",
    ],
)
def test_a_fault_does_not_quote_a_secret(tmp_path, text):
    with pytest.raises(JobError) as refusal:
        read(tmp_path, text)
    assert "hunter22" not in str(refusal.value)


def test_a_channel_set_to_nothing_is_left_out(tmp_path):
    text = "channels: {train: ., validation: nowhere}"
    assert list(read(tmp_path, text, changes=["channels.validation="]).channels) == ["train"]


def test_a_script_is_not_taken_for_a_job_file(tmp_path):
    (tmp_path / "train.py").write_text("name: str = 'a'")
    with pytest.raises(JobError, match=r"is a script, .* `script: train\.py`"):
        read_job_file(tmp_path / "train.py")


_GLUE = "model: glue\nchannels: {train: s3://abc}\n"
_SCRIPT = "script: go.py\n"


@pytest.mark.parametrize(
    ("text", "keys", "line"),
    [
        ("name: a\nsagemaker:\n  spot: 2", ("sagemaker", "spot"), 3),
        ("channels:\n  a:\n    efs: /a\n    mode: Pipe", ("channels", "a", "mode"), 4),
        ("settings: &a\n  b: 1\nsagemaker:\n  <<: *a", ("sagemaker", "b"), 2),
        (_SCRIPT + "source:\n  ref: main", ("source", "git"), 2),
        (_SCRIPT + "channels:\n  a b: s3://abc", ("channels", "a b"), 3),
        (_SCRIPT + "settings:\n  stop_grace: soon", ("settings", "stop_grace"), 3),
        (_SCRIPT + "environment:\n  TRAINSHED_X: 1", ("environment", "TRAINSHED_X"), 3),
        ("\nmodel: glew", ("model",), 2),
        # The message quotes a name that another section has too.
        (
            "model: glue\nhyperparameters: {train: 1}\nchannels:\n  train?: s3://abc",
            ("channels", "train?"),
            4,
        ),
        (_GLUE + "hyperparameters:\n  max_steps: train", ("hyperparameters", "max_steps"), 4),
    ],
)
def test_a_refusal_has_its_keys_and_line_as_data(tmp_path, text, keys, line):
    (tmp_path / "go.py").touch()
    with pytest.raises(JobFileError) as refusal:
        container_rehearsal(read(tmp_path, text), cpus=1, gpus=0).check()
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (error.keys, error.place) == (keys, Place(str(tmp_path / "my job.yaml"), line))


def test_the_line_comes_from_a_refusals_key_and_never_from_its_words(tmp_path):
    file = read(tmp_path, "hyperparameters:\n  a: 1\n  b: 2")
    assert file.locate(JobError("'a' is wrong.", hyperparameter="b")).place.line == 3
    assert str(file.locate(JobError("'a' is wrong."))) == "'a' is wrong."


def test_an_override_serves_several_jobs_unchanged():
    shared = from_text("sagemaker.tags={team: a}")
    read_job_file({}, [shared, from_text("sagemaker.tags.trial=1")])
    assert read_job_file({}, [shared]).sagemaker.tags == {"team": "a"}


def test_the_json_schema_has_the_forms_that_people_write():
    schema = JobSpec.model_json_schema()
    keys, channel = schema["properties"], schema["$defs"]["ChannelSource"]
    assert schema["additionalProperties"] is channel["additionalProperties"] is False
    assert channel["properties"]["mode"]["enum"] == ["File", "FastFile", "Pipe"]
    assert {"none", "torch", "mpi"} <= set(keys["distribution"]["enum"])
    assert keys["hosts"]["type"] == "integer"
    forms = keys["channels"]["additionalProperties"]["anyOf"]
    assert forms == [{"$ref": "#/$defs/ChannelSource"}, {"type": "string"}]
