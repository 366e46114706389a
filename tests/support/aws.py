"""A stand-in for AWS on loopback, and the variables that keep clients away from the real one."""

import json
import logging
import secrets
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_MAX_ATTEMPTS": "1",
}


class Moto:
    def __init__(self):
        import boto3
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self._server.start()
        self.url = f"http://127.0.0.1:{self._server.get_host_and_port()[1]}"
        self.client = lambda service: boto3.client(service, endpoint_url=self.url)
        self.s3 = self.client("s3")

    def bucket(self, files=None):
        """A new bucket's name. `files` maps keys to their content."""
        name = f"test-{secrets.token_hex(4)}"
        self.s3.create_bucket(Bucket=name)
        for key, content in (files or {}).items():
            self.s3.put_object(Bucket=name, Key=key, Body=content)
        return name

    def contents(self, bucket):
        keys = [item["Key"] for item in self.s3.list_objects_v2(Bucket=bucket).get("Contents", [])]
        return {key: self.s3.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}

    def stop(self):
        """moto keeps its state in the process, where the next server would find it."""
        urllib.request.urlopen(f"{self.url}/moto-api/reset", b"").close()
        self._server.stop()


class ScriptedAws:
    """For a real process, what botocore's stubber is for this one.

    `answers` maps an operation, or the path of a GET, to its HTTP status and JSON body.
    """

    def __init__(self):
        self.answers, self.calls = {}, []
        scripted = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                operation = self.headers.get("X-Amz-Target", "").rpartition(".")[2] or self.path
                scripted.calls.append(operation)
                status, content = scripted.answers[operation]
                body = json.dumps(content).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
