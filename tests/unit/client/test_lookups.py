"""What `submit` makes of S3's and EC2's answers, where moto does not answer as they may."""

import pytest

from trainshed import JobError
from trainshed.client.cloud.lookups import look_up
from trainshed.client.cloud.rules import plan_ahead
from trainshed.client.cloud.s3 import download
from trainshed.client.cloud.target import find_target
from trainshed.client.jobfile.job_file import read_job_file

DIRECTORY_BUCKET = "data--use1-az4--x-s3"


@pytest.fixture
def look(stubs, write):
    write({"main.py": ""})

    def look(instance_type="ml.m5.large", options=None, **job):
        options = {"instance_type": instance_type, **(options or {})}
        file = read_job_file({"script": "main.py", "image": "own", "sagemaker": options, **job})
        stubs("ecr").add_response("batch_get_image", {"images": [{"imageManifest": "{}"}]})
        look_up(file, find_target(file, stubs.aws, offline=False), plan_ahead(file), stubs.aws)

    return look


@pytest.fixture
def page(stubs):
    """Tells S3 what it must be asked next, and the names with which it answers."""

    def page(prefix, *names, bucket="abc", asked=None, more=None):
        answer = {
            "CommonPrefixes": [{"Prefix": name} for name in names if name.endswith("/")],
            "Contents": [{"Key": name, "Size": 1} for name in names if not name.endswith("/")],
            "IsTruncated": bool(more),
            **({"NextContinuationToken": more} if more else {}),
        }
        expected = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}
        expected |= {"ContinuationToken": asked} if asked else {}
        stubs("s3").add_response("list_objects_v2", answer, expected)

    return page


def test_an_empty_page_is_not_the_end_and_a_long_listing_is_not_read_whole(look, page):
    page("data/", more="2")
    page("data/", "data/a", "data/b", asked="2", more="3")
    look(channels={"a": "s3://abc/data/"})


def test_a_folder_is_found_behind_pages_of_its_neighbours(look, page):
    page("run", "run-1", "run-2", more="2")
    page("run/", "run/a")
    with pytest.raises(JobError, match="also matches run-1"):
        look(channels={"a": "s3://abc/run"})


def test_a_directory_bucket_is_asked_only_for_whole_folders(stubs, look, page):
    page("in/", "in/other/", "in/train.csv", bucket=DIRECTORY_BUCKET)
    page("in/train.csv/", bucket=DIRECTORY_BUCKET)
    expected = {"Bucket": DIRECTORY_BUCKET, "Prefix": "run-1/", "MaxKeys": 1}
    stubs("s3").add_response("list_objects_v2", {}, expected)
    look(
        options={"checkpoints": f"s3://{DIRECTORY_BUCKET}/run-1"},
        channels={"a": f"s3://{DIRECTORY_BUCKET}/in/train.csv"},
    )
    page("in/", "in/other/", "in/train.csv", bucket=DIRECTORY_BUCKET)
    with pytest.raises(JobError, match="/in/test does not exist"):
        look(channels={"a": f"s3://{DIRECTORY_BUCKET}/in/test"})


def test_a_download_from_a_directory_bucket_takes_only_what_was_named(stubs, tmp_path):
    for prefix, keys in (("in/a/", []), ("in/", ["in/b"])):
        answer = {"Contents": [{"Key": key, "Size": 1} for key in keys]}
        expected = {"Bucket": DIRECTORY_BUCKET, "Prefix": prefix}
        stubs("s3").add_response("list_objects_v2", answer, expected)
    with pytest.raises(JobError, match="There is nothing at"):
        download(stubs.aws, f"s3://{DIRECTORY_BUCKET}/in/a", tmp_path / "a")


ITSELF = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": "sg-1"}]}
ANYWHERE = {"IpProtocol": "-1", "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}
ONLY_TCP = ITSELF | {"IpProtocol": "tcp", "FromPort": 0, "ToPort": 65535}
ANOTHER = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": "sg-9"}]}


@pytest.fixture
def look_at_group(stubs, look):
    def look_at_group(inbound, outbound, instance_type="ml.p4d.24xlarge", **job):
        facts = {"GpuInfo": {"Gpus": [{"Count": 8}]}, "NetworkInfo": {"EfaSupported": True}}
        stubs("ec2").add_response("describe_instance_types", {"InstanceTypes": [facts]})
        if isinstance(inbound, str):
            stubs("ec2").add_client_error("describe_security_groups", inbound)
        else:
            groups = [{"IpPermissions": inbound, "IpPermissionsEgress": outbound}]
            asked = {"GroupIds": ["sg-1"]}
            stubs("ec2").add_response("describe_security_groups", {"SecurityGroups": groups}, asked)
        look(instance_type, {"subnets": ["subnet-1"], "security_groups": ["sg-1"]}, hosts=2, **job)

    return look_at_group


@pytest.mark.parametrize(
    ("inbound", "outbound", "message"),
    [
        ([ITSELF], [ANYWHERE], "lack of an outbound rule in sg-1"),
        ([ONLY_TCP, ANOTHER], [ITSELF], "lack of an inbound rule in sg-1"),
        ([], [ANYWHERE], "lack of an inbound and an outbound rule"),
        ("InvalidGroup.NotFound", None, "the security group sg-1 does not exist"),
    ],
)
def test_a_security_group_that_would_block_efa_is_refused(
    look_at_group, inbound, outbound, message
):
    with pytest.raises(JobError, match=message):
        look_at_group(inbound, outbound)


def test_a_group_that_names_itself_both_ways_passes(look_at_group, capsys):
    look_at_group([ITSELF], [ANYWHERE, ITSELF])
    assert capsys.readouterr().err == ""


def test_a_doubt_about_the_group_is_only_a_warning(look_at_group, capsys):
    look_at_group("UnauthorizedOperation", None)
    assert "since you lack ec2:DescribeSecurityGroups" in capsys.readouterr().err
    look_at_group([ITSELF], [ANYWHERE], "ml.g5.48xlarge")
    assert "Warning: NCCL would hang" in capsys.readouterr().err
    with pytest.raises(JobError, match="NCCL would hang"):
        look_at_group([ITSELF], [ANYWHERE], "ml.g5.48xlarge", settings={"require_efa": True})
