"""The pods' commands run as processes, and a real Prometheus answers for them. The test is KEDA."""

import json
import math
import re

import pytest
import yaml

from batchline.workers.devices import gauges
from support import PATIENCE_S, ROOT, eventually
from support.deployments import DEPLOY, of_kind, pod_launch
from support.gateway import Http
from support.prometheus import Prometheus

DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/batchline.json").read_text())
PANELS = {
    panel["title"]: [target["expr"] for target in panel["targets"]]
    for panel in DASHBOARD["panels"]
    if panel["type"] != "row"
}
[GROUP] = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
ALERTS = {rule["alert"]: rule["expr"] for rule in GROUP["rules"]}
SELECTOR = re.compile(r"\b(?:nv_|batchline_|up\b)\w*(?:\{.*?\})?")

STEPS, POOLS = ["best", "softmax"], ["worker-best", "worker-softmax"]
MODELS = sorted([*STEPS, "classify"])
SCORES = {"SCORES": [[1.0, 2.0, 3.0]]}


class Cluster:
    def __init__(self, site, prometheus):
        self.client, self._site, self._prometheus, self._pods = site.client, site, prometheus, {}

    def start(self, *names):
        """Only addresses differ from the pod's."""
        for name in names:
            launch = pod_launch(name)
            arguments = [a.replace("/models", str(ROOT / "cli/starter")) for a in launch.arguments]
            arguments += ["--step-port=0"] if name == "coordinator" else []
            here = {"URL": self._site.url, "HOST": "127.0.0.1", "METRICS_PORT": "0"}
            env = launch.env | {f"BATCHLINE_{key}": value for key, value in here.items()}
            self._pods[name] = self._site.start(*arguments, env=env)
        for name in names:
            self._pods[name].ready()
            self._probe(name)
        self._list()

    def stop(self, *names):
        assert [self._pods.pop(name).stop() for name in names] == [0] * len(names)
        self._list()

    def replicas(self, pool):
        """As the autoscaler would have it, which takes exactly one number from each query."""
        wanted = []
        for trigger in of_kind("ScaledObject")[pool]["spec"]["triggers"]:
            [value] = self._prometheus.ask(trigger["metadata"]["query"]).values()
            wanted.append(math.ceil(value / float(trigger["metadata"]["threshold"])))
        return max(wanted)

    def wants(self, *counts):
        eventually(lambda: tuple(map(self.replicas, POOLS)) == counts, f"{counts} replicas")

    def _probe(self, name):
        [container] = of_kind("Deployment")[name]["spec"]["template"]["spec"]["containers"]
        http = Http(self._pods[name], "http" if name == "gateway" else "metrics")
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            path = container[probe]["httpGet"]["path"]
            eventually(lambda path=path: http.get(path).status == 200, f"{name}'s {probe}")

    def _list(self):
        self._prometheus.scrape(
            (name.partition("-")[0], pod.listens("metrics")) for name, pod in self._pods.items()
        )


@pytest.fixture
def prometheus(tmp_path):
    server = Prometheus(tmp_path)
    yield server
    server.role.kill()


def test_a_fleet_sleeps_and_wakes_and_every_query_tells_the_truth(site, prometheus):
    cluster = Cluster(site, prometheus)
    cluster.start("gateway", "coordinator")
    prometheus.ready()
    eventually(lambda: len(prometheus.ask("up == 1")) == 2, "the first scrapes")

    # Nothing is registered, so workers are wanted. Once one has run, none is.
    cluster.wants(1, 1)
    cluster.start("worker-softmax")
    cluster.stop("worker-softmax")
    cluster.wants(0, 0)
    eventually(lambda: firing(prometheus) == {}, "Prometheus to forget the worker's port")

    # Both steps wake, though only the ensemble has requests and `best` has never run.
    jobs = [cluster.client.submit("classify", SCORES)]
    cluster.wants(1, 1)
    unserved = {"BatchlineModelUnserved": [f"{step} ours" for step in STEPS]}
    eventually(lambda: firing(prometheus) == unserved, "the alert")

    # A backlog asks for more of the step that holds it up.
    jobs += [cluster.client.submit("classify", SCORES) for _ in range(299)]
    backlog = {"best": 1, "classify": 300, "softmax": 300}
    eventually(lambda: prometheus.ask(panel("Demand")) == backlog, "the whole backlog")
    cluster.wants(1, 5)
    assert 0 < prometheus.ask(panel("Oldest request"))["classify"] < 4 * PATIENCE_S

    # With the work done there is no demand, but recent traffic keeps a pod of each.
    cluster.start(*POOLS)
    assert {job.result(PATIENCE_S)["CLASS"].item() for job in jobs} == {2}
    done = "sum by (model) (nv_inference_request_success)"
    eventually(lambda: prometheus.ask(done) == dict.fromkeys(MODELS, 300), "the counters")
    eventually(lambda: prometheus.ask(panel("Demand")) == dict.fromkeys(MODELS, 0), "no demand")
    cluster.wants(1, 1)

    check_dashboard(prometheus)
    assert firing(prometheus) == {}
    for selector in SELECTOR.findall(" ".join([*ALERTS.values(), *map(panel, PANELS)])):
        assert selector.startswith("nv_gpu_") or prometheus.ask(selector), selector


def panel(title, index=0):
    query = PANELS[title][index].replace("$namespace", "ours").replace("$model", ".*")
    return query.replace("$__rate_interval", "5m")


def firing(prometheus):
    """Without waiting out their `for`."""
    found = {name: sorted(prometheus.ask(query)) for name, query in ALERTS.items()}
    return {name: series for name, series in found.items() if series}


def check_dashboard(prometheus):
    processes = {"coordinator": 1, "gateway": 1, "worker": 2}
    eventually(lambda: prometheus.ask(panel("Processes")) == processes, "every port")
    zero, some = (lambda v: v == 0), (lambda v: v > 0)
    expected = {
        "Requests": (MODELS, some),
        "Failures": ([], zero),
        "Mean latency": (MODELS, lambda v: 0 < v < 4 * PATIENCE_S),
        "Demand": (MODELS, zero),
        "Oldest request": (MODELS, zero),
        "Ready instances": (MODELS, lambda v: v == 1),
        "Batch fill": (STEPS, lambda v: 1 / 33 < v < 1.001),
        "Wait for a batch": (STEPS, lambda v: 0 < v < 300),
        "Mean compute time": (MODELS, lambda v: 0 < v < PATIENCE_S),
        "Processes": (sorted(processes), some),
        "Retries and dead letters": (MODELS, zero),
        "Bytes between steps": (["device", "inline", "shared"], lambda v: v >= 0),
        "GPU utilization": ([], some),
        "GPU memory": ([], some),
        "Copies to and from GPUs": (["device_to_host", "host_to_device"], zero),
    }
    assert expected.keys() == PANELS.keys()
    for title, (series, is_sensible) in expected.items():
        for index in range(len(PANELS[title])):
            found = prometheus.ask(panel(title, index))
            assert sorted(found) == series, (title, found)
            assert all(map(is_sensible, found.values())), (title, found)
    assert prometheus.ask(panel("Bytes between steps"))["inline"] > 0


def test_every_query_keeps_fleets_apart():
    for name, query in ALERTS.items():
        assert all("namespace" in labels for labels in re.findall(r"by \((.*?)\)", query)), name
    for title, queries in PANELS.items():
        assert all("$namespace" in each for each in SELECTOR.findall(" ".join(queries))), title


def test_the_gpu_panels_name_gauges_that_workers_have():
    named = set(re.findall(r"nv_gpu_\w+", json.dumps(DASHBOARD)))
    assert named
    assert named <= {gauges.GPU_PREFIX + name for name in gauges._GAUGES}
