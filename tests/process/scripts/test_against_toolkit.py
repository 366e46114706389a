"""AWS's own sagemaker-training and our `train` run the same generated jobs.

Each allowance here is a row of the table in docs/scripts.md.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from support.processes import PATIENCE, Hosts

DUMP = "import json, os, sys; json.dump([sys.argv[1:], dict(os.environ)], open('../seen', 'w'))"
ADDED_BY_SDK_V3 = {
    *("SM_CURRENT_HOST_RANK", "SM_ENTRY_SCRIPT", "SM_HOST_COUNT", "SM_INPUT_DATA_DIR"),
    *("SM_MASTER_ADDR", "SM_MASTER_PORT", "SM_OUTPUT_FAILURE", "SM_SOURCE_DIR"),
}
ADDED_BY_THE_PYTORCH_LAYER = {"SM_DLC_TORCH_VERSION"}

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)
AWKWARD = st.sampled_from(
    ["", "a b", "it's $HOME; `id`", "1.10", "1e5", "007", "-3", "True", "NaN", '"', "a\nb", "--x"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT | AWKWARD,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
VALUE = TEXT | AWKWARD | JSON.map(json.dumps) | JSON.map(json.dumps).map(json.dumps) | JSON.map(str)
KEY = st.from_regex(r"[A-Za-z][A-Za-z0-9_.-]{0,6}", fullmatch=True)
HYPERPARAMETERS = st.lists(
    st.tuples(KEY, VALUE), min_size=8, max_size=20, unique_by=lambda pair: pair[0].upper()
).map(dict)
PLATFORM = st.fixed_dictionaries(
    {},
    optional={
        "sagemaker_job_name": st.just('"job-1"'),
        "sagemaker_region": st.just('"eu-west-1"'),
        "sagemaker_container_log_level": st.sampled_from(["10", "30"]),
        "sagemaker_estimator_class_name": st.just('"PyTorch"'),
        "sagemaker_mpi_enabled": st.just("false"),
        "sagemaker_enable_cloudwatch_metrics": st.just("false"),
        "_tuning_objective_metric": st.just("loss"),
    },
)
CHANNELS = st.dictionaries(
    st.sampled_from(["train", "Valid", "my-data", "a.b_c"]),
    st.sampled_from([{"TrainingInputMode": mode} for mode in ("File", "FastFile", "Pipe")]),
)
GROUPS = st.sampled_from([None, ["all", "all"], ["cpu", "gpu"]])


def is_fraction(text):
    try:
        return isinstance(json.loads(text), float)
    except ValueError:
        return False


def write_trees(hosts, sent, channels, count, groups):
    trees = hosts.trees(count, sent, script=DUMP)
    for index, tree in enumerate(trees):
        tree.input_data_config.write_text(json.dumps(channels))
        config = json.loads(tree.resource_config.read_text())
        if groups:
            members = {}
            for host, group in zip(config["hosts"], groups, strict=False):
                members.setdefault(group, []).append(host)
            config["current_group_name"] = groups[index]
            config["current_instance_type"] = "ml.c5.xlarge"
            config["instance_groups"] = [
                {"instance_group_name": name, "instance_type": "ml.c5.xlarge", "hosts": names}
                for name, names in members.items()
            ]
        tree.resource_config.write_text(json.dumps(config))
    return trees


def seen_by_the_script(tree):
    arguments, variables = json.loads((tree.root / "seen").read_text())
    (tree.root / "seen").unlink()
    ours = ("SM_", "SAGEMAKER_", "CURRENT_HOST")
    variables = {name: value for name, value in variables.items() if name.startswith(ours)}
    description = json.loads(variables.pop("SM_TRAINING_ENV"))
    assert json.loads(variables.pop("SM_USER_ARGS")) == arguments
    # The toolkit counts the machine's cores, and we count those that the container may use.
    del description["num_cpus"], variables["SM_NUM_CPUS"]
    return arguments, variables, json.dumps(description, indent=1)


@settings(max_examples=15, phases=[Phase.explicit, Phase.generate])
@given(HYPERPARAMETERS, PLATFORM, CHANNELS, st.integers(1, 2), GROUPS)
@example({"v": "1.10", "b": "null", "no-aug": "true", "o": '{"z": 1, "a": [1]}'}, {}, {}, 1, None)
def test_a_script_gets_the_same_arguments_and_variables(sent, platform, channels, count, groups):
    with tempfile.TemporaryDirectory() as folder:
        hosts = Hosts(Path(folder))
        trees = write_trees(hosts, sent | platform, channels, count, groups)
        assert hosts.run(*trees, TRAINING_JOB_NAME="job-1") == [0] * count
        arguments, variables, description = seen_by_the_script(trees[-1])
        subprocess.run(
            [sys.executable, "-m", "sagemaker_training.cli.train"],
            env=os.environ
            | {"SAGEMAKER_BASE_DIR": str(trees[-1].root), "TRAINING_JOB_NAME": "job-1"},
            check=True,
            timeout=PATIENCE,
        )
        their_arguments, theirs, their_description = seen_by_the_script(trees[-1])

    for index, key in enumerate(sorted(sent)):
        if is_fraction(sent[key]):  # The toolkit rewrites 1.10 as 1.1.
            assert their_arguments[2 * index + 1] == str(float(sent[key]))
            their_arguments[2 * index + 1] = theirs[f"SM_HP_{key.upper()}"] = sent[key].strip()
    assert arguments == their_arguments
    assert description == their_description
    assert {name: variables.get(name) for name in theirs} == theirs
    with_underscores = {f"SM_HP_{key.upper().replace('-', '_')}" for key in sent}
    added = variables.keys() - theirs.keys() - with_underscores - ADDED_BY_THE_PYTORCH_LAYER
    assert added == ADDED_BY_SDK_V3
