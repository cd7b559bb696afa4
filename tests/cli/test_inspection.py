"""`status`, `trace`, `check --graph` and the logs."""

import json
import re

import numpy as np
import pytest

import batchline
from batchline.broker.telemetry.spans import read_trace
from batchline.core.tracing import Parent
from support import eventually, says
from support.commands import call_cli
from support.models import calling, ensemble, model, native, step, tensor, write_repository
from support.probe import RAISE, block, probe
from support.processes import run_cli
from support.streams import UNLUCKY, counter

FLAGS = ["--log-format", "json"]
PAIRS = {"preferred_batch_size": [2], "max_queue_delay_microseconds": 60 * 10**6}
MODELS = {
    "caller": (model(), calling("m")),
    "pairs": (model(dynamic_batching=PAIRS), calling("m")),
    "m": probe(dynamic_batching={}),
    "chain": ensemble(step("m", "X", "M"), step("m", "M", "Y")),
    "count": counter("generator"),
    "filled": probe(dynamic_batching={}),
    "picky": (model(), native('raise ValueError(requests[0].parameters["text"])')),
}


def command(served, *words):
    return call_cli(*words, "--redis", served.url, cwd=served.directory)


def test_status_shows_instances_backlog_fill_and_latency(served, gate):
    def status():
        report = json.loads(command(served, "status", "--json", "--interval", 0.05).stdout)
        return report, {item["name"]: item for item in report["models"]}

    served.client.infer("filled", {"X": [[1], [2]]})
    block(served.client, gate, "m")
    served.client.submit_many("m", [(None, {"X": [[n]] * 8}) for n in range(30)])
    report, models = status()
    assert (report["workers"], report["coordinators"]) == (1, 1)
    assert (models["m"]["ready"], models["m"]["instances"], models["m"]["unfinished"]) == (
        True,
        1,
        31,
    )
    assert models["m"]["oldest_seconds"] > 0
    assert (models["filled"]["batch_fill"], models["filled"]["successes"]) == (0.25, 1)
    assert models["filled"]["latency_ms"] > 0
    assert re.search(
        r"filled +yes +1 +0 +- +0/s +0 +25% +[\d.,]+ ms",
        command(served, "status", "--interval", 0.05).stdout,
    )

    watcher = served.start("status", "--watch", "--json", "--interval", 0.2, "--redis", served.url)
    eventually(lambda: "\n" in watcher.output)
    gate.open()

    def rates():
        lines = watcher.output.split("\n")[:-1]
        return [m["requests_per_second"] for line in lines for m in json.loads(line)["models"]]

    eventually(lambda: any(rates()))
    watcher.kill()


def test_trace_draws_each_step_and_keeps_the_tensors_between_them(served):
    result = command(served, "trace", "chain", "X=[[1, 2]]", "--save-tensors")
    assert result.returncode == 0, result.stderr
    assert re.findall(r"^(\S.*?) +\|.{32}\|", result.stdout, re.MULTILINE) == [
        "chain",
        "1 m",
        "2 m",
    ]
    says(result.stdout, "queue", "█", "instance-", "rows: 1", "X INT32[1, 2] -> Y INT32[1, 2]")
    saved = np.load(served.directory / "tensors.npz")
    assert {name: array.tolist() for name, array in saved.items()} == {
        "1.m.in.X": [[1, 2]],
        "1.m.out.Y": [[2, 4]],
        "2.m.in.X": [[2, 4]],
        "2.m.out.Y": [[4, 8]],
    }
    assert served.redis.keys(f"{{{served.namespace}}}:spans:*") == []


@pytest.mark.parametrize(("first", "status", "responses"), [(5, 0, 3), (UNLUCKY - 2, 1, 2)])
def test_trace_counts_a_streams_responses_and_keeps_the_last(served, first, status, responses):
    result = command(served, "trace", "count", f"X=[{first}, 3]", "--save-tensors", "last.npz")
    assert result.returncode == status, result.stderr
    says(result.stdout, f"X INT32[2] -> Y INT32[1] (responses: {responses})")
    assert np.load(served.directory / "last.npz")["1.count.out.Y"].item() == first + responses - 1


def test_trace_follows_a_models_call(served):
    spans = json.loads(command(served, "trace", "caller", "X=[[1]]", "--json").stdout)["spans"]
    assert [span["model"] for span in spans] == ["caller", "m"]
    assert spans[1]["parent_id"] == spans[0]["span_id"]


@pytest.mark.parametrize(("said", "models"), [({"named": 1}, ["m", "pairs"]), ({}, ["pairs"])])
def test_a_call_from_a_shared_batch_joins_only_the_trace_that_it_names(served, said, models):
    parents = [Parent.new(), Parent.new()]
    jobs = [
        served.client.submit("pairs", {"X": [[1]]}, traceparent=str(parent), parameters=said)
        for parent in parents
    ]
    for job, parent in zip(jobs, parents, strict=True):
        job.result()
        spans = read_trace(served.broker, parent.trace_id, with_tensors=False)
        assert [span.model for span in spans] == models


def test_trace_copes_with_a_misplaced_flag_and_a_terminal_that_lacks_its_marks(served):
    says(command(served, "trace", "chain", "--save-tensors", "X=1").stderr, "'X=1'", "put it last")
    words = ("trace", "chain", "X=1", "--redis", served.url)
    assert "#" in run_cli(*words, cwd=served.directory, env={"PYTHONIOENCODING": "latin-1"}).stdout


def test_a_fatal_error_is_logged_as_json_too(site):
    repository = site.write(m=(model(), "import no_such_module"))
    result = run_cli("worker", repository, "--redis", site.url, *FLAGS, cwd=site.directory)
    says(json.loads(result.stderr)["message"], "no_such_module")


def test_trace_shows_how_far_a_failed_request_got(served):
    result = command(served, "trace", "chain", f"X=[[{RAISE}]]", "--json")
    assert result.returncode == 1
    says(result.stderr, "blew up")
    assert [(s["model"], bool(s["error"])) for s in json.loads(result.stdout)["spans"]] == [
        ("chain", True),
        ("m", True),
    ]


def test_a_failure_is_logged_as_json_with_its_request_id(served):
    with pytest.raises(batchline.ModelError):
        served.client.infer("picky", {"X": [[1]]}, request_id='a"\nb', parameters={"text": "x"})
    records = [
        json.loads(line) for line in served.role.output.splitlines() if not line.startswith("ready")
    ]
    [record] = [record for record in records if record["role"] == "picky/1"]
    assert (record["level"], record["request_id"]) == ("ERROR", 'a"\nb')
    says(record["traceback"], "ValueError: x")


def test_a_callers_text_cannot_pass_for_a_line_of_the_log(site):
    site.write(picky=MODELS["picky"])
    server = site.worker().ready()
    forged = "\n2026-01-01 00:00:00,000 ERROR forged\r\x1b[2J"
    with pytest.raises(batchline.ModelError):
        site.client.infer("picky", {"X": [[1]]}, request_id=forged, parameters={"text": forged})
    says(server.output, f"(request {forged!r})")
    assert "\n2026-01-01" not in server.output
    assert "\x1b" not in server.output


@pytest.mark.parametrize("section", [{"when": ["m"]}, {"when": None}, ["when"]])
def test_check_draws_an_ensemble_whose_settings_are_faulty(tmp_path, section):
    write_repository(
        tmp_path, {"m": model(), "e": ensemble(step("m", "X", "Y"), batchline=section)}
    )
    says(call_cli("check", tmp_path, "--graph", cwd=tmp_path).stdout, 'e0_step1["m"]')


def test_check_draws_a_condition_beside_a_faulty_setting(tmp_path):
    section = {"when": {"m": "X"}, "result_ttl_seconds": -1}
    gated = ensemble(step("m", "Z", "Y"), inputs=["X", "Z"], batchline=section)
    write_repository(tmp_path, {"m": model(), "e": gated})
    says(call_cli("check", tmp_path, "--graph", cwd=tmp_path).stdout, "e0_in0 -.-> e0_step1")


def test_check_draws_ensembles_as_mermaid(site):
    judge = model(outputs=[tensor("Y", [1], "BOOL")])
    outer = ensemble(
        step("judge", "X", 'is "ok"'),
        step("chain", "X", "Y", model_version=1),
        batchline={"when": {"chain": 'is "ok"'}},
    )
    repository = site.write(m=model(), judge=judge, chain=MODELS["chain"], outer=outer)
    says(call_cli("check", repository, "--graph", "--json", cwd=site.directory).stderr, "not both")
    assert call_cli("check", repository, "--graph", cwd=site.directory).stdout.splitlines() == [
        "flowchart LR",
        '  subgraph e0["chain"]',
        '    e0_in0(["X"])',
        '    e0_step1["m"]',
        '    e0_step2["m"]',
        "    e0_in0 --> e0_step1",
        '    e0_step1 -->|"M"| e0_step2',
        '    e0_step2 --> e0_out0(["Y"])',
        "  end",
        '  subgraph e1["outer"]',
        '    e1_in0(["X"])',
        '    e1_step1["judge"]',
        '    e1_step2[["chain v1"]]',
        "    e1_in0 --> e1_step1",
        "    e1_in0 --> e1_step2",
        '    e1_step1 -.->|"is #34;ok#34;"| e1_step2',
        '    e1_step2 --> e1_out0(["Y"])',
        "  end",
    ]
