"""Makes known_flags.json from the installed fairseq, and compares it with the project's."""

import json

import pytest
from fairseq import options
from fairseq.models import ARCH_MODEL_REGISTRY
from fairseq.optim.bmuf import FairseqBMUF
from fairseq.registry import REGISTRIES
from fairseq.tasks import TASK_REGISTRY

from trainshed.contract.errors import JobError
from trainshed_models.fairseq.flag_checks import KNOWN_FLAGS, known_flags
from trainshed_models.fairseq.flag_policy import TASKS, refuse_unsupported
from trainshed_models.fairseq.flags import describe, new_parser


def supported_models():
    models = {}
    for arch, model in sorted(ARCH_MODEL_REGISTRY.items()):
        try:
            refuse_unsupported({"arch": arch})
        except JobError:
            continue
        models[arch] = model
    return models


def sources_of_flags():
    """In the order in which fairseq adds their flags."""
    sources = {f"model={model.__name__}": model for model in supported_models().values()}
    sources |= {f"task={name}": TASK_REGISTRY[name] for name in TASKS}
    sources["bmuf"] = FairseqBMUF
    for key in ("criterion", "optimizer", "lr_scheduler", "scoring"):
        for name, kind in sorted(REGISTRIES[key]["registry"].items()):
            sources[f"{key.replace('_', '-')}={name}"] = kind
    return sources


def make_table():
    general = describe(new_parser())
    found = {json.dumps([name, *flag]): ["all"] for name, flag in general.items()}
    for source, kind in sources_of_flags().items():
        parser = new_parser()
        if hasattr(kind, "add_args"):
            kind.add_args(parser)
        elif hasattr(kind, "__dataclass"):
            options.gen_parser_from_dataclass(parser, getattr(kind, "__dataclass")())
        for name, flag in describe(parser).items():
            if name not in general:
                found.setdefault(json.dumps([name, *flag]), []).append(source)
    lines = []
    for key, sources in found.items():
        name, *description = json.loads(key)
        while not description[-1]:
            description.pop()
        lines.append(json.dumps([name, sources, *description]))
    models = json.dumps(
        {arch: model.__name__ for arch, model in supported_models().items()}, indent=0
    )
    flags = ",\n".join(lines)
    return f'{{"models": {models},\n"flags": [\n{flags}\n]}}\n'


def test_the_table_is_that_of_the_installed_fairseq(tmp_path):
    current = tmp_path / KNOWN_FLAGS.name
    current.write_text(make_table())
    is_current = KNOWN_FLAGS.read_text() == current.read_text()
    assert is_current, f"To bring it up to date: cp {current} {KNOWN_FLAGS}"


@pytest.mark.parametrize(
    "choices",
    [
        "transformer translation label_smoothed_cross_entropy adam inverse_sqrt",
        "fconv_iwslt_de_en translation cross_entropy nag reduce_lr_on_plateau",
        "cmlm_transformer translation_lev nat_loss adafactor cosine",
        "mbart_large translation_from_pretrained_bart cross_entropy sgd polynomial_decay",
    ],
)
def test_the_table_gives_a_job_the_flags_that_fairseqs_parser_does(choices):
    keys = ("arch", "task", "criterion", "optimizer", "lr-scheduler")
    chosen = dict(zip(keys, choices.split(), strict=True)) | {"scoring": "bleu"}
    parser = new_parser()
    arguments = [f"--{key}={value}" for key, value in chosen.items()]
    options.parse_args_and_arch(parser, ["data", *arguments], parse_known=True)
    ours = {
        name: flag._replace(choices=[*flag.choices]) for name, flag in known_flags(chosen).items()
    }
    assert ours == describe(parser)
