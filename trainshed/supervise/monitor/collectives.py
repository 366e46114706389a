"""Lines up the ranks' Flight Recorders, to say what keeps a collective from ending."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..diagnose.failure import name_ranks

_OF_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")


class Call(NamedTuple):
    """In one group, a rank's first collective that is not over, or else its last."""

    rank: int
    group: str
    members: list[int]
    """Of each host's calls in a group, only one lists them."""
    number: int
    operation: str
    tensors: str
    timeout: int
    is_pending: bool


class Blockage(NamedTuple):
    text: str
    is_mismatch: bool
    absent: list[int]
    call: Call
    """One of those that wait."""


def find_blockage(calls: Sequence[Call], hosts: Mapping[int, str]) -> Blockage | None:
    """`hosts` has all the ranks that are still alive."""
    groups: dict[str, list[Call]] = defaultdict(list)
    for call in calls:
        groups[call.group].append(call)
    found = [each for own in groups.values() if (each := _in_group(own, hosts))]
    if not found:
        return None
    # A rank that waits in another group is only passing the trouble on.
    waiting = {call.rank for call in calls if call.is_pending}
    found.sort(key=lambda each: (not each.is_mismatch, not set(each.absent) - waiting))
    first = found[0]
    if first.is_mismatch or set(first.absent) - waiting:
        return first
    texts = [each.text for each in found if each.absent][:2] or [first.text]
    return first._replace(text=" ".join(texts), absent=[r for each in found for r in each.absent])


def _in_group(calls: Sequence[Call], hosts: Mapping[int, str]) -> Blockage | None:
    pending = [call for call in calls if call.is_pending]
    if not pending:
        return None
    first = min(pending, key=lambda call: call.number)
    backend, _, name = first.group.partition(":")
    which = f"{backend} collective {first.number}" + ("" if name == "0" else f" of group {name}")
    kinds: dict[str, list[int]] = defaultdict(list)
    for call in calls:
        if call.number == first.number:
            kinds[_signature(call)].append(call.rank)
    if len(kinds) > 1:
        rarest_first = sorted(kinds.items(), key=lambda kind: len(kind[1]))
        each = [f"{name_ranks(ranks).lower()} called {kind}" for kind, ranks in rarest_first[:3]]
        return Blockage(f"The ranks disagree on {which}: {'; '.join(each)}.", True, [], first)
    members = {rank for call in calls for rank in call.members}
    absent = sorted(members - {call.rank for call in calls if call.number >= first.number})
    if not absent:
        text = f"All ranks are in {first.operation} ({which}), so suspect the network or a GPU."
        return Blockage(text, False, [], first)
    who = name_ranks(absent)
    if len(absent) == 1 and absent[0] in hosts:
        who += f" on {hosts[absent[0]]}"
    how = "never arrived at" if hosts.keys() & absent else "exited without calling"
    waiters = [call.rank for call in pending if call.number == first.number]
    wait = f"{name_ranks(waiters).lower()} {'waits' if len(waiters) == 1 else 'wait'}"
    return Blockage(f"{who} {how} {first.operation} ({which}), where {wait}.", False, absent, first)


def _signature(call: Call) -> str:
    """What must be the same on all ranks."""
    is_sized = call.operation in _OF_EQUAL_SIZES and call.tensors
    return f"{call.operation} on {call.tensors}" if is_sized else call.operation
