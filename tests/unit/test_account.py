"""The account of a host's time, and the bounded summaries beside it."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainshed.contract.record import PARTS
from trainshed.supervise.diagnose.tracebacks import Frame
from trainshed.supervise.monitor.account import (
    RankTime,
    Stint,
    describe,
    make_account,
    read_model_times,
)
from trainshed.supervise.monitor.activities import Activity
from trainshed.supervise.monitor.profile import Profile
from trainshed.supervise.monitor.samples import Samples
from trainshed.supervise.monitor.usage import History, Meter


def stint(began, ended, *ranks, **more):
    made = Stint(began)
    vars(made).update(ended=ended, ranks=list(ranks), **more)
    return made


def shown(account):
    return {name: seconds for name, seconds in account.parts.items() if seconds}


def test_what_was_not_seen_is_unknown():
    seen = RankTime({"starting": 10, "computing": 50, "data": 20})
    account = make_account(1000, 1030, [stint(1040, 1140, seen)], 1145, "")
    parts = {"starting": 10, "computing": 50, "data": 20, "unknown": 20}
    assert shown(account) == {"installing": 30, "hosts": 10, "ranks": 5, **parts}
    assert describe(account).startswith("Where this host's 2 min went: 34% computing, 21% fetching")


def test_time_in_backward_beyond_the_slowest_ranks_is_waiting():
    ranks = [RankTime({"computing": 100}, blocked, 100) for blocked in (0.7, 0.3, 0.32)]
    account = make_account(1, 1, [stint(1, 101, *ranks, least_blocked=0.3)], 101, "")
    assert shown(account) == {"computing": 86.667, "ranks": 13.333}


@pytest.mark.parametrize(("saved_at", "repeated"), [(0, 90), (71, 30)])
def test_work_since_the_last_save_is_repeated(saved_at, repeated):
    work = RankTime({"starting": 10, "computing": 90})
    stints = [stint(1, 101, work, saved_at=saved_at), stint(103, 203, work)]
    expected = {"starting": 22, "computing": 180 - repeated, "repeated": repeated}
    assert shown(make_account(1, 1, stints, 203, "")) == expected


seconds = st.floats(0, 1e6)
rank_times = st.builds(
    RankTime, st.dictionaries(st.sampled_from(list(PARTS)), seconds), st.floats(0, 1), seconds
)


@given(st.lists(st.tuples(seconds, seconds, st.lists(rank_times, max_size=3)), max_size=3), seconds)
def test_the_parts_add_up_whatever_the_ranks_say(attempts, installing):
    now, stints = 1 + installing, []
    for pause, length, ranks in attempts:
        stints.append(stint(now + pause, now + pause + length, *ranks, least_blocked=0.2))
        now += pause + length
    account = make_account(1, 1 + installing, stints, now + 2, "")
    assert sum(account.parts.values()) == pytest.approx(now + 1, abs=0.01) == account.seconds


@pytest.mark.parametrize(
    ("gpu", "mfu"),
    [("NVIDIA A100-SXM4-40GB", 0.5), ("NVIDIA L40S", 0.4309), ("NVIDIA L40", None), ("", None)],
)
def test_a_built_in_models_clock_is_exact_and_gives_mfu(tmp_path, gpu, mfu):
    times = {"starting": 3, "data": 1, "computing": 8, "waiting": 1, "evaluating": 2, "saving": 4}
    (tmp_path / "times").write_text(json.dumps({"began": 3, "flops": 1560e12, **times}))
    rank = read_model_times(tmp_path / "times", began=1)
    account = make_account(1, 1, [stint(1, 22, rank)], 22, gpu)
    parts = {"starting": 5, "computing": 10, "data": 1, "ranks": 1, "saving": 4}
    assert (shown(account), account.is_exact, account.mfu) == (parts, True, mfu)


def test_a_profile_stays_small_and_loses_no_time():
    profile = Profile(Path("/code"))
    for number in range(5000):
        stack = [Frame("/code/main.py", 1, name) for name in ("main", f"f{number}")]
        profile.add(Activity.COMPUTING, stack, 100 if number == 17 else 1)
    folded = profile.folded()
    assert (len(folded), sum(folded.values())) == (250, 5099)
    assert folded["computing;main (main.py);f17 (main.py)"] == 100


def test_a_long_history_stays_small():
    history = History()
    for turn in range(10_000):
        history.add({"time": turn} | ({"gpu": 5} if turn >= 5000 else {}))
    columns = history.columns()
    assert 120 <= len(columns["time"]) <= 240
    assert columns["time"][0] < 50 and columns["time"][-1] > 9950
    assert (columns["gpu"][0], columns["gpu"][-1]) == (None, 5)


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "1000", "memory.stat": "anon 300\nfile 600\nshmem 100"},
        {"memory/memory.stat": "hierarchical_memory_limit 1000\ntotal_rss 300\ntotal_shmem 100"},
    ],
)
def test_a_containers_memory_is_its_cgroups_without_the_page_cache(tmp_path, files):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    memory = Meter([], tmp_path).read().memory
    assert (memory.used, memory.free) == (400, 600)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "\0\xff",
        "0\t1\t9\n\nnan [0]\n\n1\tf\ta.py",
        "0\t1\t9\n\n1 [7]\n\n1\tf\ta.py",
        "0\t1\t9\n\n\n\n",
    ],
)
def test_a_damaged_file_of_samples_is_dropped_and_the_rest_count(tmp_path, text):
    (tmp_path / "rank-0.1.1.samples").write_text(text)
    (tmp_path / "rank-0.1.2.samples").write_text("3\t1\t9\n\n0.5 [0]\n\n1\tsave\tdonnées 1.py")
    samples = Samples(tmp_path, tmp_path, Profile(tmp_path))
    samples.collect()
    assert {rank: own.seconds for rank, own in samples.ranks.items()} == {3: {Activity.SAVING: 0.5}}
    assert list(tmp_path.iterdir()) == []
