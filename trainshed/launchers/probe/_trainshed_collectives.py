"""Reads torch's Flight Recorder, for supervise/monitor/collectives.py."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")
"""Gloo's and NCCL's. A torch may have either, both or neither."""


def describe() -> str:
    """JSON: in each group, the first collective that is not over, or else the last one."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None:
        return "[]"
    json, native = sys.modules["json"], sys.modules["torch"]._C._distributed_c10d
    # The recorder's own list of members is empty for gloo.
    world = c10d._world
    members = {name: list(world.pg_group_ranks[group]) for group, name in world.pg_names.items()}
    calls: dict[tuple[str, str], dict[str, Any]] = {}
    for dump in (getattr(native, name) for name in _DUMPS if hasattr(native, name)):
        for entry in json.loads(dump()).get("entries", []):
            name = entry["process_group"][0]
            backend, _, operation = entry["profiling_name"].partition(":")
            is_behind = calls.get((backend, name), {}).get("is_pending")
            if name in members and not entry["is_p2p"] and not is_behind:
                calls[backend, name] = {
                    "group": f"{backend}:{name}",
                    "members": members[name],
                    "number": entry["collective_seq_id"],
                    "operation": operation,
                    "tensors": _tensors(entry),
                    "timeout": entry["timeout_ms"] // 1000,
                    "is_pending": not entry["retired"] and entry["state"] != "completed",
                }
    return str(json.dumps(list(calls.values())))


def _tensors(entry: "dict[str, Any]") -> str:
    pairs = zip(entry["input_dtypes"], entry["input_sizes"])  # noqa: B905 - any Python 3.
    return ", ".join(f"{dtype}{sizes}" for dtype, sizes in pairs)[:100]
