"""`plan` and `submit` check fairseq's flags, with no fairseq."""

import pytest

from trainshed.contract.errors import JobError

MODERN = {"arch": "transformer", "optimizer": "adam", "lr": "1e-3", "max-epoch": 1}


@pytest.fixture
def plan(tree):
    return lambda given: tree.write(MODERN | given, channels={"training": None}).plan()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_tokns": 1}, "'max_tokns' is not an option .* mean 'max-tokens'"),
        ({"bpe-operation": 1}, "Did you mean 'bpe-operations'"),
        ({"label-smoothing": 0.1}, "(?s)'label-smoothing' is not.*criterion cross_entropy"),
        ({"help": "true"}, "'help' is not an option"),
        ({"arch": "transformr"}, "'arch': fairseq has no 'transformr'. Did you mean 'transformer'"),
        ({"max-tokens": "lots"}, "'max-tokens': expected a whole number, but got 'lots'"),
        ({"lr": "fast("}, "'lr': expected"),
        ({"fp16": "maybe"}, "'fp16': expected true or false"),
        ({"log-interval": 0}, "'log-interval': expected at least 1"),
        ({"batch-size": 1, "max-sentences": 2}, "are one, and disagree"),
        ({"update_freq": "2,0"}, "'update_freq': expected at least 1"),
        ({"dropout": "some"}, "'dropout': expected a number"),
        ({"max_tokens_valid": "many"}, "'max_tokens_valid': expected a whole number"),
        ({"activation-fn": "rellu"}, "Did you mean 'relu'"),
        ({"arch": "lstm", "encoder-attention-heads": 2}, "no such flag for arch lstm"),
        ({"min_lr": "low"}, "'min_lr': expected a number"),
        ({"constraints": "true"}, "'constraints' is refused"),
        ({"ddp-backend": "slowmo"}, "expected pytorch_ddp or legacy_ddp"),
        ({"best-checkpoint-metric": "bleu"}, "set eval-bleu too"),
        ({"bpe": "gpt2"}, "only subword_nmt"),
        ({"user-dir": "mine", "max-epoch": "ten"}, "'max-epoch': expected a whole number"),
        ({"task": "language_modeling"}, "'task': language_modeling is not supported"),
        ({"arch": "levenshtein_transformer"}, "levenshtein_transformer is not supported: .*libnat"),
        ({"model-parallel-size": 2}, "'model-parallel-size' is refused"),
    ],
)
def test_a_bad_flag_is_named(plan, given, message):
    with pytest.raises(JobError, match=message) as refusal:
        plan(given)
    assert refusal.value.hyperparameter == list(given)[-1]


@pytest.mark.parametrize(
    "given",
    [
        {"criterion": "label_smoothed_cross_entropy", "label_smoothing": 0.1},
        {"lr": "[0.5] * 3", "update-freq": "2,1", "adam-betas": "(0.9, 0.98)"},
        {"min-lr": "1e-9", "momentum": 0.9, "raw-text": "true"},
        {"use-bmuf": "1", "block-lr": 0.5},
        {"tpu": "false", "model-parallel-size": 1, "remove-bpe": "true"},
        {"user-dir": "mine", "arch": "mine", "wide": "true"},
    ],
)
def test_a_good_job_is_planned_with_its_flags(plan, given):
    command = plan(given).program.command
    assert all(f"--{name}={value}" in command for name, value in given.items())
