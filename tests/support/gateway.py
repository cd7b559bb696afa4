"""Plain HTTP to a gateway, with nothing in between that could tidy a request up."""

import contextlib
import http.client
import json
import ssl
from typing import NamedTuple

import trustme

from . import PATIENCE_S

FLAGS = ["--gateway=1"]


class Reply(NamedTuple):
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        """Strictly: Python's own parser would let NaN through."""

        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        size = int(self.headers.get("Inference-Header-Content-Length", len(self.body)))
        return json.loads(self.body[:size].decode(), parse_constant=refuse)

    @property
    def error(self):
        return self.json["error"]

    def output(self, name="Y"):
        assert self.status == 200, self.body
        return next(item["data"] for item in self.json["outputs"] if item["name"] == name)

    @property
    def events(self):
        return [parse_event(block) for block in self.body.decode().split("\n\n") if block]


def parse_event(block):
    fields = dict(line.split(": ", 1) for line in block.splitlines())
    return fields | {"data": json.loads(fields["data"])}


def next_event(response):
    return parse_event(b"".join(iter(response.readline, b"\n")).decode())


class Http:
    def __init__(self, role, protocol="http", tls=None):
        self.address, self._tls = role.listens(protocol), tls

    @contextlib.contextmanager
    def begin(self, method, path, body=None, headers=None):
        """Gives the connection once the request is sent. Leaving hangs up."""
        if self._tls:
            connection = http.client.HTTPSConnection(
                self.address, timeout=PATIENCE_S, context=self._tls
            )
        else:
            connection = http.client.HTTPConnection(self.address, timeout=PATIENCE_S)
        with contextlib.closing(connection):
            body = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, path, body, headers or {})
            yield connection

    def send(self, *request):
        with self.begin(*request) as connection:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path, headers=None):
        return self.send("GET", path, None, headers)

    def post(self, path, body=b"", headers=None):
        return self.send("POST", path, body, headers)

    def infer(self, model, body, headers=None):
        return self.post(f"/v2/models/{model}/infer", body, headers)


def tls_for_loopback(directory):
    """A gateway's flags for a new certificate, and a client's context that trusts it."""
    authority, trust, pem = trustme.CA(), ssl.create_default_context(), directory / "pem"
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    return [f"--tls-cert={pem}", f"--tls-key={pem}"], trust


def body_of(data, shape=None, name="X", datatype="INT32", **more):
    shape = [1, len(data)] if shape is None else shape
    return {"inputs": [{"name": name, "datatype": datatype, "shape": shape, "data": data}], **more}


def order(http, action, name, **parameters):
    return http.post(f"/v2/repository/models/{name}/{action}", {"parameters": parameters})


def is_ready(http, name):
    return http.get(f"/v2/models/{name}/ready").status == 200
