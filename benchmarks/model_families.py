"""Takes two steps with every model family in each parallel mode, and loads each export.

    python benchmarks/model_families.py --list
    python benchmarks/model_families.py 'glue/*/pipeline' 'albert/*' --models FOLDER

A family starts from its published configuration and tokenizer, made shallow and narrow, with new
weights. Where those cannot be had, a stand-in of the same kind is used, and the row says so.
"""

import argparse
import fnmatch
import functools
import importlib.util
import json
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from huggingface_hub import snapshot_download

import trainshed

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path += [str(folder) for folder in EXAMPLES.iterdir()]

import make_corpus  # noqa: E402
import make_data  # noqa: E402
import make_invoices  # noqa: E402
import make_shapes  # noqa: E402
import make_text  # noqa: E402

PUBLISHED = {
    "bert": "google-bert/bert-base-uncased",
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "camembert": "almanach/camembert-base",
    "distilbert": "distilbert/distilbert-base-uncased",
    "albert": "albert/albert-base-v2",
    "gpt2": "distilbert/distilgpt2",
    "layoutlm": "microsoft/layoutlm-base-uncased",
    "layoutlmv2": "microsoft/layoutlmv2-base-uncased",
    "layoutxlm": "microsoft/layoutxlm-base",
    "layoutlmv3": "microsoft/layoutlmv3-base",
    "t5": "google-t5/t5-small",
    "byt5": "google/byt5-small",
    "resnet50": "microsoft/resnet-50",
}
STAND_INS = {
    "camembert": ("camembert", "CamembertTokenizer", "xlm-roberta"),
    "layoutlmv2": ("layoutlmv2", "LayoutLMv2Tokenizer", "bert"),
    "layoutxlm": ("layoutlmv2", "LayoutXLMTokenizer", "xlm-roberta"),
    "layoutlmv3": ("layoutlmv3", "LayoutLMv3Tokenizer", "roberta"),
    "byt5": ("t5", "ByT5Tokenizer", None),
}
"""The kind of configuration, the tokenizer's class, and the family whose vocabulary it gets."""
SMALL = {
    **dict.fromkeys(("hidden_size", "dim", "n_embd", "d_model", "embedding_size"), 24),
    **dict.fromkeys(("intermediate_size", "hidden_dim", "d_ff"), 32),
    **dict.fromkeys(("num_hidden_layers", "n_layers", "n_layer", "num_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_heads", "n_head", "num_heads"), 2),
    "num_decoder_layers": 2,
    "d_kv": 12,
    "coordinate_size": 4,
    "shape_size": 4,
    "depths": [1, 1, 1, 1],
    "hidden_sizes": [16, 16, 32, 32],
}
SMALL_VISUAL_BACKBONE = {"MODEL.RESNETS.DEPTH": 50, "MODEL.RESNETS.NUM_GROUPS": 1}
MODES = {
    "one": (1, {}),
    "ddp": (2, {}),
    "fsdp": (2, {"fsdp": "full_shard"}),
    "pipeline": (2, {"mp_parameters": {"partitions": 2, "microbatches": 2}}),
    "horovod": (2, {}),
}
"""The hosts, and the hyperparameters."""
TWO_STEPS = {"max_steps": 2, "logging_steps": 1, "max_eval_samples": 4}
WORDS = ["Total", "due", "12.50"]


class Inputs:
    """Writes each model and data set when a row first needs it."""

    def __init__(self, folder, downloads):
        self._folder, self._downloads = folder, downloads
        self.origins = {}

    def data(self, write):
        folder = self._folder / write.__name__
        if not folder.exists():
            folder.mkdir(parents=True)
            write(folder)
        return folder

    def model(self, family):
        folder = self._folder / family
        if family not in self.origins:
            try:
                shutil.copytree(self._published(family), folder, ignore=_weights)
                origin = PUBLISHED[family]
            except OSError:
                if family not in STAND_INS:
                    raise
                self._write_stand_in(family, folder)
                origin = "a stand-in"
            _shrink(folder)
            self.origins[family] = origin
        return folder

    def _published(self, family):
        if self._downloads:
            return self._downloads / PUBLISHED[family]
        wanted = ["*.json", "*.txt", "*.model"]
        return snapshot_download(PUBLISHED[family], allow_patterns=wanted, ignore_patterns="*/*")

    def _write_stand_in(self, family, folder):
        kind, name, lender = STAND_INS[family]
        maker = getattr(transformers, name)
        tokenizer = maker.from_pretrained(self._published(lender)) if lender else maker()
        tokenizer.save_pretrained(folder)
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id
        )
        if kind == "t5":
            config.architectures, config.decoder_start_token_id = ["T5ForConditionalGeneration"], 0
        elif lender != "bert":
            config.max_position_embeddings = 514
        config.save_pretrained(folder)


def _weights(_folder, names):
    return [name for name in names if not name.endswith((".json", ".txt", ".model"))]


def _shrink(folder):
    """The published file stays as it is but for its sizes: transformers would modernise it."""
    file = folder / "config.json"
    content = json.loads(file.read_text())
    content = {key: SMALL.get(key, value) for key, value in content.items()}
    if "detectron2_config_args" in content:
        content["detectron2_config_args"] |= SMALL_VISUAL_BACKBONE
    text = json.dumps(content)
    file.write_text(text)
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    if config.architectures:
        model = getattr(transformers, config.architectures[0])(config)
    else:
        model = transformers.AutoModel.from_config(config)
    model.save_pretrained(folder)
    file.write_text(text)


def glue_job(inputs, family):
    channels = {"training": inputs.data(make_data.write_tables)}
    return TWO_STEPS, channels | {"model_name_or_path": inputs.model(family)}


def layoutlm_job(task, inputs, family):
    sent, channels = TWO_STEPS | {"task_name": task}, {"model_name_or_path": inputs.model(family)}
    if task == "seq2seq":
        return sent | {"max_target_length": 12}, channels
    data = inputs.data(make_invoices.write_invoices)
    channels |= {name: data / name for name in ("textract", "images", "train", "validation")}
    sent |= {"textract_prefix": "textract", "images_prefix": "images", "num_labels": 4}
    return sent, channels


def fairseq_job(inputs, arch):
    sent = {"arch": arch, "source-lang": "de", "target-lang": "en", "bpe-operations": 100}
    sent |= {"optimizer": "adam", "lr": 1e-3, "max-update": 2, "log-interval": 1}
    sent |= {"max-tokens": 200, "beam": 2, "max-len-b": 5}
    for side in ("encoder", "decoder"):
        sent[f"{side}-embed-dim"] = 16
        sent[f"{side}-layers"] = "[(16, 3)]" if arch == "fconv" else 1
    if arch == "lightconv":
        sent |= {"encoder-kernel-size-list": "[3]", "decoder-kernel-size-list": "[3]"}
    return sent, {"training": inputs.data(make_corpus.write_corpus)}


def albert_job(inputs, family):
    sent = {"total_steps": 2, "log_frequency": 1, "max_seq_length": 32, "batch_size": 2}
    sent |= {"warmup_steps": 1, "num_eval_batches": 1, "skip_xla": True}
    channels = {"training": inputs.data(make_text.write_text)}
    if family == "scratch":
        return sent | {"model_size": "tiny"}, channels
    channels["model_name_or_path"] = inputs.model(family)
    return sent | {"load_from": "huggingfacepreds"}, channels


def faster_rcnn_job(inputs, family):
    sent = {"max_steps": 2, "log_frequency": 1, "image_size": 64, "pyramid_width": 16}
    sent |= {"proposals": 16, "rois_per_image": 8, "batch_size_per_device": 1}
    channels = {"coco": inputs.data(make_shapes.write_shapes)}
    if family in PUBLISHED:
        return sent, channels | {"weights": inputs.model(family)}
    return sent | {"backbone": family}, channels


def use_in_transformers(kind, folder, _image):
    model, loading = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    # Only a body is asked for where the task has no class, and then its pooler may be new.
    missing = [key for key in loading["missing_keys"] if kind != "AutoModel" or "pooler" not in key]
    if missing:
        raise ValueError(f"the export lacks {missing}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if model.config.model_type in ("layoutlmv2", "layoutlmv3"):
        batch = tokenizer(WORDS, boxes=[[1, 2, 30, 40]] * len(WORDS), return_tensors="pt")
    else:
        batch = tokenizer(" ".join(WORDS), return_tensors="pt")
    if model.config.model_type == "layoutlmv2":
        batch["image"] = torch.zeros(1, 3, 224, 224)
    if model.config.is_encoder_decoder:
        batch["labels"] = batch["input_ids"]
    if not model(**batch)[0].isfinite().all():
        raise ValueError("the export's output is not finite")


def use_in_fairseq(folder, _image):
    from fairseq.models import BaseFairseqModel

    model = BaseFairseqModel.from_pretrained(str(folder), checkpoint_file="checkpoint_best.pt")
    model.translate("Der Hund sucht die Katze.", beam=2, max_len_b=5)


def use_in_tensorflow(folder, image):
    program = (
        "import tensorflow as tf; model = tf.saved_model.load('/model'); "
        "tf.debugging.check_numerics(model(tf.zeros([48, 64, 3], tf.uint8))['boxes'], 'boxes')"
    )
    command = ["docker", "run", "--rm", "--network=none", f"--volume={folder}:/model:ro"]
    subprocess.run([*command, "--entrypoint=python", image, "-c", program], check=True)


class Row(NamedTuple):
    model: str
    family: str
    mode: str
    job: Callable
    use: Callable


def all_rows():
    rows = {}

    def add(name, families, modes, job, use):
        model = name.partition("/")[0]
        if isinstance(use, str):
            use = functools.partial(use_in_transformers, use)
        for family in families:
            for mode in modes:
                rows[f"{name}/{family}/{mode}"] = Row(model, family, mode, job, use)

    modes, classifier = ("one", "ddp", "fsdp"), "AutoModelForSequenceClassification"
    staged = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert")
    add("glue", staged, (*modes, "pipeline"), glue_job, classifier)
    add("glue", ("albert", "gpt2"), modes, glue_job, classifier)
    textual, visual = ("layoutlm", "bert"), ("layoutlmv3", "layoutlmv2", "layoutxlm")
    for task, families, kind in (
        ("ner", textual + visual, "AutoModelForTokenClassification"),
        ("mlm", textual, "AutoModelForMaskedLM"),
        ("mlm", visual, "AutoModel"),
        ("seq2seq", ("t5", "byt5"), "AutoModelForSeq2SeqLM"),
    ):
        add(f"layoutlm/{task}", families, modes, functools.partial(layoutlm_job, task), kind)
    archs = ("transformer", "fconv", "lstm", "lightconv")
    add("fairseq", archs, ("one", "ddp"), fairseq_job, use_in_fairseq)
    add("albert", ("albert", "scratch"), ("one", "horovod"), albert_job, "AlbertForPreTraining")
    backbones = ("resnet50", "resnet18", "tiny")
    add("faster-rcnn", backbones, ("one", "horovod"), faster_rcnn_job, use_in_tensorflow)
    return rows


def try_row(row, inputs, folder, image):
    hosts, more = MODES[row.mode]
    sent, channels = row.job(inputs, row.family)
    job = {"model": row.model, "image": image, "hosts": hosts, "hyperparameters": sent | more}
    job["channels"] = {name: str(path) for name, path in channels.items()}
    # Only the image has Horovod.
    engine = "docker" if row.model in ("albert", "faster-rcnn") else "processes"
    run = trainshed.run(job, output=folder, engine=engine)
    status = run.status()
    if status.state != "Completed":
        raise ValueError(f"the job is {status.state}. {status.reason}")
    history = map(json.loads, (folder / "output" / "metrics.jsonl").read_text().splitlines())
    steps = [each["step"] for each in history if math.isfinite(each.get("loss", math.nan))]
    if steps != [1, 2]:
        raise ValueError(f"the steps with a loss are {steps}")
    row.use(run.extract_model(folder / "export"), image)
    # Some rows leave gigabytes. A failed row's folder stays, to be looked at.
    shutil.rmtree(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="the rows, in this order")
    parser.add_argument("--list", action="store_true", help="name the rows, and run none")
    parser.add_argument("--models", type=Path, help="has OWNER/NAME folders, in place of the Hub")
    parser.add_argument("--image", default="trainshed:cpu")
    parser.add_argument("--output", type=Path, help="a new folder for the runs and results.txt")
    args, rows = parser.parse_args(), all_rows()
    for pattern in args.patterns:
        if not fnmatch.filter(rows, pattern):
            parser.error(f"no row is named {pattern}; see --list")
    names = dict.fromkeys(name for each in args.patterns for name in fnmatch.filter(rows, each))
    if args.list:
        print(*names, sep="\n")
        return
    output = (args.output or Path(tempfile.mkdtemp(prefix="model-families-"))).resolve()
    inputs, lines, has_failed = Inputs(output / "inputs", args.models), [], False
    output.mkdir(parents=True, exist_ok=True)
    for name in names:
        row = rows[name]
        if row.family in ("layoutlmv2", "layoutxlm") and not importlib.util.find_spec("detectron2"):
            outcome = "not run: it needs detectron2"
        else:
            try:
                try_row(row, inputs, output / name, args.image)
                outcome = f"passed, from {inputs.origins.get(row.family, 'scratch')}"
            except Exception as error:  # Whatever fails, the other rows are still worth having.
                outcome, has_failed = f"FAILED: {type(error).__name__}: {error}", True
        lines.append(f"{name}: {outcome}".partition("\n")[0] + "\n")
        (output / "results.txt").write_text("".join(lines))
    print(*lines, f"The results and any failed runs are in {output}.", sep="")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
