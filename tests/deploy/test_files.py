"""What can be known of the files in deploy/ without a container engine or a cluster."""

import os
import re
import tomllib
from pathlib import Path

import pytest
import yaml

from batchline.cli.main import main
from support import ROOT, lacking
from support.deployments import (
    DEPLOY,
    PASSWORDS,
    POD_IP,
    attempt,
    compose_launch,
    compose_services,
    image_launch,
    instructions,
    manifests,
    of_kind,
    output_of,
    pod_launch,
)

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DOCKERFILES = ["Dockerfile", "Dockerfile.cuda"]
SERVICES = ["coordinator", "gateway", "gpu-worker", "worker"]
PODS = ["coordinator", "gateway", "worker-best", "worker-gpu", "worker-softmax"]
[JOB] = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
[LOOKUP] = JOB["dns_sd_configs"]


@pytest.fixture
def parse(monkeypatch):
    """The settings that the real command line makes of a launch. It starts nothing."""

    def parse(launch):
        name, *arguments = launch.arguments
        command = main.commands[name]
        variables = [p.envvar for p in command.params if p.envvar]
        known = {v for each in variables for v in ([each] if isinstance(each, str) else each)}
        assert {v for v in launch.env if v.startswith("BATCHLINE_")} <= known
        monkeypatch.setattr(os, "environ", dict(launch.env))
        arguments = [str(ROOT / "cli/starter") if a == "/models" else a for a in arguments]
        try:
            return command.make_context(name, arguments).params
        finally:
            monkeypatch.undo()

    return parse


def check_reachable(settings):
    assert (settings["host"], settings["metrics_port"]) == ("0.0.0.0", LOOKUP["port"])


@pytest.mark.parametrize("dockerfile", DOCKERFILES)
def test_an_image_serves_its_models_and_not_as_root(parse, dockerfile):
    check_reachable(parse(image_launch(dockerfile)))
    assert int(dict(instructions(dockerfile))["USER"]) > 0  # Kubernetes can only check a number.
    extras = re.search(r"ARG EXTRAS=(.*)", (DEPLOY / dockerfile).read_text())[1].split(",")
    assert set(extras) <= PROJECT["project"]["optional-dependencies"].keys()


def test_the_build_context_is_exactly_what_the_package_needs():
    kept = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    project, folders = PROJECT["project"], PROJECT["tool"]["setuptools"]["package-dir"].values()
    assert set(kept) == {*folders, *project["license-files"], project["readme"], "pyproject.toml"}


@pytest.mark.parametrize("name", SERVICES)
def test_a_compose_role_is_reachable_checked_and_given_time_to_drain(parse, name):
    service, settings = compose_services()[name], parse(compose_launch(name))
    check_reachable(settings)
    assert int(service["stop_grace_period"].removesuffix("s")) > settings["drain_timeout_s"]
    port = settings.get("http_port", settings["metrics_port"])
    assert f":{port}/v2/health/ready" in service["healthcheck"]["test"][-1]
    aliases = (service["networks"]["default"] or {}).get("aliases", ())
    assert service["command"][0] in {name, *aliases} & set(LOOKUP["names"])


def test_compose_opens_only_loopback_and_mounts_what_exists():
    services = compose_services()
    assert sorted(name for name in services if "build" in services[name]) == SERVICES
    assert {p["host_ip"] for s in services.values() for p in s.get("ports", ())} == {"127.0.0.1"}
    mounts = [v for s in services.values() for v in s.get("volumes", ()) if v["type"] == "bind"]
    assert {(Path(v["source"]).is_dir(), v["read_only"]) for v in mounts} == {(True, True)}


@pytest.mark.parametrize("missing", PASSWORDS)
def test_compose_has_no_default_password(missing):
    flags = ("--file", DEPLOY / "compose.yaml", "--env-file", os.devnull)
    result = attempt("docker-compose", *flags, "config", **PASSWORDS | {missing: ""})
    assert result.returncode != 0
    assert missing in result.stderr


def test_manifests_fit_the_schemas_of_kubernetes_and_keda():
    try:
        import kubernetes_validate
        from cloudcoil.models.keda.v1alpha1 import ScaledObject
    except ImportError:
        lacking("the schemas are not installed; run `make .venv/.has-test-deploy`")
    for each in manifests():
        if each["kind"] == "ScaledObject":
            # An unknown field would be dropped.
            assert ScaledObject(**each).model_dump(by_alias=True, exclude_unset=True) == each
        else:
            kubernetes_validate.validate(each, "1.30", strict=True)


@pytest.mark.parametrize("name", PODS)
def test_a_pod_is_reachable_probed_and_given_time_to_drain(parse, name):
    template, launch = of_kind("Deployment")[name]["spec"]["template"], pod_launch(name)
    pod, settings, role = template["spec"], parse(launch), launch.arguments[0]
    [container] = pod["containers"]
    check_reachable(settings)
    assert settings["address"].has_password
    assert pod["enableServiceLinks"] is False

    pause = container.get("lifecycle", {}).get("preStop")
    pause_s = int(pause["exec"]["command"][1]) if pause else 0
    assert pod["terminationGracePeriodSeconds"] > pause_s + settings["drain_timeout_s"]

    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    probed = {ports[v["httpGet"]["port"]] for k, v in container.items() if k.endswith("Probe")}
    assert probed == {settings.get("http_port", settings["metrics_port"])}

    assert role in LOOKUP["names"]
    listing = of_kind("Service")[role]["spec"]
    assert listing["clusterIP"] == "None"
    assert listing["selector"].items() <= template["metadata"]["labels"].items()


def test_coordinators_advertise_their_pods(parse):
    assert parse(pod_launch("coordinator"))["advertise"] == POD_IP


def test_each_pool_has_its_own_pods_and_is_scaled_by_its_own_model(parse):
    deployments, scalers = of_kind("Deployment"), of_kind("ScaledObject")
    assert sorted(deployments) == sorted([*PODS, "prometheus"])
    assert sorted(scalers) == [name for name in PODS if name.startswith("worker")]
    for name, scaler in scalers.items():
        [model] = parse(pod_launch(name))["names"]
        assert scaler["spec"]["scaleTargetRef"] == {"name": name}
        assert deployments[name]["spec"]["selector"]["matchLabels"]["model"] == model
        assert "replicas" not in deployments[name]["spec"]  # Or each `apply` would reset it.
        for trigger in scaler["spec"]["triggers"]:
            assert trigger["metadata"].keys() == {"serverAddress", "query", "threshold"}
            assert re.findall(r'model="(.*?)"', trigger["metadata"]["query"]) == [model]
            host = f"prometheus.{scaler['metadata']['namespace']}.svc"
            [port] = of_kind("Service")["prometheus"]["spec"]["ports"]
            assert trigger["metadata"]["serverAddress"] == f"http://{host}:{port['port']}"


def test_the_gpu_pool_asks_for_a_gpu_and_has_cuda():
    [container] = of_kind("Deployment")["worker-gpu"]["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert "/batchline-cuda:" in container["image"]


def test_each_alert_fires_when_it_should_and_only_then():
    output_of("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    cases = Path(__file__).with_name("alerts.yml")
    output_of("promtool", "test", "rules", cases)
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "prometheus/alerts.yml").read_text())
    assert set(alerts) == set(re.findall(r"alertname: (\w+)", cases.read_text()))
