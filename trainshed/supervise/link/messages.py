"""What the hosts say to each other: one bounded JSON object a line, and never a command."""

import enum
import json
import re
from typing import Any, NamedTuple, get_origin

from ...contract.verdict import Verdict
from ..diagnose.failure import Failure

PROTOCOL = 1
MAX_MESSAGE_BYTES = 256 * 1024

# Anything more could put options, and so a command, into authorized_keys.
_PUBLIC_KEY = r"(ssh-ed25519 [A-Za-z0-9+/=]+)?"


class Notice(enum.Enum):
    """The messages that have no fields."""

    # Either way
    HEARTBEAT = "heartbeat"
    STOP = "stop"
    # To the leader
    MOVED = "moved"
    RESTARTING = "restarting"
    # From the leader
    WELCOME = "welcome"
    SAMPLE = "sample"
    ABORT = "abort"


class Hello(NamedTuple):
    protocol: int
    host: str


class Refused(NamedTuple):
    why: str


class Ready(NamedTuple):
    team: str
    """The first host of those that this one trains with."""
    processes: int
    """0 if their number need not match the team's."""
    gpus: int
    """-1 if their number need not match the team's."""
    port: int
    key: str
    """For the team's rendezvous and for its SSH. Only the first host's count."""


class Start(NamedTuple):
    port: int
    key: str


class Sampled(NamedTuple):
    has_moved: bool
    stacks: dict[str, list[int]]
    """The ranks that have each stack: a line that says where they are, and then the frames."""
    signs: list[str] = []  # noqa: RUF012 - no message is ever changed.
    states: dict[str, list[int]] = {}  # noqa: RUF012
    """Of monitor/hangs.py's Sign and State."""
    calls: list[list[Any]] = []  # noqa: RUF012
    """Each is a Call of monitor/collectives.py."""


class RankSlice(NamedTuple):
    """Where a rank was for the last ten seconds."""

    turn: int
    rank: int
    has_joined: bool
    is_gpu_bound: bool
    blocked: float
    """Its share of the whole attempt in calls that may be waiting for other ranks."""
    places: list[list[Any]]
    loader_places: list[list[Any]]
    """Each is a Place of monitor/activities.py, followed by its share of the time."""


class LeastBlocked(NamedTuple):
    share: float


class Finding(NamedTuple):
    """It goes to the leader, which passes it on if it is news."""

    topic: str
    text: str
    host: str
    ranks: list[int] = []  # noqa: RUF012
    function: str = ""


class Saved(NamedTuple):
    """When a checkpoint was last written. It goes to the leader, and on to all."""

    time: float


class Unfit(NamedTuple):
    """One of this host's GPUs needs a reset."""

    text: str
    must_end: bool


class Left(NamedTuple):
    """Ranks that ended well before anyone was told to end."""

    ranks: list[int]


class Finished(NamedTuple):
    has_model: bool


class Restart(NamedTuple):
    reason: str


ToLeader = Hello | Ready | Sampled | Failure | Left | Finished | RankSlice | Finding | Saved | Unfit
FromLeader = Refused | Start | Restart | Verdict | LeastBlocked
Message = Notice | ToLeader | FromLeader

KINDS: dict[str, type[ToLeader | FromLeader]] = {
    "hello": Hello,
    "ready": Ready,
    "sampled": Sampled,
    "failed": Failure,
    "left": Left,
    "finished": Finished,
    "slice": RankSlice,
    "finding": Finding,
    "saved": Saved,
    "unfit": Unfit,
    "least_blocked": LeastBlocked,
    "refused": Refused,
    "start": Start,
    "restart": Restart,
    "verdict": Verdict,
}
_NAMES = {kind: name for name, kind in KINDS.items()}
_NOTICES = {notice.value: notice for notice in Notice}


def encode(message: Message) -> bytes:
    if isinstance(message, Notice):
        fields = {"kind": message.value}
    else:
        fields = {"kind": _NAMES[type(message)], **message._asdict()}
    return json.dumps(fields).encode() + b"\n"


def decode(line: bytes) -> Message:
    """Raises ValueError for anything but a whole message with exactly its kind's fields."""
    if len(line) > MAX_MESSAGE_BYTES or not line.endswith(b"\n"):
        raise ValueError("an unfinished or oversized message")
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("a message that is not JSON") from None
    name = str(fields.pop("kind", "")) if isinstance(fields, dict) else ""
    if name in _NOTICES and not fields:
        return _NOTICES[name]
    if name not in KINDS:
        raise ValueError("a message of no known kind")
    hints: dict[str, type] = KINDS[name].__annotations__
    expected = {key: get_origin(hint) or hint for key, hint in hints.items()}
    if {key: type(value) for key, value in fields.items()} != expected:
        raise ValueError(f"a malformed {name} message")
    message = KINDS[name](**fields)
    if not _has_possible_values(message):
        raise ValueError(f"a {name} message with an impossible value")
    return message


def _has_possible_values(message: Message) -> bool:
    match message:
        case Failure():
            return 1 <= message.exit_code <= 255
        case Verdict():
            return 0 <= message.exit_code <= 255
        case Ready() | Start():
            return re.fullmatch(_PUBLIC_KEY, message.key) is not None
        case Left():
            return _are_ranks(message.ranks)
        case Sampled():
            groups = [*message.stacks.values(), *message.states.values()]
            return (
                all(map(_are_ranks, groups))
                and _are_rows(message.calls, (int, str, list, int, str, str, int, bool))
                and all(not call[2] or _are_ranks(call[2]) for call in message.calls)
            )
        case RankSlice():
            rows = message.places + message.loader_places
            return _are_rows(rows, (str, str, str, int, int, float))
        case Finding():
            return not message.ranks or _are_ranks(message.ranks)
    return True


def _are_rows(rows: list[Any], kinds: tuple[type, ...]) -> bool:
    return all(isinstance(row, list) and tuple(map(type, row)) == kinds for row in rows)


def _are_ranks(value: object) -> bool:
    return isinstance(value, list) and {type(rank) for rank in value} == {int}
