"""Tells from a Python stack what a rank is doing, and in which of the user's functions."""

import enum
import functools
import itertools
import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from ..diagnose.tracebacks import Frame, is_library


class Activity(str, enum.Enum):
    STARTING = "starting"
    COMPUTING = "computing"
    EVALUATING = "evaluating"
    DATA = "data"
    SAVING = "saving"
    COLLECTIVE = "collective"
    BLOCKED = "blocked"
    """In a call that computes, or waits for the GPU, or for other ranks: the stack cannot tell."""
    DELEGATING = "delegating"
    """Waiting for a process that it has started."""


WAITS = (Activity.COLLECTIVE, Activity.BLOCKED)


class Place(NamedTuple):
    activity: Activity
    function: str
    file: str
    line: int
    """Of the innermost of the user's own frames, if there is one."""
    callers: int
    """A checksum of the way there. It tells a `forward` in training from one in a test."""

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})"


# Each pattern is searched for in one line for each frame, of the form "/path/file.py function".
_STARTING = re.compile(
    r"^<frozen importlib|/distributed_c10d\.py (init_process_group|new_group)$"
    r"|/horovod/common/basics\.py init$|/_dynamo/convert_frame\.py | from_pretrained$",
    re.MULTILINE,
)
_SAVING = re.compile(
    r" _?save(?!_for_|_on_cpu|_hyperparameters)(_\w+)?$| _?(write|dump|store)_checkpoint\w*$",
    re.MULTILINE,
)
_EVALUATING = re.compile(
    r"[ _](eval|evaluate|evaluation|validate|validation|predict|prediction)(_\w+)?$"
    r"| (run_|do_)?(val|valid|test|inference)(_(one_)?epoch|_loop|_model|_step)?$",
    re.MULTILINE,
)
_NOT_EVALUATING = re.compile(r" (_maybe_log_save_evaluate|train\w*)$", re.MULTILINE)
_DATA = re.compile(
    r"/torch/utils/data/|/accelerate/data_loader\.py |/data/ops/iterator_ops\.py "
    r"|/datasets/iterable_dataset\.py |/fairseq/data/iterators\.py |/webdataset/|/nvidia/dali/"
    r"| _?(get|next|load|fetch|read)_(next_)?batch(es)?$",
    re.MULTILINE,
)
_COLLECTIVE = re.compile(
    r"/distributed_c10d\.py (?!get_|_get_|is_|_rank_not)|/horovod/\w+/(mpi_ops|functions)\.py "
    r"(?!rank|size|local_)|/parallel/distributed\.py _(sync_\w*buffers|distributed_broadcast\w*)$",
    re.MULTILINE,
)
_BLOCKED = re.compile(
    r"/autograd/\w+\.py (_engine_run_backward|backward|grad)$|/eager/execute\.py quick_execute$"
    r"|/torch/cuda/\w+\.py synchronize$|/framework/ops\.py _numpy$|/amp/grad_scaler\.py "
)
_DELEGATING = re.compile(
    r"/subprocess\.py |/distributed/elastic/agent/|/deepspeed/launcher/|/horovod/runner/"
    r"|/multiprocessing/(spawn|process)\.py join$",
    re.MULTILINE,
)
_LEARNING = re.compile(
    r"/autograd/\w+\.py (_engine_run_)?backward$|/optim/optimizer\.py wrapper$"
    r"|/eager/backprop\.py gradient$| (take_step|train(ing)?_(one_)?(step|batch|epoch))$",
    re.MULTILINE,
)
_STEP = re.compile(
    rf"{_LEARNING.pattern}|/parallel/distributed\.py forward$"
    r"|/keras\w*/.* (multi_step_on_iterator|function)$"
    r"|/polymorphic_function/atomic_function\.py |/distributed_c10d\.py all_reduce$"
    r"|/horovod/\w+/\w+\.py (grouped_)?allreduce$",
    re.MULTILINE,
)
# A native call has no frame of its own, so these are searched for in the innermost line's text.
_COLLECTIVE_CALL = re.compile(
    r"\b([Bb]arrier|[Aa]llreduce|[Aa]llgatherv?|[Aa]lltoallv?|[Bb]cast|[Ss]endrecv|[Ww]aitall)\("
    r"|\.(Recv|Send|Ssend|Probe|Gatherv?|Scatterv?|Reduce|Wait|Waitany|Waitsome)\("
    r"|(?i:comm)\w*\.(?i:recv|s?send|probe|gather|scatter|reduce)v?\("
    r"|\b(work|handle|req|request)\.wait\(\)"
)
_BLOCKED_CALL = re.compile(r"\.(item|cpu|tolist|block_until_ready)\(\)|torch\.isnan\(")
_DELEGATING_CALL = re.compile(r"os\.(system|wait\w*)\(")


def is_own(frame: Frame) -> bool:
    """A built-in model's code counts as the user's."""
    return "/trainshed_models/" in frame.file or not is_library(frame)


def classify(stack: Sequence[Frame], source: str) -> Activity:
    """The stack is outermost first, and `source` is the text of its innermost line."""
    text = _as_text(stack)
    if _STARTING.search(text):
        return Activity.STARTING
    saving, data = _SAVING.search(text), _DATA.search(text)
    if saving and not (data and data.start() < saving.start()):  # A data set may save an image.
        return Activity.SAVING
    if _DELEGATING.search(text) or _DELEGATING_CALL.search(source):
        return Activity.DATA if data else Activity.DELEGATING
    if is_collective(stack, source):
        return Activity.COLLECTIVE
    # An epoch may hold an evaluation, and a function named `test` may hold all the training.
    inside_learning = _LEARNING.split(text)[-1]
    if _EVALUATING.search(_NOT_EVALUATING.sub("", inside_learning)):
        return Activity.EVALUATING
    if data:
        return Activity.DATA
    if is_blocked(stack, source):
        return Activity.BLOCKED
    return Activity.COMPUTING


def is_collective(stack: Sequence[Frame], source: str) -> bool:
    return bool(_COLLECTIVE.search(_as_text(stack)) or _COLLECTIVE_CALL.search(source))


def is_blocked(stack: Sequence[Frame], source: str) -> bool:
    return bool(_BLOCKED.search(_as_text(stack[-1:])) or _BLOCKED_CALL.search(source))


def is_step(stack: Sequence[Frame]) -> bool:
    """Whether this shows that training has begun."""
    return _STEP.search(_as_text(stack)) is not None


def is_loader_worker(stack: Sequence[Frame]) -> bool:
    return any(frame.function == "_worker_loop" for frame in stack)


def awaits_orders(stack: Sequence[Frame]) -> bool:
    """For a loader's worker: whether it is idle."""
    return any(
        caller.function == "_worker_loop" and callee.file.endswith("/queues.py")
        for caller, callee in itertools.pairwise(stack)
    )


def place_of(stack: Sequence[Frame], activity: Activity, code: str) -> Place:
    """`code` is the folder that the user's files are named from."""
    # A loader's forked worker still has the frames of the loop that started it.
    starts = [index for index, frame in enumerate(stack) if frame.function == "_worker_loop"]
    stack = stack[max(starts, default=0) :]
    *callers, last = [frame for frame in stack if is_own(frame)] or stack[-1:]
    way = " ".join(f"{frame.function}:{frame.line}" for frame in callers)
    file = short_name(last.file, code)
    return Place(activity, last.function[:80], file, last.line, zlib.crc32(way.encode()))


def short_name(file: str, code: str) -> str:
    name = file.removeprefix(f"{code}/").removeprefix("./").rpartition("-packages/")[2]
    return re.sub(r".*/lib/python3[.\d]*/", "", name)[-120:]


@functools.lru_cache(maxsize=2048)
def source_line(file: str, line: int) -> str:
    """linecache would keep each whole file."""
    try:
        with open(file, encoding="utf-8", errors="replace") as lines:
            return next(itertools.islice(lines, max(0, line - 1), None), "").strip()[:200]
    except (OSError, ValueError):
        return ""


def _as_text(stack: Sequence[Frame]) -> str:
    return "\n".join(f"{frame.file} {frame.function}" for frame in stack)
