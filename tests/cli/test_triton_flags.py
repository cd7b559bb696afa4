"""A start script for tritonserver, with one word changed."""

import json
import re

import pytest
from click.testing import CliRunner

import batchline
from batchline.cli import triton_flags
from batchline.cli.main import main
from support import ROOT, says
from support.gateway import Http, body_of
from support.models import ensemble, model, step, triton, write_repository

CHATTY = triton("""
    def initialize(self, args):
        pb.Logger.log_verbose("a verbose word")

    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("Y", r.inputs()[0].as_numpy())]) for r in requests]
    """)


def test_serve_takes_a_start_script_of_tritons(site):
    first = site.write(
        chatty=(model(), CHATTY),
        crashing=(model(), "import no_such_module"),
        over_crashing=ensemble(step("crashing", "X", "Y")),
        misspelt=model(max_batch_sise=1),
        over_misspelt=ensemble(step("misspelt", "X", "Y")),
    )
    across = ensemble(step("chatty", "X", "t"), step("double", "t", "Y"))
    second = write_repository(site.directory / "more", {"double": model(), "across": across})
    flags = f"""--model-repository={first} --model-repository {second} --exit-on-error=false
        --log-verbose=1 --log-format=ISO8601 --allow-grpc=false --http-address=localhost --id=mine
        --exit-timeout-secs=5 --http-thread-count=8 --allow-sagemaker=false
        --backend-config=python,a=1 --backend-config=python,b=2 --disable-auto-complete-config"""
    server = site.start("serve", "--redis", site.url, *flags.split(), forked=True).ready()
    http = Http(server)
    assert http.infer("across", body_of([3])).output() == [6]
    assert http.get("/v2").json["name"] == "mine"
    listening = re.findall(r"^(http|grpc|metrics) (\S+):", server.output, re.MULTILINE)
    assert listening == [("http", "localhost"), ("metrics", "127.0.0.1")]
    unused = sorted(re.findall(r"(\S+) has no effect", server.output))
    assert unused == ["--backend-config", "--disable-auto-complete-config", "--http-thread-count"]
    says(server.output, "a verbose word")

    index = {entry["name"]: entry for entry in http.post("/v2/repository/index").json}
    reasons = {name: e["reason"] for name, e in index.items() if e["state"] != "READY"}
    assert reasons.keys() == {"crashing", "over_crashing", "misspelt", "over_misspelt"}
    says(reasons["crashing"], "no_such_module")
    says(reasons["misspelt"], "max_batch_sise")
    says(reasons["over_crashing"], "needs 'crashing'")
    with pytest.raises(batchline.NotFound):
        site.client.infer("over_misspelt", {"X": [[1]]})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "--model-repository"),
        (". --grpc-use-ssl=1", "--tls-cert"),
        (". --http-restricted-api=model-repository:key=value", "--token-file"),
    ],
)
def test_a_flag_that_cannot_be_honoured_stops_the_start(flags, words, monkeypatch):
    for name in ("FORMAT", "VERBOSE"):  # So that they are put back afterwards.
        monkeypatch.setenv(f"BATCHLINE_LOG_{name}", "")
    result = CliRunner().invoke(main, ["serve", *flags.split()])
    assert result.exit_code == 2
    says(result.output, words)


def test_check_takes_several_repositories_whose_names_are_unique(tmp_path):
    first = write_repository(tmp_path / "first", {"m": model()})
    second = write_repository(tmp_path / "second", {"e": ensemble(step("m", "X", "Y"))})
    arguments = ["check", "--json", str(first), str(second)]
    reports = json.loads(CliRunner().invoke(main, arguments).output)["models"]
    assert [(r["name"], r["status"]) for r in reports] == [("e", "ready"), ("m", "ready")]
    write_repository(second, {"m": model()})
    says(CliRunner().invoke(main, arguments).output, f"'m' is in both {first} and {second}")


def test_the_migration_page_names_every_flag_that_is_refused():
    page = (ROOT / "docs" / "triton.md").read_text()
    [row] = re.findall(r"^\| (`--.*) \| refused \|", page, re.MULTILINE)
    refused = triton_flags.REFUSED | triton_flags.REFUSED_IF_TRUE
    assert set(re.findall("`--(.*?)`", row)) == refused.keys()
