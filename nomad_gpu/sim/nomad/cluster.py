"""A throwaway Nomad cluster with this plugin on simulated GPUs, for the demo and the tests.

Servers and clients are separate agents, as in production, and none is in -dev mode.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nomad_gpu.agent import launcher
from nomad_gpu.config import NomadAccess
from nomad_gpu.errors import NomadGpuError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.processes import all_pids, read_proc
from nomad_gpu.sim.nomad.agent import Agent, clean_environment, wait_until
from nomad_gpu.sim.nomad.live_agents import CLUSTER_MARK, refuse_beside_a_live_agent

NEVER_FINGERPRINTED = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
_CLIENT_OPTIONS = {
    "fingerprint.denylist": NEVER_FINGERPRINTED,
    # Never Docker unasked: its driver removes containers that it takes for its own strays.
    "driver.allowlist": "raw_exec",
}


class Client(Agent):
    """A Nomad client agent that has this plugin installed."""

    name: str
    address: str
    node_id: str
    label = launcher.DEFAULT_NAME

    def configure_plugin(self, config: Mapping[str, Any]) -> None:
        defaults = {"state_dir": str(self.folder / "state"), "nomad": {"address": self.address}}
        self.configure("gpu", {"plugin": {self.label: {"config": {**defaults, **config}}}})


class Cluster:
    """Nomad servers and their clients, in a temporary folder that `close` removes.

    `settings` go to every agent. `api` and `cli` use a server that is up at that moment, while
    `env` always names the first.
    """

    def __init__(
        self, nomad: Path, settings: Mapping[str, Any] | None = None, servers: int = 1
    ) -> None:
        refuse_beside_a_live_agent()
        self.nomad = nomad
        self.folder = Path(tempfile.mkdtemp(prefix="nomad-gpu-"))
        self.folder.chmod(0o711)  # tasks that are not root must reach their own folders
        self.clients: list[Client] = []
        self._settings = dict(settings or {})
        self._scheme = "https" if "tls" in self._settings else "http"
        self._agent_env = {
            **clean_environment(),
            CLUSTER_MARK: str(self.folder),
            "TMPDIR": str(self.folder),
        }
        self.servers = [self._new_server(f"server-{n + 1}", servers) for n in range(servers)]
        if servers > 1:
            self._introduce_servers()
        self.env = {"NOMAD_ADDR": self._address_of(self.server)}  # what a user would export

    def _new_server(self, name: str, of: int) -> Agent:
        settings = {"name": name, "server": {"enabled": True, "bootstrap_expect": of}}
        return Agent(self.nomad, self.folder / name, settings | self._settings, self._agent_env)

    def _introduce_servers(self) -> None:
        for server in self.servers:
            others = [each for each in self.servers if each is not server]
            addresses = [f"127.0.0.1:{each.ports['serf']}" for each in others]
            peers = {
                "server": {"server_join": {"retry_join": addresses, "retry_interval": "1s"}},
                # A server that was killed keeps its vote, and so counts as soon as it is back.
                "autopilot": {"cleanup_dead_servers": False},
            }
            server.configure("peers", peers)

    @property
    def server(self) -> Agent:
        """The first server that is up, or else the first."""
        return next((each for each in self.servers if each.is_up), self.servers[0])

    def _address_of(self, agent: Agent) -> str:
        return f"{self._scheme}://127.0.0.1:{agent.ports['http']}"

    @property
    def api(self) -> NomadHttp:
        return self.api_of(self.server)

    def api_of(self, agent: Agent) -> NomadHttp:
        return NomadHttp(NomadAccess(), self.env | {"NOMAD_ADDR": self._address_of(agent)})

    def start(self) -> None:
        """Starts each server that is not running, and waits until it serves."""
        stopped = [each for each in self.servers if each.process is None]
        for server in stopped:
            server.start()
        for server in stopped:
            self._await_keyring(server)

    def _await_keyring(self, server: Agent) -> None:
        """Waits for the keyring. A client that registers sooner waits up to 30 s to try again."""
        api = self.api_of(server)
        server.wait_until(
            "the Nomad server", lambda: api.get("/.well-known/jwks.json", dict)["keys"]
        )

    def add_client(
        self, env: Mapping[str, str], plugin_config: Mapping[str, Any] | None = None
    ) -> Client:
        """A client with the plugin installed, not yet started. `env` chooses its GPUs."""
        name = f"gpu-node-{len(self.clients) + 1}"
        settings = {
            "name": name,
            "client": {
                "enabled": True,
                "servers": [f"127.0.0.1:{each.ports['rpc']}" for each in self.servers],
                "network_interface": "lo",
                "cpu_total_compute": 100_000,
                "options": _CLIENT_OPTIONS,
            },
            "telemetry": {"publish_allocation_metrics": True},  # or tasks have no stats at all
            "plugin": {"raw_exec": {"config": {"enabled": True}}},
        }
        client = Client(
            self.nomad, self.folder / name, settings | self._settings, {**self._agent_env, **env}
        )
        self.clients.append(client)
        client.name, client.address = name, self._address_of(client)
        client.env["NOMAD_ADDR"] = client.address  # whatever the config, never the default address
        client.configure_plugin(plugin_config or {})
        launcher.install(client.plugin_dir)
        return client

    def start_client(self, client: Client) -> None:
        client.start()
        self.await_client(client)

    def await_client(self, client: Client) -> None:
        own_api = NomadHttp(NomadAccess(address=client.address), self.env)

        def ready() -> str | None:
            node_id = str(own_api.get("/v1/agent/self", dict)["stats"]["client"]["node_id"])
            node = own_api.get(f"/v1/node/{node_id}", dict)
            return node_id if node["Status"] == "ready" else None

        client.node_id = client.wait_until(f"{client.name} to be ready", ready)

    def cli(self, *arguments: str, stdin: str = "") -> str:
        """What a `nomad` command prints."""
        env = {
            **self._agent_env,
            **self.env,
            "NOMAD_ADDR": self._address_of(self.server),
            "NOMAD_CLI_NO_COLOR": "1",
            "NOMAD_CLI_SHOW_HINTS": "0",
        }
        result = subprocess.run(
            [self.nomad, *arguments],
            env=env,
            input=stdin,
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode:
            raise NomadGpuError(
                f"nomad {' '.join(arguments)} failed: {result.stdout}{result.stderr}"
            )
        return result.stdout

    def close(self) -> None:
        if any(client.process for client in self.clients):
            with suppress(NomadGpuError):
                self._stop_jobs()
        for agent in (*self.clients, *self.servers):
            agent.stop(signal.SIGKILL)
        wait_until("the cluster's processes to end", lambda: not self._kill_leftovers())
        if self._unmount():
            shutil.rmtree(self.folder, ignore_errors=True)

    def _stop_jobs(self) -> None:
        """Lets Nomad remove the tasks' cgroups and containers."""
        for job in self.api.get("/v1/jobs", list[dict[str, Any]], namespace="*"):
            self.api.write(f"/v1/job/{job['ID']}", method="DELETE", namespace=job["Namespace"])

        def all_ended() -> bool:
            allocations = self.api.get("/v1/allocations", list[dict[str, Any]], namespace="*")
            return all(each["ClientStatus"] not in ("pending", "running") for each in allocations)

        wait_until("the jobs to stop", all_ended, seconds=10)

    def processes(self) -> list[int]:
        """The pids of every live process that this cluster started."""
        marker = f"{CLUSTER_MARK}={self.folder}"
        return [pid for pid in all_pids() if marker in read_proc(pid, "environ").split("\0")]

    def _kill_leftovers(self) -> list[int]:
        pids = self.processes()
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return pids

    def _unmount(self) -> bool:
        """Unmounts the host folders that Nomad put into tasks. Returns whether none is left."""

        def mounted() -> list[str]:
            points = (line.split()[1] for line in read_proc(os.getpid(), "mounts").splitlines())
            plain = (point.replace("\\040", " ") for point in points)
            return [point for point in plain if point.startswith(f"{self.folder.resolve()}/")]

        for point in reversed(mounted()):
            subprocess.run(["umount", "--lazy", point], capture_output=True, check=False)
        return not mounted()

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
