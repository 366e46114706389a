"""The link's wire format: one bounded JSON object a line. No message is ever a command."""

import json
import re

from ..events import Message

PROTOCOL = 1
MAX_MESSAGE_BYTES = 256 * 1024

# Anything more could put options, and so a command, into authorized_keys.
_PUBLIC_KEY = re.compile(r"(ssh-ed25519 [A-Za-z0-9+/=]+)?")
FIELDS: dict[str, dict[str, type]] = {
    # Opening a connection
    "hello": {"protocol": int, "host": str},
    "welcome": {},
    "refused": {"why": str},
    # Either way
    "heartbeat": {},
    "stop": {},
    # From a host to the leader
    "ready": {"team": str, "processes": int, "gpus": int, "port": int, "key": str},
    "moved": {},
    "sampled": {"has_moved": bool, "stacks": dict},
    "failed": {"reason": str, "exit_code": int, "is_echo": bool, "can_retry": bool, "source": str},
    "left": {"ranks": list},
    "finished": {"has_model": bool},
    "restarting": {},
    # From the leader to every host
    "start": {"port": int, "key": str},
    "sample": {},
    "abort": {},
    "restart": {"reason": str},
    "verdict": {"exit_code": int, "reason": str},
}


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def decode(line: bytes) -> Message:
    """Raises ValueError for anything but a whole message with exactly its kind's fields."""
    if len(line) > MAX_MESSAGE_BYTES or not line.endswith(b"\n"):
        raise ValueError("an unfinished or oversized message")
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("a message that is not JSON") from None
    kind = message.get("kind") if isinstance(message, dict) else None
    if not isinstance(kind, str) or kind not in FIELDS:
        raise ValueError("a message of no known kind")
    if {name: type(value) for name, value in message.items()} != {"kind": str, **FIELDS[kind]}:
        raise ValueError(f"a malformed {kind} message")
    least_code = 1 if kind == "failed" else 0
    if not least_code <= message.get("exit_code", least_code) <= 255:
        raise ValueError(f"a {kind} message with an impossible exit code")
    if not _PUBLIC_KEY.fullmatch(message.get("key", "")):
        raise ValueError(f"a {kind} message with a malformed key")
    if not all(map(_is_ranks, [*message.get("stacks", {}).values(), message.get("ranks", [0])])):
        raise ValueError(f"a {kind} message with malformed ranks")
    return dict(message)


def _is_ranks(value: object) -> bool:
    return isinstance(value, list) and {type(rank) for rank in value} == {int}
