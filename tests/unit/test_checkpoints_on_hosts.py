"""A checkpoint whose parts lie on several hosts' disks."""

import json
import random
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from support.sync import Agent, whole_in
from support.teams import on_ranks
from trainshed.checkpoints.recipes import Recipe
from trainshed.checkpoints.retention import MOST_KEPT
from trainshed.checkpoints.store import Checkpoints
from trainshed.checkpoints.team import Team
from trainshed.contract.errors import JobError

PER_HOST = 2


class Rank(NamedTuple):
    number: int
    store: Checkpoints
    resumed: object
    warnings: list

    def save(self, step):
        def write(folder):
            (folder / "shards").mkdir(exist_ok=True)
            (folder / "shards" / str(self.number)).write_text(f"{self.number} after {step}")

        return self.store.save(step, write)

    @property
    def start(self):
        return self.resumed and self.resumed.checkpoint.step


def job(disks, work):
    def rank_main(number, gather):
        team, warnings = Team(number, number % PER_HOST), []
        team.gather = gather
        store = Checkpoints(disks[number // PER_HOST], Recipe({}), "refuse", warnings.append, team)
        return work(Rank(number, store, store.resume(), warnings))

    return on_ranks(PER_HOST * len(disks), rank_main)


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def disks(tmp_path):
    return [tmp_path / "a", tmp_path / "b"]


def test_each_host_keeps_its_own_files_and_the_manifest_lists_them_all(disks):
    job(disks, lambda rank: rank.save(10))
    first, second = (disk / "000001-step-10" for disk in disks)
    assert files(first) == ["manifest.json", "shards/0", "shards/1"]
    assert files(second) == ["shards/2", "shards/3"]
    listed = json.loads((first / "manifest.json").read_text())["files"]
    assert list(listed) == [f"shards/{rank}" for rank in range(4)]


def test_a_name_that_several_hosts_write_is_stored_by_one(disks):
    job(disks, lambda rank: rank.store.save(1, lambda folder: (folder / "state").touch()))
    assert files(disks[0]) == ["000001-step-1/manifest.json", "000001-step-1/state"]
    assert files(disks[1]) == []


@pytest.mark.parametrize("hosts", ["ab", "ba", "abc", "cab", "s", "sss", "cs"])
def test_any_hosts_that_have_all_files_between_them_resume(tmp_path, disks, hosts):
    """a and b wrote it, c is empty, and s has what the agent would restore."""
    job(disks, lambda rank: [rank.save(10), rank.save(20)])
    for disk in disks:
        shutil.copytree(disk, tmp_path / "s", dirs_exist_ok=True)
    before = {host: files(tmp_path / host) for host in hosts}

    def read_a_shard(rank):
        name, scratch = f"shards/{3 - rank.number % 4}", f"scratch-{rank.number // PER_HOST}"
        folder = rank.resumed.checkpoint.fetch([name], tmp_path / scratch)
        return (folder / name).read_text(), rank.resumed.checkpoint.read("shards/3"), rank.warnings

    assert job([tmp_path / host for host in hosts], read_a_shard) == [
        (f"{3 - rank % 4} after 20", b"3 after 20", []) for rank in range(PER_HOST * len(hosts))
    ]
    assert {host: files(tmp_path / host) for host in hosts} == before


def test_only_what_a_host_lacks_is_copied(tmp_path, disks):
    job(disks, lambda rank: rank.save(10))

    def fetch(rank):
        names = [f"shards/{rank.number}", "shards/0"]
        return rank.resumed.checkpoint.fetch(names, tmp_path / "scratch")

    assert job(disks, fetch) == [disks[0] / "000001-step-10"] * 2 + [tmp_path / "scratch"] * 2
    links = {path.name: path.is_symlink() for path in tmp_path.glob("scratch/shards/*")}
    assert links == {"0": False, "2": True, "3": True}


def test_a_damaged_copy_gives_way_to_another_hosts(tmp_path, disks):
    job(disks, lambda rank: rank.save(10))
    shutil.copytree(disks[1], disks[0], dirs_exist_ok=True)
    (disks[0] / "000001-step-10/shards/2").write_text("cut")
    assert set(job(disks, lambda rank: rank.resumed.checkpoint.read("shards/2"))) == {b"2 after 10"}


def test_hosts_may_share_a_disk(tmp_path):
    job([tmp_path] * 3, lambda rank: [rank.save(step) for step in (10, 20)])
    assert whole_in(tmp_path) == [10, 20]
    assert len(files(tmp_path)) == 2 * 7


def test_one_hosts_missing_file_takes_all_back_to_the_checkpoint_before(disks):
    job(disks, lambda rank: [rank.save(10), rank.save(20)])
    (disks[1] / "000002-step-20/shards/3").unlink()
    ranks = job(disks, lambda rank: rank)
    assert [rank.start for rank in ranks] == [10] * 4
    assert [len(rank.warnings) for rank in ranks] == [1, 0, 0, 0]
    assert "shards/3 is missing" in ranks[0].warnings[0]


def test_a_job_that_lost_a_hosts_files_fails_rather_than_begin_again(disks):
    job(disks, lambda rank: [rank.save(10), rank.save(20)])
    with pytest.raises(JobError, match=r"none can be used.*shards/2 is missing"):
        job(disks[:1], lambda rank: rank)


def test_one_ranks_full_disk_fails_the_save_on_all_and_loses_nothing(disks):
    def work(rank):
        def write(folder):
            (Path("/dev/full") if rank.number == 3 else folder / str(rank.number)).write_text("x")

        rank.save(10)
        return rank.store.save(20, write), rank.save(30).name, rank.warnings

    results = job(disks, work)
    assert [result[:2] for result in results] == [(None, "000002-step-30")] * 4
    assert "No space left on device, at rank 3. That leaves 000001-step-10" in results[0][2][0]


@pytest.mark.parametrize("seed", range(3))
def test_the_bucket_keeps_a_whole_checkpoint_though_one_hosts_agent_lags(tmp_path, disks, seed):
    dice, bucket = random.Random(seed), tmp_path / "bucket"
    agents = [Agent(disk, bucket) for disk in disks]

    def work(rank):
        for step in range(1, 25):
            rank.save(step)
            if rank.number == 0:
                agents[0].send(*agents[0].waiting())
                waiting = agents[1].waiting()
                agents[1].send(*(waiting if step == 1 else dice.sample(waiting, 1)))
                assert whole_in(bucket)
                assert all(len(list(disk.glob("*-step-*"))) <= MOST_KEPT for disk in disks)

    job(disks, work)
    assert whole_in(bucket)[-1] > 1
