"""What each of these scripts is told. A step mostly sleeps, as a host does while its GPU works."""

import argparse
import os
import random
import time

parser = argparse.ArgumentParser()
parser.add_argument("--seconds", type=float, default=100)
parser.add_argument("--slow", default="", help="the function that is slow")
parser.add_argument("--on", default="", help="on these ranks, as in 2+3, or on all")
parser.add_argument("--by", type=float, default=0, help="seconds that it adds to each call")
parser.add_argument("--workers", type=int, default=0, help="of the data loader")
parser.add_argument("--chore", default="", help="something uneven, but legitimate")
parser.add_argument("--eager", type=int, default=0, help="1 leaves TensorFlow's step uncompiled")
options = parser.parse_args()
RANK = int(os.environ.get("RANK", 0))
IS_SLOW = options.on == "all" or str(RANK) in options.on.split("+")
_STARTED = time.monotonic()


def cost(function, usual):
    """The seconds that one call takes on this rank."""
    if options.chore == "lengths":  # Batches of very different lengths.
        usual *= random.choice([0.3, 0.6, 1, 3])
    if options.chore == "hiccup" and RANK == 1 and 40 < time.monotonic() - _STARTED < 60:
        usual *= 4
    if IS_SLOW and options.slow == "everything":
        return usual * (1 + options.by)
    return usual + options.by * (IS_SLOW and options.slow == function)


def steps(seconds_each):
    return round(options.seconds / seconds_each)
