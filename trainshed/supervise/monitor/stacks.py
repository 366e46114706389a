"""Looks closely at this host's ranks, to tell a silent computation from a hang."""

import contextlib
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..diagnose.failure import clip
from ..diagnose.tracebacks import Frame, frames_in, own_frame, shortened
from ..link.messages import Sampled
from ..log import masked
from ..process.programs import is_attendant, is_data_loader, is_launcher_stack, waits_for_child
from ..process.rank_files import ASK, DUMP, Position, RankFiles, signal_probe
from ..process.tree import (
    ProcessTree,
    ignores,
    is_python,
    kernel_wait,
    open_files,
    read_text,
    status_fields,
)
from .activities import is_blocked, is_collective, source_line
from .collectives import Call
from .hangs import SPINNING, Sign, State, is_in_collective
from .vitals import Pulse

_MOST_PROCESSES_PER_RANK = 128
_ANSWER_PAUSE = 0.01
_ANSWER_TIMEOUT = 0.3
_PY_SPY_TIMEOUT = 10
_TEARDOWN_ALLOWANCE = 30.0
_NOT_FILES = ("/dev/", "/proc/", "/sys/")
_SHOWN_FRAMES = 20
_MOST_GROUPS = 12
_MOST_STACK_LENGTH = 700
"""With the number of groups, this keeps a host's answer within one message."""
_MOST_CALLS_LENGTH = 150_000
_SLEEPING = re.compile("nanosleep|pause")
_EMPTY_LOOP = re.compile(r"while .*:\s*(pass|continue)\b")

T = TypeVar("T")


class _Sight(NamedTuple):
    """Of one process."""

    pid: int
    mark: object
    """Changes if it has done anything."""
    frames: list[Frame]
    """Its main thread's, outermost first."""
    rank: int | None
    calls: list[Call]

    @property
    def stack(self) -> str:
        return "\n".join(f'File "{f.file}", line {f.line} in {f.function}' for f in self.frames)


class Sampler:
    def __init__(self, code: Path, workspace: Path) -> None:
        self._code = code
        self._ignored = (*_NOT_FILES, str(workspace))
        self._py_spy = shutil.which("py-spy", path=f"{Path(sys.executable).parent}:{os.defpath}")
        self._marks: dict[int, object] = {}
        self._pulse = Pulse()
        self._unanswered: dict[int, str] = {}
        self._silent: set[int] = set()
        """Those whose probe has not answered for a whole round."""
        self._dumps: dict[int, list[Frame]] = {}
        self._exiting_since: dict[int, float] = {}

    def take(self, ranks: Sequence[tuple[RankFiles, Sequence[int]]]) -> Sampled:
        """`ranks` gives each worker's files, and its topmost processes."""
        tree = ProcessTree()
        marks: dict[int, object] = {}
        stacks: dict[int, str] = {}
        states: dict[int, State] = {}
        calls: list[Call] = []
        self._pulse.begin_round()
        signs = {Sign.DOUBT} if self._pulse.has_traffic else set()
        for files, roots in ranks:
            pids = tree.members(roots)[:_MOST_PROCESSES_PER_RANK]
            sights = [self._look_at(pid, files) for pid in pids]
            trainers = _trainers(sights, tree)
            for sight in sights:  # torchrun keeps watching its workers, whether or not they move.
                if sight in trainers or not is_launcher_stack(sight.stack):
                    marks[sight.pid] = sight.mark
                    if not is_attendant(sight.pid):
                        signs.update(self._signs(sight))
            # Where several have one rank, the one that the others wait for says most.
            for sight in sorted(trainers, key=lambda each: is_in_collective(each.stack)):
                rank = files.rank if sight.rank is None else sight.rank
                stacks.setdefault(rank, self._describe(sight))
                states.setdefault(rank, self._state(sight))
                calls += sight.calls
            if pids and not trainers:
                stacks[files.rank] = _describe_stackless(pids)
                is_exiting = any(ignores(pid, ASK) for pid in pids)
                states[files.rank] = State.ELSEWHERE if is_exiting else State.UNKNOWN
        has_moved, self._marks = marks != self._marks, marks
        by_state: dict[str, list[int]] = {}
        for rank, state in states.items():
            by_state.setdefault(state, []).append(rank)
        return Sampled(has_moved, _grouped(stacks), [*signs], by_state, _as_rows(calls))

    def _signs(self, sight: _Sight) -> Iterator[Sign]:
        vitals = self._pulse.take(sight.pid)
        # A stuck collective spins, and so does MPI_Finalize.
        if self._state(sight) is State.WAITING or ignores(sight.pid, ASK):
            return
        source = self._source(sight)
        if "sleep(" in source or _SLEEPING.search(kernel_wait(sight.pid)):
            yield Sign.SLEEP
            if vitals.has_woken:
                yield Sign.POLLING
        if vitals.waits_for_disk:
            yield Sign.DISK
        if vitals.is_busy and not _EMPTY_LOOP.search(self._source(sight, reach=1)):
            may_spin = is_in_collective(sight.stack + source) or is_blocked(sight.frames, source)
            yield Sign.DOUBT if may_spin or vitals.may_wait_in_mpi else Sign.WORK

    def _state(self, sight: _Sight) -> State:
        source = self._source(sight)
        pending = [call.group for call in sight.calls if call.is_pending]
        if is_collective(sight.frames, source) or (pending and is_blocked(sight.frames, source)):
            return State.WAITING
        # The host runs ahead of the GPU, and stops at whatever next needs a result.
        if any(group.startswith("nccl:") for group in pending):
            return State.WAITING
        if sight.frames and sight.frames[-1].file.endswith(("/socket.py", "/ssl.py")):
            return State.RECEIVING
        return State.ELSEWHERE

    def _source(self, sight: _Sight, reach: int = 0) -> str:
        """The innermost line, with that many on either side."""
        if not sight.frames:
            return ""
        file, line, _ = sight.frames[-1]
        lines = range(max(1, line - reach), line + reach + 1)
        return " ".join(source_line(str(self._code / file), each) for each in lines)

    def _look_at(self, pid: int, files: RankFiles) -> _Sight:
        # Only the main thread's, since the engines' own threads talk even while they are stuck.
        main_thread = Path(f"/proc/{pid}/task/{pid}")
        io = read_text(main_thread / "io")
        is_exiting = ignores(pid, ASK)
        answer = self._ask_probe(pid, files) if is_python(pid) and not is_exiting else None
        if answer and answer.stack:
            frames, variables = frames_in(answer.stack)[::-1], answer.mark
        else:
            frames, variables = self._ask_py_spy(pid) if is_python(pid) else ([], "")
        position: object
        if answer:
            frames = frames or self._dump(pid, files)
            # Inside a long native call, loading and computing touch new memory. Waiting does not.
            page_faults = read_text(main_thread / "stat").rpartition(")")[2].split()[7:10:2]
            position = variables, page_faults
        elif is_exiting and self._seconds_exiting(pid) > _TEARDOWN_ALLOWANCE:
            position = "exiting"  # The probe has left, and MPI_Finalize may spin for ever.
        else:
            # Without a stack to look at, work must be given the benefit of the doubt.
            fields = status_fields(pid)
            wants_cpu = fields[:1] == ["R"]  # On a crowded machine it may get none for a while.
            position = variables or (time.monotonic() if wants_cpu else fields[11:13])
        mark = io, frames, position, self._open_files(pid)
        if not answer:
            return _Sight(pid, mark, frames, None, [])
        return _Sight(pid, mark, frames, answer.rank, _read_calls(answer))

    def _seconds_exiting(self, pid: int) -> float:
        return time.monotonic() - self._exiting_since.setdefault(pid, time.monotonic())

    def _ask_probe(self, pid: int, files: RankFiles) -> Position | None:
        """None without a probe, and no stack while a native call holds the GIL."""
        before = files.position(pid)
        if self._unanswered.get(pid) == before.serial:
            self._silent.add(pid)
            return Position(rank=before.rank)
        self._silent.discard(pid)
        self._dumps.pop(pid, None)
        if not signal_probe(pid, ASK):
            return None
        answer = _changed(lambda: files.position(pid), before)
        if answer == before:
            self._unanswered[pid] = before.serial
            return Position(rank=before.rank)
        return answer

    def _dump(self, pid: int, files: RankFiles) -> list[Frame]:
        """Only once the GIL has been held since the last sample, so that all stacks are at rest."""
        if pid in self._silent and pid not in self._dumps and status_fields(pid)[:1] != ["T"]:
            files.forget_stack()
            signal_probe(pid, DUMP)
            main_thread = _changed(files.stack, "").rpartition("\n\n")[2]  # The oldest is last.
            self._dumps[pid] = frames_in(main_thread)[::-1]
        return self._dumps.get(pid, [])

    def _ask_py_spy(self, pid: int) -> tuple[list[Frame], str]:
        """Nothing where ptrace is denied, or py-spy is not installed."""
        if self._py_spy:
            command = [self._py_spy, "dump", "--json", "--locals", "--nonblocking", f"--pid={pid}"]
            with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
                run = subprocess.run(command, capture_output=True, timeout=_PY_SPY_TIMEOUT)
                threads = json.loads(run.stdout)
                main = next((t for t in threads if t["os_thread_id"] == pid), None) or threads[-1]
                frames = [Frame(f["filename"], f["line"], f["name"]) for f in main["frames"]]
                variables = [
                    variable["repr"]
                    for thread in threads
                    for frame in thread["frames"]
                    for variable in frame["locals"] or []
                    if (variable["repr"] or "").isdecimal()
                ]
                return frames[::-1], repr((frames, variables))
        return [], ""

    def _open_files(self, pid: int) -> list[object]:
        marks: list[object] = []
        for descriptor, path in open_files(pid).items():
            if path.startswith("/") and not path.startswith(self._ignored):
                with contextlib.suppress(OSError):
                    if stat.S_ISREG(descriptor.stat().st_mode):
                        about = read_text(Path(f"/proc/{pid}/fdinfo/{descriptor.name}"))
                        marks.append((path, about.split()[:2]))
        return marks

    def _describe(self, sight: _Sight) -> str:
        frames = [f for f in sight.frames if not f.file.endswith("launchers/run_python.py")]
        own = own_frame(frames, self._code)
        source = own and source_line(str(self._code / own.file), own.line)[:80]
        listed = [f"  {shortened(frame, self._code)}" for frame in frames[-_SHOWN_FRAMES:]]
        if status_fields(sight.pid)[:1] == ["R"]:
            listed.append(f"  {SPINNING}")
        return masked("\n".join([f"{own}: {source}" if source else str(own), *listed]))


def _read_calls(answer: Position) -> list[Call]:
    with contextlib.suppress(ValueError, TypeError):
        return [Call(answer.rank or 0, **call) for call in json.loads(answer.calls)]
    return []


def _as_rows(calls: Sequence[Call]) -> list[list[object]]:
    """None of them, if they would not fit in a message: a part would mislead."""
    rows: list[list[object]] = []
    listed: set[str] = set()
    for call in calls:
        lists_members = call.is_pending and call.group not in listed
        rows.append(list(call if lists_members else call._replace(members=[])))
        listed |= {call.group} if lists_members else set()
    return rows if len(json.dumps(rows)) <= _MOST_CALLS_LENGTH else []


def _grouped(stacks: dict[int, str]) -> dict[str, list[int]]:
    """The ranks that have each stack. The smallest groups say most, and are the ones kept."""
    groups: dict[str, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        headline, _, frames = stack.partition("\n")
        if len(frames) > _MOST_STACK_LENGTH:
            frames = frames[-_MOST_STACK_LENGTH:].partition("\n")[2]
        groups.setdefault(f"{clip(headline, 200)}\n{frames}".strip(), []).append(rank)
    return dict(sorted(groups.items(), key=lambda group: len(group[1]))[:_MOST_GROUPS])


def _trainers(sights: list[_Sight], tree: ProcessTree) -> list[_Sight]:
    """Those with a stack that are neither helpers nor only waiting for another of them."""
    programs = {
        sight.pid: sight
        for sight in sights
        if sight.frames
        and not is_attendant(sight.pid)
        and not is_data_loader(sight.pid, sight.stack)
    }
    trainers: list[_Sight] = []
    served: set[int] = set()
    for pid, sight in programs.items():  # Parents come first.
        below = [programs[each] for each in tree.below(pid) if each in programs]
        if pid in served or (
            below and (is_launcher_stack(sight.stack) or waits_for_child(pid, sight.stack))
        ):
            continue
        trainers.append(sight)
        # Lightning's first rank starts the others. Whatever else a trainer starts only serves it.
        served.update(each.pid for each in below if each.rank == sight.rank)
    return trainers


def _describe_stackless(pids: list[int]) -> str:
    pid = next(filter(is_python, pids), pids[0])
    place = "Python's shutdown" if ignores(pid, ASK) else "native code, with no Python stack"
    state, wait = "".join(status_fields(pid)[:1]), kernel_wait(pid)
    return f"{place}\n  process state {state}, kernel function {wait}"


def _changed(read: Callable[[], T], before: T) -> T:
    """What `read` gives once that differs from `before` and is whole, or when patience ends."""
    text, deadline = before, time.monotonic() + _ANSWER_TIMEOUT
    while time.monotonic() < deadline:
        time.sleep(_ANSWER_PAUSE)
        earlier, text = text, read()
        if text == earlier != before:
            break
    return text
