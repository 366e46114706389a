"""Times the steps of short fits with and without auto_resume, in turns."""

import os
import statistics
import time

import fits

WARM_UP = 15
fit, orders = getattr(fits, os.environ["SM_HP_FIT"]), os.environ["JOB_AUTO_RESUME"]


def step_time(is_on):
    """The mean, since the ranks vote only now and then."""
    os.environ.pop("JOB_AUTO_RESUME", None)
    if is_on:
        os.environ["JOB_AUTO_RESUME"] = orders
    times = []
    fit(int(os.environ["SM_HP_EPOCHS"]), 1024, lambda: times.append(time.perf_counter()))
    return (times[-1] - times[WARM_UP]) / (len(times) - 1 - WARM_UP)


step_time(True)
pairs = []
for number in range(int(os.environ["SM_HP_PAIRS"])):
    order = (True, False) if number % 2 else (False, True)
    pairs.append({is_on: step_time(is_on) for is_on in order})
changes = [100 * (pair[True] / pair[False] - 1) for pair in pairs]
error = statistics.stdev(changes) / len(changes) ** 0.5
plain = 1000 * statistics.mean(pair[False] for pair in pairs)
print(f"A step takes {plain:.1f} ms, and {statistics.mean(changes):+.2f}% ± {error:.2f} with it.")
