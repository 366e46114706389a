"""`submit` against moto, and with botocore's stubber where moto has no answer."""

import io
import json
import tarfile
import time
from pathlib import Path

import pytest

import trainshed
from support.client import price_list
from support.containers import IMAGE
from trainshed import JobError
from trainshed.client.cloud.streams import GROUP
from trainshed.client.cloud.submit import submit_job
from trainshed.client.jobfile.job_file import read_job_file

SCRIPT = """
    import os, pathlib, sys
    from helper import shout
    env = os.environ
    text = "".join(p.read_text() for p in sorted(pathlib.Path(env["SM_CHANNEL_WORDS"]).glob("*/*")))
    text += pathlib.Path(env["SM_CHANNEL_END"], "mark").read_text()
    print("metrics: step=1 loss=0.25")
    print(env["SM_CURRENT_HOST"], "got", *sys.argv[1:])
    pathlib.Path(env["SM_MODEL_DIR"], env["SM_CURRENT_HOST"]).write_text(shout(text))
"""


@pytest.fixture
def job(account, write):
    write({"src/main.py": "print('ran')", "data/a": "1", "data/deep/b": "22"})
    options = {"instance_type": "ml.m5.large", "output": f"s3://{account.bucket}/"}
    return {"script": "main.py", "source": "src", "channels": {"a": "data"}, "sagemaker": options}


def play_sagemaker(moto, run, name, output):
    """What the platform does with a job that has ended."""
    logs, packed = moto.client("logs"), io.BytesIO()
    if not logs.describe_log_groups(logGroupNamePrefix=GROUP)["logGroups"]:
        logs.create_log_group(logGroupName=GROUP)
    for log in (run / "logs").iterdir():
        stream = {"logGroupName": GROUP, "logStreamName": f"{name}/{log.stem}-1790000000"}
        logs.create_log_stream(**stream)
        now, lines = int(time.time() * 1000), log.read_text().splitlines()
        logs.put_log_events(**stream, logEvents=[{"timestamp": now, "message": m} for m in lines])
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.add(run / "output", ".")
    model = (run / "model.tar.gz").read_bytes()
    for file, content in {"model.tar.gz": model, "output.tar.gz": packed.getvalue()}.items():
        moto.s3.put_object(Bucket=output, Key=f"{name}/output/{file}", Body=content)


@pytest.mark.container
def test_a_submitted_job_runs_from_s3_and_its_logs_and_model_come_back(
    moto, account, write, command, tmp_path
):
    remote = moto.bucket({"end/mark": b"!"})
    job = f"""
        script: main.py
        source: src
        hosts: 2
        hyperparameters: {{lang: no, lr: 1e-4, version: 1.10}}
        channels: {{words: words, end: s3://{remote}/end}}
        sagemaker: {{instance_type: ml.m5.large, output: s3://{account.bucket}}}
    """
    write({"laptop/job.yaml": job, "laptop/words/x/1": "he", "laptop/words/y/2": "llo"})
    write({"laptop/src/main.py": SCRIPT, "laptop/src/helper.py": "shout = str.upper"})
    submitted = command("submit", "laptop/job.yaml", "--detach")
    assert submitted.stderr.startswith("trainshed: Source: 2 files, ")
    name = submitted.stdout.strip()
    Path("laptop").rename("lost")

    Path("stored.json").write_text(command("status", name, "--json").stdout)
    options = ("--download", "--engine=docker", "--output=run", f"--set=image={IMAGE}")
    assert command("run", "stored.json", *options).returncode == 0
    play_sagemaker(moto, tmp_path / "run", name, account.bucket)

    logs = command("logs", name, "--follow")
    assert logs.returncode == 0
    for host in ("algo-1", "algo-2"):
        assert f"{host} | {host} got --lang no --lr 1e-4 --version 1.10\n" in logs.stdout
    model = trainshed.attach(name).extract_model("model")
    assert {p.name: p.read_text() for p in model.iterdir()} == dict.fromkeys(
        ("algo-1", "algo-2"), "HELLO!"
    )
    page = trainshed.attach(name).report("page.html").read_text()
    assert all(text in page for text in ("<b>0.25</b>", "2 x ml.m5.large", "Connected to algo-1"))


@pytest.mark.parametrize("isolated", [False, True])
def test_train_finds_the_code_where_the_request_says(moto, job, hosts, tree, isolated):
    stored = trainshed.submit(job, {"sagemaker.network_isolation": isolated}).describe()
    sent, channels = stored["HyperParameters"], {}
    if isolated:
        uri = stored["InputDataConfig"][-1]["DataSource"]["S3DataSource"]["S3Uri"]
        (channel := Path("channel").absolute()).mkdir()
        moto.s3.download_file(*uri[5:].split("/", 1), str(channel / "sourcedir.tar.gz"))
        channels = {stored["InputDataConfig"][-1]["ChannelName"]: channel}
        sent = {key: text.replace("/opt/ml", str(tree.root)) for key, text in sent.items()}
    endpoint = "http://127.0.0.1:9" if isolated else moto.url
    assert hosts.run(tree.write(sent, channels=channels), AWS_ENDPOINT_URL=endpoint) == [0]
    assert "\nran\n" in hosts.last[0].log


def test_sagemaker_gets_the_time_limit_that_max_cost_buys(job, account, stubs, capsys):
    job["sagemaker"] |= {"max_cost": 4, "spot": True}
    stubs("pricing").add_response("get_products", price_list("ml.m5.large", Train=2))
    limits = submit_job(read_job_file(job), stubs.aws).describe()["StoppingCondition"]
    assert limits == {"MaxRuntimeInSeconds": 7080, "MaxWaitTimeInSeconds": 14160}
    assert "Cost: $2.00 an hour, and at most $4.00" in capsys.readouterr().err


def test_json_gives_the_job_and_calls_an_unknown_price_null(job, command):
    Path("job.yaml").write_text(json.dumps(job))
    result = command("submit", "job.yaml", "--json")
    facts = json.loads(result.stdout)
    assert trainshed.attach(facts.pop("name"), facts.pop("region")).status().state == "Completed"
    assert facts == {"hourly_cost": None, "most_cost": None, "max_run": 86_400}
    assert "Cost: unknown. " in result.stderr


def test_data_is_uploaded_once_and_never_changed_under_a_job(moto, account, job, write, capsys):
    def submit():
        source = trainshed.submit(job).describe()["InputDataConfig"][0]["DataSource"]
        return source["S3DataSource"]["S3Uri"].removeprefix(f"s3://{account.bucket}/")

    first = submit()
    moto.s3.delete_object(Bucket=account.bucket, Key=first + "a")  # As after Ctrl-C.
    capsys.readouterr()
    assert submit() == first
    assert "Uploading 1 file, 1 byte to" in capsys.readouterr().err
    write({"data/a": "3"})
    second, stored = submit(), moto.contents(account.bucket)
    assert [stored[key] for key in (first + "a", second + "a", second + "deep/b")] == [
        b"1",
        b"3",
        b"22",
    ]


def test_a_runs_model_is_the_next_jobs_channel(moto, account, job, write):
    script = """
        import os, pathlib
        names = " ".join(sorted(os.listdir(os.environ["SM_CHANNEL_A"])))
        pathlib.Path(os.environ["SM_MODEL_DIR"], "saw").write_text(names)
    """
    write({"src/main.py": script})
    model = trainshed.run(job, output="first", engine="processes").status().model
    job["channels"] = {"a": model}
    second = trainshed.run(job, output="second", engine="processes")
    assert (second.extract_model("seen") / "saw").read_text() == "model.tar.gz"
    with pytest.raises(JobError, match=r"would replace .*first/model\.tar\.gz"):
        trainshed.run(job, output="first", engine="processes")

    source = trainshed.submit(job).describe()["InputDataConfig"][0]["DataSource"]
    prefix = source["S3DataSource"]["S3Uri"].removeprefix(f"s3://{account.bucket}/")
    sent = {k: v for k, v in moto.contents(account.bucket).items() if k.startswith(prefix)}
    assert sent == {f"{prefix}model.tar.gz": Path(model).read_bytes()}


def test_a_built_in_models_metrics_get_the_room_that_the_jobs_own_leave(job):
    own = {f"own_{number}": "x=(.*)" for number in range(39)}
    job = {"model": "albert", "channels": {"training": "data"}, "sagemaker": job["sagemaker"]}
    request = trainshed.request(job, {"sagemaker.metrics": own})
    definitions = request["AlgorithmSpecification"]["MetricDefinitions"]
    assert [each["Name"] for each in definitions] == [*own, "loss"]


def test_a_lone_file_of_credentials_is_no_channel(job, write):
    write({".env": "A=1"})
    with pytest.raises(JobError, match="looks like credentials"):
        trainshed.request(job | {"channels": {"a": ".env"}})


def test_uploads_take_the_jobs_key_and_go_to_a_default_bucket(moto, job):
    own = {"sagemaker.output": None, "sagemaker.kms_key": "alias/mine"}
    key = f"{trainshed.submit(job, own).name}/source/sourcedir.tar.gz"
    stored = moto.s3.head_object(Bucket="sagemaker-us-east-1-123456789012", Key=key)
    assert stored["SSEKMSKeyId"] == "alias/mine"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("image", "{repository}:v2", "the image .*:v2 does not exist. Push it"),
        ("image", "absent", "the image .*/absent does not exist"),
        ("channels.b", "s3://{bucket}/nothing/", "s3://.*/nothing/ does not exist"),
        ("channels.b", "s3://absent/a", "s3://absent/a does not exist"),
        ("sagemaker.checkpoints", "s3://absent/a", "the bucket absent does not exist"),
        ("sagemaker.role", "Absent", "your account has no role Absent"),
    ],
)
def test_what_is_missing_is_refused_before_any_upload(moto, account, job, key, value, message):
    with pytest.raises(JobError, match=rf"^overrides\['{key}'\]: {message}"):
        trainshed.submit(job, {key: value.format(**vars(account))})
    assert moto.contents(account.bucket) == {}


def test_a_folder_whose_prefix_catches_a_neighbour_is_refused(moto, job):
    bucket = moto.bucket({"run-1/a": b"", "run-10/a": b""})
    with pytest.raises(JobError, match=r"/run-1 also matches run-10/, .* End it with /"):
        trainshed.submit(job, {"channels.b": f"s3://{bucket}/run-1"})
    for prefix in ("run-1/", "run-"):
        assert trainshed.submit(job, {"channels.b": f"s3://{bucket}/{prefix}"}).name


def glue_on(instance_type, hyperparameters=None, **options):
    options |= {"instance_type": instance_type, "output": "s3://abc/"}
    job = {
        "model": "glue",
        "image": "own",
        "hyperparameters": hyperparameters,
        "sagemaker": options,
    }
    return read_job_file(job)


def answer_manifest(stubs, manifest):
    stubs("ecr").add_response(
        "batch_get_image", {"images": [{"imageManifest": json.dumps(manifest)}]}
    )


def index_of(*architectures):
    images = [{"digest": "sha256:1", "platform": {"architecture": each}} for each in architectures]
    return {"manifests": images}


@pytest.mark.parametrize(
    ("instance_type", "message"),
    [
        ("ml.p3.2xlarge", "V100 GPUs, for which a CUDA 13 image"),
        ("ml.trn1.2xlarge", "cannot use the chips of ml.trn1.2xlarge"),
        ("ml.p6e-gb200.36xlarge", "runs arm64 images, and this one is for amd64"),
    ],
)
def test_an_images_configuration_tells_its_build(stubs, scripted, instance_type, message):
    if "arm64" not in message:
        answer_manifest(stubs, index_of("amd64", "unknown"))
    answer_manifest(stubs, {"config": {"digest": "sha256:2"}})
    stubs("ecr").add_response("get_download_url_for_layer", {"downloadUrl": f"{scripted.url}/c"})
    build = {"architecture": "amd64", "config": {"Labels": {"trainshed.cuda": "13"}}}
    scripted.answers["/c"] = 200, build
    with pytest.raises(JobError, match=message):
        submit_job(glue_on(instance_type), stubs.aws)


def test_an_index_without_the_instances_architecture_is_refused(stubs):
    answer_manifest(stubs, index_of("arm64", "unknown"))
    with pytest.raises(JobError, match=r"runs amd64 images, and this one is for arm64\."):
        submit_job(glue_on("ml.m5.large"), stubs.aws)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"hyperparameters": {"mp_parameters": {"partitions": 2}}}, "divide the job's 1 processes"),
        ({"volume_kms_key": "alias/a"}, "has disks of its own"),
    ],
)
def test_ec2_tells_what_an_instance_has_and_a_denied_look_only_warns(stubs, capsys, given, message):
    stubs("ecr").add_client_error("batch_get_image", "AccessDeniedException")
    stubs("s3").add_client_error("list_objects_v2", "AccessDenied", http_status_code=403)
    facts = {"GpuInfo": {"Gpus": [{"Count": 1}]}, "InstanceStorageSupported": True}
    asked = {"InstanceTypes": ["g5.xlarge"]}
    stubs("ec2").add_response("describe_instance_types", {"InstanceTypes": [facts]}, asked)
    with pytest.raises(JobError, match=message):
        submit_job(glue_on("ml.g5.xlarge", **given), stubs.aws)
    assert "the bucket abc is not checked, since you lack s3:ListBucket" in capsys.readouterr().err


@pytest.mark.parametrize(("code", "status"), [("ResourceInUse", 400), ("InternalFailure", 500)])
def test_a_job_that_may_exist_despite_an_error_is_named(stubs, capsys, code, status):
    stubs("sagemaker").add_client_error("create_training_job", code, http_status_code=status)
    with pytest.raises(JobError):
        submit_job(glue_on("ml.m5.large"), stubs.aws, lookups=False)
    assert "may have been created. To see: trainshed status job-" in capsys.readouterr().err


_DENIED = "User: arn:aws:iam::123456789012:user/me is not authorized to perform: iam:PassRole"
_QUOTA = "The account-level service limit 'ml.m5.large for training job usage' is 0 Instances."


@pytest.mark.parametrize(
    ("code", "said", "remedy"),
    [
        (None, "Unable to locate credentials", "Run `aws configure`"),
        ("ExpiredTokenException", "The token is\nexpired", "`aws sso login`"),
        ("AccessDeniedException", _DENIED, "Ask for the IAM permission iam:PassRole"),
        ("ResourceLimitExceeded", _QUOTA, "Raise it under Service Quotas"),
    ],
)
def test_a_refusal_is_one_line_with_its_remedy(
    scripted, write, command, monkeypatch, code, said, remedy
):
    for name in () if code else ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    scripted.answers["GetProducts"] = 200, price_list("ml.m5.large", Train=1)
    scripted.answers["CreateTrainingJob"] = 400, {"__type": code, "message": said}
    write({"job.yaml": "model: glue\nsagemaker: {instance_type: ml.m5.large, output: s3://abc}"})
    result = command("submit", "job.yaml", *["--no-lookups"] * bool(code))
    (line,) = [each for each in result.stderr.splitlines() if "Cost: $1.00" not in each]
    assert result.returncode == 255
    assert " ".join(said.split()) in line
    assert remedy in line


def test_a_dry_run_needs_no_credentials_and_masks_secrets(write, command, scripted, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    job = f"source: {{git: '{scripted.url}/code.git'}}\nenvironment: {{HF_TOKEN: hf_abcdef}}\n"
    job += "script: main.py\nsagemaker: {instance_type: ml.m5.large, role: Trainer}"
    write({"job.yaml": job})
    result = command("submit", "job.yaml", "--dry-run", "--set", "hyperparameters.lr=1e-4")
    request = json.loads(result.stdout)
    assert request["HyperParameters"]["lr"] == "1e-4"
    assert request["Environment"] == {"HF_TOKEN": "******"}
    assert "000000000000 stands in for its account" in result.stderr
    assert scripted.calls == []


@pytest.mark.parametrize("words", [["plan"], ["submit"], ["submit", "--dry-run"]])
def test_a_mistyped_option_is_refused_with_its_line_before_aws_is_asked(
    write, command, scripted, words
):
    job = """
        model: fairseq
        channels: {training: s3://abc/data/}
        sagemaker: {instance_type: ml.m5.large}
        hyperparameters:
          arch: transformer
          warmup_updats: 10
    """
    write({"job.yaml": job})
    result = command(*words, "job.yaml")
    assert result.returncode == 255
    assert result.stderr.startswith("trainshed: job.yaml, line 6: Hyperparameter 'warmup_updats'")
    assert scripted.calls == []
