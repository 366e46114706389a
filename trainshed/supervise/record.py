"""The job record: what one host planned, ran and concluded."""

import json
import resource
import sys

from .. import __version__
from ..contract.machine import installed_versions
from ..contract.record import FORMAT
from ..contract.verdict import Verdict
from .journal import Journal
from .log import masked, say
from .workers import Workers

_REPORTED_PACKAGES = (
    "torch",
    "fairseq",
    "tensorflow",
    "tensorflow_cpu",
    "horovod",
    "transformers",
    "numpy",
)


def write_record(workers: Workers, journal: Journal, verdict: Verdict) -> None:
    job, plan = workers.job, workers.plan
    installed = installed_versions(plan.program.python)
    ranks = [process for process in workers.children.all if process.rank is not None]
    record = {
        "format": FORMAT,
        "host": job.cluster.current_host,
        "hosts": job.cluster.hosts,
        "plan": {
            "program": plan.program.name,
            "engine": plan.program.distribution.engine,
            "command": [masked(word) for word in plan.program.command],
            "world_size": plan.world_size,
            "ranks": [worker.rank for worker in plan.workers],
            "notes": [masked(note) for note in plan.notes],
        },
        "versions": {
            "trainshed": __version__,
            "python": sys.version.split()[0],
            **{name: installed[name] for name in _REPORTED_PACKAGES if name in installed},
        },
        "timeline": journal.timeline,
        "restarts": journal.restarts,
        "warnings": journal.warnings,
        "failures": list(journal.failures.values()),
        "stacks": journal.stacks,
        "network": journal.network,
        "workers": [
            {
                "rank": process.rank,
                "status": process.status,
                "step": workers.observer.last_step(process),
                "peak_memory_kib": process.peak_memory_kib,
            }
            for process in sorted(ranks, key=lambda process: process.rank or 0)
        ],
        "peak_memory_kib": {
            "dispatcher": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            "largest_worker": max((process.peak_memory_kib for process in ranks), default=0),
        },
        "verdict": {
            "outcome": verdict.outcome,
            "exit_code": verdict.exit_code,
            "reason": verdict.reason,
        },
    }
    path = job.layout.record(job.cluster.current_host)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(record, indent=2, default=vars) + "\n")
    except OSError as error:
        say(f"The job record {path} could not be written: {error.strerror}.")
