"""When `--fault` comes, from a host's events and its log."""

import json
from unittest.mock import Mock

import pytest

from trainshed.client.local.faults import Fault, FaultTimer, Phase
from trainshed.client.local.folder import RunFolder
from trainshed.contract.record import Event

STARTED = Event(1.0, "Any words at all.", "started", [7, 9])


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path)
    for host in "ab":
        folder.layout(host).events.parent.mkdir(parents=True)
    return folder


def line_of(event):
    return json.dumps(vars(event)) + "\n"


def test_the_last_rank_is_known_from_the_last_hosts_event(folder):
    timer, hosts = FaultTimer(Fault("kill-rank", 0), folder, "ab"), [Mock(), Mock()]
    folder.layout("a").events.write_text(line_of(STARTED))
    note = line_of(Event(0.5, "Started rank 0 as process 5.", "note"))
    for unfinished in ("", note, note + line_of(STARTED)[:-9]):
        folder.layout("b").events.write_text(unfinished)
        timer.tick(hosts, False, Mock())
        assert timer.phase is Phase.WAITING
    folder.layout("b").events.write_text(note + line_of(STARTED))
    for _ in range(2):
        timer.tick(hosts, False, Mock())
    hosts[1].kill_worker.assert_called_once_with(9)
    assert hosts[0].mock_calls == []


@pytest.mark.parametrize(
    ("lines", "phase"),
    [
        (["trainshed: The command has --cue"], Phase.WAITING),
        (["a worker's cue, ahead of the line about its start"], Phase.INFLICTED),
        ([f"trainshed: {STARTED.event}", "trainshed: a later cue"], Phase.INFLICTED),
    ],
)
def test_a_log_that_lags_behind_the_events_gives_no_false_cue(folder, lines, phase):
    timer = FaultTimer(Fault("stop", 0, on_line="cue"), folder, "a")
    folder.layout("a").events.write_text(line_of(STARTED))
    for line in lines:
        timer.hear_line("a", line.encode())
    timer.tick([Mock()], False, Mock())
    assert timer.phase is phase
