"""Takes this host through a job, together with the other hosts."""

import contextlib

from ..contract.errors import JobError
from ..contract.job import Job, Remnant
from ..contract.machine import Machine
from ..contract.verdict import STOPPED, Verdict, model_size_warning, release_reserve
from ..dispatch.plan import Plan
from .diagnose.failure import failure_at
from .events import Inbox
from .host import Host
from .journal import Journal
from .link.connection import Link
from .link.sockets import find_own_name
from .log import hide, say
from .record import write_record
from .workers import Workers

_WARNING = "Warning: "


def supervise(job: Job, machine: Machine, plan: Plan, inbox: Inbox) -> Verdict:
    cluster = job.cluster
    hide(job.secrets)
    if len(cluster.hosts) > 1:
        say(f"This is {cluster.current_host}, of {len(cluster.hosts)} hosts. Finding the others.")
    link = Link(cluster.hosts, cluster.current_host, job.settings, inbox)
    link.open()
    journal = Journal(job.layout.events)
    workers = Workers(job, machine, plan, inbox, journal)
    host = Host(link, inbox, job.settings, journal, workers)
    try:
        verdict = host.run()
        release_reserve(job.layout)
        warnings = [note for note in workers.plan.notes if note.startswith(_WARNING)]
        host.journal.keep_warnings(note.removeprefix(_WARNING) for note in warnings)
        if verdict.exit_code in (0, STOPPED) and (warning := model_size_warning(job.layout)):
            host.journal.warn(warning)
        if workers.transport:
            host.journal.network = workers.transport.conclude(host.journal)
        write_record(workers, host.journal, verdict)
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
        link = Link(remnant.hosts, me, remnant.settings, inbox)
        with contextlib.suppress(JobError):  # The link's own port may be what is wrong.
            link.open()
            verdict = Host(
                link, inbox, remnant.settings, Journal(remnant.layout.events), failure
            ).run()
            link.close()
            return verdict
    return Verdict(failure.exit_code, failure.reason)
