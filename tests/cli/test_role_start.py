"""What a role says about its flags, and when `serve` says where it is."""

import contextlib
import re
import socket
import urllib.request

from support import eventually, says
from support.models import model
from support.processes import free_port, run_cli


def unused(output):
    return sorted(re.findall(r"WARNING .*?\] (\S+) .*has no effect", output))


def test_serve_names_the_flags_that_cannot_apply_and_serves(site):
    flags = "--data-dir d --http-port 1 --strict-readiness 0 --cuda-ipc --lease 5 --host 127.0.0.1"
    explicit = "--model-control-mode explicit --load-model * --load-model typo"
    server = site.serve(*flags.split(), *explicit.split(), m=model())
    expected = ["--cuda-ipc", "--data-dir", "--http-port", "--load-model", "--strict-readiness"]
    assert unused(server.output) == expected  # Not --grpc-port, whose variable is set.


def test_a_worker_names_the_flags_that_cannot_apply(site):
    flags = f"--redis {site.url} --host 127.0.0.1 --model-control-mode explicit --model typo"
    repository = site.write(m=model())
    worker = site.start("worker", repository, *flags.split(), env={"BATCHLINE_METRICS_PORT": ""})
    assert unused(worker.ready().output) == ["--host", "--model"]


def test_a_gateway_names_the_flags_that_cannot_apply(tmp_path):
    (tmp_path / "token").write_text("a")
    flags = "--lease 5 --max-request-bytes 10 --max-json-bytes 20 --token-file token"
    absent = f"unix://{tmp_path}/absent"
    result = run_cli(
        "gateway", "--redis", absent, *flags.split(), cwd=tmp_path, env={"BATCHLINE_TOKEN": "b"}
    )
    assert unused(result.stderr) == ["$BATCHLINE_TOKEN", "--lease", "--max-json-bytes"]


def test_the_url_is_written_before_the_gateway_says_that_it_is_ready(site):
    port, repository = free_port(), site.write(m=(model(), "import time; time.sleep(600)"))
    site.start(
        "serve", repository, "--redis", site.url, "--http-port", port, "--strict-readiness=0"
    )

    def is_ready():
        url = f"http://127.0.0.1:{port}/v2/health/ready"
        with contextlib.suppress(OSError), urllib.request.urlopen(url):
            return True

    eventually(is_ready)
    assert (site.directory / ".batchline/url").read_text() == site.url


def test_a_serve_that_fails_to_start_leaves_the_url_of_the_one_that_runs(site):
    path = site.directory / ".batchline/url"
    path.parent.mkdir()
    path.write_text("unix:///the/first")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = site.start(
            "serve", site.write(m=model()), "--redis", site.url, "--http-port", port
        )
        assert server.wait() == 1
    says(server.output, "choose another --http-port")
    assert path.read_text() == "unix:///the/first"
