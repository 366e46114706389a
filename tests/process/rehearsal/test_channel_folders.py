"""A host may change its channels, and the user's folders stay as they are."""

import textwrap
from pathlib import Path

import pytest
from docker.types import DriverConfig

import trainshed
from support.containers import ENGINES, IMAGE
from trainshed.client.local import channels, lenders
from trainshed.client.local.folder import files_in
from trainshed.client.local.lenders import KeptCopies, covering_folders
from trainshed.client.source.files import channel_files

LARGE = "x" * 1000
PRELUDE = """
    import os, pathlib, sys
    data = pathlib.Path(os.environ["SM_CHANNEL_TRAINING"])
"""


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    """Runs a script in this process, where a file of 1,000 bytes is too large to copy."""
    monkeypatch.setattr(channels, "MOST_BYTES_COPIED", len(LARGE) - 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def rehearse(script, engine, hosts=1, is_plain=False, **channel):
        files = {"data/small": "1", "data/gone": "2", "data/large": LARGE, "data/.env": "A=1"}
        files |= {"elsewhere/rows": LARGE, "elsewhere/one": "3"}
        for name, text in files.items():
            Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
            Path("mine", name).write_text(text)
        if is_plain:
            Path("mine/data/.env").unlink()
        else:
            Path("mine/data/more").symlink_to("../elsewhere")
            Path("mine/data/link").symlink_to(tmp_path / "mine/elsewhere/one")
        Path("src").mkdir()
        Path("src/main.py").write_text(textwrap.dedent(PRELUDE + script))
        given = {"training": {"local": "mine/data", **channel}}
        job = {"script": "main.py", "source": "src", "hosts": hosts, "channels": given}
        before = state_of(Path("mine"))
        run = trainshed.run(job | {"image": IMAGE}, engine=engine, output="run")
        assert run.status().state == "Completed", run.status().reason
        assert state_of(Path("mine")) == before
        assert not [*run.path.glob("hosts/*/input/data"), *run.path.glob(".channel*")]
        return [line.text for line in run.logs()]

    return rehearse


def state_of(folder):
    return {name: path.lstat().st_ctime_ns for name, path in files_in(folder).items()}


@pytest.mark.parametrize("engine", ENGINES)
def test_each_host_may_change_its_own_view_of_what_submit_would_upload(rehearse, engine):
    script = """
    rank = os.environ["SM_CURRENT_HOST_RANK"]
    print(sorted(str(path.relative_to(data)) for path in data.rglob("*") if path.is_file()))
    assert (data / "more/rows").read_text() == "x" * 1000
    assert (data / "large").is_symlink(), "it was copied"
    (data / "more/rows.lock").touch(exist_ok=False)
    (data / "gone").unlink()
    for name in ("small", "link"):
        with open(data / name, "a") as file:
            file.write(rank)
    print("now", (data / "small").read_text(), (data / "link").read_text())
    try:
        with open(data / "large", "r+") as file:
            file.write(rank)
    except PermissionError:
        assert os.environ["SM_CURRENT_HOST"].startswith("127."), "a container has an overlay"
    """
    lines = rehearse(script, engine, hosts=2)
    assert lines.count(str(sorted(channel_files(Path("mine/data"))))) == 2
    assert "['gone', 'large', 'link', 'more/one', 'more/rows', 'small']" in lines
    assert {"now 10 30", "now 11 31"} <= set(lines)


@pytest.mark.parametrize("engine", ENGINES)
def test_fast_file_is_read_only(rehearse, engine):
    script = """
    assert (data / "more/rows").read_text() == "x" * 1000
    for path in (data, data / "more", data / "small", data / "large"):
        assert os.statvfs(path).f_flag & os.ST_RDONLY or not path.stat().st_mode & 0o222, path
    """
    rehearse(script, engine, mode="FastFile")


@pytest.mark.container
@pytest.mark.parametrize("mode", ["File", "FastFile"])
def test_a_large_folder_that_is_right_as_it_stands_is_mounted_whole(rehearse, mode):
    script = """
    assert sorted(os.listdir(data)) == ["gone", "large", "small"]
    assert not (data / "large").is_symlink()
    assert (data / "large").stat().st_mtime < data.parent.stat().st_mtime, "it was copied"
    if not os.statvfs(data).f_flag & os.ST_RDONLY:
        (data / "gone").unlink()
        with open(data / "large", "a") as file:
            file.write("more")
    print("size", (data / "large").stat().st_size)
    """
    lines = rehearse(script, "docker", hosts=2, is_plain=True, mode=mode)
    assert lines.count("size 1004" if mode == "File" else "size 1000") == 2


@pytest.mark.container
def test_an_engine_that_refuses_the_overlay_still_runs_the_job(rehearse, monkeypatch):
    """As in Docker Desktop, the engine does not find the folders that the overlay names."""
    monkeypatch.setattr(lenders, "DriverConfig", with_other_folders)
    script = """
    assert (data / "large").read_text() == "x" * 1000
    assert os.statvfs(data / "large").f_flag & os.ST_RDONLY
    (data / "large").unlink()
    (data / "large").write_text("replaced")
    """
    rehearse(script, "docker", is_plain=True)


def with_other_folders(name, options):
    return DriverConfig(name, options | {"o": options["o"].replace("=/", "=/absent/")})


def test_copy_channels_copies_what_would_be_linked(run, tmp_path):
    for number in range(channels.MOST_FILES_COPIED):
        (tmp_path / "my data" / str(number)).touch()
    script = PRELUDE + "    sys.exit((data / 'input').is_symlink())"
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert run(script, "--engine=processes", **cache).wait() == 1
    assert run(script, "--engine=processes", "--copy-channels", **cache).wait() == 0


def test_a_link_to_nothing_is_refused_before_anything_is_made(run, tmp_path):
    (tmp_path / "my data/more").symlink_to("absent")
    command = run("", "--engine=processes")
    assert command.wait() == 255
    assert "more is a link to" in command.log
    assert not (tmp_path / "run").exists()


def test_a_kept_copy_is_made_again_only_when_it_or_its_file_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (file := tmp_path / "rows").write_text("1")
    copy = KeptCopies().lend_files([file], True)[file]
    first = copy.stat().st_ino
    assert first != file.stat().st_ino
    assert KeptCopies().lend_files([file], True)[file].stat().st_ino == first
    copy.chmod(0o644)
    copy.write_text("a job's")
    assert KeptCopies().lend_files([file], True)[file].read_text() == "1"
    file.write_text("22")
    assert KeptCopies().lend_files([file], True)[file].read_text() == "22"


def test_links_to_many_places_need_few_mounts():
    classes = {Path(f"/data/images/{number}/large") for number in range(1000)}
    others = {Path("/home/me/set"), Path("/home/me/set/part")}
    assert covering_folders(classes | others) == [Path("/data/images"), Path("/home/me/set")]
