"""Jobs that something else than `submit` has created, with options that it does not have."""

from pathlib import Path

import pytest

import trainshed
from trainshed import JobError
from trainshed.client.cli.jobs import summary
from trainshed.client.cloud.description import details_of
from trainshed.client.cloud.job import SageMakerJob
from trainshed.client.jobfile.job_file import read_job_file

PREFERENCES = [
    {"InstanceType": "ml.p5.48xlarge", "InstanceCount": 2},
    {"InstanceType": "ml.p4d.24xlarge", "InstanceCount": 4},
]
CHOSEN = {
    "InstancePreferences": PREFERENCES,
    "SelectedInstanceType": "ml.p4d.24xlarge",
    "SelectedInstanceCount": 4,
}


def described(**more):
    return {
        "TrainingJobName": "job",
        "TrainingJobStatus": "Completed",
        "AlgorithmSpecification": {"TrainingImage": "own"},
        "HyperParameters": {"trainshed_model": "selftest"},
        "ResourceConfig": CHOSEN,
        "BillableTimeInSeconds": 60,
        **more,
    }


@pytest.mark.parametrize(
    ("resources", "hosts"),
    [
        (CHOSEN, 4),
        ({"InstancePreferences": PREFERENCES}, 2),
        ({"InstancePreferences": [{"InstanceType": "ml.g5.xlarge"}], "InstanceCount": 3}, 3),
    ],
)
def test_a_job_with_preferences_has_the_hosts_that_were_chosen(resources, hosts):
    job = described(ResourceConfig=resources)
    details = details_of(job)
    assert details.status.hosts == read_job_file(job).hosts == hosts
    assert f"Billable time: 0:01:00 on each of {hosts} hosts, 0:0{hosts}:00 in all" in summary(
        details
    )


def test_remote_debuggings_streams_are_no_hosts(scripted):
    streams = [{"logStreamName": f"job/algo-1-1790000000{end}"} for end in ("", "/ssm")]
    scripted.answers |= {
        "DescribeTrainingJob": (200, described()),
        "DescribeLogStreams": (200, {"logStreams": streams}),
        "GetLogEvents": (
            200,
            {"events": [{"timestamp": 1, "message": "a"}], "nextForwardToken": "end"},
        ),
    }
    assert {line.host for line in trainshed.attach("job").logs()} == {"algo-1"}


@pytest.fixture
def uncompressed(moto, account, monkeypatch):
    """A job that has left these files below JOB/output/."""

    def uncompressed(files):
        bucket = moto.bucket({f"job/output/{name}": content for name, content in files.items()})
        description = described(
            OutputDataConfig={"S3OutputPath": f"s3://{bucket}", "CompressionType": "NONE"},
            ModelArtifacts={"S3ModelArtifacts": f"s3://{bucket}/job/output/model"},
        )
        monkeypatch.setattr(SageMakerJob, "describe", lambda _: description)
        return trainshed.attach("job")

    return uncompressed


def test_an_uncompressed_model_is_added_to_the_folder(uncompressed, write):
    job = uncompressed({"model/weights": b"1", "model/deep/more": b"2", "model-2/other": b"3"})
    write({"mine": "0"})
    folder = job.extract_model(".")
    files = {str(path): path.read_text() for path in folder.rglob("*") if path.is_file()}
    assert files == {"mine": "0", "weights": "1", "deep/more": "2"}


@pytest.mark.parametrize(
    ("key", "message"), [("model-2/a", "job has no model"), ("model/../a", "leads outside")]
)
def test_nothing_but_the_models_own_objects_is_taken(uncompressed, key, message):
    with pytest.raises(JobError, match=message):
        uncompressed({key: b""}).extract_model("model")
    assert list(Path().iterdir()) == []


def test_a_report_has_the_chosen_hosts_and_the_uncompressed_output(uncompressed):
    job = uncompressed({"output/metrics.jsonl": b'{"step": 1, "loss": 0.25}\n'})
    page = job.report("page.html").read_text()
    assert "4 x ml.p4d.24xlarge" in page
    assert "loss</span><b>0.25" in page
