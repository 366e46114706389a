"""When a job whose stacks stand still is ended, on a made-up clock."""

import pytest

from trainshed.contract.settings import Settings
from trainshed.supervise.link.messages import Sampled, decode, encode
from trainshed.supervise.monitor.collectives import Call, find_blockage
from trainshed.supervise.monitor.hangs import HangWatch, Sign, State

WAITING, RECEIVING, ELSEWHERE, UNKNOWN = State
HOSTS = {"algo-1": [0, 1], "algo-2": [2, 3]}
NEVER = None


def call(rank, operation="all_reduce", tensors="Float[4]", group="nccl:0", number=9, **more):
    more = {"timeout": 600, "is_pending": True} | more
    return Call(rank, group, [0, 1, 2, 3], number, operation, tensors, **more)


def absent(rank, state, **more):
    """The ranks' states and calls, where all but that one wait."""
    states = [state if each == rank else WAITING for each in range(4)]
    calls = [call(each, **more) for each in range(4) if each != rank]
    return states, [*calls, call(rank, number=8, is_pending=False)]


def ended_after(states, calls=(), signs=(), **settings):
    watch = HangWatch(list(HOSTS), Settings(**settings), 0)
    while (now := watch.deadline) < 9000:
        watch.begin_round()
        for host, ranks in HOSTS.items():
            by_state = {states[r]: [e for e in ranks if states[e] is states[r]] for r in ranks}
            rows = [list(each) for each in calls if each.rank in ranks]
            answer = decode(encode(Sampled(False, {"main": ranks}, list(signs), by_state, rows)))
            if (hang := watch.sampled(host, answer, now)) and hang.must_end:
                return now
    return NEVER


MISMATCH = [WAITING] * 4, [call(0), call(1), call(2, tensors="Float[5]"), call(3)]
CYCLE = [WAITING] * 4, [call(0), call(1), call(2), call(3, group="nccl:1")]
APART = [ELSEWHERE] * 4, []
CASES = {
    "a mismatch": (MISMATCH, {}, 60),
    "a mismatch, while something works": (MISMATCH, {"signs": [Sign.WORK]}, NEVER),
    "a mismatch, with the watch off": (MISMATCH, {"hang_timeout": 0}, NEVER),
    "each waits for another": (CYCLE, {}, 60),
    "the same, while data travels": (CYCLE, {"signs": [Sign.DOUBT]}, NEVER),
    "all in one collective": (([WAITING] * 4, [call(r) for r in range(4)]), {}, 3600),
    "a rank is stuck": (absent(3, ELSEWHERE), {}, 300),
    "a rank polls": (absent(3, ELSEWHERE), {"signs": [Sign.POLLING]}, 300),
    "a rank computes": (absent(3, ELSEWHERE), {"signs": [Sign.WORK]}, NEVER),
    "a rank waits for its disk": (absent(3, ELSEWHERE), {"signs": [Sign.DISK]}, 3600),
    "a rank waits for a server": (absent(3, RECEIVING), {}, 3600),
    "a rank has been given long": (absent(3, ELSEWHERE, timeout=7200), {}, 7200),
    "the job has a limit of its own": (absent(3, ELSEWHERE), {"hang_timeout": 5000}, 5000),
    "rank 0 is stuck": (absent(0, ELSEWHERE), {}, 3600),
    "rank 0 polls": (absent(0, ELSEWHERE), {"signs": [Sign.POLLING]}, NEVER),
    "a host's first, at a barrier": (absent(2, ELSEWHERE, operation="barrier"), {}, 3600),
    "a host's first, in training": (absent(2, ELSEWHERE), {}, 300),
    "no collective": (APART, {}, 3600),
    "a sleep that nobody waits for": (APART, {"signs": [Sign.SLEEP]}, NEVER),
    "a sleep that others wait for": (absent(0, ELSEWHERE), {"signs": [Sign.SLEEP]}, 3600),
    "no stack": (([UNKNOWN] * 4, []), {}, NEVER),
    "a limit overrules doubt": (APART, {"signs": [Sign.DOUBT], "hang_timeout": 500}, 500),
    "but not work": (APART, {"signs": [Sign.WORK], "hang_timeout": 500}, NEVER),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_job_is_ended_the_sooner_the_surer_its_hang_is(name):
    (states, calls), circumstances, seconds = CASES[name]
    assert ended_after(states, calls, **circumstances) == seconds


@pytest.mark.parametrize(
    ("calls", "alive", "text"),
    [
        (
            MISMATCH[1], 4,
            "The ranks disagree on nccl collective 9: rank 2 called all_reduce on Float[5]; "
            "ranks 0-1, 3 called all_reduce on Float[4].",
        ),
        (
            absent(3, ELSEWHERE)[1], 4,
            "Rank 3 on algo-2 never arrived at all_reduce (nccl collective 9), where ranks 0-2",
        ),
        ([call(0), call(1), call(2)], 3, "Rank 3 exited without calling all_reduce"),
        ([call(r, "all_to_all", f"Float[{r}]") for r in range(4)], 4, "All ranks are in"),
    ],
)  # fmt: skip
def test_the_flight_recorders_name_the_cause(calls, alive, text):
    hosts = {rank: f"algo-{rank // 2 + 1}" for rank in range(alive)}
    assert find_blockage(calls, hosts).text.startswith(text)


@pytest.mark.parametrize("order", [list(HOSTS), list(reversed(HOSTS))])
def test_the_reason_is_the_same_whichever_host_answers_first(order):
    watch, hang = HangWatch(list(HOSTS), Settings(), 0), None
    while hang is None:
        now = watch.deadline
        watch.begin_round()
        for host in order:
            ranks = HOSTS[host]
            rows = [list(call(rank, tensors=f"Float[{ranks[0]}]")) for rank in ranks]
            answer = Sampled(False, {host: ranks}, [], {WAITING: ranks}, rows)
            hang = watch.sampled(host, answer, now)
    assert "9: ranks 0-1 called all_reduce on Float[0]; ranks 2-3 called" in hang.places
