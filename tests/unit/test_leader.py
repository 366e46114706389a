"""The leader, driven through thousands of orders of failures, stops, restarts and late messages."""

import math
import random
from collections import deque

import pytest

from trainshed.contract.efa import SECURITY_GROUP_RULE
from trainshed.contract.settings import Settings
from trainshed.contract.verdict import STOPPED, Verdict
from trainshed.supervise.diagnose.failure import Failure
from trainshed.supervise.leader import LATECOMER_WAIT, REPORT_MARGIN, Leader, Send, Warn
from trainshed.supervise.link.connection import Joined, Lost, Received
from trainshed.supervise.link.messages import Finished, Left, Notice, Ready, Restart, Sampled, Start

READY = Ready(team="algo-1", processes=1, gpus=0, port=29500, key="")
JOBS = 3000


class FakeHost:
    """It keeps to the protocol, at a pace of its own. Messages stay in order, as they do in TCP."""

    def __init__(self, name, dice):
        self.name, self.dice = name, dice
        self.state = "never comes" if dice.random() < 0.03 else "absent"
        self.attempt = 0
        self.bad_luck = dice.choice([0.1, 0.1, 0.01, 0])
        self.to_leader, self.from_leader = deque(), deque()

    def say(self, message):
        self.to_leader.append((self.attempt, Received(self.name, message)))

    def act(self):
        if self.state == "absent":
            self.state = "preparing"
            self.to_leader.append((0, Joined(self.name)))
        elif self.state in ("never comes", "lost"):
            pass
        elif self.from_leader and self.dice.random() < 0.7:
            self.obey(self.from_leader.popleft())
        elif self.dice.random() < self.bad_luck:
            self.meet_trouble()
        elif self.state == "preparing":
            self.state = "ready"
            for _ in range(self.dice.choice([1, 1, 2])):
                self.say(READY)
        elif self.state in ("running", "ending") and self.dice.random() < 0.3:
            self.state = "finished"
            self.say(Finished(has_model=True))

    def obey(self, message):
        match message:
            case Start() if self.state == "ready":
                self.state = "hung" if self.dice.random() < 0.2 else "running"
            case Notice.SAMPLE:
                self.say(Sampled(has_moved=False, stacks={"main": [0]}))
            case Notice.STOP | Notice.ABORT:
                self.end()
            case Restart():
                self.state, self.attempt = "preparing", self.attempt + 1
                self.say(Notice.RESTARTING)

    def end(self):
        if self.state in ("preparing", "ready", "running", "hung"):
            self.state = "unkillable" if self.dice.random() < 0.2 else "ending"

    def meet_trouble(self):
        troubles = {"failure": 8, "echo": 6, "signal": 2, "loss": 1}
        (trouble,) = self.dice.choices(list(troubles), list(troubles.values()))
        if trouble == "signal":
            self.say(Notice.STOP)
            self.end()
        elif trouble == "loss":
            self.state = "lost"
            self.to_leader.append((self.attempt, Lost(self.name, "gone")))
        elif self.state in ("preparing", "ready", "finished") and self.dice.random() < 0.8:
            pass
        else:
            reason = f"{trouble} on {self.name} in attempt {self.attempt}"
            self.say(Failure(reason, 1, trouble == "echo", can_retry=self.dice.random() < 0.9))
            if trouble == "failure":
                self.end()


class FakeJob:
    """Carries the messages, and judges each of the leader's by what the leader had been told."""

    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        names = [f"algo-{number + 1}" for number in range(dice.randint(1, 4))]
        self.hosts = {name: FakeHost(name, dice) for name in names}
        self.settings = Settings(
            start_timeout=300, max_restarts=dice.randint(0, 3), hang_warning=40, hang_timeout=80
        )
        self.now = 0.0
        self.leader = Leader(names, self.settings, has_efa=False, now=self.now)
        self.joined, self.lost, self.verdicts = set(), set(), {}
        self.has_heard_stop = False
        self.attempt = -1
        self.next_attempt()
        self.hosts["algo-1"].state = "preparing"  # The leader's own is there from the start.
        self.step(self.hear(0, Joined("algo-1")))

    def next_attempt(self):
        self.attempt += 1
        self.ready, self.started, self.finished, self.ordered = set(), set(), set(), set()
        self.failures = []
        self.first_order = None
        self.ending_deadline = self.trouble_since = math.inf

    def run(self):
        for _ in range(50_000):
            host = self.dice.choice(list(self.hosts.values()))
            if self.dice.random() < 0.1:
                self.now += self.dice.choice([0.01, 0.3, 2, 20])
                if self.now >= self.leader.deadline:
                    self.now = self.leader.deadline
                    self.step(None)
            elif host.to_leader and self.dice.random() < 0.5:
                self.step(self.hear(*host.to_leader.popleft()))
            else:
                host.act()
            if self.verdicts and self.dice.random() < 0.05:
                assert self.verdicts.keys() == self.joined
                (verdict,) = set(self.verdicts.values())
                return verdict
        raise AssertionError("no verdict")

    def hear(self, attempt, event):
        match event:
            case Joined(host):
                self.joined.add(host)
            case Lost(host):
                self.lost.add(host)
            case Received(_, Notice.STOP):
                self.has_heard_stop = True
            case _ if attempt < self.attempt:
                pass
            case Received(host, Ready()):
                self.ready.add(host)
            case Received(host, Finished()):
                self.finished.add(host)
            case Received(_, Failure() as failure):
                self.failures.append(failure)
        if self.lost or self.has_heard_stop or self.failures:
            self.trouble_since = min(self.trouble_since, self.now)
        return event

    def step(self, event):
        sends = [each for each in self.leader.step(event, self.now) if isinstance(each, Send)]
        is_restarting = False
        for host, message in sends:
            if host in self.joined:  # Any other has no connection.
                self.check(host, message)
                self.hosts[host].from_leader.append(message)
                is_restarting |= isinstance(message, Restart)
        if is_restarting:
            self.next_attempt()
        if self.verdicts:
            return
        assert not self.first_order or self.ordered == self.joined, "a latecomer was not told"
        assert self.leader.deadline > self.now, "it would spin"
        if self.joined != self.hosts.keys():
            assert self.leader.deadline < math.inf, "it waits for a host with no deadline"
        if self.trouble_since < math.inf:
            longest = self.settings.stop_grace + REPORT_MARGIN + LATECOMER_WAIT
            assert self.leader.deadline <= self.trouble_since + longest, "trouble, and no deadline"

    def check(self, host, message):
        assert host not in self.verdicts, "something follows the verdict"
        if message in (Notice.STOP, Notice.ABORT):
            self.ordered.add(host)
        match message:
            case Start():
                assert host not in self.started, "a double start"
                assert self.ready == self.hosts.keys() and not self.first_order
                self.started.add(host)
            case Notice.STOP | Notice.ABORT if not self.first_order:
                self.first_order = message
                is_stop = message is Notice.STOP
                grace = self.settings.stop_grace if is_stop else self.settings.failure_grace
                self.ending_deadline = self.now + grace
                assert is_stop == self.has_heard_stop
            case Restart(reason):
                assert self.attempt < self.settings.max_restarts
                assert not self.has_heard_stop and not self.lost
                blamed = [each for each in self.failures if each.reason == reason]
                assert reason.startswith("The job hung") or blamed[-1].can_retry
                self.check_end(reason)
            case Verdict(exit_code, reason):
                if not self.verdicts:
                    self.check_end(reason)
                    assert (exit_code == STOPPED) == (self.first_order is Notice.STOP)
                    assert (exit_code == 0) == (not self.first_order and not self.failures)
                self.verdicts[host] = message

    def check_end(self, reason):
        unfinished = self.joined - self.finished - self.lost
        assert not unfinished or self.now >= self.ending_deadline, "a host's grace was cut short"
        if reason.startswith(("failure", "echo")):
            causes = [each for each in self.failures if not each.is_echo] or self.failures
            assert causes and reason == causes[0].reason


def test_any_order_of_events_gives_one_right_verdict_and_no_endless_wait():
    seen = set()
    for seed in range(JOBS):
        job = FakeJob(seed)
        try:
            verdict = job.run()
        except AssertionError as error:
            raise AssertionError(f"FakeJob({seed}): {error}") from error
        seen.add((verdict.reason.partition(" ")[0] or verdict.outcome, job.attempt > 0))
    endings = ("succeeded", "stopped", "failure", "echo", "Host", "The")  # "The job hung"
    assert seen >= {(ending, restarted) for ending in endings for restarted in (False, True)}


def effects_of(events, has_efa=False, **settings):
    """`events` are (time, host, message or event), after two hosts have joined."""
    leader = Leader(["algo-1", "algo-2"], Settings(**settings), has_efa, now=0)
    effects = leader.step(Joined("algo-1"), 0) + leader.step(Joined("algo-2"), 0)
    for now, host, what in events:
        effects += leader.step(what if isinstance(what, Lost) else Received(host, what), now)
    return effects


RUNNING = [(0, "algo-1", READY), (0, "algo-2", READY)]
FINISHING = [(9, "algo-1", Finished(False)), (9, "algo-2", Finished(False))]
ECHO = Failure("ncclRemoteError", 1, is_echo=True)


@pytest.mark.parametrize(
    ("events", "headline"),
    [
        ([(0, "algo-1", READY), (0, "algo-2", READY._replace(gpus=7))], "The training hosts have"),
        ([(0, "algo-1", READY), (0, "algo-2", READY._replace(processes=2))], "The hosts would run"),
        ([*RUNNING, (1, "algo-1", ECHO), (1.5, "algo-2", Failure("KeyError"))], "KeyError"),
        ([*RUNNING, (1, "algo-2", Left([3])), (1, "algo-1", ECHO)], "Rank 3 on algo-2 finished"),
        (
            [*RUNNING, (1, "algo-1", Failure("EOF")), (1.5, "", Lost("algo-2", "gone"))],
            "Host algo-2",
        ),
        ([*RUNNING, (1, "algo-1", Failure("EOF")), (3, "", Lost("algo-2", "gone"))], "EOF"),
    ],
)
def test_the_reason_is_the_whole_jobs(events, headline):
    assert effects_of(events + FINISHING)[-1].message.reason.startswith(headline)


@pytest.mark.parametrize(
    ("failure", "has_efa", "is_advised"),
    [(ECHO, True, True), (ECHO, False, False), (Failure("KeyError: 'label'"), True, False)],
)
def test_efa_is_suspected_only_of_the_networks_faults(failure, has_efa, is_advised):
    verdict = effects_of([*RUNNING, (1, "algo-1", failure), *FINISHING], has_efa)[-1].message
    assert verdict.reason.endswith(SECURITY_GROUP_RULE) == is_advised


@pytest.mark.parametrize("has_model", [False, True])
def test_success_with_no_model_on_any_host_is_warned_of(has_model):
    effects = effects_of([*RUNNING, (1, "algo-2", Finished(has_model)), FINISHING[0]])
    assert effects[-1] == Send("algo-2", Verdict(0))
    assert sum(isinstance(effect, Warn) for effect in effects) == (not has_model)
