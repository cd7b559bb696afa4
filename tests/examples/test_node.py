"""examples/node has none of our code, only what docs/wire-format.md says."""

import json
import shutil
import socket
import subprocess

import pytest

import batchline
from support import PATIENCE_S, ROOT, eventually, lacking, says
from support.models import model, native, tensor

KINDS = [tensor("TEXT", [2], "BYTES"), tensor("N", [1], "INT64"), tensor("F", [1], "FP64")]
ECHO = (model(KINDS, KINDS), native("return inputs"))

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    if not (shutil.which("node") and shutil.which("npm")):
        lacking("Node.js and npm are not installed")
    folder = tmp_path_factory.mktemp("node") / "example"
    shutil.copytree(ROOT / "examples/node", folder, ignore=shutil.ignore_patterns("node_modules"))
    install = ["npm", "ci", "--ignore-scripts", "--no-audit", "--prefer-offline"]
    done = subprocess.run(install, cwd=folder, capture_output=True, text=True, timeout=200)
    if done.returncode:
        lacking(f"npm could not install the example's packages: {done.stderr}")

    def run(*arguments):
        done = subprocess.run(
            ["node", *arguments], cwd=folder, capture_output=True, text=True, timeout=PATIENCE_S
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return run


def test_the_producer_and_the_consumer_get_right_answers_and_leave_nothing_behind(node, site):
    shutil.copytree(ROOT / "cli/starter", site.repository)
    site.serve()
    tag = f"{{{site.namespace}:classify:0}}"
    stream = f"{tag}:stream:classes"
    for group in ("printers", "others"):
        site.redis.xgroup_create(stream, group, "0", mkstream=True)

    inbox, mistake, job = node("producer.js", site.url)
    assert (inbox, job) == ("inbox 1", "job 2")
    says(mistake, "INVALID_REQUEST", "'SCORES' is INT32")
    eventually(lambda: site.redis.xlen(stream) == 2, "both responses")

    def consume(group):
        lines = node("consumer.js", site.url, group, "0.1")
        return sorted((line.partition("@")[0], line.split()[1]) for line in lines)

    # As if the consumer had died with one in hand.
    site.redis.xreadgroup("printers", socket.gethostname(), {stream: ">"}, count=1)
    assert consume("printers") == [("first", "0"), ("second", "3")]
    assert (site.redis.xlen(stream), site.redis.hget(f"{tag}:load", "requests")) == (2, b"2")
    assert consume("others") == [("first", "0"), ("second", "3")]
    assert (site.redis.xlen(stream), site.redis.exists(f"{tag}:load")) == (0, 0)


def test_a_job_from_node_reads_the_same_there_and_in_python(node, site):
    url = site.start("serve", site.write(echo=ECHO), "--gateway=0", forked=True).ready().url
    script = """
        import { Model, tensor } from "./batchline.js";
        const echo = new Model(process.argv[1], "echo");
        await echo.submit("é-1", {
          TEXT: tensor("BYTES", [1, 2], ["", "café"]),
          N: tensor("INT64", [1, 1], [-(2n ** 62n) - 1n]),
          F: tensor("FP64", [1, 1], [0.1]),
        });
        const { TEXT, N, F } = (await echo.result("é-1")).outputs;
        console.log(JSON.stringify([TEXT.shape, ...[TEXT, N, F].map((t) => t.values.map(String))]));
        echo.close();
    """
    [line] = node("--input-type=module", "-e", script, url)
    assert json.loads(line) == [[1, 2], ["", "café"], [str(-(2**62) - 1)], ["0.1"]]
    with batchline.Client(url) as client:
        response = client.job("echo", "é-1").result(PATIENCE_S)
    assert {name: array.tolist() for name, array in response.items()} == {
        "TEXT": [[b"", "café".encode()]],
        "N": [[-(2**62) - 1]],
        "F": [[0.1]],
    }
