"""moto's S3 on loopback, which notes every request and can be made to fail or dawdle."""

import logging
import os
import threading
import uuid

import requests
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server


class S3Service:
    def __init__(self):
        self.requests = []  # (method, path)
        self.trouble = None  # Takes the same two, and may sleep, or return a status to fail with.
        self._moto = create_backend_app("s3")
        self._creating = threading.Lock()
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self._url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self._url,
            "AWS_ENDPOINT_URL_S3": self._url,
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()

    def new_bucket(self):
        name = f"test-{uuid.uuid4().hex[:8]}"
        requests.put(f"{self._url}/{name}", timeout=30).raise_for_status()
        self.requests.clear()
        return f"s3://{name}"

    def _serve(self, environment, respond):
        request = environment["REQUEST_METHOD"], environment["PATH_INFO"]
        self.requests.append(request)
        if status := self.trouble and self.trouble(*request):
            environment["wsgi.input"].read(int(environment.get("CONTENT_LENGTH") or 0))
            respond(f"{status} Made up", [("Content-Type", "application/xml")])
            body = f"<Error><Code>{'AccessDenied' if status == 403 else 'InternalError'}</Code></Error>"
            return [] if request[0] == "HEAD" else [body.encode()]  # A client rejects an answer to HEAD with a body.
        if request[0] == "PUT" and "HTTP_IF_NONE_MATCH" in environment:
            with self._creating:  # moto looks and then writes, where S3 does both at once.
                return self._moto(environment, respond)
        return self._moto(environment, respond)
