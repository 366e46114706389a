"""Prices, limits on cost, and the choice of instances, with botocore's stubber as AWS."""

import datetime
import json
from pathlib import Path

import pytest
from botocore.stub import ANY

import trainshed
from support.client import THEN, described, price_list
from trainshed import JobError
from trainshed.client.cloud.cost import cost_so_far, dollars, estimate
from trainshed.client.jobfile.job_file import read_job_file

SMALL, LARGE = "ml.m5.large", "ml.m5.4xlarge"
GROUPS = {"a": {"instance_type": SMALL, "hosts": 2}, "b": {"instance_type": LARGE}}
PLAN = "arn:aws:sagemaker:us-east-1:123456789012:training-plan/mine"


def job(hosts=None, **options):
    return {"model": "selftest", "sagemaker": options} | ({"hosts": hosts} if hosts else {})


def offer(stubs, *prices):
    for name, price in prices:
        stubs("pricing").add_response("get_products", price_list(name, Train=price))


def test_the_price_is_trainings_on_whatever_page_and_is_asked_for_once(stubs):
    filters = [
        {"Type": "TERM_MATCH", "Field": "instanceName", "Value": SMALL},
        {"Type": "TERM_MATCH", "Field": "regionCode", "Value": "us-east-1"},
    ]
    asked, pricing = {"ServiceCode": "AmazonSageMaker", "Filters": filters}, stubs("pricing")
    others = price_list(SMALL, Host=9, TrSpt=8, TrainWarmPool=7)
    pricing.add_response("get_products", others | {"NextToken": "a"}, asked)
    pricing.add_response("get_products", {"PriceList": [], "NextToken": "b"})
    pricing.add_response("get_products", price_list(SMALL, Train=1.5), asked | {"NextToken": ANY})
    file = read_job_file(job(hosts=2, instance_type=SMALL, max_run="10h"))
    assert estimate(file, stubs.aws) == estimate(file, stubs.aws)
    said = "$3.00 an hour, and at most $30.10 with its time limit of 10:00:00."
    assert str(estimate(file, stubs.aws)) == said


@pytest.mark.parametrize(
    ("options", "hourly", "max_run", "most"),
    [
        ({"instance_type": [SMALL, LARGE], "max_cost": "$12"}, 6, 7080, 12),
        ({"instance_groups": GROUPS, "max_cost": 8}, 8, 3480, 8),
        ({"instance_type": [SMALL, LARGE], "max_cost": 6, "keep_alive": "10m"}, 6, 2880, 6),
        ({"instance_type": [SMALL, LARGE], "max_cost": 99, "max_run": 3480}, 6, 3480, 6),
    ],
)
def test_max_cost_becomes_a_time_limit(stubs, options, hourly, max_run, most):
    offer(stubs, (SMALL, 1), (LARGE, 6))
    assert estimate(read_job_file(job(**options)), stubs.aws) == (hourly, most, max_run, "")


def test_a_max_cost_that_buys_no_training_is_refused(stubs):
    offer(stubs, (SMALL, 60))
    with pytest.raises(JobError, match=r"max_cost must be at least \$3\.00"):
        estimate(read_job_file(job(instance_type=SMALL, max_cost=2)), stubs.aws)


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("AccessDeniedException", "permission pricing:GetProducts"),
        ("ThrottlingException", "too busy"),
        (None, "AWS lists no price for training on ml.m5.large in us-east-1"),
    ],
)
def test_an_unknown_price_is_called_unknown_and_keeps_no_max_cost(stubs, code, why):
    if code:
        stubs("pricing").add_client_error("get_products", code)
    else:
        stubs("pricing").add_response("get_products", price_list(SMALL, Host=1, Train=0))
    cost = estimate(read_job_file(job(instance_type=SMALL)), stubs.aws)
    assert cost[:3] == (None, None, 86_400)
    assert str(cost).startswith("unknown. ")
    with pytest.raises(JobError, match=f"max_cost needs the price.*{why}"):
        estimate(read_job_file(job(instance_type=SMALL, max_cost=5)), stubs.aws)
    ended = {"BillableTimeInSeconds": 5, "ResourceConfig": {"InstanceType": SMALL}}
    assert dollars(cost_so_far(ended, stubs.aws)) == "unknown"


CHOSEN = {
    "InstancePreferences": [{"InstanceType": LARGE}, {"InstanceType": SMALL}],
    "SelectedInstanceType": SMALL,
    "SelectedInstanceCount": 3,
}


@pytest.mark.parametrize(
    ("facts", "cost"),
    [
        ({}, 0),
        ({"BillableTimeInSeconds": 1800, "TrainingTimeInSeconds": 7200}, 2),
        ({"TrainingStartTime": THEN - datetime.timedelta(hours=3)}, 12),
        ({"BillableTimeInSeconds": 3600, "ResourceConfig": CHOSEN}, 6),
        ({"BillableTimeInSeconds": 9, "ResourceConfig": {"TrainingPlanArn": PLAN}}, None),
        (
            {
                "BillableTimeInSeconds": 900,
                "WarmPoolStatus": {"ResourceRetainedBillableTimeInSeconds": 900},
            },
            2,
        ),
    ],
)
def test_the_cost_so_far_counts_every_host(stubs, monkeypatch, facts, cost):
    monkeypatch.setattr("time.time", THEN.timestamp)
    offer(stubs, *[(SMALL, 2)] * bool(cost))
    two = {"ResourceConfig": {"InstanceType": SMALL, "InstanceCount": 2}}
    assert cost_so_far(described("InProgress", "Training", **two | facts), stubs.aws) == cost


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"instance_type": [SMALL]}, {"InstanceType": SMALL}),
        ({"instance_type": [LARGE, SMALL]}, {"InstancePreferences": CHOSEN["InstancePreferences"]}),
        (
            {"instance_type": SMALL, "training_plan": "mine"},
            {"InstanceType": SMALL, "TrainingPlanArn": PLAN},
        ),
        (
            {"instance_type": SMALL, "training_plan": PLAN},
            {"InstanceType": SMALL, "TrainingPlanArn": PLAN},
        ),
    ],
)
def test_capacity_is_asked_for_in_the_apis_terms_and_can_be_replayed(options, expected):
    request = trainshed.request(job(hosts=2, **options))
    assert request["ResourceConfig"] == {"InstanceCount": 2, "VolumeSizeInGB": 30, **expected}
    Path("job.json").write_text(json.dumps(request))
    assert read_job_file(Path("job.json")).hosts == 2


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"instance_type": [SMALL, SMALL]}, "only once"),
        ({"instance_type": [SMALL, "ml.m5.larg"]}, "instance_type: .*Did you mean 'ml.m5.large'"),
        ({"instance_type": [f"ml.{f}5.{n}xlarge" for f in "cm" for n in ("", 2, 4)]}, "at most 5"),
        ({"instance_type": [SMALL, "ml.g5.xlarge"]}, "cannot use the GPUs"),
        ({"instance_type": [SMALL, LARGE], "spot": True}, "not spot"),
        ({"instance_type": [SMALL, LARGE], "training_plan": "a"}, "has one instance type"),
        ({"instance_type": SMALL, "training_plan": "a", "spot": True}, "cannot be spot"),
        ({"instance_type": SMALL, "training_plan": "a", "max_cost": 5}, "paid for in advance"),
        ({"instance_type": SMALL, "training_plan": "arn:aws:s3:::a"}, "sagemaker.training_plan"),
        *(({"max_cost": bad}, "expected US dollars") for bad in (0, -1, "nan", "inf", "5 EUR")),
    ],
)
def test_what_sagemaker_would_refuse_is_refused_offline(options, problem):
    with pytest.raises(JobError, match=problem):
        trainshed.request(job(**options))
