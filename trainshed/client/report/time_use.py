"""Where the hosts' time went: the account's bars, the machines' use, and the flame graph."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from ...contract.record import Record
from .charts import COLOURS, Chart, draw
from .evidence import Series

_MEASURES = {
    "gpu_percent": "GPUs busy, %",
    "gpu_memory_gib": "GPU memory, GiB",
    "gpu_watts": "GPU power, W",
    "gpu_mhz": "GPU clock, MHz",
    "cpu_cores": "CPU, busy cores",
    "memory_gib": "Memory, GiB",
    "disk_gib": "Disk, GiB",
}
_FLAT = 0.02
"""A reading that varies by less than this share of its highest is as good as constant."""
_STRETCHES = 120
_NARROWEST = 0.004
_MOST_DEPTH = 32
_ACTIVITIES = {
    # What the samples call it: its name on the page, and the part whose colour it takes.
    "starting": ("start-up", "starting"),
    "computing": ("computing", "computing"),
    "evaluating": ("evaluating", "computing"),
    "data": ("waiting for data", "data"),
    "saving": ("saving", "saving"),
    "collective": ("in a collective", "ranks"),
    "blocked": ("in backward, or waiting for the GPU or for other ranks", "blocked"),
}


@dataclass
class Flame:
    name: str
    part: str = ""
    seconds: float = 0.0
    callees: dict[str, "Flame"] = field(default_factory=dict)

    def widest_first(self, total: float) -> list["Flame"]:
        shown = [each for each in self.callees.values() if each.seconds > _NARROWEST * total]
        return sorted(shown, key=lambda each: -each.seconds)


def flame_graph(records: Sequence[Record]) -> Flame:
    root = Flame("")
    for record in records:
        for stack, seconds in record.profile.items():
            activity, *frames = stack.split(";")[:_MOST_DEPTH]
            label, part = _ACTIVITIES.get(activity, (activity, "unknown"))
            node = root
            root.seconds += seconds
            for name in (label, *frames):
                node = node.callees.setdefault(name, Flame(name, part))
                node.seconds += seconds
    return root


def usage_charts(records: Sequence[Record], start: float) -> Iterator[Chart]:
    """A measure that hardly varies has its values, but no drawing."""
    for key, title in _MEASURES.items():
        curves = {record.host: _column(record, key, start) for record in records}
        curves = {host: curve for host, curve in curves.items() if curve}
        if len(curves) > len(COLOURS):
            curves = _summarised(curves)
        if curves:
            means = {name: float(f"{fmean(each.values()):.3g}") for name, each in curves.items()}
            varies = any(_varies(curve) for curve in curves.values())
            drawing = draw(list(curves.values()), from_zero=True) if varies else None
            yield Chart(title, "minute", means, drawing)


def _column(record: Record, key: str, start: float) -> Series:
    pairs = zip(record.usage.get("time", []), record.usage.get(key, []), strict=False)
    return {(time - start) / 60: value for time, value in pairs if time and value is not None}


def _varies(curve: Series) -> bool:
    return max(curve.values()) - min(curve.values()) > _FLAT * max(curve.values())


def _summarised(curves: Mapping[str, Series]) -> dict[str, Series]:
    most_points = max(map(len, curves.values()))
    span = max(map(max, curves.values())) - min(map(min, curves.values()))
    width = span / min(_STRETCHES, max(1, most_points // 2)) or 1
    stretches: dict[float, list[float]] = defaultdict(list)
    for curve in curves.values():
        for minute, value in curve.items():
            stretches[minute // width * width].append(value)
    return {
        "highest host": {minute: max(values) for minute, values in stretches.items()},
        "all hosts": {minute: fmean(values) for minute, values in stretches.items()},
        "lowest host": {minute: min(values) for minute, values in stretches.items()},
    }
