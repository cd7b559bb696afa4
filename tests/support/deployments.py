"""The files in deploy/, as their own tools read them."""

import dataclasses
import functools
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import yaml

from . import PATIENCE_S, ROOT, lacking

DEPLOY = ROOT / "deploy"
PASSWORDS = {"REDIS_PASSWORD": "r3dis", "GRAFANA_PASSWORD": "gr4fana"}
POD_IP = "127.0.0.1"


def program(name):
    return shutil.which(name) or lacking(f"{name} is not installed; .ci/run installs it")


def attempt(name, *arguments, **env):
    return subprocess.run(
        [program(name), *map(str, arguments)],
        env={"PATH": os.environ["PATH"], "HOME": str(Path.home()), **env},
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )


def output_of(name, *arguments, **env):
    result = attempt(name, *arguments, **env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@functools.cache
def compose_services():
    flags = ("--file", DEPLOY / "compose.yaml", "--env-file", os.devnull, "--profile", "gpu")
    text = output_of("docker-compose", *flags, "config", "--format", "json", **PASSWORDS)
    return json.loads(text)["services"]


@functools.cache
def manifests():
    """With the GPU pool switched on, as the docs say to."""
    with tempfile.TemporaryDirectory() as directory:
        top = Path(shutil.copytree(DEPLOY, f"{directory}/deploy"), "kubernetes/kustomization.yaml")
        top.write_text(top.read_text().replace("# - pools/gpu", "- pools/gpu"))
        return list(yaml.safe_load_all(output_of("kustomize", "build", top.parent)))


def of_kind(kind):
    return {each["metadata"]["name"]: each for each in manifests() if each["kind"] == kind}


@dataclasses.dataclass
class Launch:
    """What `batchline` is started with."""

    arguments: list[str]
    env: dict[str, str]


def instructions(dockerfile):
    """Those of its last stage, as pairs of a keyword and the rest."""
    text = (DEPLOY / dockerfile).read_text().replace("\\\n", "")
    return re.findall(r"^([A-Z]+) (.*)", text.rpartition("\nFROM ")[2], re.MULTILINE)


def image_launch(dockerfile):
    lines = instructions(dockerfile)
    pairs = (pair for keyword, rest in lines if keyword == "ENV" for pair in rest.split())
    env = dict(pair.split("=", 1) for pair in pairs if pair.startswith("BATCHLINE_"))
    return Launch(json.loads(dict(lines)["CMD"]), env)


def compose_launch(name):
    service = compose_services()[name]
    image = image_launch(Path(service["build"]["dockerfile"]).relative_to("deploy"))
    return Launch(service["command"], image.env | service["environment"])


def pod_launch(name):
    """Variables are filled in as the kubelet would: in order, each from those before it."""
    [container] = of_kind("Deployment")[name]["spec"]["template"]["spec"]["containers"]
    env = image_launch("Dockerfile.cuda" if "-cuda:" in container["image"] else "Dockerfile").env
    for source in container.get("envFrom", ()):
        env |= of_kind("ConfigMap")[source["configMapRef"]["name"]]["data"]
    for variable in container["env"]:
        match variable:
            case {"value": value}:
                env[variable["name"]] = re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], value)
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                env[variable["name"]] = POD_IP
            case {"valueFrom": {"secretKeyRef": {"name": "redis", "key": "password"}}}:
                env[variable["name"]] = PASSWORDS["REDIS_PASSWORD"]
            case _:
                raise AssertionError(f"nothing provides {variable}")
    return Launch(container["args"], env)
