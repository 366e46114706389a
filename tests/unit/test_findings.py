"""What samples and readings are taken to mean. The samples here are made up."""

import random
from collections import Counter

import pytest

from trainshed.supervise.diagnose.tracebacks import Frame
from trainshed.supervise.link.messages import Finding, RankSlice, decode, encode
from trainshed.supervise.monitor import gpus, trends
from trainshed.supervise.monitor.activities import Activity, Place, classify, place_of
from trainshed.supervise.monitor.review import Review
from trainshed.supervise.monitor.samples import Save
from trainshed.supervise.monitor.usage import Level

LIB = "/env/lib/python3.11/site-packages"
MAIN = "/code/main.py <module>"
LOADER = f"{LIB}/torch/utils/data/dataloader.py __next__"
BARRIER = f"{LIB}/torch/distributed/distributed_c10d.py barrier"
BACKWARD = f"{LIB}/torch/autograd/graph.py _engine_run_backward"
TRAINER = f"{LIB}/transformers/trainer.py"
GIB = 2**30


def stack(*frames):
    return [Frame(each.rpartition(" ")[0], 7, each.rpartition(" ")[2]) for each in frames]


@pytest.mark.parametrize(
    ("frames", "source", "activity"),
    [
        (["/code/model.py forward"], "", "computing"),
        (["<frozen importlib._bootstrap> _find_and_load", f"{LIB}/a.py save"], "", "starting"),
        ([LOADER, "/code/data.py decode"], "", "data"),
        ([LOADER, f"{LIB}/PIL/Image.py save"], "", "data"),
        ([LOADER, "/env/lib/python3.11/subprocess.py run"], "", "data"),
        (["/code/main.py get_batch"], "", "data"),
        ([BARRIER], "", "collective"),
        ([], "comm.Allreduce(mine, total)", "collective"),
        ([], "barrier()", "collective"),
        ([], "world.Gatherv(mine, everyones)", "collective"),
        ([], "comm.send(result, dest=0)", "collective"),
        ([], "torch.gather(scores, 1, labels)", "computing"),
        ([], "rows = table.gather(1, index)", "computing"),
        ([BACKWARD], "", "blocked"),
        ([BACKWARD, "/code/main.py clip_hook"], "", "computing"),
        ([], "total += loss.item()", "blocked"),
        ([f"{LIB}/tensorflow/python/eager/execute.py quick_execute"], "", "blocked"),
        ([f"{LIB}/torch/serialization.py save"], "", "saving"),
        ([f"{TRAINER} _maybe_log_save_evaluate", f"{TRAINER} _save_checkpoint"], "", "saving"),
        ([f"{TRAINER} _maybe_log_save_evaluate", f"{TRAINER} log"], "", "computing"),
        ([f"{LIB}/torch/utils/checkpoint.py checkpoint"], "", "computing"),
        ([f"{LIB}/torch/autograd/function.py save_for_backward"], "", "computing"),
        (["/code/main.py validate", LOADER], "", "evaluating"),
        (["/code/main.py train_and_evaluate", LOADER], "", "data"),
        (["/code/main.py train_one_epoch", "/code/main.py evaluate"], "", "evaluating"),
        (["/code/main.py run_test", BACKWARD], "", "blocked"),
        (["/code/main.py retrieval"], "", "computing"),
        (["/env/lib/python3.11/subprocess.py wait"], "", "delegating"),
    ],
)  # fmt: skip
def test_a_stack_shows_what_a_rank_does(frames, source, activity):
    assert classify(stack(MAIN, *frames), source) == activity


def test_a_place_is_the_users_innermost_frame_and_the_way_there():
    def place(*frames):
        return place_of(stack(MAIN, *frames, f"{LIB}/torch/a.py b"), Activity.COMPUTING, "/code")

    assert str(place("/code/model.py forward")) == "forward (model.py:7)"
    assert place("/code/model.py forward") != place("/code/main.py score", "/code/model.py forward")


DECODE = ("data", "decode_images", "data.py", 41, 1)
AUGMENT = ("data", "augment", "data.py", 60, 7)
FORWARD = ("computing", "forward", "model.py", 9, 2)
WAIT = ("blocked", "main", "main.py", 20, 3)
EVALUATE = ("evaluating", "forward", "model.py", 9, 4)
LOG = ("computing", "write_summaries", "main.py", 5, 5)
OTHER_ROLE = ("computing", "play", "actor.py", 5, 6)


def findings(work, ranks=8, turns=12, is_gpu_bound=False, seed=0, loaders=()):
    """`work(rank, turn)` gives the seconds of a step. Each rank then waits for the slowest."""
    dice, review, found = random.Random(seed), Review(), []
    for turn in range(1, turns + 1):
        steps = [work(rank, turn) for rank in range(ranks)]
        longest = max(sum(step.values()) for step in steps)
        for rank, step in enumerate(steps):
            step = {WAIT: 1.02 * longest - sum(step.values())} | step
            drawn = Counter(dice.choices(list(step), list(step.values()), k=200))
            rows = [[*place, count / 200] for place, count in drawn.items()]
            loader = [[*AUGMENT, loaders[rank]]] if loaders else []
            message = decode(encode(RankSlice(turn, rank, True, is_gpu_bound, 0.0, rows, loader)))
            found += review.add(f"algo-{rank // 4 + 1}", message, 10.0 * turn)
    found += review.conclude()
    return [each for each in found if isinstance(each, Finding) and review.admit(each)]


def usual(extra=None):
    return {DECODE: 1, FORWARD: 4} | (extra or {})


def slow(ranks, extra, after=0):
    return lambda rank, turn: usual(extra if rank in ranks and turn > after else {})


SLOW = {
    "a rank": (slow([5], {DECODE: 4}), "slow_rank", [5], "decode_images"),
    "rank 0": (slow([0], {FORWARD: 7}), "slow_rank", [0], "forward"),
    "by itself": (slow([2], {LOG: 3}), "slow_rank", [2], "write_summaries"),
    "another way": (slow([2], {FORWARD: 0, LOG: 9}), "slow_rank", [2], "write_summaries"),
    "later on": (slow([1], {FORWARD: 8}, after=6), "slow_rank", [1], "forward"),
    "a host": (slow([4, 5, 6, 7], {FORWARD: 8}), "slow_host", [4, 5, 6, 7], "forward"),
    "all loaders": (slow(range(8), {DECODE: 4}), "slow_data", [*range(8)], "decode_images"),
}
HEALTHY = {
    "even": lambda *_: usual(),
    "a little uneven": lambda r, _: usual({FORWARD: 4.5} if r == 3 else {}),
    "a hiccup": lambda r, t: usual({FORWARD: 20} if r == 3 and 4 <= t <= 7 else {}),
    "each in turn": lambda r, t: usual({FORWARD: 8} if r == t % 8 else {}),
    "one evaluates": lambda r, _: usual({EVALUATE: 9} if r == 7 else {}),
    "rank 0 logs": lambda r, _: usual({LOG: 5} if r == 0 else {}),
    "each host's first logs": lambda r, _: usual({LOG: 5} if r % 4 == 0 else {}),
    "one prepares": lambda r, _: {LOG: 1, WAIT: 0} if r == 4 else {},
    "another role": lambda r, _: {OTHER_ROLE: 20, WAIT: 0} if r == 7 else usual(),
}


@pytest.mark.parametrize("name", SLOW)
def test_what_is_slow_is_named_once(name):
    work, *expected = SLOW[name]
    for seed in range(3):
        (found,) = findings(work, seed=seed)
        assert [found.topic, found.ranks, found.function] == expected


@pytest.mark.parametrize("name", HEALTHY)
def test_uneven_but_legitimate_work_is_no_finding(name):
    assert [each for seed in range(3) for each in findings(HEALTHY[name], seed=seed)] == []


def test_a_finding_gives_its_evidence():
    (found,) = findings(lambda r, _: {FORWARD: 10 if r == 5 else 5}, seed=1)
    assert found.text.startswith(
        "Rank 5 on algo-2 takes 2.0 times as long as the others in forward (model.py:9). "
        "The other 7 ranks wait for it 49% of the time. Look for"
    )


@pytest.mark.parametrize(
    ("loaders", "topic", "ranks"),
    [([0.98, 1.0], "slow_data", [0, 1]), ([0.3, 1.0], "slow_rank", [1])],
)
def test_one_rank_may_do_all_the_waiting_for_loaders_that_are_all_slow(loaders, topic, ranks):
    (found,) = findings(slow([1], {DECODE: 5}), ranks=2, loaders=loaders)
    assert (found.topic, found.ranks, found.function) == (topic, ranks, "augment")


def test_a_host_that_runs_ahead_of_busy_gpus_costs_nothing():
    assert findings(SLOW["a rank"][0], is_gpu_bound=True) == []
    assert findings(SLOW["all loaders"][0], is_gpu_bound=True) == []


def test_a_step_that_spans_several_slices_takes_longer_to_judge():
    def slow_every_third(rank, turn):
        if turn % 3:
            return {FORWARD: 1, WAIT: 0}
        return {DECODE: 1, WAIT: 0} if rank == 1 else {}

    assert findings(slow_every_third, ranks=2, turns=12) == []
    (found,) = findings(slow_every_third, ranks=2, turns=36)
    assert (found.ranks, found.function) == ([1], "decode_images")


def test_a_short_job_is_judged_at_its_end_unless_it_is_too_short():
    assert [len(findings(SLOW["a rank"][0], turns=turns)) for turns in (2, 3)] == [0, 1]


@pytest.mark.parametrize(
    ("used", "seconds", "is_training", "left"),
    [
        (lambda t: 10 + t / 10, 100, True, "in about 7 min"),
        (lambda t: 10 + t / 10 + t % 15 / 5, 100, True, "in about 7 min"),
        (lambda t: 40 + t / 200, 700, True, None),
        (lambda t: 50 + t / 200, 700, True, "in about 35 min"),
        (lambda t: 10 + t / 10, 100, False, None),  # A data set is being loaded.
        (lambda t: 10 + t / 10, 70, True, None),  # The first steps are slow ones.
        (lambda t: 10 + t / 2, 70, False, "in about 38 s"),
        (lambda t: 10 + min(t, 80) / 3, 100, True, None),
        (lambda t: 10 + 40 * (t > 70), 100, True, None),
        (lambda t: 63, 100, True, None),
    ],
)
def test_only_steady_growth_towards_the_limit_is_a_finding(used, seconds, is_training, left):
    sizes = [(t, GIB * used(t)) for t in range(0, seconds + 1, 5)]
    levels = [Level(t, size, 64 * GIB - size, size) for t, size in sizes]
    found = trends.find_memory_running_out("algo-1", levels, seconds * is_training)
    assert (found and found.text.split("run out ")[1].split(" at the")[0]) == left


def test_a_disk_that_others_fill_is_not_the_jobs_doing():
    def found(share):
        levels = [Level(t, t * GIB, (200 - t) * GIB, share * t * GIB) for t in range(0, 100, 5)]
        return trends.find_disk_running_out("algo-1", "/opt/ml/checkpoints", levels, 100)

    assert "The disk of /opt/ml/checkpoints on algo-1 will run out in about 105 s" in found(1).text
    assert found(0.1) is None


@pytest.mark.parametrize(
    ("spans", "now", "evidence"),
    [
        ([(20, 30), (50, 60), (80, 90)], 100, "30% of the time saving"),
        ([(600, 900), (1500, 1800)], 1810, "about 5 min every 15 min"),
        ([(20, 22), (50, 52), (80, 82)], 100, None),
        ([(20, 80)], 100, None),
        ([(20, 21), (40, 80), (90, 91)], 100, None),
    ],
)
def test_saves_are_slow_if_they_keep_taking_a_fifth_of_the_time(spans, now, evidence):
    place = Place(Activity.SAVING, "save", "main.py", 3, 0)
    found = trends.find_slow_saves("algo-1", 0, [Save(*span, place) for span in spans], 0, now)
    assert evidence in found.text if evidence else found is None


def minute(*states):
    """Each state is a GPU's load, clock and reasons."""
    return [
        [
            gpus.GpuState(n, busy, 0, 0, clock, 1410, why)
            for n, (busy, clock, why) in enumerate(states)
        ]
    ] * 12


@pytest.mark.parametrize(
    ("states", "evidence"),
    [
        ([(1, 1410, 0), (1, 700, 0x20)], "throttled to 700 of 1410 MHz: it is too hot"),
        ([(1, 1400, 4), (1, 1400, 4), (1, 600, 4)], "GPU 2 on algo-1 is throttled to 600"),
        ([(1, 900, 4), (1, 930, 4)], None),
        ([(1, 1380, 0x20)], None),
        ([(1, 1410, 0), (0, 210, 0x24)], None),
    ],
)  # fmt: skip
def test_throttling_is_a_finding_unless_it_is_by_design(states, evidence):
    found = gpus.find_throttled("algo-1", minute(*states))
    assert evidence in found.text if evidence else found is None


def test_gpus_that_do_nothing_are_named():
    one_of_eight = minute((0.9, 1410, 0), *[(0, 210, 0)] * 7)
    text = gpus.find_unused("algo-1", one_of_eight, {0}, ranks=1).text
    assert "Only 1 of the 8 GPUs on algo-1 has been used: GPUs 1-7 never ran anything" in text
    assert "LOCAL_RANK" in gpus.find_unused("algo-1", one_of_eight, {0}, ranks=8).text
    assert gpus.find_unused("algo-1", one_of_eight, range(8), ranks=8) is None
    assert gpus.find_idle("algo-1", one_of_eight, {0}) is None
    assert gpus.find_idle("algo-1", minute((0.04, 210, 0)), {0}).topic == "idle_gpus"
    assert "uses no GPU" in gpus.find_idle("algo-1", minute((0, 210, 0)), set()).text
    assert gpus.find_idle("algo-1", minute((None, 210, 0)), set()) is None
