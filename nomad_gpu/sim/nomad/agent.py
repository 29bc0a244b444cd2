"""One real Nomad agent process that stays on loopback and keeps its files in one folder."""

import json
import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from nomad_gpu.errors import NomadError, RefusedError

T = TypeVar("T")

# Left alone, an agent calls cloud metadata addresses, Consul and HashiCorp's update service.
_LOOPBACK = {
    "bind_addr": "127.0.0.1",
    "disable_update_check": True,
    "advertise": {"http": "127.0.0.1", "rpc": "127.0.0.1", "serf": "127.0.0.1"},
    "consul": {"server_auto_join": False, "client_auto_join": False, "auto_advertise": False},
}
_claimed_ports: list[socket.socket] = []


def wait_until(what: str, probe: Callable[[], T | None], seconds: float = 90) -> T:
    """The probe's first true result. An API that is not up yet counts as not yet."""
    first, cause = time.monotonic(), ""
    while True:
        began = time.monotonic()
        try:
            if result := probe():
                return result
        except NomadError as error:
            cause = f" ({error})"
        if time.monotonic() >= first + seconds:
            raise RefusedError(f"gave up after {seconds:g} s of waiting for {what}{cause}")
        # A slow probe, or a long wait, must leave the agents most of the CPU.
        time.sleep(0.1 + min(time.monotonic() - began, 1.0) + min((began - first) / 10, 0.5))


def free_port() -> int:
    """A port below the kernel's own range, that no other agent started this way will pick."""
    while True:
        port = random.SystemRandom().randrange(10_000, 20_000)
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0nomad-gpu-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
        else:
            _claimed_ports.append(claim)
            return port


class Agent:
    """A Nomad server or client: its folder, its ports and, once started, its process."""

    def __init__(
        self, nomad: Path, folder: Path, settings: Mapping[str, Any], env: Mapping[str, str]
    ) -> None:
        self.folder = folder
        self.config_dir = folder / "nomad.d"
        self.plugin_dir = folder / "plugins"
        self.log = folder / "agent.log"
        self.env = dict(env)
        self.ports = {name: free_port() for name in ("http", "rpc", "serf")}
        self.process: subprocess.Popen[bytes] | None = None
        self._is_frozen = False
        self.nomad = nomad
        self.config_dir.mkdir(parents=True)
        self.plugin_dir.mkdir()
        places = {"data_dir": str(folder / "data"), "plugin_dir": str(self.plugin_dir)}
        self.configure("agent", {**_LOOPBACK, **places, "ports": self.ports, **settings})

    def configure(self, name: str, settings: Mapping[str, Any]) -> None:
        """Write one config file. It counts from the next start."""
        (self.config_dir / f"{name}.json").write_text(json.dumps(settings, indent=2))

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [self.nomad, "agent", f"-config={self.config_dir}"],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is ours to handle, in order
            )

    @property
    def is_up(self) -> bool:
        return self.process is not None and self.process.poll() is None and not self._is_frozen

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Suspends the agent, which keeps its connections open and answers nothing."""
        if (process := self.process) is None:
            raise RefusedError("the Nomad agent is not running")
        self._is_frozen = True
        process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            process.send_signal(signal.SIGCONT)
            self._is_frozen = False

    def wait_until(self, what: str, probe: Callable[[], T | None]) -> T:
        def checked() -> T | None:
            if self.process is None or self.process.poll() is not None:
                lines = self.log.read_text(errors="replace").splitlines()[-8:]
                raise RefusedError("the Nomad agent exited:\n" + "\n".join(lines))
            return probe()

        return wait_until(what, checked)

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        if process := self.process:
            process.send_signal(how)
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
            process.kill()
            process.wait()
            self.process = None


def clean_environment() -> dict[str, str]:
    """This process's variables, less those that could lead to somebody's real cluster."""
    foreign = ("NOMAD_", "CONSUL_", "VAULT_")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
