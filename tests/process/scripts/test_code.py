"""Getting a script's code, and starting it."""

import json
import os
import tarfile

import pytest

from support.packages import archive
from support.processes import wait_until

MAIN = b"import helper, sys; print('ran with', helper.WORD, sys.argv[1:])"
FILES = {"main.py": MAIN, "helper.py": b"WORD = 'help'"}
RAN = "ran with help ['-x', 'a b']"


def job(source, program="main.py"):
    return {"sagemaker_program": program, "sagemaker_submit_directory": source, "x": "a b"}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("form", ["archive", "prefix"])
def test_code_comes_from_s3(hosts, moto, tmp_path, form):
    packed = archive(tmp_path / "code.tgz", *FILES.items()).read_bytes()
    bucket = moto.bucket(
        {"archive/sourcedir.tar.gz": packed} | {f"prefix/{n}": c for n, c in FILES.items()}
    )
    key = "archive/sourcedir.tar.gz" if form == "archive" else "prefix"
    trees = hosts.trees(2, job(json.dumps(f"s3://{bucket}/{key}")))
    assert hosts.run(*trees, S3_ENDPOINT_URL=moto.url) == [0, 0]
    assert all(RAN in host.log for host in hosts.last)


@pytest.mark.parametrize(
    "source", ["channel/sourcedir.tar.gz", "channel", "folder", "file://folder"]
)
def test_code_comes_from_this_machine(hosts, tree, tmp_path, source):
    write_files(tmp_path / "folder", FILES)
    (tmp_path / "channel").mkdir()
    archive(tmp_path / "channel" / "sourcedir.tar.gz", *FILES.items())
    scheme, _, path = source.rpartition("//")
    assert hosts.run(tree.write(job(f"{scheme and 'file://'}{tmp_path / path}"))) == [0]
    assert RAN in hosts.last[0].log


@pytest.mark.parametrize(
    ("program", "content"),
    [
        ("run.sh", b'#!/bin/bash\nexec python main.py "$@"'),
        ("run.sh", b'python main.py "$@"'),
        ("start", b"#!/usr/bin/env python\n" + MAIN),
        ("deep/er/start.py", MAIN),
        ("my script.py", MAIN),
    ],
)
def test_every_kind_of_entry_point_gets_the_same_arguments(hosts, tree, program, content):
    write_files(tree.code, FILES | {program: content})
    assert hosts.run(tree.write({"sagemaker_program": program, "x": "a b"})) == [0]
    assert RAN in hosts.last[0].log


def test_the_images_own_program_beats_the_hyperparameter(hosts, tree):
    write_files(tree.write({"x": "a b"}, script="exit(1)").code, {"own.py": b"print('own')"})
    assert hosts.run(tree, SAGEMAKER_PROGRAM="own.py") == [0]
    assert "\nown\n" in hosts.last[0].log


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([("mian.py", b"")], "there is no main.py"),
        ([("../main.py", b"")], "'../main.py' leads outside"),
        ([("main.py", tarfile.SYMTYPE, "../../other")], "'main.py' leads outside"),
        (None, "sourcedir.tar.gz cannot be extracted"),
    ],
)
def test_one_hosts_bad_archive_is_the_reason_on_every_host(hosts, tmp_path, members, cause):
    good = archive(tmp_path / "good.tar.gz", *FILES.items())
    bad = archive(tmp_path / "sourcedir.tar.gz", *(members or [("main.py", os.urandom(9999))]))
    if members is None:
        bad.write_bytes(bad.read_bytes()[:5000])
    trees = [hosts.trees(2, job(good))[0], hosts.trees(2, job(good))[1]]
    trees[1].hyperparameters.write_text(json.dumps(job(str(bad))))
    assert hosts.run(*trees) == [255, 255]
    assert trees[0].reason == trees[1].reason
    assert cause in trees[0].headline


def test_a_failed_download_is_the_reason(hosts, tree, moto):
    uri = f"s3://{moto.bucket()}/sourcedir.tar.gz"
    assert hosts.run(tree.write(job(uri)), AWS_ENDPOINT_URL=moto.url) == [255]
    assert f"{uri} could not be downloaded" in tree.headline
    assert "404" in tree.headline


def test_an_archive_past_the_limit_is_refused_before_it_is_written(hosts, tree, tmp_path):
    header = tarfile.TarInfo("main.py")
    header.size = 65 * 2**30
    (tmp_path / "code.tar").write_bytes(header.tobuf(tarfile.GNU_FORMAT))
    assert hosts.run(tree.write(job(tmp_path / "code.tar"))) == [255]
    assert "past the limit of 64 GiB" in tree.headline


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"#!/bin/sh\r\necho\r\n", "Windows line endings"),
        (b"\xef\xbb\xbf#!/bin/sh\n", "byte order mark"),
        (b"#!/no/such/shell\n", "Check its #! line"),
    ],
)
def test_a_shell_script_that_cannot_start_says_why(hosts, tree, content, cause):
    write_files(tree.code, {"run.sh": content})
    assert hosts.run(tree.write({"sagemaker_program": "run.sh"})) == [255]
    assert cause in tree.headline


def test_a_pipe_channel_is_left_for_the_script(hosts, tree):
    tree.write(script="import os; print(open(os.environ['SM_CHANNEL_ROWS'] + '_0').read())")
    modes = {"rows": {"TrainingInputMode": "Pipe"}, "lazy": {"TrainingInputMode": "FastFile"}}
    tree.input_data_config.write_text(json.dumps(modes))
    os.mkfifo(tree.data / "rows_0")
    host = hosts.start(tree)
    host.wait_for("Starting main.py")
    (tree.data / "rows_0").write_text("through the pipe")
    assert host.wait() == 0
    assert "through the pipe" in host.log


def test_intermediate_output_reaches_s3_during_the_job_and_at_its_end(hosts, tree, moto):
    script = """
        import os, pathlib, time
        folder = pathlib.Path(os.environ["SM_OUTPUT_INTERMEDIATE_DIR"])
        (folder / "early").write_text("1")
        while not os.path.exists("go"):
            time.sleep(0.01)
        (folder / "deep").mkdir()
        (folder / "deep" / "last").write_text("2")
    """
    bucket = moto.bucket()
    tree.write({"sagemaker_s3_output": f"s3://{bucket}/out"}, script=script)
    host = hosts.start(tree, AWS_ENDPOINT_URL=moto.url, TRAINING_JOB_NAME="job")
    wait_until(lambda: moto.contents(bucket), "the first upload")
    (tree.code / "go").touch()
    assert host.wait() == 0
    prefix = "out/job/output/intermediate"
    assert moto.contents(bucket) == {f"{prefix}/early": b"1", f"{prefix}/deep/last": b"2"}


def test_intermediate_output_that_s3_refuses_is_kept_with_the_output(hosts, tree, moto):
    script = "import os; open(os.environ['SM_OUTPUT_INTERMEDIATE_DIR'] + '/a', 'w').write('1')"
    tree.write({"sagemaker_s3_output": "s3://no-such-bucket/out"}, script=script)
    assert hosts.run(tree, AWS_ENDPOINT_URL=moto.url) == [0]
    assert (tree.output_data / "intermediate" / "a").read_text() == "1"


def test_secrets_reach_the_script_but_no_log_reason_or_record(hosts, tree):
    script = """
        import os, sys
        open("seen", "w").write(sys.argv[2])
        print(sys.argv, os.environ["SM_HPS"], os.environ["HF_TOKEN"])
        raise ValueError(sys.argv)
    """
    sent = {"db_password": "open sesame", "eos_token": "</s>", "url": "https://me:hunter2@db/x"}
    assert hosts.run(tree.write(sent, script=script), HF_TOKEN="hf_abcdef") == [1]
    assert (tree.code / "seen").read_text() == "open sesame"
    for text in (hosts.last[0].log, tree.reason, tree.record("algo-1").read_text()):
        assert "</s>" in text
        assert "******" in text
        assert not [word for word in ("sesame", "hunter2", "hf_abcdef") if word in text]
