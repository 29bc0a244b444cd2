"""A real Prometheus on loopback, and the plugin's metrics without one."""

import json
import shutil
import subprocess
from collections import defaultdict
from contextlib import suppress
from itertools import product
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import yaml
from prometheus_client.parser import text_string_to_metric_families

from nomad_gpu.sim.nomad.agent import free_port, wait_until
from support.debian_packages import unpacked
from support.processes import REPOSITORY

MONITORING = REPOSITORY / "monitoring"
RULE_FILES = ("alerts.yml", "recording-rules.yml")


def find_prometheus():
    """The folder of the programs on PATH, or else of those from the distribution's package."""
    if found := shutil.which("prometheus"):
        return Path(found).resolve().parent
    return unpacked("prometheus", "prometheus") / "usr/bin"


def _get(url):
    with build_opener(ProxyHandler({})).open(url) as answer:
        return answer.read().decode()


def scrape(port):
    return _get(f"http://127.0.0.1:{port}/metrics")


def values(port, name, **labels):
    samples = (s for f in text_string_to_metric_families(scrape(port)) for s in f.samples)
    wanted = (s for s in samples if s.name == f"nomad_gpu_{name}")
    return [sample.value for sample in wanted if labels.items() <= sample.labels.items()]


def series_name(name, **labels):
    pairs = (f"{label}={json.dumps(value, ensure_ascii=False)}" for label, value in labels.items())
    return f"{name}{{{','.join(pairs)}}}"


def rules_in(name):
    groups = yaml.safe_load((MONITORING / name).read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


class Prometheus:
    """A server that scrapes some ports each second, and evaluates the project's rules as often."""

    def __init__(self, programs, folder, ports=()):
        self._programs, self._folder, self._process = programs, folder, None
        self.address = f"http://127.0.0.1:{free_port()}"
        targets = [f"127.0.0.1:{port}" for port in ports]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(MONITORING / name) for name in RULE_FILES] if ports else [],
            "scrape_configs": [{"job_name": "gpu", "static_configs": [{"targets": targets}]}],
        }
        folder.mkdir(exist_ok=True)
        (folder / "prometheus.yml").write_text(json.dumps(config))

    def backfill(self, series):
        """Stores samples from the past. `series` has (time, value) pairs by the series' text."""
        lines = [f"{name} {value} {at}" for name in sorted(series) for at, value in series[name]]
        (self._folder / "past.txt").write_text("\n".join([*lines, "# EOF\n"]))
        command = ["tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=100h"]
        command = [self._programs / "promtool", *command, "past.txt", "data"]
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True)

    def record(self, rules, periods, interval):
        """Stores what some recording rules would have recorded in the past, and starts again."""
        recorded = defaultdict(list)
        for rule, (start, end) in product(rules, periods):
            times = {"start": start, "end": end, "step": interval}
            for series in self.api("query_range", query=rule["expr"], **times)["result"]:
                recorded[series_name(rule["record"], **series["metric"])] += series["values"]
        self.close()
        self.backfill(recorded)
        self.start()

    def start(self):
        listen = self.address.removeprefix("http://")
        flags = [f"--web.listen-address={listen}", "--storage.tsdb.retention.time=10y"]
        flags += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        with (self._folder / "log").open("a") as log:
            command = [self._programs / "prometheus", *flags]
            self._process = subprocess.Popen(command, cwd=self._folder, stderr=log)

        def is_ready():
            with suppress(OSError):
                return _get(f"{self.address}/-/ready")

        wait_until("Prometheus", is_ready)

    def close(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def api(self, path, **fields):
        return json.loads(_get(f"{self.address}/api/v1/{path}?{urlencode(fields)}"))["data"]

    def query(self, query, *labels, **fields):
        """The value of each series, by its value of one label or by those of several."""
        found = {}
        for series in self.api("query", query=query, **fields)["result"]:
            key = tuple(series["metric"].get(label, "") for label in labels)
            assert key not in found, (query, key)
            found[key[0] if len(key) == 1 else key] = float(series["value"][1])
        return found
