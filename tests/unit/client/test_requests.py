"""What a job file becomes, and what is refused without asking AWS."""

import json
import re
from pathlib import Path

import botocore.session
import pytest
from botocore.validate import validate_parameters

import trainshed
from support.samples import captured_request
from support.trees import PROJECT, Tree
from trainshed import JobError
from trainshed.dispatch.catalog import built_in_models

EXAMPLES = PROJECT / "examples" / "full-size"
CAPTURES = {"albert": "albert", "faster-rcnn": "frcnn", "fairseq": "fairseq", "glue": "glue-smp"}
REGISTRY = "123456789012.dkr.ecr.us-east-1.amazonaws.com"
SCRIPT_JOB = {"script": "main.py", "sagemaker": {"instance_type": "ml.m5.large"}}


@pytest.fixture(autouse=True)
def script(write):
    write({"main.py": ""})


@pytest.fixture(scope="module")
def validate():
    model = botocore.session.Session().get_service_model("sagemaker")
    shape = model.operation_model("CreateTrainingJob").input_shape
    return lambda request: validate_parameters(request, shape)


def model_named(name):
    return next(model for model in built_in_models().values() if model.name == name)


def plan_of(request, folder, gpus):
    """What `train` makes of the request, on the first of its hosts."""
    hosts = [f"algo-{n + 1}" for n in range(request["ResourceConfig"]["InstanceCount"])]
    channels = dict.fromkeys(each["ChannelName"] for each in request.get("InputDataConfig", []))
    tree = Tree(folder).write(request["HyperParameters"], hosts=hosts, channels=channels)
    return tree.plan(request.get("Environment"), gpus=gpus)


@pytest.mark.parametrize("name", [*CAPTURES, "layoutlm"])
def test_an_example_passes_botocores_validation(validate, name, capsys):
    request = trainshed.request(EXAMPLES / f"{name}.yaml")
    validate(request)
    assert "Warning" not in capsys.readouterr().err
    definitions = request["AlgorithmSpecification"]["MetricDefinitions"]
    assert {each["Name"]: each["Regex"] for each in definitions} == model_named(name).metrics


@pytest.mark.parametrize("name", CAPTURES)
def test_an_example_agrees_with_what_the_sdk_sent(tmp_path, name):
    path = captured_request(CAPTURES[name])
    theirs = json.loads(path.read_text())
    # The captures are for P3, and the examples for current types with as many GPUs.
    as_captured = {
        "sagemaker.image": "example/training:latest",
        "sagemaker.instance_type": theirs["ResourceConfig"]["InstanceType"],
    }
    ours = trainshed.request(EXAMPLES / f"{name}.yaml", as_captured)

    same = {"RoleArn", "ResourceConfig", "StoppingCondition", "InputDataConfig", "VpcConfig"}
    below = {"AlgorithmSpecification", "OutputDataConfig", "HyperParameters"}
    not_shared = {"TrainingJobName", "DebugHookConfig", "ProfilerConfig"}
    assert theirs.keys() <= same | below | not_shared
    assert {key: ours.get(key) for key in same} == {key: theirs.get(key) for key in same}
    for key, value in theirs["AlgorithmSpecification"].items():
        expected = f"{REGISTRY}/{value}" if key == "TrainingImage" else value
        assert ours["AlgorithmSpecification"][key] == expected
    # One launcher put the time and the job's name below its folder.
    output = re.sub(r"\d\d-\d\d-2026.*", "", theirs["OutputDataConfig"]["S3OutputPath"])
    assert ours["OutputDataConfig"] == {"S3OutputPath": output}

    # The SDK's script and MPI keys say in other words what our model and variables do.
    theirs["HyperParameters"]["trainshed_model"] = name
    model, gpus = model_named(name), 4 if name == "fairseq" else 8
    plans = [plan_of(ours, tmp_path / "ours", gpus), plan_of(theirs, tmp_path / "theirs", gpus)]
    assert plans[0].world_size == plans[1].world_size
    assert ours.get("Environment", {}) == plans[1].program.distribution.variables
    given = [[word[2:].split("=", 1) for word in plan.program.command[3:]] for plan in plans]
    mine, sdks = (model.parse_options(each) for each in given)
    unused = {option.name for option in model.options if "not needed" in option.help.lower()}
    assert {k: v for k, v in mine.own.items() if k not in unused} == {
        k: v for k, v in sdks.own.items() if k not in unused
    }
    # The capture was cut short at two epochs, and the example is at full size.
    assert mine.passed_on == {k: v for k, v in sdks.passed_on.items() if k != "max-epoch"}


def test_every_option_reaches_the_request(write, validate):
    job = """
        script: main.py
        image: team/image:3
        environment: {A: no}
        channels:
          fast: {s3: s3://abc/fast/, mode: FastFile, sharded: true, groups: [gpu]}
          piped: {s3: s3://abc/m, mode: Pipe, s3_type: AugmentedManifestFile, attributes: [a, b],
                  compression: gzip, record_wrapper: RecordIO, content_type: text/csv}
          shared: {efs: /data, id: fs-0123abcd}
        sagemaker:
          instance_groups:
            cpu: {instance_type: ml.c5.xlarge}
            gpu: {instance_type: ml.g5.xlarge, hosts: 2}
          training_groups: [gpu]
          output: s3://abc/out
          volume_gb: 99
          max_run: 2h
          max_pending: 3h
          spot: yes
          checkpoints: s3://abc/run-1
          tensorboard: true
          retries: 2
          subnets: subnet-1, subnet-2
          security_groups: [sg-1]
          network_isolation: true
          encrypt_traffic: true
          kms_key: alias/out
          volume_kms_key: alias/disk
          tags: {équipe: 1.10}
          metrics: {loss: 'loss=(\\S+)'}
    """
    write({"job.yaml": job})
    request = trainshed.request("job.yaml")
    validate(request)
    folder = f"s3://abc/out/{request['TrainingJobName']}"
    channels = {each.pop("ChannelName"): each for each in request.pop("InputDataConfig")}
    hyperparameters = request.pop("HyperParameters")
    definitions = request["AlgorithmSpecification"].pop("MetricDefinitions")
    assert [each["Regex"] for each in definitions if each["Name"] == "loss"] == [r"loss=(\S+)"]
    assert request == {
        "TrainingJobName": request["TrainingJobName"],
        "RoleArn": "arn:aws:iam::123456789012:role/Trainer",
        "AlgorithmSpecification": {
            "TrainingImage": f"{REGISTRY}/team/image:3",
            "TrainingInputMode": "File",
            "EnableSageMakerMetricsTimeSeries": True,
        },
        "Environment": {"A": "no"},
        "OutputDataConfig": {"S3OutputPath": "s3://abc/out", "KmsKeyId": "alias/out"},
        "ResourceConfig": {
            "InstanceGroups": [
                {"InstanceGroupName": "cpu", "InstanceType": "ml.c5.xlarge", "InstanceCount": 1},
                {"InstanceGroupName": "gpu", "InstanceType": "ml.g5.xlarge", "InstanceCount": 2},
            ],
            "VolumeSizeInGB": 99,
            "VolumeKmsKeyId": "alias/disk",
        },
        "VpcConfig": {"Subnets": ["subnet-1", "subnet-2"], "SecurityGroupIds": ["sg-1"]},
        "StoppingCondition": {
            "MaxRuntimeInSeconds": 7200,
            "MaxWaitTimeInSeconds": 14400,
            "MaxPendingTimeInSeconds": 10800,
        },
        "EnableManagedSpotTraining": True,
        "CheckpointConfig": {"S3Uri": "s3://abc/run-1/", "LocalPath": "/opt/ml/checkpoints"},
        "TensorBoardOutputConfig": {
            "S3OutputPath": f"{folder}/tensorboard/",
            "LocalPath": "/opt/ml/output/tensorboard",
        },
        "RetryStrategy": {"MaximumRetryAttempts": 2},
        "EnableNetworkIsolation": True,
        "EnableInterContainerTrafficEncryption": True,
        "Tags": [{"Key": "équipe", "Value": "1.10"}],
    }
    assert hyperparameters["sagemaker_distribution_instance_groups"] == '["gpu"]'

    def in_s3(uri, groups, kind="S3Prefix", spread="FullyReplicated", **more):
        source = {"S3DataType": kind, "S3Uri": uri, "S3DataDistributionType": spread, **more}
        return {"DataSource": {"S3DataSource": {**source, "InstanceGroupNames": groups}}}

    both = ["cpu", "gpu"]
    piped = {"InputMode": "Pipe", "CompressionType": "Gzip", "RecordWrapperType": "RecordIO"}
    efs = {"FileSystemId": "fs-0123abcd", "FileSystemType": "EFS", "FileSystemAccessMode": "ro"}
    assert channels == {
        "fast": in_s3("s3://abc/fast/", ["gpu"], spread="ShardedByS3Key")
        | {"InputMode": "FastFile"},
        "piped": in_s3("s3://abc/m", both, "AugmentedManifestFile", AttributeNames=["a", "b"])
        | {"ContentType": "text/csv", **piped},
        "shared": {"DataSource": {"FileSystemDataSource": {**efs, "DirectoryPath": "/data"}}},
        "code": in_s3(f"{folder}/source/sourcedir.tar.gz", both),
    }


def test_variables_are_defaults_that_the_file_beats(monkeypatch):
    for name, value in {
        "IMAGE_NAME": "usual",
        "FSX_ID": "fs-0123abcd",
        "SUBNET_IDS": "subnet-1,subnet-2",
        "SECURITY_GROUP_IDS": "sg-1",
    }.items():
        monkeypatch.setenv(f"SAGEMAKER_{name}", value)
    request = trainshed.request(
        SCRIPT_JOB, {"channels.a.fsx": "/fsx", "sagemaker.keep_alive": "5m"}
    )
    assert request["AlgorithmSpecification"]["TrainingImage"] == f"{REGISTRY}/usual"
    assert request["VpcConfig"] == {
        "Subnets": ["subnet-1", "subnet-2"],
        "SecurityGroupIds": ["sg-1"],
    }
    assert request["ResourceConfig"]["KeepAlivePeriodInSeconds"] == 300
    source = request["InputDataConfig"][0]["DataSource"]["FileSystemDataSource"]
    assert (source["FileSystemId"], source["FileSystemType"]) == ("fs-0123abcd", "FSxLustre")
    own = {"image": "own", "sagemaker.subnets": [], "sagemaker.security_groups": []}
    request = trainshed.request(SCRIPT_JOB, own)
    assert request["AlgorithmSpecification"]["TrainingImage"] == f"{REGISTRY}/own"
    assert "VpcConfig" not in request


@pytest.mark.parametrize("tag", ["gpu-cuda12", "gpu-torch-cuda12-1a2b3c4", "gpu-tensorflow"])
def test_a_cuda_12_image_may_run_on_v100s_which_are_retired(tag, capsys):
    own = {"image": f"trainshed:{tag}", "sagemaker.instance_type": "ml.p3.2xlarge"}
    image = trainshed.request(SCRIPT_JOB, own)["AlgorithmSpecification"]["TrainingImage"]
    assert image == f"{REGISTRY}/trainshed:{tag}"
    assert capsys.readouterr().err.count("Warning: AWS has retired ml.p3.2xlarge") == 1


@pytest.mark.parametrize("instance_type", ["ml.trn1.32xlarge", "ml.p6e-gb200.36xlarge"])
def test_the_users_own_image_may_be_for_other_chips(instance_type):
    own = {"image": "own", "sagemaker.instance_type": instance_type}
    assert trainshed.request(SCRIPT_JOB, own)["ResourceConfig"]["InstanceType"] == instance_type


@pytest.mark.parametrize(
    ("region", "domain"),
    [
        ("us-gov-west-1", "amazonaws.com"),
        ("cn-north-1", "amazonaws.com.cn"),
        ("eusc-de-east-1", "amazonaws.eu"),
        ("us-iso-east-1", "c2s.ic.gov"),
        ("us-isob-east-1", "sc2s.sgov.gov"),
        ("zz-new-1", "amazonaws.com"),
    ],
)
def test_a_short_name_is_in_the_partitions_own_registry(region, domain):
    request = trainshed.request(SCRIPT_JOB, {"image": "own", "sagemaker.region": region})
    image = request["AlgorithmSpecification"]["TrainingImage"]
    assert image == f"123456789012.dkr.ecr.{region}.{domain}/own"


def test_names_are_valid_and_unique():
    long = {"name": "a" * 39 + "-" + "b" * 23}
    names = {trainshed.request(SCRIPT_JOB, long)["TrainingJobName"] for _ in range(3)}
    assert len(names) == 3
    assert all(re.fullmatch(r"a{39}(-[0-9a-f]+){3}", name) and len(name) <= 63 for name in names)


def test_a_script_gets_values_as_they_were_typed(write, tmp_path):
    job = """
        script: main.py
        sagemaker: {instance_type: ml.m5.large}
        hyperparameters:
          lang: no
          lr: 1e-4
          prompt: |
            two "lines"
            here
          version: 1.10
    """
    write({"job.yaml": job})
    request = trainshed.request("job.yaml")
    assert "\n" not in request["HyperParameters"]["prompt"]
    arguments = plan_of(request, tmp_path / "ml", 0).program.command[-8:]
    assert arguments[1::2] == ("no", "1e-4", 'two "lines"\nhere\n', "1.10")


_MANY = "".join(f"\n  key{n}: 1" for n in range(97))
_SCRIPT = "script: main.py\nsagemaker:\n  instance_type: ml.m5.large\n"
_GLUE = "model: glue\nsagemaker:\n  instance_type: ml.p3.2xlarge\n"


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (
            _SCRIPT + "hyperparameters:\n  a: " + "x" * 2501,
            "5: .* at most 2,500 characters, not 2,501",
        ),
        (
            _SCRIPT + "hyperparameters:" + _MANY,
            "4: .* at most 100 entries, not 101, trainshed's own",
        ),
        (_SCRIPT + "environment:\n  A: " + "x" * 513, "5: environment.A: .* at most 512"),
        (_SCRIPT + "  tags:\n    ok: a\n    bad: a!", "6: sagemaker.tags.bad: 'a!' does not match"),
        ("image: trainshed:cpu\n" + _SCRIPT.replace("m5.", "g5.x"), "1: .* cannot use the GPUs"),
        (_SCRIPT + "  retries: 31", "4: .* at most 30"),
        (_SCRIPT + "  max_pending: 1m", "4: .* at least 1,800"),
        (_SCRIPT + "  max_run: 29d", "4: .* at most 28 days"),
        (_SCRIPT + "  spot: true\n  checkpoints: no", "4: without checkpoints"),
        (_SCRIPT + "  spot: on\n  checkpoints: on\n  keep_alive: 1h", "6: .* no warm pool of spot"),
        (_SCRIPT + "  spot: on\n  checkpoints: on\n  max_wait: 1h", "6: .* at least 86400 s"),
        (_SCRIPT + "  subnets: [subnet-1]", "4: a VPC needs both"),
        (_SCRIPT + "  role: arn:aws:iam::1:user/me", "4: role: expected a role's name or ARN"),
        (_SCRIPT + "  image: example.com/image", "4: SageMaker takes images from ECR"),
        (_SCRIPT + f"  image: {REGISTRY}/a\n  region: eu-west-1", "4: the image is in us-east-1"),
        (_SCRIPT.replace("m5.large", "g5.12xlarg"), "3: .* mean 'ml.g5.12xlarge'"),
        ("script: main.py\nsagemaker:\n  spot: no", "2: give either sagemaker.instance_type or"),
        (_SCRIPT + "channels:\n  a: {fsx: /a, id: fs-0123abcd}", "5: a is on a file system.* VPC"),
        (_SCRIPT + "channels:\n  a: {fsx: /a}", "5: a needs its file system's id"),
        (_SCRIPT + "channels:\n  a b: s3://abc", "5: 'a b' is not a channel name"),
        (_SCRIPT + "channels:\n  a: empty", "5: a: .* has no files"),
        (
            _SCRIPT + "  network_isolation: on\nchannels:\n  code: s3://abc",
            "6: .* needs the name code",
        ),
        (_SCRIPT + "settings:\n  stop_grase: 1", "5: trainshed_stop_grase is not a setting"),
        (_SCRIPT.replace("m5.large", "trn1.2xlarge"), "3: .* would train on its CPUs"),
        (
            _SCRIPT.replace("m5.large", "p6e-gb200.36xlarge") + "image: trainshed:gpu",
            "3: .* runs arm64 images, and this one is for amd64",
        ),
        (_SCRIPT + "  output: s3://a--use1-az4--x-s3\n  kms_key: k", "5: .* directory bucket"),
        (_GLUE + "image: trainshed:gpu", "4: .* V100 GPUs, for which a CUDA 13 image"),
        (_GLUE + "image: trainshed:gpu-torch-1a2b3c4", "4: .* V100 GPUs"),
        (
            _GLUE + "hyperparameters:\n  do_eval: 1\n  max_steps: many",
            "6: Hyperparameter 'max_steps'",
        ),
        (_GLUE + "hyperparameters:\n  mp_parameters: {partitions: 3}", "5: mp_parameters: 3 part"),
        (_GLUE + "channels:\n  train: {s3: s3://abc, mode: Pipe}", "5: Channel 'train' is in Pipe"),
        (_GLUE.replace("glue", "glew"), "1: trainshed_model: there is no model 'glew'"),
    ],
    ids=lambda text: text[-30:],
)
def test_what_can_be_known_is_refused_with_its_line(job, message):
    Path("empty").mkdir()
    Path("job.yaml").write_text(job)
    with pytest.raises(JobError, match=f"^job.yaml, line {message}"):
        trainshed.request("job.yaml")
