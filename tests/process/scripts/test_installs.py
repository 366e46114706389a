"""requirements.txt and setup.py, installed by the real pip into a throwaway environment."""

import base64
import http.server
import json
import threading

import pytest

from support.packages import wheel
from trainshed.client.local.processes import layer_environment

OFFLINE_PIP = {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": "/dev/null", "PIP_FIND_LINKS": ""}
ARN = "arn:aws:codeartifact:eu-west-1:123456789012:repository/team/wheels"


@pytest.fixture
def python(tmp_path):
    return layer_environment(tmp_path / "python")


@pytest.fixture
def codeartifact(tmp_path):
    """moto has no CodeArtifact. This answers its two calls, and serves one wheel to its token."""
    package = wheel(tmp_path / "index", "private")
    login = "Basic " + base64.b64encode(b"aws:to/ken+42").decode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self, body, kind="application/json", status=200):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def do_POST(self):
            self.answer({"authorizationToken": "to/ken+42"})

        def do_GET(self):
            if self.path.startswith("/v1/repository/endpoint"):
                self.answer({"repositoryEndpoint": f"{url}/pypi/wheels/"})
            elif self.headers["Authorization"] != login:
                self.answer(b"", status=401)
            elif self.path == "/pypi/wheels/simple/private/":
                self.answer(f'<a href="{package.name}">x</a>'.encode(), "text/html")
            else:
                self.answer(package.read_bytes(), "application/zip")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield url
        server.shutdown()


def test_requirements_are_installed_once_for_all_ranks(hosts, tree, python):
    tree.write({"trainshed_processes_per_host": 2}, script="import extra; print('has extra')")
    (tree.code / "requirements.txt").write_text(f"./{wheel(tree.code, 'extra').name}\r\n")
    assert hosts.run(tree, python=python, **OFFLINE_PIP) == [0]
    assert hosts.last[0].log.count("Successfully installed extra") == 1
    assert hosts.last[0].log.count("has extra") == 2


def test_pips_own_error_is_the_reason_on_every_host(hosts, python):
    trees = hosts.trees(2, script="")
    (trees[1].code / "requirements.txt").write_text("no-such-thing==9\n")
    assert hosts.run(*trees, python=python, **OFFLINE_PIP) == [255, 255]
    assert trees[0].reason == trees[1].reason
    assert "satisfies the requirement no-such-thing==9" in trees[0].headline


@pytest.mark.parametrize(("shell", "code"), [("true", 255), (": pip -r requirements.txt", 0)])
def test_a_shell_script_runs_without_its_requirements_only_if_it_sees_to_them(
    hosts, tree, python, shell, code
):
    tree.write({"sagemaker_program": "run.sh"}).code.mkdir()
    (tree.code / "run.sh").write_text(shell)
    (tree.code / "requirements.txt").write_text("no-such-thing==9\n")
    assert hosts.run(tree, python=python, **OFFLINE_PIP) == [code]
    assert "no-such-thing==9" in hosts.last[0].log


def test_replacing_nccl_is_warned_of(hosts, tree, python, tmp_path):
    for version in ("1.0", "2.0"):
        package = wheel(tmp_path, "nvidia_nccl_cu12", version)
        (tree.write(script="").code / "requirements.txt").write_text(str(package))
        assert hosts.run(tree, python=python, **OFFLINE_PIP) == [0]
        assert ("replaced nvidia_nccl_cu12 1.0 with 2.0" in hosts.last[0].log) == (version == "2.0")


def test_a_package_is_installed_and_run_as_a_module(hosts, tree, python):
    tree.write({"sagemaker_program": "tool.main"})
    (tree.code / "tool").mkdir(parents=True)
    (tree.code / "tool" / "__init__.py").write_text("WORD = 'packaged'")
    (tree.code / "tool" / "main.py").write_text("from . import WORD; print(WORD, __name__)")
    (tree.code / "setup.py").write_text("import setuptools; setuptools.setup(name='tool')")
    assert hosts.run(tree, python=python, **OFFLINE_PIP) == [0]
    assert "Successfully installed tool" in hosts.last[0].log
    assert "packaged __main__" in hosts.last[0].log


def test_build_tools_that_the_image_lacks_come_from_the_index(hosts, tree, python, tmp_path):
    wheel(tmp_path / "index", "build_helper")
    package = wheel(tmp_path, "tool")
    tree.write(script="import tool")
    (tree.code / "setup.py").touch()
    (tree.code / "pyproject.toml").write_text(
        "[build-system]\nrequires = ['build_helper']\nbuild-backend = 'own'\nbackend-path = ['.']"
    )
    (tree.code / "own.py").write_text(
        "import build_helper, shutil\n"
        "def build_wheel(folder, *_, **__):\n"
        f"    shutil.copy({str(package)!r}, folder)\n"
        f"    return {package.name!r}"
    )
    assert hosts.run(tree, python=python, **OFFLINE_PIP) == [255]
    assert "build_helper" in tree.headline
    index = OFFLINE_PIP | {"PIP_FIND_LINKS": str(tmp_path / "index")}
    assert hosts.run(tree, python=python, **index) == [0]


def test_without_an_index_the_reason_is_still_setup_pys_own_error(hosts, tree, python):
    (tree.write(script="").code / "setup.py").write_text("open('README.md')")
    assert hosts.run(tree, python=python, **OFFLINE_PIP) == [255]
    assert "README.md" in tree.headline


def test_an_install_has_its_own_deadline_and_the_warm_pools_cache(
    hosts, tree, python, tmp_path, monkeypatch
):
    monkeypatch.delenv("PIP_CACHE_DIR", raising=False)  # A job's own would win.
    tree.write({"trainshed_install_timeout": 15}, script="")
    (tree.code / "setup.py").write_text(
        "import os, time\n"
        f"open({str(tmp_path / 'seen')!r}, 'w').write(os.environ['PIP_CACHE_DIR'])\n"
        "time.sleep(600)"
    )
    pool = {"SAGEMAKER_MANAGED_WARMPOOL_CACHE_DIRECTORY": str(tmp_path / "pool")}
    assert hosts.run(tree, python=python, **pool, **OFFLINE_PIP) == [255]
    assert "trainshed_install_timeout" in tree.headline
    assert (tmp_path / "seen").read_text() == str(tmp_path / "pool" / "pip")


def test_codeartifact_is_pips_index_and_its_token_is_not_logged(hosts, tree, python, codeartifact):
    (tree.write(script="import private").code / "requirements.txt").write_text("private")
    variables = {"CA_REPOSITORY_ARN": ARN, "AWS_ENDPOINT_URL": codeartifact, "PIP_NO_INDEX": "0"}
    assert hosts.run(tree, python=python, PIP_NO_CACHE_DIR="1", **OFFLINE_PIP | variables) == [0]
    assert "/pypi/wheels/simple" in hosts.last[0].log
    assert "ken" not in hosts.last[0].log.replace(str(tree.root.parent), "")


def test_a_malformed_repository_is_named(hosts, tree, python):
    (tree.write(script="").code / "requirements.txt").write_text("private")
    assert hosts.run(tree, python=python, CA_REPOSITORY_ARN="wheels", **OFFLINE_PIP) == [255]
    assert "CA_REPOSITORY_ARN: expected arn:aws:codeartifact" in tree.headline
