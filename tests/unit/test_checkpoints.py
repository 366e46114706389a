"""The checkpoint store, without a framework."""

import dataclasses
import errno
import hashlib
import json
import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.sync import Agent, whole_in
from trainshed.checkpoints import manifests, store
from trainshed.checkpoints.recipes import TRAINING_DATA, Recipe
from trainshed.checkpoints.retention import MOST_KEPT
from trainshed.checkpoints.store import Checkpoints
from trainshed.contract.errors import JobError
from trainshed.dispatch.catalog import built_in_models

CHOICES = {TRAINING_DATA: "1f", "rate": 0.1, "betas": (0.9, 0.99)}
RECIPE = Recipe({"model": "toy", "width": 8}, CHOICES, examples_per_replica=8, replicas=2)
OTHER_RATE = {"choices": CHOICES | {"rate": 0.2}}


class Job:
    def __init__(self, root, on_mismatch="refuse", **changes):
        self.warnings = []
        recipe = dataclasses.replace(RECIPE, **changes)
        self.store = Checkpoints(root, recipe, on_mismatch, self.warnings.append)
        self.resumed = self.store.resume()
        self.start = self.resumed and self.resumed.folder.name

    def save(self, *steps):
        for step in steps:

            def write(folder, step=step):
                (folder / "weights").write_text(f"after step {step}")
                (folder / "position").write_text(str(step))

            assert self.store.save(step, write), self.warnings
        return self


def names(root):
    return sorted(path.name for path in root.iterdir())


def content(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def let_time_pass(root):
    for manifest in root.glob("*/manifest.json"):
        os.utime(manifest, (0, 0))


def limit(last):
    return {"is_past_limit": lambda checkpoint, _per_step: checkpoint.step > last}


@pytest.fixture
def failing_reads(monkeypatch):
    """Makes so many reads of files of that name fail, as on a network disk."""
    monkeypatch.setattr(manifests, "READ_PAUSES", (0, 0, 0))
    left, real_open = {}, Path.open

    def open_or_fail(path, mode="r", *arguments, **options):
        for ending, count in left.items():
            if count and mode == "rb" and str(path).endswith(ending):
                left[ending] -= 1
                raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real_open(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_or_fail)
    return left


def test_two_are_kept_once_there_was_time_to_upload_and_other_files_are_left_alone(tmp_path):
    (tmp_path / "notes").mkdir()
    job = Job(tmp_path)
    for step in (10, 20, 30, 30):
        let_time_pass(tmp_path)
        job.save(step)
    assert names(tmp_path) == ["000003-step-30", "000004-step-30", "notes"]
    assert (Job(tmp_path).start, job.warnings) == ("000004-step-30", [])


@pytest.mark.parametrize("file", ["weights", "manifest.json"])
@pytest.mark.parametrize("damage", [None, "", "[]", '{"format": 2}', "after step 21"])
def test_a_half_synced_checkpoint_is_passed_over_and_never_displaces_a_whole_one(
    tmp_path, file, damage
):
    Job(tmp_path).save(10, 20)
    damaged = tmp_path / "000002-step-20" / file
    damaged.unlink() if damage is None else damaged.write_text(damage)
    job = Job(tmp_path)
    assert job.start == "000001-step-10"
    assert "Skipping the incomplete checkpoint" in job.warnings[0]
    job.save(20)
    assert names(tmp_path) == ["000001-step-10", "000003-step-20"]


def test_markers_stay_out_of_the_manifest(tmp_path):
    def write(folder):
        for name in ("weights", "weights.sagemaker-uploading", "weights.sagemaker-uploaded"):
            (folder / name).touch()

    folder = Job(tmp_path).store.save(1, write)
    assert list(json.loads((folder / "manifest.json").read_text())["files"]) == ["weights"]
    assert names(tmp_path) == [folder.name]


def test_a_folder_that_only_a_marker_kept_is_no_checkpoint(tmp_path):
    (tmp_path / "000007-step-70").mkdir()
    (tmp_path / "000007-step-70" / "weights.sagemaker-uploaded").touch()
    assert Job(tmp_path).save(80).warnings == []
    assert names(tmp_path) == ["000008-step-80"]


@pytest.mark.parametrize("key", ["number of examples in a step", "number of images in a step"])
def test_format_1_resumes_though_its_manifest_lists_markers(tmp_path, key):
    (folder := tmp_path / "000004-step-40").mkdir()
    (folder / "weights").write_text("old")
    files = {"weights": b"old", "weights.sagemaker-uploading": b""}
    manifest = {
        "format": 1,
        "step": 40,
        "identity": {**RECIPE.identity, key: 32},
        "files": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(JobError, match="its width is 8"):
        Job(tmp_path, identity={"width": 9})
    assert Job(tmp_path, "start_over").start is None
    job = Job(tmp_path)
    assert (job.start, job.resumed.examples_per_step) == (folder.name, 32)
    assert "does not say what data" in job.warnings[0]
    job.save(50)
    let_time_pass(tmp_path)
    job.save(60)
    assert names(tmp_path) == ["000005-step-50", "000006-step-60"]


def test_a_newer_format_is_refused_and_never_deleted(tmp_path):
    (tmp_path / "000001-step-1").mkdir()
    (tmp_path / "000001-step-1" / "manifest.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(JobError, match="format 3, from a newer trainshed"):
        Job(tmp_path)
    Job(tmp_path, "start_over").save(5)
    assert Job(tmp_path, "start_over").save(6).start == "000002-step-5"
    assert "000001-step-1" in names(tmp_path)


@pytest.mark.parametrize("file", ["weights", "manifest.json"])
def test_a_read_error_is_waited_out_and_never_costs_a_checkpoint(tmp_path, failing_reads, file):
    Job(tmp_path).save(10, 20)
    failing_reads[file] = 3
    job = Job(tmp_path)
    assert (job.start, job.warnings) == ("000002-step-20", [])

    failing_reads[file] = -1
    with pytest.raises(JobError, match=f"none can be used.*{file} cannot be read: Input/output"):
        Job(tmp_path)

    failing_reads.clear()
    failing_reads[f"step-20/{file}"] = -1
    job = Job(tmp_path)
    assert job.start == "000001-step-10"
    assert "Skipping the unreadable checkpoint" in job.warnings[0]
    for step in (20, 30, 40):
        let_time_pass(tmp_path)
        job.save(step)
    failing_reads.clear()
    assert whole_in(tmp_path) == [20, 30, 40]


@pytest.mark.parametrize("file", ["weights", "manifest.json"])
def test_where_none_can_be_used_only_start_over_begins_again(tmp_path, file):
    job = Job(tmp_path).save(10, 20)
    let_time_pass(tmp_path)
    job.save(30)
    for path in tmp_path.glob(f"*/{file}"):
        path.unlink()
    before = content(tmp_path)
    for setting in ("refuse", "resume"):
        with pytest.raises(JobError, match=f"(?s)none can be used.*{file} is missing.*start_over"):
            Job(tmp_path, setting)
    assert Job(tmp_path, "start_over").save(40).start is None
    assert Job(tmp_path).start == "000004-step-40"
    assert before.items() < content(tmp_path).items()


@pytest.mark.parametrize("arrived", ["manifest.json", "weights"])
def test_first_saves_that_are_cut_off_never_wedge_a_job(tmp_path, arrived):
    for attempt in range(4):
        agent = Agent(tmp_path / f"disk-{attempt}", tmp_path / "bucket")
        job = Job(agent.disk)
        assert job.start is None
        assert ("The first save was cut off" in "".join(job.warnings)) == (attempt > 0)
        for step in (10, 20):
            job.save(step)
            agent.send(*(name for name in agent.waiting() if name.name == arrived))
        assert len(names(agent.disk)) <= 3


def test_what_a_kill_leaves_of_a_save_is_cleared_by_the_next(tmp_path):
    if (child := os.fork()) == 0:
        Job(tmp_path).store.save(1, lambda folder: ((folder / "half").touch(), os._exit(0)))
    os.waitpid(child, 0)
    assert content(tmp_path)
    Job(tmp_path).save(1)
    assert sorted(path.name for path in content(tmp_path)) == [
        *("manifest.json", "position", "weights")
    ]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("leaves_markers", [True, False])
def test_the_bucket_always_has_a_checkpoint_and_the_disk_is_bounded(tmp_path, seed, leaves_markers):
    """Uploads are slower than saves and in any order, and the job restarts at any moment."""
    dice, bucket = random.Random(seed), tmp_path / "bucket"
    agent = Agent(tmp_path / "disk", bucket, leaves_markers)
    job, step = Job(agent.disk).save(1), 1
    agent.send(*agent.waiting())
    for turn in range(60):
        luck = dice.random()
        if luck < 0.08:
            agent = Agent(tmp_path / f"disk-{turn}", bucket, leaves_markers)
        if luck < 0.16:
            job = Job(agent.disk)
            step = int(job.start.rpartition("-")[2])
        before, step = whole_in(bucket), step + 1
        job.save(step)
        for name in dice.sample(waiting := agent.waiting(), min(len(waiting), 2)):
            dice.choice([agent.begin, agent.send, agent.send])(name)
        assert whole_in(bucket), f"it had {before}"
        assert len(names(agent.disk)) <= MOST_KEPT


@pytest.mark.parametrize("leaves_markers", [True, False])
def test_a_slow_agent_still_gets_newer_checkpoints_across(tmp_path, leaves_markers):
    agent = Agent(tmp_path / "disk", tmp_path / "bucket", leaves_markers)
    job = Job(agent.disk)
    for step in range(1, 61):
        job.save(step)
        agent.send(agent.waiting()[0])
        for manifest in agent.disk.glob("*/manifest.json"):  # A step takes a minute.
            os.utime(manifest, (manifest.stat().st_mtime - 60,) * 2)
        assert step < 3 or whole_in(agent.bucket)
    assert whole_in(agent.bucket)[-1] > 45


def test_where_markers_tell_of_a_stalled_agent_time_proves_nothing(tmp_path):
    agent = Agent(tmp_path / "disk", tmp_path / "bucket")
    job = Job(agent.disk).save(1)
    agent.send(*agent.waiting())
    for step in range(2, 20):
        job.save(step)
        let_time_pass(agent.disk)
        agent.begin(agent.waiting()[-1])
    assert whole_in(agent.bucket) == [1]
    assert len(names(agent.disk)) == MOST_KEPT
    assert [warning for warning in job.warnings if "000001-step-1" in warning] == job.warnings
    assert len(job.warnings) == 1


def test_spare_checkpoints_make_way_on_a_small_disk(tmp_path, monkeypatch):
    Job(tmp_path / "one").save(10)
    size = sum(path.stat().st_size for path in tmp_path.glob("one/*/[pw]*"))
    root = tmp_path / "small"
    usage = lambda _: SimpleNamespace(free=(3.5 - len(names(root))) * size)  # noqa: E731
    monkeypatch.setattr(shutil, "disk_usage", usage)
    Job(root).save(10, 20, 30, 40, 50)
    assert whole_in(root) == [10, 50]


def test_a_failed_write_is_a_warning_and_loses_nothing(tmp_path):
    job = Job(tmp_path).save(1, 2)
    assert job.store.save(3, lambda _: Path("/dev/full").write_text("x")) is None
    assert job.warnings == [
        f"The checkpoint of step 3 could not be written to {tmp_path}: No space left on device. "
        "That leaves 000002-step-2 to resume from."
    ]
    assert names(tmp_path) == ["000001-step-1", "000002-step-2"]
    assert Job(tmp_path).save(4).start == "000002-step-2"


def test_a_frameworks_own_error_is_passed_on_unless_the_disk_is_full(tmp_path):
    def lose_a_peer(_folder):
        raise RuntimeError("Connection closed by peer")

    def fill_the_disk(folder):
        (folder / store._PROBE).symlink_to("/dev/full")
        raise RuntimeError("unexpected pos 64 vs 0")

    job = Job(tmp_path)
    with pytest.raises(RuntimeError, match="closed by peer"):
        job.store.save(1, lose_a_peer)
    assert job.store.save(1, fill_the_disk) is None
    assert "No space left on device" in job.warnings[0]


MISMATCHES = [
    (OTHER_RATE, "its rate is 0.1, and this job's is 0.2"),
    ({"choices": CHOICES | {TRAINING_DATA: "2e"}}, "it had other training data"),
    ({"examples_per_replica": 4}, "its batch size is 16 in all, and this job's is 8"),
    (limit(19), "its step, 20, is past this job's limit"),
    ({"identity": {"width": 16}}, "another model: its width is 8, and this job's is 16"),
]


@pytest.mark.parametrize(("changes", "reason"), MISMATCHES)
def test_another_jobs_checkpoint_is_refused_by_name(tmp_path, changes, reason):
    Job(tmp_path).save(10, 20)
    before = content(tmp_path)
    with pytest.raises(JobError, match="trainshed_on_checkpoint_mismatch") as refusal:
        Job(tmp_path, **changes)
    assert reason in str(refusal.value).splitlines()[0]
    assert content(tmp_path) == before


@pytest.mark.parametrize(("changes", "reason"), MISMATCHES)
def test_start_over_may_stay_set_and_deletes_nothing_of_the_other_job(tmp_path, changes, reason):
    Job(tmp_path).save(10, 20)
    before = content(tmp_path)
    job = Job(tmp_path, "start_over", **changes)
    assert job.start is None
    assert reason in job.warnings[0]
    for step in (11, 12, 13):
        job.save(step)
        let_time_pass(tmp_path)
        job = Job(tmp_path, "start_over", **changes)
        assert (job.start.endswith(f"step-{step}"), job.warnings) == (True, [])
    assert whole_in(tmp_path) == [10, 12, 13, 20]
    assert before.items() < content(tmp_path).items()


def test_a_job_finds_its_own_checkpoints_behind_anothers(tmp_path):
    Job(tmp_path).save(10, 20)
    Job(tmp_path, "start_over", **OTHER_RATE).save(5)
    assert Job(tmp_path).start == "000002-step-20"


def test_resume_goes_on_with_the_new_recipe_but_not_into_another_model(tmp_path):
    Job(tmp_path).save(10)
    with pytest.raises(JobError, match="another model"):
        Job(tmp_path, "resume", identity={"width": 16})
    job = Job(tmp_path, "resume", examples_per_replica=4, **OTHER_RATE).save(20)
    assert (job.start, *job.resumed[1:]) == ("000001-step-10", 8, {"rate", "batch size"})
    assert "its rate is 0.1" in job.warnings[0]
    assert Job(tmp_path, examples_per_replica=4, **OTHER_RATE).start == "000002-step-20"
    with pytest.raises(JobError, match=r"its rate is 0\.2"):
        Job(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"replicas": 3},
        {"replicas": 4, "examples_per_replica": 4},
        {"choices": CHOICES | {"an option of a later version": 1}},
        limit(20),
    ],
)
def test_a_continuation_is_never_refused_and_keeps_the_size_of_its_steps(tmp_path, changes):
    Job(tmp_path).save(10)
    for job in (Job(tmp_path, **changes).save(20), Job(tmp_path, **changes), Job(tmp_path)):
        assert (job.resumed.examples_per_step, job.warnings) == (16, [])


_OF_HUGGING_FACE = """
    model-name-or-path config-name tokenizer-name model-revision token cache-dir do-train do-eval
    ignore-mismatched-sizes output-dir per-device-train-batch-size per-device-eval-batch-size
    gradient-accumulation-steps num-train-epochs max-steps max-train-samples max-eval-samples optim
    adafactor bf16 fp16 tf32 use-cpu gradient-checkpointing torch-compile fsdp ddp-bucket-cap-mb
    ddp-find-unused-parameters full-determinism group-by-length dataloader-num-workers
    logging-strategy logging-steps logging-first-step logging-dir eval-strategy eval-steps
    evaluate-during-training eval-delay eval-on-start save-strategy save-steps checkpoint-minutes
    early-stopping-patience early-stopping-threshold task-name"""
_OF_HOROVOD = """
    precision log-frequency validate-frequency checkpoint-frequency checkpoint-minutes model-dir"""
NOT_RECORDED = {
    "glue": f"""{_OF_HUGGING_FACE}
        do-predict pad-to-max-length max-predict-samples train-file validation-file test-file
        text-columns label-column problem-type dataset-name dataset-config-name mp-parameters""",
    "layoutlm": f"""{_OF_HUGGING_FACE}
        annotation-attr num-labels textract-prefix images-prefix pad-to-multiple-of model-dir
        dataproc-num-workers dataproc-batch-size""",
    "albert": f"""{_OF_HOROVOD}
        model-size checkpoint-name batch-size gradient-accumulation-steps total-steps optimizer
        skip-xla eager name fsx-prefix num-eval-batches tokenizer vocab-size""",
    "faster-rcnn": f"""{_OF_HOROVOD}
        batch-size-per-device num-workers-per-host epochs max-steps fp16 use-conv use-rcnn-bn
        backbone pyramid-width anchor-size train-annotations validation-annotations configuration
        train-images validation-images s3-path instance-name instance-type instance-count""",
}
"""Each leaves the result alone, or shows in the data, the weights, the model or the batch size."""


@pytest.mark.parametrize("name", NOT_RECORDED)
def test_each_option_is_either_recorded_or_known_not_to_need_it(name):
    (model,) = (model for model in built_in_models().values() if model.name == name)
    declared = sorted(option.name for option in model.options)
    assert declared == sorted([*model.result_options, *NOT_RECORDED[name].split()])


@pytest.mark.parametrize(
    ("mounts", "has_folder", "is_moved"),
    [
        (["model"], False, True),  # SageMaker, without a CheckpointConfig
        (["model"], True, False),
        ([""], False, False),  # docker run -v tree:/opt/ml
        (["", "model"], False, False),
        ([], False, False),
    ],
)
def test_saves_stay_off_the_root_disk(tree, monkeypatch, mounts, has_folder, is_moved):
    tree.write({"trainshed_model": "glue"})
    if has_folder:
        tree.checkpoints.mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: path in [tree.root / m for m in mounts])
    variables = tree.plan({"TRAINING_JOB_NAME": "tuning-7"}).variables
    expected = "/tmp/checkpoints-tuning-7" if is_moved else str(tree.checkpoints)
    assert variables["SM_CHECKPOINT_DIR"] == expected
