import contextlib

import fairseq.models
import pytest
import torch
from fairseq.models import ARCH_MODEL_REGISTRY
from fairseq.optim import adam

from trainshed.contract.errors import JobError
from trainshed_models.fairseq import flag_policy
from trainshed_models.fairseq.flags import FusedAdam, fit_to_hardware, parse_flags, to_configuration

MODERN = {"arch": "transformer", "optimizer": "adam", "lr": "1e-3", "max-epoch": 1}


@pytest.fixture
def parse(make_run, tmp_path):
    return lambda hyperparameters: parse_flags(make_run(hyperparameters), tmp_path).args


@pytest.mark.parametrize("text", ["true", "True", "1", '"True"', "false", "False", "0"])
def test_switches_come_from_the_parser_in_any_spelling(parse, text):
    switches = ("share_all_embeddings", "sentence_avg", "unnormalized", "left_pad_source")
    args = parse(MODERN | dict.fromkeys(switches, text))
    assert {getattr(args, name) for name in switches} == {"rue" in text or text == "1"}


def test_of_all_architectures_only_those_that_translate_text_are_planned(tree):
    families = set()
    for arch, model in ARCH_MODEL_REGISTRY.items():
        with contextlib.suppress(JobError):
            tree.write({"arch": arch}, channels={"training": None}).plan()
            families.add(model.__module__.removeprefix("fairseq.models."))
            continue
        assert not any(model.__module__.endswith(f"models.{each}") for each in families), arch
    assert families == {
        *("transformer.transformer_legacy", "transformer_align", "transformer_from_pretrained_xlm"),
        *("fconv", "fconv_self_att", "lstm", "lightconv", "bart.model", "roberta.enc_dec"),
        *("nat.nonautoregressive_transformer", "nat.iterative_nonautoregressive_transformer"),
        *("nat.cmlm_transformer", "nat.nat_crf_transformer"),
    }


def test_values_of_every_shape_arrive(parse):
    given = {
        "lr": "[0.5, 0.25]",
        "update_freq": "2,1",
        "unkpen": "-1e-3",
        "max-sentences": '"16"',
        "remove-bpe": "true",
        "eval-bleu-args": '{"beam": 2}',
    }
    args = parse(MODERN | given)
    assert (args.lr, args.update_freq, args.unkpen) == ([0.5, 0.25], [2, 1], -0.001)
    assert (args.batch_size, args.max_tokens, args.post_process) == (16, None, "subword_nmt")
    assert args.eval_bleu_args == '{"beam": 2}'


def test_a_job_from_2018_gets_that_years_defaults(parse):
    args = parse({"arch": "fconv_iwslt_de_en", "beam": 7, "sampling-temperature": 0.5})
    assert (args.optimizer, args.momentum, args.clip_norm) == ("nag", 0.99, 25)
    assert (args.lr_scheduler, args.stop_min_lr) == ("reduce_lr_on_plateau", 1e-5)
    assert (args.beam, args.temperature) == (7, 0.5)


def test_every_switch_of_2018_is_accepted_off_and_on(parse):
    switches = """fp16 no-progress-bar skip-invalid-size-inputs-valid-test fix-batches-to-gpus
        sentence-avg reset-optimizer reset-lr-scheduler no-save no-epoch-checkpoints cpu quiet
        no-early-stop unnormalized sampling no-beamable-mm score-reference print-alignment
        output-word-probs output-word-stats""".split()  # noqa: SIM905
    assert not parse({"arch": "fconv"} | dict.fromkeys(switches, "False")).sampling
    args = parse({"arch": "fconv"} | dict.fromkeys(switches, "True"))
    assert args.sampling
    assert not args.score_reference  # It would score the reference against itself.


@pytest.mark.parametrize(
    ("hyperparameters", "floor"),
    [
        (MODERN, -1),
        (MODERN | {"max-epoch": 0}, 1e-5),
        (MODERN | {"min-lr": "1e-9"}, 1e-9),
        (MODERN | {"lr-scheduler": "cosine", "min-lr": "1e-4"}, -1),
        (MODERN | {"arch": "fconv", "optimizer": "nag"}, 1e-5),
        ({"arch": "fconv", "lr": "1e-5"}, -1),
    ],
)
def test_the_learning_rates_floor(parse, hyperparameters, floor):
    assert parse(hyperparameters).stop_min_lr == floor


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"encoder-layers-to-keep": "first("}, "'encoder-layers-to-keep': expected a value for"),
        ({"min-lr": 1}, "'min-lr' .* must be below 'lr'"),
    ],
)
def test_a_value_that_only_fairseq_can_judge_is_named(parse, given, message):
    with pytest.raises(JobError, match=message):
        parse(MODERN | given)


def test_a_value_that_only_fairseqs_configuration_rejects_is_named_too(make_run, tmp_path):
    run = make_run(MODERN | {"update_epoch_batch_itr": "many"})
    with pytest.raises(JobError, match="'update_epoch_batch_itr': fairseq cannot use 'many'"):
        to_configuration(run, parse_flags(run, tmp_path))


def test_a_flag_without_effect_says_so(parse, capsys):
    args = parse(MODERN | {"save_dir": "/opt/ml/model", "momentum": 0.9, "no-early-stop": False})
    said = capsys.readouterr().out
    assert args.save_dir != "/opt/ml/model"
    assert "'save_dir' is not needed" in said
    assert "'momentum' is not needed" in said
    assert "no-early-stop" not in said


def test_the_policy_names_only_real_flags(parse):
    named = flag_policy.NOT_NEEDED.keys() | flag_policy.REFUSED.keys()
    assert named - vars(parse(MODERN)).keys() == set()


@pytest.fixture
def forgets_mine():
    """fairseq's registries are global, and other tests compare them with known_flags.json."""
    yield
    for name, registry in vars(fairseq.models).items():
        if name.endswith("_REGISTRY"):
            registry.pop("mine", None)


def test_a_users_own_architecture_brings_its_flags(make_run, tmp_path, forgets_mine):
    plugin = tmp_path / "data" / "my_plugin"
    plugin.mkdir(parents=True)
    (plugin / "__init__.py").write_text(
        "from fairseq.models import register_model, register_model_architecture, lstm\n"
        "@register_model('mine')\n"
        "class Mine(lstm.LSTMModel):\n"
        "    add_args = staticmethod(lambda p: p.add_argument('--wide', action='store_true'))\n"
        "register_model_architecture('mine', 'mine')(lambda args: None)\n"
    )
    hyperparameters = MODERN | {"arch": "mine", "user-dir": "my_plugin", "wide": "true"}
    assert parse_flags(make_run(hyperparameters, training=plugin.parent), tmp_path).args.wide
    mistyped = make_run(hyperparameters | {"wider": "true"}, training=plugin.parent)
    with pytest.raises(JobError, match="Did you mean 'wide'"):
        parse_flags(mistyped, tmp_path)


@pytest.mark.parametrize(
    ("generation", "given", "fp16", "bf16"),
    [
        (8, {}, False, True),
        (7, {}, True, False),
        (8, {"fp16": "False"}, False, False),
        (None, {"fp16": "True"}, False, False),
    ],
)
def test_precision_fits_the_gpu(make_run, tmp_path, monkeypatch, generation, given, fp16, bf16):
    run = make_run(MODERN | given)
    flags = parse_flags(run, tmp_path)
    monkeypatch.setattr(adam, "Adam", adam.Adam)  # So that it is put back afterwards.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: generation is not None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    fit_to_hardware(run, flags)
    assert (flags.args.fp16, flags.args.bf16) == (fp16, bf16)
    assert (adam.Adam is FusedAdam) == (generation is not None)


def test_fused_adam_takes_the_steps_of_fairseqs_own():
    results = []
    for optimizer_class in (adam.Adam, FusedAdam):
        weights = torch.nn.Parameter(torch.linspace(1, 2, 10))
        optimizer = optimizer_class([weights], lr=0.01, betas=(0.9, 0.98), weight_decay=0.1)
        for _ in range(20):
            optimizer.zero_grad()
            (weights**3).sum().backward()
            optimizer.step()
        results.append(weights.detach())
    assert torch.allclose(*results, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"dropout": 0.3, "seed": 2, "weight-decay": 0.1}, {"dropout", "seed", "weight-decay"}),
        ({"clip-norm": 1, "update-freq": "2,1"}, {"clip-norm", "course of update-freq"}),
        ({"dropout": 0.1, "lr": 0.001, "max-epoch": 9, "max-update": 9, "patience": 3}, set()),
        ({"log-interval": 1, "save-interval-updates": 7, "validate-interval": 2}, set()),
        ({"bf16": True, "num-workers": 0, "ddp-backend": "legacy_ddp", "beam": 9}, set()),
        ({"max-tokens": 100, "update-freq": 4, "checkpoint-activations": True}, set()),
    ],
)
def test_a_checkpoint_records_the_flags_that_shape_the_result(make_run, tmp_path, changes, named):
    before, after = (
        parse_flags(make_run(MODERN | more), tmp_path).choices for more in ({}, changes)
    )
    assert {name for name in before if before[name] != after[name]} == named
