"""Local runs of requests, and of job files that use what only SageMaker has."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import trainshed
from support.samples import captured_request
from trainshed import JobError

ENGINES = ["processes", pytest.param("docker", marks=pytest.mark.container)]


@pytest.fixture
def request_file(write):
    write({"src/main.py": ""})
    job = {
        "script": "main.py",
        "source": "src",
        "hyperparameters": {"version": "1.10"},
        "channels": {"a": "s3://abc/a"},
        "sagemaker": {"instance_type": "ml.m5.large", "network_isolation": True},
    }
    Path("request.json").write_text(json.dumps(trainshed.request(job), indent="\t"), "utf-16")
    return "request.json"


def test_a_request_is_replayed_with_local_folders(request_file, write, command):
    script = """
        import os, sys
        print(os.environ["SM_CHANNELS"], os.listdir(os.environ["SM_CHANNEL_A"]), *sys.argv[1:])
        sys.exit(9)
    """
    write({"fix/main.py": script, "sample/row": ""})
    result = command(
        "run", request_file, "--channel=a=sample", "--source=fix", "--engine=processes"
    )
    assert result.returncode == 9
    assert """["a"] ['row'] --version 1.10\n""" in result.stdout


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({}, "code of main.py is not on this machine. Add --source FOLDER, or --download"),
        ({"source": "src"}, "channel a is not on this machine. Add --channel a=FOLDER, or --down"),
        ({"source": "src", "channels.a.local": "gone"}, "a: expected a folder or a file at"),
        ({"environment.HF_TOKEN": "******"}, "masked. Give it with --set environment.HF_TOKEN="),
    ],
)
def test_nothing_is_fetched_or_made_unasked(request_file, overrides, message):
    with pytest.raises(JobError, match=message):
        trainshed.run(request_file, overrides, engine="processes")
    assert not Path("trainshed-runs").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"TrainingJobName": "a"}, "lacks 'AlgorithmSpecification'"),
        ({"AlgorithmSpecification": [], "ResourceConfig": {}}, "is not shaped as"),
        ({"AlgorithmSpecification": {"ContainerEntrypoint": ["a"]}, "ResourceConfig": {}}, "own"),
    ],
)
def test_a_request_that_cannot_be_replayed_says_why(content, message):
    with pytest.raises(JobError, match=message):
        trainshed.run(content, engine="processes")


def test_a_broken_request_is_not_taken_for_a_job_file(write):
    write({"request.json": '{"TrainingJobName": "a",\n}'})
    with pytest.raises(JobError, match=r"request\.json is not valid JSON: .*line [12]"):
        trainshed.run("request.json")


def test_a_key_cannot_lead_a_download_out_of_its_folder(moto, account, write):
    write({"main.py": ""})
    job = {"script": "main.py", "channels": {"a": f"s3://{moto.bucket({'a/../../../x': b''})}/a/"}}
    with pytest.raises(JobError, match="leads outside its folder"):
        trainshed.run(job, download=True, engine="processes", output="run")
    assert not Path("x").exists()


def test_an_sdk_request_can_run_a_built_in_model_in_place_of_its_script(command):
    path = captured_request("glue-smp")
    printed = command("plan", path, "--set", "model=glue").stdout
    assert printed.startswith("test-hf-pt-qa-smmp: glue, multi-host, 16 processes on 2 hosts\n")


@pytest.mark.parametrize("engine", ENGINES)
def test_shards_pipes_and_groups_are_rehearsed(write, engine):
    script = """
        import json, os, pathlib
        data = pathlib.Path(os.environ["SM_INPUT_DIR"], "data")
        seen = {"group": os.environ["SM_CURRENT_INSTANCE_GROUP"]}
        if seen["group"] == "b":
            seen["shard"] = sorted(path.read_text() for path in (data / "shard").glob("*/*"))
        else:
            assert not (data / "shard").exists()
        with open(data / "pipe_0", "rb", buffering=0) as pipe:
            pipe.read(1)
        seen["pipe"] = (data / "pipe_1").read_bytes().decode("latin-1")
        print("seen", json.dumps(seen))
    """
    write({"src/main.py": script} | {f"rows/deep/{n}": n for n in "123"})
    Path("packed").mkdir()
    Path("packed/one.gz").write_bytes(gzip.compress(b"hello"))
    groups = {"a": {"instance_type": "x"}, "b": {"instance_type": "y", "hosts": 2}}
    piped = {"mode": "Pipe", "compression": "Gzip", "record_wrapper": "RecordIO"}
    job = {
        "script": "main.py",
        "source": "src",
        "channels": {
            "shard": {"s3": "s3://abc/all", "local": "rows", "sharded": True, "groups": ["b"]},
            "pipe": {"local": "packed", **piped},
        },
        "sagemaker": {"instance_groups": groups},
    }
    run = trainshed.run(job, engine=engine)
    assert run.status().state == "Completed"
    record = "\x0a\x23\xd7\xce\x05\0\0\0hello\0\0\0"
    assert [json.loads(text[5:]) for _, text in run.logs() if text.startswith("seen")] == [
        {"group": "a", "pipe": record},
        {"group": "b", "shard": ["1", "3"], "pipe": record},
        {"group": "b", "shard": ["2"], "pipe": record},
    ]


def test_the_api_works_from_threads_and_each_run_gets_its_own_folder(write):
    script = "import os, sys; open(os.environ['SM_MODEL_DIR'] + '/m', 'w').write(sys.argv[2])"
    write({"src/main.py": script})
    job = {"script": "main.py", "source": "src"}

    def model_of(rate):
        run = trainshed.run(job, {"hyperparameters.lr": rate}, engine="processes")
        return (run.extract_model(f"model-{rate}") / "m").read_text()

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(model_of, [0.5, "1e-4"])) == ["0.5", "1e-4"]


def test_a_pipe_that_ends_early_is_no_success(write):
    script = "import os; open(os.environ['SM_CHANNEL_A'] + '_0', 'rb').read()"
    write({"src/main.py": script, "data/rows.gz": "not compressed"})
    channel = {"local": "data", "mode": "Pipe", "compression": "Gzip"}
    job = {"script": "main.py", "source": "src", "channels": {"a": channel}}
    status = trainshed.run(job, engine="processes").status()
    assert status.state == "Failed"
    assert "rows.gz: Not a gzipped file" in status.reason
