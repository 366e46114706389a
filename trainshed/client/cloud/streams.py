"""Reads all of a job's CloudWatch streams, each from where it left off."""

import contextlib
import heapq
import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..handle import LogLine
from .aws import BadParameter, Missing

GROUP = "/aws/sagemaker/TrainingJobs"
_DEBUGGING_AGENT = "/ssm"
"""Remote debugging gives each host a second stream, which is not the job's output."""


@dataclass
class _Position:
    token: str | None = None
    time: int = 0
    """Of the last event that was read."""
    read_at_that_time: int = 0
    to_skip: int = 0


class Streams:
    def __init__(self, job_name: str, call: Callable[..., Any]) -> None:
        """`call` takes the name of one of CloudWatch Logs' operations, and its arguments."""
        self._prefix = f"{job_name}/"  # Without the slash, job-1 would also find job-10.
        self._call = call
        self._positions: dict[str, _Position] = {}

    def read(self, *, to_the_end: bool) -> Iterator[LogLine]:
        """What is new, in order of time. A running job may never let its reader reach the end."""
        until = math.inf if to_the_end else time.time() * 1000
        for name in self._names():
            self._positions.setdefault(name, _Position())
        readers = [self._events(name, until) for name in sorted(self._positions)]
        for _, line in heapq.merge(*readers, key=lambda event: event[0]):
            yield line

    def _names(self) -> Iterator[str]:
        """A host's stream appears with its first line, and a spot restart brings new ones."""
        asked = {"logGroupName": GROUP, "logStreamNamePrefix": self._prefix}
        with contextlib.suppress(Missing):  # The group comes with the account's first job.
            while True:
                page = self._call("describe_log_streams", **asked)
                names = (stream["logStreamName"] for stream in page["logStreams"])
                yield from (name for name in names if not name.endswith(_DEBUGGING_AGENT))
                if not page.get("nextToken"):
                    return
                asked["nextToken"] = page["nextToken"]

    def _events(self, name: str, until: float) -> Iterator[tuple[int, LogLine]]:
        host = re.sub(r"-\d{9,}$", "", name.removeprefix(self._prefix))
        position = self._positions[name]
        while True:
            page = self._page(name, position)
            asked, position.token = position.token, page["nextForwardToken"]
            for event in page["events"]:
                if position.to_skip:
                    position.to_skip -= 1
                    continue
                if event["timestamp"] != position.time:
                    position.time, position.read_at_that_time = event["timestamp"], 0
                position.read_at_that_time += 1
                for text in event["message"].removesuffix("\n").split("\n"):
                    yield position.time, LogLine(host, text)
            # A page may be empty in mid-stream. Only a token that repeats means the end.
            if position.token == asked or (page["events"] and position.time > until):
                return

    def _page(self, name: str, position: _Position) -> Any:
        stream = {"logGroupName": GROUP, "logStreamName": name, "startFromHead": True}
        if position.token is None:
            return self._call("get_log_events", **stream)
        try:
            return self._call("get_log_events", **stream, nextToken=position.token)
        except BadParameter:  # A token lasts a day, and a host may be silent for longer.
            position.token, position.to_skip = None, position.read_at_that_time
            return self._call("get_log_events", **stream, startTime=position.time)
