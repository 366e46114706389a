"""Downloads go to the big volume, and what an image has in its home is still found."""

import json

import pytest

from trainshed.contract.job import read_job
from trainshed.contract.layout import Layout
from trainshed.dispatch.caches import WARM_POOL_VARIABLE, cache_variables
from trainshed.supervise.code.caches import link_caches


def variables_for(tree, environment):
    job = read_job(tree.write(script=""), environment)
    return cache_variables(job._replace(layout=Layout()))


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_caches_go_to_tmp_or_the_warm_pool_unless_the_job_says_otherwise(tree):
    assert variables_for(tree, {})["XDG_CACHE_HOME"].startswith("/tmp/")
    pooled = variables_for(tree, {WARM_POOL_VARIABLE: "/pool", "KERAS_HOME": "/mine"})
    assert pooled["XDG_CACHE_HOME"].startswith("/pool/")
    assert "KERAS_HOME" not in pooled


def test_local_processes_keep_their_users_caches(tree):
    assert not variables_for(tree, {}).keys() & tree.plan().variables.keys()


def test_a_warm_pool_keeps_downloads_but_not_the_last_jobs_login_or_image(tmp_path):
    home, cache = tmp_path / "home", tmp_path / "pool" / ".cache"
    write(home / ".cache/huggingface/hub/models--baked/weights")
    link_caches({"XDG_CACHE_HOME": str(cache)}, home, may_change_home=True)
    write(cache / "huggingface/hub/models--new/weights")
    write(cache / "huggingface/token")

    home.rename(tmp_path / "last home")
    home.mkdir()
    link_caches({"XDG_CACHE_HOME": str(cache)}, home, may_change_home=True)
    assert [each.name for each in (home / ".cache/huggingface/hub").iterdir()] == ["models--new"]
    assert not (cache / "huggingface/token").exists()


def test_a_home_outside_a_container_is_only_read(tmp_path):
    home, cache = tmp_path / "home", tmp_path / "big" / ".cache"
    write(home / ".cache/huggingface/token", "mine")
    before = sorted(home.rglob("*"))
    for _ in range(2):
        link_caches({"XDG_CACHE_HOME": str(cache)}, home, may_change_home=False)
    assert (cache / "huggingface/token").read_text() == "mine"
    assert sorted(home.rglob("*")) == before


@pytest.mark.container
def test_the_libraries_find_a_baked_model_and_download_to_tmp(network, tree):
    script = """
        import json, os, subprocess, huggingface_hub, torch
        places = {
            "baked": huggingface_hub.hf_hub_download("baked", "config.json", local_files_only=True),
            "hub": huggingface_hub.constants.HF_HUB_CACHE,
            "torch": torch.hub.get_dir(),
            "torch by hand": os.path.expanduser("~/.cache/torch/hub"),
            "keras": os.path.expanduser("~/.keras"),
            "pip": subprocess.check_output(["pip", "cache", "dir"], text=True).strip(),
        }
        real = {name: os.path.realpath(path) for name, path in places.items()}
        json.dump(real, open("seen", "w"))
    """
    baked = tree.write(script=script).root / "home/.cache/huggingface/hub/models--baked"
    write(baked / "refs/main", "a" * 40)
    write(baked / "snapshots" / ("a" * 40) / "config.json")
    assert network.start(tree, options=["--env", "HOME=/opt/ml/home"]).wait() == 0
    seen = json.loads((tree.code / "seen").read_text())
    assert seen.pop("baked").startswith("/opt/ml/home/")
    assert seen["torch"] == seen["torch by hand"]
    assert all(path.startswith("/tmp/") for path in seen.values()), seen
