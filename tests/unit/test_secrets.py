"""What counts as a secret, and what masking it leaves whole. Every secret here is invented."""

import json
import shlex
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainshed.contract.hyperparameters import Hyperparameters
from trainshed.contract.secrets import Masker, find_secrets

RANDOM = "q7Lw2Zr9Kd4Vx8Tb"
LETTERS = "hf_" + "qLwZrKdVxTbnMpaSy" * 2
PEM = f"-----BEGIN PRIVATE KEY-----\n{RANDOM * 4}\n{RANDOM}==\n-----END PRIVATE KEY-----\n"


def masker(**hyperparameters):
    return find_secrets(Hyperparameters(hyperparameters), {})


@pytest.mark.parametrize(
    "name",
    [
        *("token", "hub_token", "HF_TOKEN_WRITE", "use_auth_token", "github_token", "apiKey"),
        *("api_keys", "API_KEY_2", "wandb.key", "storage_account_key", "AWS_SECRET_ACCESS_KEY"),
        *("PGPASSWORD", "MYSQL_PWD", "db-pass", "basic_auth", "client_secret", "password_prod"),
    ],
)
def test_a_name_makes_any_word_a_secret(name):
    assert masker(**{name: "swordfish"}).text("Is it swordfish?") == "Is it ******?"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("anything", LETTERS, LETTERS),
        ("anything", f"use sk-proj-{RANDOM * 2} here", RANDOM),
        ("anything", f"eyJhbGciOiJub25lIn0.eyJzdWIiOiJhIn0.{RANDOM}", RANDOM),
        ("anything", PEM, RANDOM * 4),
        ("tracking_token", f"a.b/{RANDOM}==", RANDOM),
        ("comet_key", "qLwZrKdVxTbnMpaSyqLwZr", "qLwZrKdVxTbnMpaSyqLwZr"),
        ("service_key", "5f2c9a1e-77b0-4c3d-9e21-0a6b8d4f1c37", "5f2c9a1e"),
        ("slack_webhook_url", f"https://hooks.invalid/services/{RANDOM}", RANDOM),
        ("db", "postgresql://me:a@b-c9@db/x", "b-c9"),
        ("db", "postgresql://me:a%40b-c9@db/x", "b-c9"),
        ("repository", f"https://{RANDOM}@git.invalid/a", RANDOM),
        ("data_url", f"https://a.invalid/b?X-Amz-Signature={RANDOM}&c=1", RANDOM),
        ("connection", "Server=db;User Id=me;Password=swordfish;", "swordfish"),
        ("headers", f"Authorization: Bearer {RANDOM}", RANDOM),
        ("config", '{"db": {"password": "open sesame"}}', "sesame"),
        ("config", json.dumps('{"password": "open sesame"}'), "sesame"),
        ("config", "{'password': 'open sesame'}", "sesame"),
        ("api_key", '{"first": "swordfish"}', "swordfish"),
        ("credentials", '{"user": "me", "pass": 123456}', "123456"),
        ("trainshed_arguments", '["--hub-token", "swordfish"]', "swordfish"),
        ("trainshed_arguments", '["+db.password=sword,fish"]', "fish"),
        ("trainshed_arguments", "fit --password 'open sesame'", "sesame"),
    ],
)
def test_a_secret_is_found_inside_a_value(name, value, secret):
    for sent in (value, json.dumps(value)):
        masked = masker(**{name: sent}).text(f"{name}={sent}")
        assert "******" in masked
        assert secret not in masked


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("eos_token", "</s>"), ("token", "[MASK]"), ("pad_token", "<|finetune_right_pad_id|>")),
        *(("label_key", "category"), ("s3_key", "data/train/part-00001.csv"), ("PWD", "/home/me")),
        *(("max_tokens", "4096"), ("use_auth_token", "True"), ("secret_name", "prod/database")),
        *(("forward_pass", "fused"), ("secret_loss_weight", "0.25"), ("secret_size", "1000")),
        ("credentials", '{"user": "trainer", "host": "database", "port": 5432}'),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/opt/ml/input/data/keys/key.json"),
        ("repository", "ssh://git@git.invalid/a"),
        ("trainshed_arguments", '["--use_auth_token", "--split", "train"]'),
    ],
)
def test_what_only_sounds_secret_is_shown(name, value):
    line = f"--{name} {value}"
    assert masker(**{name: value}).text(line) == line


@pytest.mark.parametrize(
    "line",
    [
        "step=1000 train_loss=0.2531 val_loss=0.910004 lr=1000",
        "Epoch 1: train loss: 0.25, train/accuracy=0.5, train=0.1, abc=3",
        "{'train_runtime': 1000, 'train': 0.5} 1000/2000",
        "File /opt/ml/input/data/train, train.py, pretrain",
    ],
)
def test_weak_secrets_leave_metrics_and_paths_whole(line):
    secrets = masker(db_password="1000", url="postgresql://ml:train@db/x", api_key="abc")
    assert secrets.text(line) == line


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        ("['--db_password', '1000', '--n', '1000']", "['--db_password', '******', '--n', '1000']"),
        ("SM_HP_API_KEY=abc step=1", "SM_HP_API_KEY=****** step=1"),
        ("postgresql://ml:train@db/x", "postgresql://ml:******@db/x"),
        ("password=train loss=1", "password=****** loss=1"),
        ("\x1b[32mtrain\x1b[0m, ml/train@db", "\x1b[32m******\x1b[0m, ml/******@db"),
        ('"1000"', '"******"'),
    ],
)
def test_weak_secrets_are_masked_where_they_are_meant(line, masked):
    secrets = masker(db_password="1000", url="postgresql://ml:train@db/x", api_key="abc")
    assert secrets.text(line) == masked


_QUOTINGS = [str, repr, ascii, json.dumps, lambda text: repr(text.encode())]


@given(
    st.text("a '\"\\%é😀\t/$", max_size=8),
    st.sampled_from([str, shlex.quote, quote, quote_plus]),
    st.lists(st.sampled_from(_QUOTINGS), max_size=3),
)
def test_a_secret_is_masked_however_it_is_quoted(middle, first, quotings):
    text = secret = f"Left1{middle}Right2"
    for quoting in [first] if first is shlex.quote else [first, *quotings]:
        text = quoting(text)
    masked = Masker([secret]).bytes(f"a {text} b".encode())
    assert b"Left" not in masked
    assert b"Right" not in masked


def test_each_line_of_a_long_secret_is_masked():
    assert Masker(["first-1\nsecond-2"]).bytes(b"[0] first-1\n[0] second-2") == (
        b"[0] ******\n[0] ******"
    )
