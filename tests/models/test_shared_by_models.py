"""What several models rely on, apart from text and checkpoints."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from support.metric_definitions import undefined_scores
from trainshed.contract.errors import JobError
from trainshed_models.layoutlm.folders import responses_in
from trainshed_models.shared.channels import walk
from trainshed_models.shared.splits import names_split
from trainshed_models.shared.text import read_json_object


@pytest.mark.parametrize("family", ["bert", "albert", "llama"])
def test_the_flops_of_a_token_are_those_that_torch_counts(family):
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    from trainshed_models.shared.flops import flops_per_token_of_transformer

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=3, vocab_size=50, **sizes)
    model = transformers.AutoModelForTokenClassification.from_config(config)
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(2, 4, dtype=torch.long)).logits.sum().backward()
    assert 8 * flops_per_token_of_transformer(model) == pytest.approx(
        counter.get_total_flops(), 0.03
    )


def test_a_walk_follows_links_but_not_back_up(tmp_path):
    for name in ("data/b/2.json", "data/a.json", "data/.hidden/3.json", "elsewhere/4.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    data = tmp_path / "data"
    (data / "b" / "up").symlink_to("..")
    (data / "linked").symlink_to("../elsewhere")
    expected = [data / "a.json", data / "b/2.json", data / "linked/4.json"]
    assert list(walk(data)) == list(responses_in(data)) == expected
    assert list(walk(data, depth=0)) == list(walk(data, skipped=("b", "linked"))) == expected[:1]


@pytest.mark.parametrize(
    ("name", "is_held_out"),
    [("VAL2017.json", True), ("a/dev-1.txt", True), ("interval.txt", False), ("devices", False)],
)
def test_a_splits_word_must_stand_apart(name, is_held_out):
    assert names_split(name, "validation") == is_held_out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_json_file_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a.json").write_bytes('{\r\n"größe": 1\r\n}\r\n'.encode(encoding))
    assert read_json_object(tmp_path / "a.json") == {"größe": 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{\n"a": 1,}', "line 2, column 8"), ("[]", "not a JSON object"), ("[" * 10**5, "not a JSON")],
    ids=["comma", "list", "deep"],
)
def test_a_bad_json_file_is_named(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(JobError, match=rf"a\.json.*{cause}"):
        read_json_object(tmp_path / "a.json")


def test_what_a_frameworks_import_goes_without_is_there_afterwards():
    script = """if True:
        import gc, sys
        from trainshed_models.shared.imports import importing_framework
        with importing_framework():
            import trainshed_models.glue.job
        assert not {"boto3", "pandas", "scipy", "sklearn"} & sys.modules.keys()
        assert gc.isenabled()
        import sklearn.metrics
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_without_mpi_a_horovod_model_asks_for_the_image(hosts, tree):
    tree.write({"trainshed_model": "albert"}, channels={"training": None})
    assert hosts.run(tree, PATH="") == [255]
    assert "needs the packages of trainshed's image" in tree.headline


def test_every_score_of_glue_has_a_metric_definition():
    from trainshed_models.glue.classification import metric_names
    from trainshed_models.glue.declaration import MODEL
    from trainshed_models.glue.labels import Labels
    from trainshed_models.glue.tasks import TASKS

    kinds = (Labels(()), Labels("ab"), Labels("abc"), Labels("abc", is_multiple=True))
    names = {"loss", "combined_score"}
    for task in (None, *TASKS):
        for labels in kinds:
            names.update(metric_names(SimpleNamespace(task_name=task), labels))
    logged = [f"eval_{name}{suffix}" for name in names for suffix in ("", "_mm")]
    assert not undefined_scores(MODEL, [logged])


def test_every_score_of_layoutlm_has_a_metric_definition():
    import numpy as np

    from trainshed_models.layoutlm import normalising, pretraining, tagging
    from trainshed_models.layoutlm.declaration import MODEL
    from trainshed_models.layoutlm.family import V3
    from trainshed_models.layoutlm.job import format_log

    args = SimpleNamespace(tiam_probability=0.1, tim_probability=0.1)
    names = [
        *tagging.score([tagging.Tally(0, 1, 1, np.ones((3, 2)))], ["total", "other"]),
        *pretraining.score_names(args, SimpleNamespace(version=V3, sees_pages=True)),
        *normalising.SCORE_NAMES,
    ]
    assert "tim_loss" in names
    ours, trainers = format_log({f"eval_{name}": 1 for name in names}).splitlines()
    logged = re.findall(r"(\w+)=", ours)
    assert len(logged) == len({*names} - {"f1_total"})
    assert not undefined_scores(MODEL, [logged])
    assert "'eval_f1_total': 1" in trainers
