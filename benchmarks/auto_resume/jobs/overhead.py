"""Times the steps of short fits with and without auto_resume, in turns.

The difference is smaller than the noise of most machines, so the hooks are also timed directly.
"""

import os
import statistics
import time

import fits

from trainshed.launchers.resume.fit import Fit

WARM_UP = 15
fit, orders = getattr(fits, os.environ["SM_HP_FIT"]), os.environ["JOB_AUTO_RESUME"]
hook_times, hook_shares = [], []


def timed(method):
    def timed_method(*arguments):
        began = time.perf_counter()
        method(*arguments)
        hook_times.append((began, time.perf_counter() - began))

    return timed_method


def step_time(is_on):
    """The mean, since the ranks vote only now and then."""
    os.environ.pop("JOB_AUTO_RESUME", None)
    if is_on:
        os.environ["JOB_AUTO_RESUME"] = orders
    times = []
    fit(int(os.environ["SM_HP_EPOCHS"]), 1024, lambda: times.append(time.perf_counter()))
    if is_on:
        spent = sum(seconds for began, seconds in hook_times if times[WARM_UP] < began < times[-1])
        hook_shares.append(100 * spent / (times[-1] - times[WARM_UP]))
    return (times[-1] - times[WARM_UP]) / (len(times) - 1 - WARM_UP)


Fit.reach = timed(Fit.reach)
if os.environ["SM_HP_FIT"] not in ("horovod", "mirrored"):
    from trainshed.launchers.resume.torch_state import Position

    Position.note_batch = timed(Position.note_batch)
step_time(True)
pairs = []
for number in range(int(os.environ["SM_HP_PAIRS"])):
    order = (True, False) if number % 2 else (False, True)
    pairs.append({is_on: step_time(is_on) for is_on in order})
changes = [100 * (pair[True] / pair[False] - 1) for pair in pairs]
error = statistics.stdev(changes) / len(changes) ** 0.5
plain = 1000 * statistics.mean(pair[False] for pair in pairs)
print(f"A step takes {plain:.1f} ms, and {statistics.mean(changes):+.2f}% ± {error:.2f} with it.")
print(f"The hooks take {statistics.mean(hook_shares[1:]):.2f}% of it, with any wait in a vote.")
