"""The day's commands against moto, and botocore's stubber where moto has no such answer."""

import datetime
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import trainshed
from support.client import SECRET, THEN, described
from support.sagemaker import packed
from trainshed import JobError
from trainshed.client.cloud.job import SageMakerJob
from trainshed.client.experiments import trials
from trainshed.client.experiments.shell import open_shell
from trainshed.client.experiments.summary import list_jobs


def page(*names, token=None):
    summary = {"TrainingJobArn": described("Completed", "x")["TrainingJobArn"]}
    summary["TrainingJobStatus"] = "Failed"
    times = (THEN - datetime.timedelta(minutes=number) for number in range(len(names)))
    found = [
        summary | {"TrainingJobName": n, "CreationTime": t}
        for n, t in zip(names, times, strict=True)
    ]
    return {"TrainingJobSummaries": found, **({"NextToken": token} if token else {})}


@pytest.fixture
def while_waiting(monkeypatch):
    """What happens on SageMaker each time that a sweep has nothing to do."""

    def set_to(action):
        monkeypatch.setattr(
            trials, "time", SimpleNamespace(time=time.time, sleep=lambda _: action())
        )

    return set_to


def test_list_outlasts_empty_pages_and_throttling_and_stops_at_its_limit(stubs):
    sagemaker = stubs("sagemaker")
    asked = {"SortBy": "CreationTime", "SortOrder": "Descending", "MaxResults": 100}
    asked["StatusEquals"] = "Failed"
    metrics = [{"MetricName": name, "Value": 0.5} for name in ("loss", "epoch", "eval_f1")]
    failed = described(
        "Failed", "Failed", FailureReason=f"bad {SECRET}\nmore", FinalMetricDataList=metrics
    )
    failed["BillableTimeInSeconds"] = 1800
    failed["ResourceConfig"]["InstanceType"] = "ml.g5.xlarge"
    stubs.aws.prices["ml.g5.xlarge"] = 1.5
    sagemaker.add_response("list_training_jobs", page(token="1"), asked)
    sagemaker.add_client_error("list_training_jobs", "ThrottlingException")
    sagemaker.add_response("list_training_jobs", page("a", token="2"), asked | {"NextToken": "1"})
    sagemaker.add_client_error("describe_training_job", "ThrottlingException")
    sagemaker.add_response("describe_training_job", failed, {"TrainingJobName": "a"})
    sagemaker.add_response(
        "list_training_jobs", page("b", "c", token="3"), asked | {"NextToken": "2"}
    )
    sagemaker.add_response("describe_training_job", failed, {"TrainingJobName": "b"})
    rows = list_jobs(stubs.aws, "", "Failed", limit=2)
    assert [(row.name, row.metric, row.reason, row.cost) for row in rows] == [
        (name, "eval_f1", "bad ******", 1.5) for name in "ab"
    ]


@pytest.mark.parametrize("call", ["ListTrainingJobs", "DescribeTrainingJob"])
def test_list_names_the_permission_that_it_lacks(stubs, call):
    if call == "DescribeTrainingJob":
        stubs("sagemaker").add_response("list_training_jobs", page("a"))
    operation = "list_training_jobs" if call == "ListTrainingJobs" else "describe_training_job"
    stubs("sagemaker").add_client_error(operation, "AccessDeniedException")
    with pytest.raises(JobError, match=f"Ask for the IAM permission sagemaker:{call}"):
        list_jobs(stubs.aws, "", "", limit=2)


def test_without_a_name_nothing_changes_a_job_that_was_started_elsewhere(
    project, platform, command, monkeypatch
):
    own = trainshed.submit("job.yaml")
    (project / "other").mkdir()
    monkeypatch.chdir("other")
    theirs = trainshed.submit("../job.yaml")
    platform.jobs[theirs.name].training_start_time -= datetime.timedelta(hours=1)
    monkeypatch.chdir(project / "data")
    assert command("status").stdout.startswith(
        f"{theirs.name}: InProgress (Training)\nCost: unknown"
    )
    assert "Nothing has been started from this folder" in command("stop").stderr
    with pytest.raises(JobError, match="Nothing has been started"):
        trainshed.resume()
    monkeypatch.chdir(project)
    assert command("stop").returncode == 0
    assert platform.running == [theirs.name]
    rows = [line.split() for line in command("list").stdout.splitlines()[1:]]
    assert [row[:2] for row in rows] == [[theirs.name, "InProgress"], [own.name, "Stopped"]]
    assert trainshed.run("job.yaml", engine="processes").path == trainshed.find_job().path
    assert trainshed.find_job(region="us-east-1").name == own.name


def test_a_resumed_job_is_the_same_request_but_for_the_changes(project, platform, command):
    options = {"spot": True, "max_run": "2h", "volume_gb": 50, "tags": {"team": "a"}}
    options |= {"subnets": "subnet-1", "security_groups": "sg-1", "tensorboard": True}
    changes = {f"sagemaker.{key}": value for key, value in options.items()}
    changes |= {"hosts": 2, "distribution": "torch", "hyperparameters.hub_token": SECRET}
    changes |= {"channels.disk": {"fsx": "/a/b", "id": "fs-0123456789abcdef0", "access": "rw"}}
    first = trainshed.submit("job.yaml", changes, lookups=False)
    with pytest.raises(JobError, match="is still running"):
        trainshed.resume(first)
    platform.end(first.name, "Failed", reason="AlgorithmError: out of memory, exit code: 1")
    before = first.describe()
    platform.put(before["CheckpointConfig"]["S3Uri"] + "step", b"2")
    resumed = command("resume", "-d", "--set=lr=2e-1", "--set=sagemaker.max_run=3h", "--no-lookups")
    assert "is empty" not in resumed.stderr and SECRET not in resumed.stderr
    after = trainshed.attach(resumed.stdout.strip()).describe()
    name = after["TrainingJobName"]
    assert name != first.name and len(name) == len(first.name)
    changed = {"lr": "2e-1", "sagemaker_job_name": json.dumps(name)}
    assert after["HyperParameters"] == before["HyperParameters"] | changed
    assert after["StoppingCondition"] == {
        "MaxRuntimeInSeconds": 10800,
        "MaxWaitTimeInSeconds": 21600,
    }
    for field in (
        *("CheckpointConfig", "InputDataConfig", "OutputDataConfig", "ResourceConfig", "RoleArn"),
        *("VpcConfig", "EnableManagedSpotTraining", "TensorBoardOutputConfig"),
    ):
        assert after[field] == before[field]
    assert platform.jobs[name].tags == [{"Key": "team", "Value": "a"}]
    with pytest.raises(JobError, match=f"{name} is already running with these checkpoints"):
        trainshed.resume(first)


def test_resume_says_when_there_are_no_checkpoints(project, platform, capfd):
    without = trainshed.submit("job.yaml", {"sagemaker.checkpoints": False})
    early = trainshed.submit("job.yaml")
    assert without.stop() and early.stop()
    with pytest.raises(JobError, match="kept no checkpoints in S3"):
        trainshed.resume(without)
    newer = trainshed.resume(early, {"source": "."})
    assert "is empty, so the job starts from the beginning" in capfd.readouterr().err
    assert newer.name in newer.describe()["HyperParameters"]["sagemaker_submit_directory"]


def test_each_part_of_a_job_is_downloaded(project, platform):
    job = trainshed.submit("job.yaml")
    with pytest.raises(JobError, match=r"has no model\. Its state is InProgress"):
        trainshed.download()
    platform.end(job.name, model={"deep/weights": b"w"})
    platform.put(job.status().model.replace("model.tar", "output.tar"), packed({"results": b"r"}))
    checkpoints = job.describe()["CheckpointConfig"]["S3Uri"]
    platform.put(checkpoints + "1/step", b"c")
    platform.put(checkpoints.rstrip("/") + "-of-another/step", b"other")
    parts = {"model": "deep/weights", "output": "results", "checkpoints": "1/step"}
    for what, name in parts.items():
        folder = trainshed.download(job.name, what)
        assert folder == Path("trainshed-downloads", job.name, what)
        assert [path for path in folder.rglob("*") if path.is_file()] == [folder / name]
    platform.put(job.status().model, packed({"fine": b"1", "../outside": b"2"}))
    with pytest.raises(JobError, match="leads outside"):
        trainshed.download(output="model")
    assert not Path("model").exists()


def test_a_denied_download_names_its_permission(stubs):
    stubs("sagemaker").add_response("describe_training_job", described("Completed", "Completed"))
    stubs("s3").add_client_error("head_object", "403")
    with pytest.raises(JobError, match="IAM permission s3:GetObject"):
        trainshed.download(SageMakerJob("job", stubs.aws))


@pytest.mark.parametrize(("parallel", "quota"), [(2, 100), (4, 2)])
def test_a_sweep_keeps_to_its_cap_and_its_quota(
    project, platform, account, while_waiting, parallel, quota
):
    def end_the_oldest():
        name = platform.running[0]
        lr = platform.jobs[name].hyper_parameters["lr"]
        platform.end(name, model={"weights": lr.encode()}, eval_accuracy=-abs(float(lr) - 3))

    platform.quota = quota
    while_waiting(end_the_oldest)
    shared = {"sagemaker.checkpoints": f"s3://{account.bucket}/shared", "name": "n" * 63}
    sweep = trainshed.sweep("job.yaml", {"lr": "1,2,3,5"}, shared, submit=True, parallel=parallel)
    assert (len(platform.jobs), platform.most_at_once) == (4, 2)
    assert len({job.checkpoint_config["S3Uri"] for job in platform.jobs.values()}) == 4
    assert [trial.number for trial in sweep.ranking().trials] == [3, 2, 1, 4]
    assert (trainshed.download(sweep) / "weights").read_text() == "3"
    assert trainshed.compare().differences == {"lr": ["3", "2", "1", "5"]}


def test_a_sweep_that_was_cut_off_or_stopped_repeats_no_job(
    project, platform, while_waiting, command
):
    def ctrl_c():
        raise KeyboardInterrupt

    while_waiting(ctrl_c)
    sweep = trainshed.sweep("job.yaml", {"lr": [1, 2, 3]}, submit=True)
    first, second = platform.running
    sweep.note(jobs={"1": first})  # As if the command had died just after it created the second.
    platform.end(first, loss=1)
    assert command("stop", sweep.reference).returncode == 0
    while_waiting(lambda: platform.end(platform.running[0], loss=0.5))
    ranking = trainshed.resume(sweep.reference).ranking()
    assert [trial.state for trial in ranking.trials] == ["Completed"] * 3
    jobs = list(platform.jobs.values())
    assert [job.hyper_parameters["lr"] for job in jobs] == ["1", "2", "2", "3"]
    assert jobs[2].checkpoint_config == platform.jobs[second].checkpoint_config


def test_a_sweep_of_a_broken_job_stops_paying(project, platform):
    platform.on_create = lambda name: platform.end(name, "Failed", reason="SyntaxError")
    sweep = trainshed.sweep("job.yaml", {"lr": "0..1.0"}, trials=5, submit=True)
    assert [trial.state for trial in sweep.ranking().trials] == ["Failed"] * 3 + ["Waiting"] * 2


@pytest.fixture
def aws_cli(write, tmp_path, monkeypatch):
    write({"bin/aws": '#!/bin/sh\necho "$@" > words', "bin/session-manager-plugin": ""})
    for program in (tmp_path / "bin").iterdir():
        program.chmod(0o755)
    monkeypatch.setenv("PATH", os.fspath(tmp_path / "bin"))


def test_a_shell_on_sagemaker_turns_on_remote_debugging_and_starts_a_session(stubs, aws_cli):
    stubs("sagemaker").add_response("describe_training_job", described("InProgress", "Training"))
    change = {"TrainingJobName": "job", "RemoteDebugConfig": {"EnableRemoteDebug": True}}
    arn = {"TrainingJobArn": described("InProgress", "Training")["TrainingJobArn"]}
    stubs("sagemaker").add_response("update_training_job", arn, change)
    assert open_shell(SageMakerJob("job", stubs.aws), (), None, "algo-2", None) == 0
    target = "--target sagemaker-training-job:job_algo-2 --region us-east-1"
    assert Path("words").read_text() == f"ssm start-session {target}\n"


@pytest.mark.parametrize(
    ("description", "problem"),
    [
        (described("InProgress", "Starting"), "job is Starting, and has a shell only while"),
        (described("InProgress", "Training", EnableNetworkIsolation=True), "network isolation"),
        (described("InProgress", "Training"), "IAM permission sagemaker:UpdateTrainingJob"),
    ],
)
def test_a_shell_that_cannot_be_had_says_why(stubs, aws_cli, description, problem):
    stubs("sagemaker").add_response("describe_training_job", description)
    if "permission" in problem:
        stubs("sagemaker").add_client_error("update_training_job", "AccessDeniedException")
    with pytest.raises(JobError, match=problem):
        trainshed.shell(SageMakerJob("job", stubs.aws))
    assert not Path("words").exists()
