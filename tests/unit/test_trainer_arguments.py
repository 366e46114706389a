"""What planning a glue or layoutlm job refuses, with no framework."""

import json

import pytest

from trainshed.contract.errors import JobError

for_both_models = pytest.mark.parametrize("model", ["glue", "layoutlm"])


@for_both_models
@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({"learnin_rate": 1}, "Did you mean 'learning-rate'?"),
        ({"save_total_limt": 1}, "Did you mean 'save-total-limit'?"),
        ({"push_to_hubb": "false"}, "Did you mean 'push-to-hub'?"),
        ({"push_to_hub": "true"}, "'push_to_hub' is one of transformers' that"),
        ({"deepspeed": "zero3.json"}, "'deepspeed' is one of transformers' that"),
        ({"dataloader_in_order": "false"}, "'dataloader_in_order' is one of transformers' that"),
        ({"bf16": 1, "fp16": 1}, "cannot both be on"),
        ({"adafactor": 1, "fsdp": "full_shard"}, "Adafactor needs whole weights"),
        ({"early_stopping_patience": 1, "evaluation_strategy": "no"}, "needs evaluations"),
    ],
)
def test_an_argument_is_refused_by_its_key(tree, model, sent, cause):
    with pytest.raises(JobError) as refusal:
        tree.write({"trainshed_model": model} | sent).plan()
    assert cause in str(refusal.value)
    assert refusal.value.hyperparameter == list(sent)[-1]


@for_both_models
def test_trainers_housekeeping_and_its_defaults_pass(tree, model):
    sent = {"report_to": "all", "push_to_hub": "False", "deepspeed": "None", "debug": ""}
    assert tree.write({"trainshed_model": model} | sent).plan().program.name == model


@pytest.mark.parametrize(
    ("division", "cause"),
    [
        ({"partitions": 3}, "3 partitions do not divide the job's 4 processes"),
        ({"partitions": 2, "microbatches": 3}, "3 microbatches do not divide"),
        ({"partitions": 2, "ddp": False}, "ddp is false"),
        ({"tensor_parallel_degree": 2}, "'tensor_parallel_degree' is not offered"),
        ("partitions=2,pipeline=fast", "pipeline: expected one of interleaved, simple"),
    ],
)
def test_an_impossible_division_is_refused_before_any_worker_starts(tree, division, cause):
    text = division if isinstance(division, str) else json.dumps(division)
    with pytest.raises(JobError, match=cause):
        tree.write({"task_name": "mnli", "mp_parameters": text}).plan(gpus=4)
