"""`logs`, `status` and `stop`, for a SageMaker job."""

import os
import pty
import signal
import subprocess

from support.client import SECRET, described
from support.processes import BIN, PATIENCE, Logged


def script_job(scripted, description, line=""):
    events = [{"timestamp": 10**15, "message": line}]
    scripted.answers |= {
        "DescribeTrainingJob": (200, description),
        "DescribeLogStreams": (200, {"logStreams": [{"logStreamName": "job/algo-1-1790000000"}]}),
        "GetLogEvents": (200, {"events": events, "nextForwardToken": "end"}),
        "StopTrainingJob": (200, {}),
    }


def test_ctrl_c_detaches_and_its_advice_stops_the_job(scripted, command, tmp_path):
    script_job(scripted, described("InProgress", "Training", when=0), "working")
    follower = Logged([BIN / "trainshed", "logs", "job", "--follow"], tmp_path / "log")
    try:
        follower.wait_for("algo-1 | working")
        follower.process.send_signal(signal.SIGINT)
        assert follower.wait() == 130
    finally:
        follower.end()
    assert "StopTrainingJob" not in scripted.calls
    advice = follower.log.split("To stop it: trainshed ")[1].split()
    assert command(*advice).returncode == 0
    assert scripted.calls[-1] == "StopTrainingJob"


def test_status_shows_a_failure_as_text_and_ends_with_its_code(scripted, command):
    reason = f"AlgorithmError: \x1b]0;title\x07 {SECRET}, exit code: 7"
    more = {"FailureReason": reason, "CheckpointConfig": {"S3Uri": "s3://abc/c/"}}
    script_job(scripted, described("Failed", "Training", "Failed", when=0, **more))
    result = command("status", "job")
    assert result.returncode == 7
    assert "Reason: AlgorithmError: \\x1b]0;title\\x07 ******, exit code: 7\n" in result.stdout
    assert "To resume: trainshed resume job --region us-east-1\n" in result.stdout
    assert result.stdout.endswith("  Failed: so\n")


def test_only_a_terminal_gets_a_progress_line(scripted, command):
    line = "metrics: step=5 loss=1 percent_done=50 seconds_left=61"
    script_job(scripted, described("Completed", "Completed", when=0), line)
    assert set(command("logs", "job").stdout.splitlines()) == {f"algo-1 | {line}"}
    ours, theirs = pty.openpty()
    try:
        subprocess.run([BIN / "trainshed", "logs", "job"], stdout=theirs, timeout=PATIENCE)
        os.write(theirs, b".")  # So that the read cannot block.
        assert b"] 50%, step 5, 0:01:01 left" in os.read(ours, 4096)
    finally:
        os.close(ours)
        os.close(theirs)
