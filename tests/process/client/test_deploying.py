"""deploy, undeploy and transform against moto, and predict and serve with a local process."""

import json
import secrets
import signal
import tarfile

import pytest
from click.testing import CliRunner

from support.processes import BIN, Logged, is_alive
from support.serving import Endpoint
from trainshed.client.cli.commands import commands
from trainshed.client.cloud.aws import Aws
from trainshed.client.cloud.lookups import image_labels
from trainshed.client.serving.inputs import read_input
from trainshed.client.serving.resources import Resources
from trainshed.contract.errors import JobError
from trainshed.contract.machine import free_port

ROLE = "arn:aws:iam::123456789012:role/Trainer"
NETWORK = {"SecurityGroupIds": ["sg-1"], "Subnets": ["subnet-1"]}
SERVES = {"com.amazonaws.sagemaker.capabilities.accept-bind-to-port": "true"}
HANDLER = """
    import os
    def model_fn(model_dir):
        return os.environ.get("GREETING")
    def predict_fn(data, model):
        return {"said": f"{model} {data['inputs']}", "pid": os.getpid()}
    def output_fn(prediction, accept):
        return prediction
"""


def invoke(*arguments):
    result = CliRunner().invoke(commands, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture
def sagemaker(moto):
    return moto.client("sagemaker")


@pytest.fixture
def job(account, sagemaker):
    name = f"job-{secrets.token_hex(4)}"
    image = f"123456789012.dkr.ecr.us-east-1.amazonaws.com/{account.repository}:v1"
    sagemaker.create_training_job(
        TrainingJobName=name,
        RoleArn=ROLE,
        HyperParameters={"max_seq_length": '"64"'},
        AlgorithmSpecification={"TrainingImage": image, "TrainingInputMode": "File"},
        OutputDataConfig={"S3OutputPath": f"s3://{account.bucket}/results"},
        ResourceConfig={"InstanceType": "ml.m5.large", "InstanceCount": 1, "VolumeSizeInGB": 1},
        StoppingCondition={"MaxRuntimeInSeconds": 60},
        VpcConfig=NETWORK,
    )
    return name


def names(sagemaker):
    return [
        each[f"{kind}Name"]
        for kind, listing in (
            ("Model", sagemaker.list_models()),
            ("EndpointConfig", sagemaker.list_endpoint_configs()),
            ("Endpoint", sagemaker.list_endpoints()),
        )
        for each in listing[f"{kind}s"]
    ]


def test_deploy_makes_an_endpoint_that_undeploy_removes(job, sagemaker):
    result = invoke("deploy", job, "--json", "-e", "HF_TASK=a=b")
    assert json.loads(result.stdout)["state"] == "InService"
    model, trained = (
        sagemaker.describe_model(ModelName=job),
        sagemaker.describe_training_job(TrainingJobName=job),
    )
    assert (model["ExecutionRoleArn"], model["VpcConfig"]) == (ROLE, NETWORK)
    assert model["PrimaryContainer"] == {
        "Image": trained["AlgorithmSpecification"]["TrainingImage"],
        "ModelDataUrl": trained["ModelArtifacts"]["S3ModelArtifacts"],
        "Environment": {"TRAINSHED_MAX_SEQ_LENGTH": "64", "HF_TASK": "a=b"},
    }
    with pytest.raises(JobError, match="already exists"):
        invoke("deploy", job)
    assert names(sagemaker).count(job) == 3
    deleted = json.loads(invoke("undeploy", job, "--json").stdout)["deleted"]
    assert deleted == ["endpoint", "endpoint configuration", "model"]
    with pytest.raises(JobError, match="There is no endpoint"):
        invoke("undeploy", job)


def test_a_dry_run_creates_nothing_hides_secrets_and_speaks_of_the_bill(job, sagemaker):
    result = invoke("deploy", job, "--dry-run", "--instances=2", "-e", "HF_API_TOKEN=abcd1234")
    container = json.loads(result.stdout)["CreateModel"]["PrimaryContainer"]
    assert container["Environment"]["HF_API_TOKEN"] == "******"
    assert f"billed for 2 x ml.m5.xlarge, used or not, until you run: trainshed undeploy {job}" in (
        result.stderr
    )
    assert job not in names(sagemaker)


def test_a_refused_deployment_leaves_nothing(job, sagemaker):
    with pytest.raises(JobError, match="CreateEndpointConfig"):
        invoke("deploy", job, "--instance-type=ml.g6.xlarge")  # moto does not know that type.
    assert job not in names(sagemaker)


def test_undeploy_leaves_what_another_tool_made(job, sagemaker):
    sagemaker.create_model(ModelName=job, ExecutionRoleArn=ROLE, PrimaryContainer={"Image": "a"})
    with pytest.raises(JobError, match="nothing is deleted"):
        invoke("undeploy", job)
    assert job in names(sagemaker)


@pytest.mark.parametrize(
    ("cuda", "instance_type", "endpoint_driver", "transform_driver"),
    [
        ("13", "ml.g5.xlarge", "al2023-ami-sagemaker-inference-gpu-4-1", "580"),
        ("12", "ml.p3.2xlarge", "al2-ami-sagemaker-inference-gpu-3-1", "535"),
        ("13", "ml.c5.xlarge", None, None),
    ],
)
def test_the_driver_suits_the_image(
    job, write, monkeypatch, cuda, instance_type, endpoint_driver, transform_driver
):
    labels = SERVES | {"trainshed.cuda": cuda}
    monkeypatch.setattr("trainshed.client.serving.requests.image_labels", lambda *_: labels)
    write({"a.jsonl": "1"})
    options = ("--dry-run", "--instance-type", instance_type)
    config = json.loads(invoke("deploy", job, *options).stdout)["CreateEndpointConfig"]
    assert config["ProductionVariants"][0].get("InferenceAmiVersion") == endpoint_driver
    batch = json.loads(invoke("transform", job, "a.jsonl", *options).stdout)["CreateTransformJob"]
    assert batch["TransformResources"].get("TransformAmiVersion") == (
        transform_driver and f"al2-ami-sagemaker-batch-gpu-{transform_driver}"
    )


@pytest.mark.parametrize(
    ("labels", "option", "words"),
    [
        ({}, "--instances=1", "was not built to serve"),
        (SERVES, "--instance-type=ml.g5.xlarge", "cannot use the GPUs"),
        (SERVES | {"trainshed.cuda": "13"}, "--instance-type=ml.p3.2xlarge", "V100"),
        (SERVES, "--instance-type=ml.c7g.large", "cannot use ml.c7g.large"),
        (SERVES, "--instance-type=ml.m5.xlareg", "Did you mean 'ml.m5.xlarge'"),
        (SERVES, "--name=my_model", "pattern"),
    ],
)
def test_what_would_fail_is_refused_first(job, sagemaker, monkeypatch, labels, option, words):
    monkeypatch.setattr("trainshed.client.serving.requests.image_labels", lambda *_: labels)
    with pytest.raises(JobError, match=words):
        invoke("deploy", job, option)
    assert job not in names(sagemaker)


def test_an_images_labels_are_those_of_its_build_for_x86(scripted, stubs):
    index = {"manifests": [{"digest": "sha256:1", "platform": {"architecture": "amd64"}}]}
    for manifest in (index, {"config": {"digest": "sha256:2"}}):
        images = [{"imageManifest": json.dumps(manifest)}]
        stubs("ecr").add_response("batch_get_image", {"images": images})
    stubs("ecr").add_response("get_download_url_for_layer", {"downloadUrl": f"{scripted.url}/c"})
    scripted.answers["/c"] = 200, {"architecture": "amd64", "config": {"Labels": SERVES}}
    image = "123456789012.dkr.ecr.us-east-1.amazonaws.com/trainshed:cpu"
    assert image_labels(stubs.aws, image) == SERVES
    stubs("ecr").add_response("batch_get_image", {"images": []})
    with pytest.raises(JobError, match="does not exist"):
        image_labels(stubs.aws, image)


def test_a_failed_endpoint_gives_the_servers_own_cause(scripted):
    cause = "The model cannot be served: model_fn failed: OSError: no weights"
    scripted.answers = {
        "DescribeEndpoint": (200, {"EndpointStatus": "Failed", "FailureReason": "No ping."}),
        "FilterLogEvents": (200, {"events": [{"message": f"trainshed: {cause}"}]}),
    }
    assert Resources(Aws(), "name").wait_for("Endpoint") == ("Failed", f"No ping. {cause}")


def test_transform_uploads_its_input_and_splits_it_by_line(job, account, moto, sagemaker, write):
    write({"data/a.jsonl": '"a"\n', "data/more/b.jsonl": '"b"\n'})
    facts = json.loads(invoke("transform", job, "data", "--json").stdout)
    name = facts["transform"]
    assert facts["output"] == f"s3://{account.bucket}/results/{name}/output/"
    assert moto.contents(account.bucket) == {
        f"results/{name}/input/a.jsonl": b'"a"\n',
        f"results/{name}/input/more/b.jsonl": b'"b"\n',
    }
    sent = sagemaker.describe_transform_job(TransformJobName=name)["TransformInput"]
    assert (sent["ContentType"], sent["SplitType"]) == ("application/jsonlines", "Line")
    assert name not in names(sagemaker)


def test_transform_takes_the_type_from_the_keys(job, moto):
    bucket = moto.bucket({"photos/a.jpg": "a", "photos/b.PNG": "b", "notes.txt": "c"})
    result = invoke("transform", job, f"s3://{bucket}/photos/", "--dry-run")
    sent = json.loads(result.stdout)["CreateTransformJob"]["TransformInput"]
    assert (sent["ContentType"], sent["SplitType"]) == ("application/x-image", "None")
    for prefix, words in (("", "Give --content-type"), ("none", "has no files")):
        with pytest.raises(JobError, match=words):
            invoke("transform", job, f"s3://{bucket}/{prefix}")


def test_an_input_is_a_file_json_or_text(write):
    write({"a.CSV": "x"})
    assert read_input("a.CSV", None) == (b"x", "text/csv")
    assert read_input('["a"]', None) == (b'["a"]', "application/json")
    assert read_input("[MASK] ran.", None) == (b'{"inputs": "[MASK] ran."}', "application/json")
    with pytest.raises(JobError, match="There is no file"):
        read_input("photo.jpg", None)


def test_predict_answers_with_a_jobs_model(job, account, moto, sagemaker, write, command):
    write({"code/inference.py": HANDLER})
    with tarfile.open("model.tar.gz", "w:gz") as archive:
        archive.add("code")
    uri = sagemaker.describe_training_job(TrainingJobName=job)["ModelArtifacts"]["S3ModelArtifacts"]
    moto.s3.upload_file("model.tar.gz", account.bucket, uri.split("/", 3)[3])
    result = command("predict", job, "you", "--engine=processes", "--env=GREETING=Hello")
    answer = json.loads(result.stdout)
    assert answer["said"] == "Hello you" and not is_alive(answer["pid"])
    result = command("predict", "model.tar.gz", "{oops", "--engine=processes")
    assert result.returncode == 255 and "400: The body is not valid JSON" in result.stderr


def test_predict_gives_the_cause_of_a_failed_load(write, command):
    write({"model/code/inference.py": "import absent"})
    result = command("predict", "model", "a", "--engine=processes")
    assert result.returncode == 255 and "No module named 'absent'" in result.stderr


def test_serve_answers_until_it_is_interrupted(write, tmp_path):
    write({"model/code/inference.py": HANDLER})
    port = free_port()
    words = [BIN / "trainshed", "serve", "model", "--engine=processes", f"--port={port}"]
    server = Logged(words, tmp_path / "log")
    try:
        server.wait_for(f"http://127.0.0.1:{port}/invocations")
        worker = Endpoint(port).post({"inputs": "a"}).json["pid"]
        server.process.send_signal(signal.SIGINT)
        assert server.wait() == 0 and not is_alive(worker)
    finally:
        server.end()
