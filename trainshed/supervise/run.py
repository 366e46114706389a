"""Takes this host through a job, together with the other hosts, and leaves its record."""

import contextlib
import json
import resource
import sys

from .. import __version__
from ..contract.errors import JobError
from ..contract.job import Job, Remnant
from ..contract.machine import Machine, installed_versions
from ..contract.record import FORMAT, Record, WorkerEntry
from ..contract.verdict import STOPPED, Verdict, model_size_warning, release_reserve
from ..dispatch.distribution import WarningNote
from ..dispatch.plan import Plan
from .diagnose.failure import failure_at
from .events import Inbox
from .host import Host
from .journal import Journal
from .link.connection import Link
from .link.sockets import find_own_name
from .log import hide, masked, say
from .monitor.account import describe
from .process.worker import WorkerProcess
from .workers import Workers

_FRAMEWORKS = ("torch", "fairseq", "tensorflow", "tensorflow_cpu", "horovod", "transformers")


def supervise(job: Job, machine: Machine, plan: Plan, inbox: Inbox) -> Verdict:
    cluster = job.cluster
    hide(job.secrets)
    if len(cluster.hosts) > 1:
        say(f"This is {cluster.current_host}, of {len(cluster.hosts)} hosts. Finding the others.")
    link = Link(cluster.hosts, cluster.current_host, job.settings, inbox.put)
    link.open()
    journal = Journal(job.layout.events)
    workers = Workers(job, machine, plan, inbox, journal)
    try:
        verdict = Host(link, inbox, job.settings, journal).run(workers)
        release_reserve(job.layout)
        notes = workers.plan.notes
        journal.keep_warnings(note.warning for note in notes if isinstance(note, WarningNote))
        if verdict.exit_code in (0, STOPPED) and (warning := model_size_warning(job.layout)):
            journal.warn(warning)
        _write_record(workers, journal, verdict)
    finally:
        workers.clean_up()
        link.close()
    return verdict


def share_refusal(remnant: Remnant, error: JobError, inbox: Inbox) -> Verdict:
    """Ends a job that cannot start here, so that no other host waits for this one."""
    hide(remnant.secrets)
    me = remnant.current_host
    if me is None and len(remnant.hosts) > 1:
        me = find_own_name(remnant.hosts)
    failure = failure_at(me or "this host", str(error))
    if me is not None and len(remnant.hosts) > 1:
        link = Link(remnant.hosts, me, remnant.settings, inbox.put)
        with contextlib.suppress(JobError):  # The link's own port may be what is wrong.
            link.open()
            journal = Journal(remnant.layout.events)
            verdict = Host(link, inbox, remnant.settings, journal).refuse(failure)
            link.close()
            return verdict
    return Verdict(failure.exit_code, failure.reason)


def _write_record(workers: Workers, journal: Journal, verdict: Verdict) -> None:
    job, plan = workers.job, workers.plan
    network = workers.nccl.conclude(journal) if workers.nccl else None
    installed = installed_versions(plan.program.python)
    entries = [
        WorkerEntry(each.rank, each.status, each.files.last_step(), each.peak_memory_kib)
        for each in workers.children.all
        if isinstance(each, WorkerProcess)
    ]
    account = workers.watch.account()
    say(describe(account))
    record = Record(
        format=FORMAT,
        host=job.cluster.current_host,
        hosts=list(job.cluster.hosts),
        plan={
            "program": plan.program.name,
            "engine": plan.program.distribution.engine,
            "command": [masked(word) for word in plan.program.command],
            "world_size": plan.world_size,
            "ranks": [worker.rank for worker in plan.workers],
            "notes": [masked(note) for note in plan.notes],
        },
        versions={
            "trainshed": __version__,
            "python": sys.version.split()[0],
            **{name: installed[name] for name in (*_FRAMEWORKS, "numpy") if name in installed},
        },
        timeline=journal.timeline,
        restarts=journal.restarts,
        warnings=journal.warnings,
        failures=list(journal.failures.values()),
        stacks=journal.stacks,
        network=network,
        workers=sorted(entries, key=lambda entry: entry.rank),
        peak_memory_kib={
            "dispatcher": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            "largest_worker": max((entry.peak_memory_kib for entry in entries), default=0),
        },
        verdict={"outcome": verdict.outcome, **verdict._asdict()},
        account=account,
        findings=journal.findings,
        usage=workers.watch.usage(),
        profile=workers.watch.profile(),
    )
    path = job.layout.record(record.host)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(record, indent=2, default=vars) + "\n")
    except OSError as error:
        say(f"The job record {path} could not be written: {error.strerror}.")
