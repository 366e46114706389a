"""Whole jobs under the real `train`, on one process, several processes and several hosts."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from sacrebleu import corpus_bleu
from tensorboardX.proto.event_pb2 import Event

from support.logged import scores_without_definition
from support.processes import BIN, Hosts
from support.samples import captured_request
from support.translation import (
    COMPARABLE,
    TINY,
    TINY_FLAGS,
    assert_same_training,
    curve,
    exported_weights,
    last_weights,
    load,
)
from support.trees import PROJECT, Tree
from support.weights import largest_difference
from trainshed_models.fairseq.declaration import MODEL


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The project's own opt_ml/, run to its end."""
    hosts = Hosts(tmp_path_factory.mktemp("opt_ml"))
    tree = Tree(hosts.folder / "ml")
    shutil.copytree(PROJECT / "opt_ml" / "input", tree.input)
    assert hosts.run(tree) == [0]
    return tree, hosts.last[0].log


def test_the_model_folder_translates_plain_text_with_fairseq_alone(trained, tmp_path):
    folder = shutil.copytree(trained[0].model, tmp_path / "elsewhere")
    assert sorted(file.name for file in folder.iterdir()) == [
        "bpecodes",
        "checkpoint_best.pt",
        "dict.de.txt",
        "dict.en.txt",
    ]
    script = """if True:
        import sys
        sys.modules["trainshed"] = sys.modules["trainshed_models"] = None
        from fairseq.models.transformer import TransformerModel
        model = TransformerModel.from_pretrained(sys.argv[1], "checkpoint_best.pt")
        print(model.translate("Gestern hat die kluge Ärztin den Hund gesucht."))
    """
    printed = subprocess.check_output([sys.executable, "-c", script, folder], text=True)
    assert printed.splitlines()[-1] == "Yesterday, the clever doctor looked for the dog."


def test_bleu_is_sacrebleu_on_the_plain_test_text(hosts, tree, corpus):
    assert hosts.run(tree.write(TINY | {"max-update": 150}, channels={"training": corpus})) == [0]
    translations = (tree.output_data / "translations.en").read_text().splitlines()
    expected = corpus_bleu(translations, [(corpus / "test.en").read_text().splitlines()]).score
    assert 1 < expected < 99
    assert tree.results["bleu"] == round(expected, 2)
    assert not any("@@" in line or " ." in line for line in translations)


def test_results_history_events_and_metric_regexes_agree(trained):
    tree, log = trained
    assert tree.results["bleu"] > 90
    assert (tree.results["step"], tree.results["world_size"]) == (tree.history[-1]["step"], 1)
    steps = [row["step"] for row in tree.history]
    assert steps == sorted(set(steps))
    assert not scores_without_definition(MODEL, tree.history)
    optional = ("valid_bleu", "valid_accuracy", "nll_loss", "valid_nll_loss")
    for name, regex in MODEL.metrics.items():
        if name in optional and not curve(tree, name):
            continue
        last = [row[name] for row in tree.history if name in row][-1]
        assert float(re.findall(regex, log)[-1]) == pytest.approx(last, rel=1e-5)
    assert min(curve(tree, "tokens_per_second").values()) > 0
    assert json.loads(tree.record("algo-1").read_text())["workers"][0]["step"] == steps[-1]

    (events,) = (tree.output_data / "tensorboard").iterdir()
    records, scalars = events.read_bytes(), {}
    while records:
        size = int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12 : 12 + size]), records[16 + size :]
        for value in event.summary.value:
            if value.tag == "loss":
                scalars[event.step] = value.simple_value
    assert scalars == pytest.approx(curve(tree))


def test_a_model_archive_in_a_channel_is_the_starting_point(hosts, tree, trained, corpus, tmp_path):
    shutil.make_archive(tmp_path / "channel" / "model", "gztar", trained[0].model)
    hyperparameters = json.loads(trained[0].hyperparameters.read_text())
    hyperparameters |= {"max-update": 2, "trainshed_processes_per_host": 2}
    tree.write(hyperparameters, channels={"training": corpus, "model": tmp_path / "channel"})
    assert hosts.run(tree) == [0]
    assert tree.results["step"] == 2
    assert tree.results["bleu"] > 90


def test_one_process_two_processes_and_two_hosts_train_alike(hosts, tree, corpus, tmp_path):
    job = {"channels": {"training": corpus}}
    assert hosts.run(tree.write(COMPARABLE | {"update-freq": 2}, **job)) == [0]
    pair = Tree(tmp_path / "pair").write(COMPARABLE | {"distributed-world-size": 2}, **job)
    assert hosts.run(pair) == [0]
    leader, follower = hosts.trees(2, COMPARABLE, **job)
    assert hosts.run(leader, follower) == [0, 0]
    assert "All 2 ranks hold equal weights" in hosts.last[0].log
    for other in (pair, leader):
        assert_same_training(tree, other)
        counted = [
            other.results[key] for key in ("world_size", "valid_sentences", "bleu_sentences")
        ]
        assert counted == [2, 41, 41]
        assert other.results["bleu"] == tree.results["bleu"]
    assert not list(follower.model.iterdir())
    assert not list(follower.checkpoints.rglob("*"))


def test_the_weights_are_exactly_those_of_plain_fairseq_train(hosts, tree, data_bins, tmp_path):
    flags = TINY_FLAGS | {"max-epoch": 3}
    tree.write(flags | {"max-len-b": 5}, channels={"training": data_bins["mmap"]})
    assert hosts.run(tree) == [0]
    arguments = [
        f"--{key}" if value is True else f"--{key}={value}" for key, value in flags.items()
    ]
    command = [BIN / "fairseq-train", data_bins["mmap"], "--save-dir", tmp_path, *arguments]
    subprocess.run(command, check=True, env={"OMP_NUM_THREADS": "1"}, capture_output=True)
    for ours, name in ((last_weights(tree), "last"), (exported_weights(tree), "best")):
        assert largest_difference(ours, load(tmp_path / f"checkpoint_{name}.pt")["model"]) == 0


def test_a_2018_job_on_a_legacy_data_bin_ends_at_the_learning_rates_floor(hosts, tree, data_bins):
    hyperparameters = {
        "arch": "fconv",
        "encoder-embed-dim": 16,
        "decoder-embed-dim": 16,
        "decoder-out-embed-dim": 16,
        "encoder-layers": "[(16, 3)] * 2",
        "decoder-layers": "[(16, 3)] * 2",
        "lr": 0.25,
        "clip-norm": 0.1,
        "max-tokens": 500,
        "lr-scheduler": "fixed",
        "force-anneal": 2,
        "lr-shrink": 0.01,
        "beam": 2,
        "max-len-b": 10,
        "distributed-world-size": 2,
    }
    assert hosts.run(tree.write(hyperparameters, channels={"training": data_bins["cached"]})) == [0]
    assert "the learning rate has sunk to min-lr, 1e-05" in hosts.last[0].log
    assert (tree.history[-1]["epoch"], tree.history[-1]["lr"]) == (4, pytest.approx(2.5e-7))


def test_the_captured_request_runs_unchanged(hosts, data_bins):
    captured = captured_request("fairseq")
    request = json.loads(captured.read_text())
    hyperparameters = request["HyperParameters"] | {"max-update": 2}
    count = request["ResourceConfig"]["InstanceCount"]
    trees = hosts.trees(count, hyperparameters, channels={"training": data_bins["cached"]})
    assert hosts.run(*trees) == [0] * count
    assert (trees[0].results["step"], trees[0].results["world_size"]) == (2, count)


def test_the_best_weights_can_be_chosen_by_bleu_in_half_precision(hosts, tree, corpus):
    choice = {
        "eval-bleu": True,
        "eval-bleu-args": '{"beam": 1, "max_len_b": 15}',
        "best-checkpoint-metric": "bleu",
        "maximize-best-checkpoint-metric": True,
        "bf16": True,
        "log-format": "json",
        "trainshed_processes_per_host": 2,
    }
    for epochs in (2, 3):  # The second run also reads the meters that BLEU leaves in a checkpoint.
        tree.write(TINY | choice | {"max-epoch": epochs}, channels={"training": corpus})
        assert hosts.run(tree) == [0]
    assert len(curve(tree, "valid_bleu")) == 3
    assert tree.results["best_valid_bleu"] == max(curve(tree, "valid_bleu").values())
    assert "in bf16" in hosts.last[0].log
    assert '"num_updates"' in hosts.last[0].log
    assert not scores_without_definition(MODEL, tree.history)
