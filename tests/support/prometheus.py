"""A real Prometheus, with the configuration in deploy/ but for its pace and its addresses."""

import contextlib
import json
import urllib.error
import urllib.parse
import urllib.request

import yaml

from . import PATIENCE_S, eventually
from .deployments import DEPLOY, program
from .processes import Role, free_port


class Prometheus:
    def __init__(self, directory):
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"]["scrape_interval"] = "1s"
        config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
        [job] = config["scrape_configs"]
        [lookup] = job.pop("dns_sd_configs")
        self._names, self._targets = lookup["names"], directory / "targets.json"
        job["file_sd_configs"] = [{"files": [str(self._targets)], "refresh_interval": "1s"}]
        self.scrape([])
        (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
        self._place = f"127.0.0.1:{free_port()}"
        flags = [
            "--config.file=prometheus.yml",  # Debian's build defaults to the system's own paths.
            "--storage.tsdb.path=tsdb",
            f"--web.listen-address={self._place}",
            "--scrape.discovery-reload-interval=100ms",
        ]
        self.role = Role(flags, directory, [program("prometheus")])

    def scrape(self, targets):
        """Takes pairs of a name and a `host:port`, as DNS would give them."""
        groups = [
            {"targets": [place], "labels": {"__meta_dns_name": name, "namespace": "ours"}}
            for name, place in targets
            if name in self._names
        ]
        draft = self._targets.with_suffix(".new")
        draft.write_text(json.dumps(groups))
        draft.replace(self._targets)

    def ready(self):
        def answers():
            assert self.role.process.poll() is None, self.role.output
            with contextlib.suppress(urllib.error.URLError):
                return self.ask("vector(1)")

        eventually(answers, "Prometheus")
        return self

    def ask(self, query):
        """Each series's value, by its labels' values with spaces between them."""
        url = f"http://{self._place}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url, timeout=PATIENCE_S) as reply:
            found = json.load(reply)["data"]["result"]
        return {" ".join(each["metric"].values()): float(each["value"][1]) for each in found}
