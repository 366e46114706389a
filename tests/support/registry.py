"""Debian's docker-registry on loopback, which takes the password that moto's ECR hands out."""

import base64
import os
import shutil
import socket
import urllib.request
from pathlib import Path

import boto3

from trainshed.contract.machine import free_port

from .processes import Logged, wait_until
from .samples import missing


class Registry:
    def __init__(self, folder, moto):
        if not shutil.which("docker-registry"):
            missing("Debian's docker-registry is not installed")
        import bcrypt

        self.ecr = boto3.client("ecr", endpoint_url=moto.url)
        self._token = self.ecr.get_authorization_token()["authorizationData"][0][
            "authorizationToken"
        ]
        user, _, self.password = base64.b64decode(self._token).decode().partition(":")
        hashed = bcrypt.hashpw(self.password.encode(), bcrypt.gensalt(4)).decode()
        (folder / "htpasswd").write_text(f"{user}:{hashed}\n")
        port = free_port()
        self.host = f"127.0.0.1:{port}"
        (folder / "registry.yml").write_text(
            f"version: 0.1\nhttp: {{addr: '{self.host}'}}\n"
            f"storage: {{filesystem: {{rootdirectory: '{folder}/stored'}}}}\n"
            f"auth: {{htpasswd: {{realm: test, path: '{folder}/htpasswd'}}}}\n"
        )
        self._server = Logged(
            ["docker-registry", "serve", folder / "registry.yml"], folder / "registry.log"
        )
        # The login goes to a folder of the test's, and not among the user's own.
        (folder / "docker").mkdir()
        usual = Path(os.environ.get("DOCKER_CONFIG", Path.home() / ".docker"))
        (folder / "docker" / "cli-plugins").symlink_to(usual / "cli-plugins")
        self.environment = os.environ | {
            "DOCKER_CONFIG": str(folder / "docker"),
            "AWS_ENDPOINT_URL": moto.url,
        }

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_until(listens, "the registry")

    def media_type(self, repository, tag):
        kinds = ("oci.image.manifest.v1", "oci.image.index.v1", "docker.distribution.manifest.v2")
        accepted = ", ".join(f"application/vnd.{kind}+json" for kind in kinds)
        headers = {"Authorization": f"Basic {self._token}", "Accept": accepted}
        request = urllib.request.Request(
            f"http://{self.host}/v2/{repository}/manifests/{tag}", headers=headers
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.headers["Content-Type"]

    def stop(self):
        self._server.end()
