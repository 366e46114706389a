"""`doctor` against moto, and with botocore's stubber where moto has no answer."""

import fnmatch
import json
import re
import secrets
from pathlib import Path

import pytest

import trainshed
from support.client import price_list
from support.containers import IMAGE

TYPE = "ml.m5.large"
USAGE = f"{TYPE} for training job usage"
OTHERS = {
    "Number of instances across all training jobs": 4,
    "Maximum number of instances per training job": 20,
    "Longest run time for a training job": 432_000,
}


def create_role(moto, service="sagemaker.amazonaws.com"):
    trusted = {"Effect": "Allow", "Principal": {"Service": service}, "Action": "sts:AssumeRole"}
    trust = json.dumps({"Version": "2012-10-17", "Statement": [trusted]})
    name = f"role-{secrets.token_hex(4)}"
    moto.client("iam").create_role(RoleName=name, Path="/team/", AssumeRolePolicyDocument=trust)
    return name


def page(quotas, token=None):
    listed = [{"QuotaName": name, "QuotaCode": "L-1A", "Value": n} for name, n in quotas.items()]
    return {"Quotas": listed} | ({"NextToken": token} if token else {})


@pytest.fixture
def job(moto, account):
    options = {"instance_type": TYPE, "role": create_role(moto), "output": f"s3://{account.bucket}"}
    return {"model": "selftest", "hosts": 2, "sagemaker": options}


@pytest.fixture
def stubbed(account, stubs, monkeypatch):
    monkeypatch.setattr("trainshed.client.doctor.Aws", lambda region: stubs.aws)
    return stubs


def by_name(checks):
    return {check.name: check for check in checks}


def test_a_ready_account_passes_and_quotas_are_read_past_an_empty_page(job, stubbed):
    stubbed("pricing").add_response("get_products", price_list(TYPE, Train=1))
    for answer in (page({"Another": 0} | OTHERS, "a"), page({}, "b"), page({USAGE: 2}, "unread")):
        stubbed("service-quotas").add_response("list_service_quotas", answer)
    in_aws = trainshed.doctor(job)[2:]
    names = ["Region", "Credentials", "Role", "Job", "Bucket", "Data", "ECR", "Cost"]
    expected = [(name, "ok") for name in names + ["Quota"] * 4]
    assert [(check.name, check.state) for check in in_aws] == expected


@pytest.mark.parametrize(
    ("changes", "quotas", "state", "said"),
    [
        ({}, {USAGE: 0}, "failed", "is 0, and the job needs 2. .*-code L-1A --desired-value 2 "),
        ({"spot": True}, {f"{TYPE} for spot training job usage": 1}, "failed", "spot .* is 1"),
        ({"max_run": "6d"}, {}, "failed", "Longest run time .* needs 518400"),
        ({"keep_alive": 60}, {f"{TYPE} for training warm pool usage": 0}, "warning", "warm pool"),
        ({"instance_type": ["ml.c5.xlarge", TYPE]}, {USAGE: 0}, "warning", "m5.large .* is 0"),
    ],
)
def test_a_quota_that_is_too_low_comes_with_the_command_that_raises_it(
    job, stubbed, changes, quotas, state, said
):
    stubbed("service-quotas").add_response("list_service_quotas", page(OTHERS | quotas))
    job["sagemaker"] |= changes
    (low,) = [c for c in trainshed.doctor(job) if c.name == "Quota" and c.state == state]
    assert re.search(said, low.detail)


def test_a_list_of_types_fails_if_none_has_a_quota(job, stubbed):
    none = {USAGE: 0, "ml.c5.xlarge for training job usage": 0}
    stubbed("service-quotas").add_response("list_service_quotas", page(OTHERS | none))
    checks = trainshed.doctor(job, {"sagemaker.instance_type": [TYPE, "ml.c5.xlarge"]})
    assert [c.state for c in checks if "job usage" in c.detail] == ["failed", "failed"]


@pytest.mark.parametrize(
    ("service", "call", "code", "name", "state", "said"),
    [
        ("service-quotas", "list_service_quotas", "AccessDenied", "Quota", "unknown", "ListServ"),
        ("service-quotas", "list_service_quotas", "Throttling", "Quota", "unknown", "too busy"),
        ("ecr", "batch_get_image", "AccessDeniedException", "ECR", "unknown", "ecr:BatchGetImage"),
        ("s3", "list_objects_v2", "AccessDenied", "Bucket", "unknown", "s3:ListBucket"),
        ("sts", "get_caller_identity", "ExpiredToken", "Credentials", "failed", "aws sso login"),
    ],
)
def test_what_aws_refuses_to_tell_is_never_ok(job, stubbed, service, call, code, name, state, said):
    stubbed(service).add_client_error(call, code)
    check = by_name(trainshed.doctor(job))[name]
    assert check.state == state
    assert said in check.detail


def test_each_thing_that_is_missing_fails_with_its_remedy(job, moto, monkeypatch):
    monkeypatch.delenv("SAGEMAKER_ROLE")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{Path('absent.sock').absolute()}")
    job["sagemaker"] = {"instance_type": TYPE, "output": "s3://absent", "image": "absent"}
    checks = trainshed.doctor(job | {"channels": {"a": "s3://absent/a"}})
    failed = {check.name: check.detail for check in checks if check.state == "failed"}
    remedies = {
        "Docker": "start Docker",
        "Role": "Set sagemaker.role",
        "Bucket": "aws s3 mb s3://absent",
        "Data": "upload the data",
        "ECR": "trainshed build --push",
    }
    assert failed.keys() == remedies.keys()
    assert all(remedy in failed[name] for name, remedy in remedies.items())


def test_a_role_must_exist_be_the_accounts_and_trust_sagemaker(job, moto):
    for role, said in {
        create_role(moto, "ec2.amazonaws.com"): "Add sagemaker.amazonaws.com to its trust policy",
        "arn:aws:iam::123456789012:role/Absent": "There is no role",
        "arn:aws:iam::999999999999:role/Theirs": "is not in your account, 123456789012",
    }.items():
        check = by_name(trainshed.doctor(job, {"sagemaker.role": role}))["Role"]
        assert (check.state, said in check.detail) == ("failed", True)


def test_a_bucket_in_another_region_fails(job, stubbed):
    stubbed("s3").add_response("list_objects_v2", {})
    stubbed("s3").add_response("head_bucket", {"BucketRegion": "eu-west-1"})
    check = by_name(trainshed.doctor(job))["Bucket"]
    assert (check.state, "is in eu-west-1" in check.detail) == ("failed", True)


@pytest.mark.container
def test_the_command_checks_the_image_and_ends_with_1_after_a_failure(job, command):
    Path("job.yaml").write_text(json.dumps(job | {"image": IMAGE}))
    result = command("doctor", "--json", "--set=sagemaker.instance_type=ml.p6e-gb200.36xlarge")
    checks = {check["name"]: check for check in json.loads(result.stdout)}
    assert (result.returncode, checks["Docker"]["state"]) == (1, "ok")
    assert "is for amd64, and ml.p6e-gb200.36xlarge runs arm64" in checks["Image"]["detail"]


def allows(policy, action, resource):
    return any(
        action in statement["Action"] and fnmatch.fnmatchcase(resource, pattern)
        for statement in policy["Statement"]
        for pattern in statement["Resource"]
    )


def test_the_policies_are_valid_before_there_is_a_role_and_allow_only_the_jobs_places(
    job, moto, account
):
    job["channels"] = {"a": "s3://corpus/text/"}
    job["sagemaker"] |= {"role": "NotYet", "output": "s3://results/mine", "kms_key": "alias/k"}
    policies, iam = trainshed.policy(job), moto.client("iam")
    iam.create_role(RoleName="NotYet", AssumeRolePolicyDocument=json.dumps(policies["trust"]))
    for name in ("role", "user"):
        document = json.dumps(policies[name])
        iam.put_role_policy(RoleName="NotYet", PolicyName=name, PolicyDocument=document)
    assert by_name(trainshed.doctor(job))["Role"].state == "ok"

    s3, ours = "arn:aws:s3:::", "us-east-1:123456789012"
    for who, action, resource, is_allowed in [
        ("role", "s3:GetObject", f"{s3}corpus/text/a", True),
        ("role", "s3:GetObject", f"{s3}corpus/other", False),
        ("role", "s3:PutObject", f"{s3}corpus/text/a", False),
        ("role", "s3:PutObject", f"{s3}results/mine/job/output/model.tar.gz", True),
        ("role", "s3:PutObject", f"{s3}results/mine-too/a", False),
        ("role", "s3:DeleteObject", f"{s3}results/mine/job/checkpoints/a", True),
        ("role", "s3:DeleteObject", f"{s3}results/mine/job/output/model.tar.gz", False),
        ("role", "ecr:BatchGetImage", f"arn:aws:ecr:{ours}:repository/{account.repository}", True),
        ("role", "ec2:CreateNetworkInterface", "any", False),
        ("user", "iam:PassRole", "arn:aws:iam::123456789012:role/NotYet", True),
        ("user", "iam:PassRole", "arn:aws:iam::123456789012:role/Admin", False),
    ]:
        assert allows(policies[who], action, resource) == is_allowed, (who, action, resource)
    in_vpc = trainshed.policy(job, {"sagemaker.subnets": "subnet-1"})
    assert allows(in_vpc["role"], "ec2:CreateNetworkInterface", "any")
