"""A SageMaker job's handle, through the states and faults that moto does not have."""

import pytest

from support.client import SECRET, described
from trainshed import JobError, SageMakerJob
from trainshed.client.cli.jobs import show_logs
from trainshed.client.cloud.streams import GROUP


class Story:
    """Tells the stubber what AWS answers next, and what it must be asked."""

    def __init__(self, stubs):
        self.sagemaker, self.logs = stubs("sagemaker"), stubs("logs")
        self.job = SageMakerJob("job", stubs.aws)

    def state(self, *arguments, **more):
        self.sagemaker.add_response("describe_training_job", described(*arguments, **more))

    def streams(self, *names, asked=None, more=None):
        answer = {"logStreams": [{"logStreamName": f"job/{name}"} for name in names]}
        expected = {"logGroupName": GROUP, "logStreamNamePrefix": "job/"}
        self.logs.add_response(
            "describe_log_streams",
            answer | ({"nextToken": more} if more else {}),
            expected | ({"nextToken": asked} if asked else {}),
        )

    def page(self, name, asked, token, **events):
        listed = [{"timestamp": when, "message": text} for text, when in events.items()]
        expected = {"logGroupName": GROUP, "logStreamName": f"job/{name}", "startFromHead": True}
        self.logs.add_response(
            "get_log_events",
            {"events": listed, "nextForwardToken": token},
            expected | ({"nextToken": asked} if asked else {}),
        )


@pytest.fixture
def story(stubs):
    return Story(stubs)


def test_following_loses_and_repeats_nothing(story, capsys):
    one, two = "algo-1-1790000000", "algo-2-1790000099"
    story.state("InProgress", "Starting")
    story.logs.add_client_error("describe_log_streams", "ResourceNotFoundException")

    story.sagemaker.add_client_error("describe_training_job", "ThrottlingException")
    story.state("InProgress", "Starting", "Training")
    story.streams(one)
    story.page(one, None, "a", first=1)
    story.page(one, "a", "b")  # Empty, but not the end.
    story.logs.add_client_error("get_log_events", "ThrottlingException")
    story.logs.add_client_error("get_log_events", "ServiceUnavailable", http_status_code=503)
    story.page(one, "b", "c", second=2)
    story.page(one, "c", "c")

    ending = {"FailureReason": f"AlgorithmError: bad {SECRET}, exit code: 3"}
    ending |= {"BillableTimeInSeconds": 90, "TrainingTimeInSeconds": 300}
    story.state("Failed", "Starting", "Training", "Failed", **ending)
    story.streams(one, more="next")
    story.streams(two, asked="next")
    story.page(one, "c", "d", fourth=4)
    story.page(two, None, "x", third=3)
    story.page(two, "x", "x")
    story.page(one, "d", "d")

    for late, token in (({}, "x"), ({SECRET: 5}, "y")):
        story.state("Failed", "Starting", "Training", "Failed", **ending)
        story.streams(one, two)
        story.page(one, "d", "d")
        story.page(two, "x", token, **late)
    story.page(two, "y", "y")

    assert show_logs(story.job, follow=True) == 3
    out, err = capsys.readouterr()
    assert out.splitlines() == [
        *("algo-1 | first", "algo-1 | second", "algo-2 | third", "algo-1 | fourth"),
        "algo-2 | ******",
    ]
    assert [line[11:] for line in err.splitlines() if "Trying again" not in line] == [
        *("Starting: so", "Training: so", "Failed: so", "job: Failed with exit code 3"),
        "Reason: AlgorithmError: bad ******, exit code: 3",
        "Billable time: 0:01:30 on each of 2 hosts, 0:03:00 in all; spot saved 70%",
    ]


def test_a_host_that_never_pauses_does_not_hide_the_others(story):
    story.state("InProgress", "Training")
    story.streams("algo-1", "algo-2")
    story.page("algo-1", None, "a", busy=10**15)
    story.page("algo-2", None, "x")
    story.page("algo-2", "x", "x")
    story.state("InProgress", "Training")
    story.streams("algo-1", "algo-2")
    story.page("algo-1", "a", "b", again=10**15 + 2)
    story.page("algo-2", "x", "y", heard=10**15 + 1)
    lines = story.job.logs(follow=True)
    assert [next(lines), next(lines)] == [("algo-1", "busy"), ("algo-2", "heard")]


def test_reading_goes_on_where_an_expired_token_left_off(story):
    story.state("Completed", "Completed")
    story.streams("algo-1")
    story.page("algo-1", None, "old", first=1, second=2)
    story.logs.add_client_error("get_log_events", "InvalidParameterException")
    again = [{"timestamp": 2, "message": text} for text in ("second", "third")]
    expected = {"logGroupName": GROUP, "logStreamName": "job/algo-1", "startFromHead": True}
    answer = {"events": again, "nextForwardToken": "new"}
    story.logs.add_response("get_log_events", answer, expected | {"startTime": 2})
    story.page("algo-1", "new", "new")
    assert [line.text for line in story.job.logs()] == ["first", "second", "third"]


def test_endless_throttling_ends_in_words(story):
    for _ in range(13):
        story.sagemaker.add_client_error("describe_training_job", "ThrottlingException", "Slow")
    with pytest.raises(JobError, match=r"AWS is too busy .*: Slow\. Try again later"):
        story.job.status()


@pytest.mark.parametrize(
    ("state", "phase", "reason", "exit_code"),
    [
        ("Completed", "Completed", "", 0),
        ("Stopped", "MaxRuntimeExceeded", "", 143),
        ("Failed", "Failed", "AlgorithmError: pip's exit code: 1, exit code: 137", 137),
        ("Failed", "Failed", "CapacityError: Unable to provision", 255),
    ],
)
def test_waiting_ends_with_the_jobs_exit_code(story, state, phase, reason, exit_code):
    story.state("InProgress", "Interrupted")
    story.state("Stopping", "Stopping")
    story.state(state, phase, FailureReason=reason)
    status = story.job.wait()
    assert (status.state, status.phase, status.exit_code) == (state, phase, exit_code)


def test_stop_is_sent_only_to_a_running_job(story):
    story.state("InProgress", "Training")
    story.sagemaker.add_response("stop_training_job", {}, {"TrainingJobName": "job"})
    assert story.job.stop()
    story.state("Completed", "Completed")
    assert not story.job.stop()
    for state_after in ("Completed", "InProgress"):
        story.state("InProgress", "Training")
        story.sagemaker.add_client_error("stop_training_job", "AccessDeniedException")
        story.state(state_after, "Training")
    assert not story.job.stop()
    with pytest.raises(JobError, match="Ask for the IAM permission sagemaker:StopTrainingJob"):
        story.job.stop()


def test_an_unknown_job_is_named_with_its_region(story):
    story.sagemaker.add_client_error(
        "describe_training_job", "ValidationException", "Requested resource not found."
    )
    with pytest.raises(JobError, match="There is no job job in us-east-1"):
        story.job.status()
