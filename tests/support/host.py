"""The go-plugin host's side of the protocol."""

import json
import os
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import grpc
import msgspec

from nomad_gpu.agent import launcher
from nomad_gpu.config import parse_config
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.errors import StateError
from nomad_gpu.plugin.wire import base_pb2, device_pb2, go_plugin_pb2, health_pb2
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store
from nomad_gpu.waiting import wait_for

HANDSHAKE = {
    "NOMAD_PLUGIN_MAGIC_COOKIE": "e4327c2e01eabfd75a8a67adb114fb34a757d57eee7728d857a8cec6e91a7255",
    "PLUGIN_PROTOCOL_VERSIONS": "2",
}
METHODS = {
    method.name: (module, method)
    for module in (base_pb2, device_pb2, go_plugin_pb2, health_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class PluginHost:
    """A launched plugin, and the calls that Nomad would make of it."""

    def __init__(self, folder, env, executable=None):
        self.launcher = executable or launcher.install(folder / "plugins").path
        self.stderr = Path(tempfile.mkdtemp(dir=folder), "stderr")
        with self.stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [self.launcher],
                env={**HANDSHAKE, "NOMAD_ADDR": os.environ["NOMAD_ADDR"], **env},
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            )
        self.handshake = self.process.stdout.readline()
        self.handshake_at = time.perf_counter()
        self.socket = Path(self.handshake.split("|")[3])
        self._channel = grpc.insecure_channel(f"unix:{self.socket}")
        self._streams = {}

    def call(self, name, **fields):
        module, method = METHODS[name]
        kind = self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
        request = getattr(module, method.input_type.name)(**fields)
        return kind(
            f"/{method.containing_service.full_name}/{name}",
            type(request).SerializeToString,
            getattr(module, method.output_type.name).FromString,
        )(request)

    def set_config(self, config):
        self._config = config
        self.call("SetConfig", msgpack_config=msgspec.msgpack.encode(config))

    def received(self, name, **request):
        """Every message so far on a stream, which is opened on first use."""
        if name not in self._streams:
            messages = self._streams[name] = []

            def read():
                with suppress(grpc.RpcError, ValueError):
                    messages.extend(self.call(name, **request))

            threading.Thread(target=read, daemon=True).start()
        return wait_until(f"a {name} message", lambda: self._streams[name])

    def groups(self):
        return {group.device_name: group for group in self.received("Fingerprint")[-1].device_group}

    def devices(self):
        return {device.id: device for group in self.groups().values() for device in group.devices}

    def healthy(self):
        return {name for name, device in self.devices().items() if device.healthy}

    def wait_for_healthy(self, ids):
        wait_until(f"exactly {ids} to be healthy", lambda: self.healthy() == set(ids), seconds=70)

    def reason(self, device_id):
        """Why a device is out of service, once it is."""
        return wait_until(
            f"{device_id} to be out of service",
            lambda: self.devices()[device_id].health_description,
            seconds=70,
        )

    def await_stored(self):
        """Gives the plugin a moment to store what it has told Nomad, since commands read that.

        A fault goes out before the scan that follows it. A test may also keep it from being stored.
        """
        if self.process.poll() is not None or not self._streams.get("Fingerprint"):
            return
        config = parse_config(self._config)
        store = Store(config.state_dir)

        def is_stored():
            try:
                stored = build_inventory(store.read_observed(), config, store.read_intent())
            except StateError:
                return True
            return {grant.id for grant in stored.schedulable} == self.healthy()

        wait_for(is_stored, seconds=10)

    def was_ever_unhealthy(self, device_id):
        return any(
            device.id == device_id and not device.healthy
            for message in self.received("Fingerprint")
            for group in message.device_group
            for device in group.devices
        )

    def await_samples(self, count):
        """Lets the monitor go round: it takes one sample a second."""
        seen = len(self.received("Stats"))
        wait_until("more samples", lambda: len(self.received("Stats")) >= seen + count)

    def docker_string(self, device_id):
        return self.reserve(device_id).envs["NOMAD_GPU_DOCKER_DEVICE"]

    def stats(self):
        groups = self.received("Stats")[-1].groups
        return {name: stats for group in groups for name, stats in group.instance_stats.items()}

    def reserve(self, *ids):
        return self.call("Reserve", device_ids=ids).container_res

    def logged(self, text):
        lines = [json.loads(line) for line in self.stderr.read_text().splitlines()]
        return [line for line in lines if text in line["@message"]]

    def close(self):
        self.process.terminate()
        self.process.wait()
        self.process.stdout.close()
        self._channel.close()
