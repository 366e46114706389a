"""The `train` executable: /opt/ml -> Job -> Plan -> workers -> Verdict -> /opt/ml/output."""

import gc
import os
import sys

from . import __version__
from .contract.errors import JobError
from .contract.job import read_job, read_remnant
from .contract.layout import Layout
from .contract.machine import detect_machine
from .contract.verdict import FAILED, Verdict, prepare_output, write_verdict
from .dispatch.plan import make_plan
from .supervise.events import open_inbox
from .supervise.log import flush, masked, say
from .supervise.run import share_refusal, supervise

_USAGE = f"""trainshed {__version__}
usage: train
Runs the SageMaker training job that is laid out under /opt/ml, or $SAGEMAKER_BASE_DIR."""


def main() -> int:
    if sys.argv[1:] in (["--help"], ["-h"], ["--version"]):
        print(_USAGE)
        return 0
    inbox = open_inbox()
    gc.freeze()  # Searching the imported modules for garbage at exit is a tenth of an empty job.
    layout = Layout.from_environment(os.environ)
    try:
        prepare_output(layout)
        _check_arguments(sys.argv[1:])
        job = read_job(layout, os.environ)
        machine = detect_machine(os.environ)
        plan = make_plan(job, machine)
        verdict = supervise(job, machine, plan, inbox)
    except JobError as error:
        verdict = share_refusal(read_remnant(layout, os.environ), error, inbox)
    except Exception as error:
        sys.excepthook(*sys.exc_info())
        verdict = Verdict(FAILED, masked(f"trainshed itself failed, which is a bug: {error!r}"))
    return _conclude(layout, verdict)


def _check_arguments(arguments: list[str]) -> None:
    # An image whose ENTRYPOINT is `train` gets SageMaker's own `train` as an argument.
    if arguments not in ([], ["train"]):
        raise JobError(f"train takes no arguments, but got {arguments}. Use hyperparameters.")


def _conclude(layout: Layout, verdict: Verdict) -> int:
    say(f"The job {verdict.outcome}" + (f": {verdict.reason}" if verdict.reason else "."))
    try:
        write_verdict(layout, verdict)
    except OSError as error:
        say(f"{error.filename} could not be written: {error.strerror}.")
    flush()
    return verdict.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
