"""The selftest model's declaration."""

from dataclasses import dataclass

from trainshed.contract.values import boolean, number
from trainshed.dispatch.declaration import Model, option, options_of

from ..shared.metric_names import metric_regexes


@dataclass(frozen=True)
class SelftestOptions:
    seconds: float = option(number(0.1, 3600), 30, "Spent on measuring, in all.")
    megabytes: float | None = option(
        number(0.01, 8192), None, "The size of a message. By default 512 on GPUs, and 16 on CPUs."
    )
    slow_ratio: float = option(
        number(0, 1), 0.7, "A host is slow below this share of the other hosts' median."
    )
    fail_if_slow: bool = option(boolean, False, "Fail the job for a slow host, and not just warn.")


MODEL = Model(
    name="selftest",
    framework="torch",
    engine="torch",
    telltale_keys=frozenset({"fail-if-slow"}),
    channels=(),
    options=options_of(SelftestOptions),
    metrics=metric_regexes("gflops", "allreduce_gb_per_second", "link_gb_per_second"),
)
