"""Installs the code's requirements, and the code itself if it is a package."""

import os
import re
import subprocess
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import quote, urlsplit

from ...contract.code import read_source
from ...contract.errors import JobError
from ...contract.machine import installed_versions
from ...contract.secrets import Masker
from ...dispatch.caches import WARM_POOL_VARIABLE

_REPOSITORY_VARIABLE = "CA_REPOSITORY_ARN"
_REPOSITORY_ARN = re.compile(r"arn:[^:]+:codeartifact:([^:]+):([^:]+):repository/([^/]+)/(.+)")
_FRAGILE = re.compile(r"torch|tensorflow(_cpu)?|nvidia_nccl_cu\d+")
"""NCCL, Horovod and the network plugins are built to match these."""
_PIP_ERROR = re.compile(r"\b(ERROR|error|\w+Error):")
_PIP_SUMMARY = re.compile(
    r"subprocess-exited-with-error|metadata-generation-failed|Failed building|failed-wheel-build"
    r"|Failed to build|command .* failed"
)
_ISOLATED: list[str] = []
_IN_PLACE = ["--no-build-isolation", "--check-build-dependencies"]
_GOT_NO_BUILD_TOOLS = re.compile(
    r"Installing (build|backend) dependencies.*error|Some build dependencies|BackendUnavailable"
)
_FAILED_TO_BUILD = re.compile(rf"{_GOT_NO_BUILD_TOOLS.pattern}|{_PIP_SUMMARY.pattern}")


def install(python: str, folder: Path, arguments: list[str]) -> None:
    """`arguments` say what pip is to install."""
    environment = dict(os.environ)
    if cache := environment.get(WARM_POOL_VARIABLE):
        environment.setdefault("PIP_CACHE_DIR", str(Path(cache, "pip")))
    masker = Masker()
    if repository := environment.get(_REPOSITORY_VARIABLE):
        # In a variable, since a command line shows in process lists and error messages.
        environment["PIP_INDEX_URL"], masker = _codeartifact_index(repository)
    pip = partial(_run_pip, python=python, folder=folder, environment=environment, masker=masker)
    before = installed_versions(python)
    # The requirements come first, since building the code may need them.
    if requirements := [word for word in arguments if word != "."]:
        _install_either_way(requirements, _ISOLATED, pip)
    if "." in arguments:
        # Going without an index first spares an offline job pip's retries. But only an isolated
        # build installs setup_requires, and one without them may quietly leave things out.
        setup = read_source(folder / "setup.py") + read_source(folder / "setup.cfg")
        _install_either_way(["."], _ISOLATED if "setup_requires" in setup else _IN_PLACE, pip)
    after = installed_versions(python)
    for name, version in before.items():
        if _FRAGILE.fullmatch(name) and after.get(name) != version:
            print(
                f"trainshed: Warning: the install replaced {name} {version} with "
                f"{after.get(name)}. Horovod, NCCL and its network plugins may no longer match it."
            )


def _install_either_way(
    arguments: list[str], first: list[str], pip: Callable[[list[str]], str]
) -> None:
    """pip's isolated builds need an index, and the others need their tools in the image."""
    command = f"pip install {' '.join(arguments)}"
    print(f"trainshed: Running {command}", flush=True)
    failure = pip([*first, *arguments])
    if _FAILED_TO_BUILD.search(failure):
        second, origin = (_IN_PLACE, "image") if first == _ISOLATED else (_ISOLATED, "index")
        print(f"trainshed: Trying again, with the {origin}'s build tools.", flush=True)
        again = pip([*second, *arguments])
        # The try that got as far as building knows more of the cause.
        failure = failure if _GOT_NO_BUILD_TOOLS.search(again) else again
    if failure:
        raise JobError(f"{command} failed: {_cause(failure.splitlines())}")


def _run_pip(
    arguments: list[str], python: str, folder: Path, environment: dict[str, str], masker: Masker
) -> str:
    """The end of its output, if it failed."""
    last_lines: deque[str] = deque(maxlen=300)
    with subprocess.Popen(
        [python, "-m", "pip", "install", "--no-input", "--progress-bar=off", *arguments],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as pip:
        for line in pip.stdout or ():
            last_lines.append(masker.text(line.rstrip()))
            print(last_lines[-1], flush=True)
    if not pip.returncode:
        return ""
    return "\n".join(last_lines) or f"pip ended with {pip.returncode}."


def _cause(lines: list[str]) -> str:
    """The compiler's or the resolver's own words come before pip's summary of them."""
    errors = [line.strip() for line in lines if _PIP_ERROR.search(line)]
    errors.sort(key=lambda line: bool(_PIP_SUMMARY.search(line)))
    if any("NewConnectionError" in line or "ConnectTimeoutError" in line for line in lines):
        remedy = "Give the job a network, or build the packages into the image."
        errors.insert(1, f"pip could not reach its index. {remedy}")
    shortened = (re.sub(r"\(from versions: .{80,}\)", "", line) for line in errors or lines[-3:])
    return "\n".join(dict.fromkeys(shortened))


def _codeartifact_index(arn: str) -> tuple[str, Masker]:
    match = _REPOSITORY_ARN.fullmatch(arn)
    if not match:
        raise JobError(
            f"{_REPOSITORY_VARIABLE}: expected arn:aws:codeartifact:REGION:ACCOUNT:repository/"
            f"DOMAIN/NAME, but got {arn!r}."
        )
    region, owner, domain, repository = match.groups()
    try:
        import boto3

        client = boto3.client("codeartifact", region_name=region)
        token = client.get_authorization_token(domain=domain, domainOwner=owner)
        endpoint = client.get_repository_endpoint(
            domain=domain, domainOwner=owner, repository=repository, format="pypi"
        )
    except Exception as error:  # boto3's errors have no common base.
        raise JobError(f"{_REPOSITORY_VARIABLE}: {arn} cannot be used: {error}") from None
    url = urlsplit(endpoint["repositoryEndpoint"])
    password = quote(token["authorizationToken"], safe="")
    index = f"{url.scheme}://aws:{password}@{url.netloc}{url.path.rstrip('/')}/simple/"
    return index, Masker([password, token["authorizationToken"]])
