"""The stand-in for SageMaker's checkpoint agent, one round at a time."""

import os

import pytest

from support.processes import wait_until
from trainshed.client.local.folder import clash_warning, files_in, merge
from trainshed.client.local.following import Syncing
from trainshed.client.local.processes import start_agent
from trainshed.client.local.sync_agent import Agent, Store, sync


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def content(folder):
    return {name: path.read_text() for name, path in files_in(folder).items()}


@pytest.fixture
def start(tmp_path):
    """Two hosts' folders and their agents, on a store that holds these files."""

    def start(files, upload_seconds=0):
        store, disks = Store(tmp_path / "store"), (tmp_path / "a", tmp_path / "b")
        store.folder.mkdir()
        write(store.folder, files)
        for disk in disks:
            store.restore(disk)
        return store.folder, *disks, [Agent(disk, store, lambda: upload_seconds) for disk in disks]

    return start


def test_every_host_gets_the_whole_store_and_sees_nothing_that_comes_later(start):
    store, a, b, agents = start({"1/a": "x", "1/b": "y", "1/a.sagemaker-uploaded": ""})
    write(a, {"2/a": "z"})
    sync(agents, everything=True)
    assert content(b) == {"1/a": "x", "1/b": "y"}
    assert content(store / "2") == {"a": "z"}


def test_markers_follow_an_upload_and_stay_out_of_the_store(start):
    store, a, _, agents = start({}, upload_seconds=3600)
    write(a, {"deep/er/w": "1"})
    sync(agents)
    assert sorted(os.listdir(a / "deep/er")) == ["w", "w.sagemaker-uploading"]
    assert content(store) == {}
    sync(agents, everything=True)
    assert sorted(os.listdir(a / "deep/er")) == ["w", "w.sagemaker-uploaded"]
    write(a, {"deep/er/w": "22"})
    sync(agents)
    assert len(os.listdir(a / "deep/er")) == 3
    assert content(store) == {"deep/er/w": "1"}


def test_what_is_named_to_be_ignored_goes_up_only_once_it_is_renamed(start):
    store, a, _, agents = start({})
    write(a, {"w.sagemaker-ignore": "1", ".sagemaker-ignore/x": "2"})
    os.mkfifo(a / "pipe")
    sync(agents, everything=True)
    assert content(store) == {}
    assert len(content(a)) == 2
    (a / ".sagemaker-ignore").rename(a / "done")
    sync(agents)
    assert content(store) == {"done/x": "2"}


def test_a_deletion_overtakes_an_upload_and_the_other_host_does_not_undo_it(start):
    store, a, b, agents = start({"1/w": "old"}, upload_seconds=3600)
    write(a, {"2/w": "new"})
    (a / "1/w").unlink()
    sync(agents)
    assert os.listdir(store) == []
    sync(agents, everything=True)
    assert content(store) == {"2/w": "new"}
    assert content(b) == {"1/w": "old"}


def test_a_rewrite_that_keeps_the_size_and_the_time_is_not_lost(start):
    store, a, _, agents = start({})
    for text in "12":
        write(a, {"step": text})
        os.utime(a / "step", ns=(5, 5))
        sync(agents)
    assert content(store) == {"step": "2"}


def test_a_name_may_change_its_kind_and_no_link_is_followed(start, tmp_path):
    store, a, b, agents = start({"x": "file", "y/w": "in a folder"})
    write(tmp_path / "outside", {"w": "mine"})
    (a / "x").unlink()
    write(a, {"x/w": "1"})
    (a / "y").rename(a / "z")
    (a / "y").symlink_to(tmp_path / "outside")
    sync(agents, everything=True)
    (b / "y/w").unlink()
    write(b, {"y/v": "2"})
    sync(agents)
    assert content(store) == {"x/w": "1", "y/v": "2", "z/w": "in a folder"}
    assert content(tmp_path / "outside") == {"w": "mine"}


def test_an_agent_that_ends_before_it_is_told_to_is_a_problem(tmp_path):
    agent = start_agent([tmp_path / "store", tmp_path / "disk"], None)
    syncing = Syncing(agent)
    agent.close_input()
    wait_until(lambda: syncing.problem, "the agent's end")
    assert "ended early, with exit code 0" in syncing.problem


def test_only_different_content_under_one_name_is_a_clash(tmp_path):
    write(tmp_path / "a", {"same": "1", "other": "1", "kind": "1", "own": "1", "link": "1"})
    write(tmp_path / "b", {"same": "1", "other": "2", "kind/x": "1"})
    write(tmp_path / "c", {"other": "3"})
    (tmp_path / "c/link").symlink_to("same")
    merged = merge(files_in(tmp_path / host) for host in "abc")
    assert merged.clashes == ["kind", "link", "other"]
    assert merged.files["other"] == tmp_path / "a/other"
    assert set(merged.files) == {"same", "other", "kind/x", "own", "link"}


def test_many_clashes_make_one_short_line():
    warning = clash_warning([f"model/{number}\n" for number in range(1200)])
    assert "1,200 names" in warning
    assert warning.endswith(r"'model/2\n' and 1,197 more.")
