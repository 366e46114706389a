"""The `serve` executable: /opt/ml/model -> Plan -> workers -> answers, until SIGTERM."""

import asyncio
import os
import signal
import sys
import threading
from concurrent.futures import Future

import uvloop

from .. import __version__
from ..contract.errors import JobError
from ..contract.layout import Layout
from ..contract.verdict import FAILED
from .log import describe, masking_output, say
from .plan import Plan, prepare
from .pool import Pool
from .server import listening
from .settings import Settings, read_settings

_USAGE = f"""trainshed {__version__}
usage: serve
Serves the model in /opt/ml/model, or $SAGEMAKER_BASE_DIR/model, as SageMaker expects."""
_STOPS = (signal.SIGTERM, signal.SIGINT)
_DRAIN_SECONDS = 25
"""SageMaker kills the container 30 s after SIGTERM."""


def main() -> int:
    if sys.argv[1:] in (["--help"], ["-h"], ["--version"]):
        print(_USAGE)
        return 0
    try:
        # An image whose ENTRYPOINT is `serve` gets SageMaker's own `serve` as an argument.
        if sys.argv[1:] not in ([], ["serve"]):
            raise JobError(f"serve takes no arguments, but got {sys.argv[1:]}. Use variables.")
        with masking_output():
            uvloop.run(_serve(read_settings(os.environ)))
    except JobError as error:
        say(f"The model cannot be served: {describe(error)}")
        return FAILED
    say("Stopped.")
    return 0


async def _serve(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in _STOPS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    pool = Pool(settings)
    async with listening(settings, pool) as server:
        working = asyncio.create_task(_work(settings, pool))
        stopping = asyncio.create_task(stop.wait())
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            await server.drain(_DRAIN_SECONDS)
            working.cancel()
            await asyncio.wait([working])
    if not working.cancelled():
        working.result()


async def _work(settings: Settings, pool: Pool) -> None:
    """It ends only by failing."""
    plan: Future[Plan] = Future()
    plan.set_running_or_notify_cancel()

    def prepare_aside() -> None:
        try:
            plan.set_result(prepare(Layout.from_environment(os.environ), settings, os.environ))
        except OSError as error:
            plan.set_exception(JobError(str(error)))
        except Exception as error:
            plan.set_exception(error)

    # pip can take minutes. Meanwhile /ping is answered, and a stop does not wait for this thread.
    threading.Thread(target=prepare_aside, daemon=True).start()
    await pool.run(await asyncio.wrap_future(plan))


if __name__ == "__main__":
    raise SystemExit(main())
