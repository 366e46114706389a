"""Ranks as threads, for what they decide together without a framework."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor


def on_ranks(count, work):
    """Each rank's result of `work(rank, gather)`. If any fails, the first cause is raised."""
    barrier, slots = threading.Barrier(count, timeout=60), [None] * count

    def rank_main(rank):
        def gather(value):
            slots[rank] = pickle.dumps(value)
            barrier.wait()
            values = list(map(pickle.loads, slots))
            barrier.wait()
            return values

        try:
            return work(rank, gather)
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(count) as threads:
        ranks = [threads.submit(rank_main, rank) for rank in range(count)]
    for rank in ranks:
        if not isinstance(rank.exception(), threading.BrokenBarrierError):
            rank.result()
    return [rank.result() for rank in ranks]
