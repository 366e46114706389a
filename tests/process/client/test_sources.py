"""Which files of a source travel, from a folder and from git."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import trainshed
from trainshed import JobError
from trainshed.client.jobfile.job_file import read_job_file
from trainshed.client.source.code import gathered_code
from trainshed.client.source.files import channel_files


def gathered(**job):
    with gathered_code(read_job_file({"script": "main.py", **job})) as (_, files):
        return {name: path.read_text() for name, path in files.items()}


def git(*arguments):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", "-C", "repo", *author, *arguments], text=True).strip()


def test_ignore_files_are_honoured_and_cannot_bring_secrets_back(write):
    kept = ["main.py", "keep.log", "lib/a.py", "lib/b.tmp", "wanted.bin"]
    left = ["a.log", "a.tmp", "out/x", "lib/own.py", "big.bin", "data/x", "venv/pyvenv.cfg"]
    left += [".env", "lib/.env.local", "lib/.git", "lib/__pycache__/a.pyc", "mine.txt"]
    rules = {
        "repo/.git/info/exclude": "mine.txt",
        "repo/.gitignore": "*.log\n*.bin",
        "repo/src/.gitignore": "\ufeff*.tmp\r\nout/\r\n!keep.log\r\n",
        "repo/src/lib/.gitignore": "/own.py\n!b.tmp",
        "repo/src/.trainshedignore": "!wanted.bin\n!.env\n.*ignore",
    }
    write({f"repo/src/{name}": "" for name in kept + left} | rules)
    Path("repo/src/settings").symlink_to(".env")
    assert sorted(gathered(source="repo/src", channels={"a": "repo/src/data"})) == sorted(kept)


def test_credentials_stay_behind_and_are_named(write, capsys):
    key = "-----BEGIN PRIVATE KEY-----\nTm90IGEga2V5LCBvbmx5IGl0cyBzaGFwZQ==\n"
    left = dict.fromkeys([".aws/config", "a/.netrc", ".ssh/mine", "prod.env", "kaggle.json"], "")
    left |= {"deploy": key, "account.json": json.dumps({"private_key": key})}
    left |= {"keys.ini": "[default]\r\naws_secret_access_key = " + "a" * 40 + "\r\n"}
    kept = {"main.py": repr(key), "ca.pem": "-----BEGIN CERTIFICATE-----", "tls/test.pem": key}
    kept |= {".trainshedignore": "!*.json\r\n!/tls/test.pem\r\n", "answers.key": ""}
    write({f"src/{name}": text for name, text in (left | kept).items()} | {".aws/mine": ""})
    Path("src/linked").symlink_to("../.aws/mine")
    assert sorted(gathered(source="src")) == sorted(kept)
    assert f"left out: {', '.join(sorted([*left, 'linked']))}. " in capsys.readouterr().err
    in_channel = set(channel_files(Path("src")))
    assert "prod.env" in in_channel
    assert not in_channel & {"linked", ".aws/config", "a/.netrc", ".ssh/mine"}


@pytest.mark.parametrize("place", ["default", "configured", "worktree"])
def test_what_git_ignores_everywhere_stays_behind(write, monkeypatch, tmp_path, place):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    write({"repo/main.py": ""})
    git("init")
    git("add", ".")
    git("commit", "--message", "First")
    source = "repo"
    if place == "default":
        write({"config/git/ignore": "*.local"})
    elif place == "configured":
        write({"ignored": "*.local"})
        git("config", "core.excludesFile", str(tmp_path / "ignored"))
    else:
        write({"repo/.git/info/exclude": "*.local"})
        git("worktree", "add", "../" + (source := "other"))
    write({f"{source}/{name}": "!b.local" for name in ("a.local", "b.local", ".gitignore")})
    assert sorted(gathered(source=source)) == [".gitignore", "b.local", "main.py"]


def test_a_repository_that_ignores_the_whole_source_has_no_say(write):
    write({".git/HEAD": "", ".gitignore": "*", "src/main.py": "1"})
    assert gathered(source="src") == {"main.py": "1"}


def test_links_are_followed_unless_they_loop_or_dangle(write):
    write({"src/main.py": "", "common/a.py": "shared"})
    Path("src/lib").symlink_to("../common")
    assert gathered(source="src")["lib/a.py"] == "shared"
    for target, message in (("..", "a folder that contains it"), ("gone", "does not exist")):
        Path("src/link").symlink_to(target)
        with pytest.raises(JobError, match=message):
            gathered(source="src")
        Path("src/link").unlink()


def test_an_earlier_runs_copy_is_no_second_entry_point(write):
    write({"src/main.py": "mine", "old/run.json": "{}", "old/hosts/algo-1/code/src/main.py": ""})
    assert gathered() == {"src/main.py": "mine"}


def test_an_ignored_script_is_refused(write):
    write({"main.py": "", ".gitignore": "*.py"})
    with pytest.raises(JobError, match=r"main\.py would be left out"):
        gathered()


def test_a_huge_source_is_refused_by_its_largest_file(write):
    write({"main.py": ""})
    with Path("weights.pt").open("wb") as sparse:
        sparse.truncate(3 * 10**9)
    with pytest.raises(JobError, match=r"2 files, 3\.0 GB; the largest is weights\.pt"):
        trainshed.request({"script": "main.py", "sagemaker": {"instance_type": "ml.m5.large"}})


def test_a_git_source_is_what_the_ref_holds(write):
    write({"repo/main.py": "first", "repo/.env": "", "repo/.gitignore": "*.py"})
    git("init")
    git("add", "--force", ".")
    git("commit", "--message", "First")
    git("tag", "--annotate", "1.10", "--message", "Release")
    first = git("rev-parse", "HEAD")
    write({"repo/main.py": "second"})
    git("commit", "--all", "--message", "Second")
    write({"repo/main.py": "not committed"})
    for ref in ("1.10", first, first[:8]):
        files = gathered(source={"git": "repo", "ref": ref})
        assert files == {".gitignore": "*.py", "main.py": "first"}
    assert gathered(source={"git": "repo"})["main.py"] == "second"
    for ref in ("nowhere", "--upload-pack=touch ran"):
        with pytest.raises(JobError, match=f"{ref} of .*repo cannot be fetched"):
            gathered(source={"git": "repo", "ref": ref})


def test_a_failed_fetch_does_not_show_the_urls_password(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(JobError, match="cannot be fetched") as refusal:
        gathered(source={"git": "http://me:a@hunter22@127.0.0.1:9/code.git"})
    assert "hunter22" not in str(refusal.value)
