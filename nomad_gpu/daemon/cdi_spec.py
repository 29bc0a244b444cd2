"""Keeps the plugin's CDI spec in step with the devices, and with the sets that tasks were given.

Nomad asks for a task's variables once, and uses them again after every restart and reboot. So the
CDI device that a variable names must be there again before the first fingerprint.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress

from nomad_gpu.core.driver_edits import DriverEdits
from nomad_gpu.core.offers.inventory import Offer
from nomad_gpu.core.offers.reservation import cdi_name, devices_of
from nomad_gpu.core.records import Observed, OnDemand
from nomad_gpu.daemon.warnings import WarningLog
from nomad_gpu.errors import RefusedError
from nomad_gpu.model import Device
from nomad_gpu.nvidia import cdi, driver_files
from nomad_gpu.nvidia.device_nodes import CDI_SPEC, device_nodes, remove_cdi_spec
from nomad_gpu.paths import on_host
from nomad_gpu.state.store import Store


class CdiSpec:
    """The only writer of the spec, and of what is stored for it. Any thread may call it.

    A failure is only logged: tasks of other drivers need no spec.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._warning_log = WarningLog()
        self._devices: dict[str, Device] = {}
        self._on_demand = OnDemand()
        # By the first id of each reservation. Once that id is reserved again, its task has ended.
        self._sets: dict[str, list[str]] = {}
        self._kept: DriverEdits | None = None  # what is in state_dir
        self._driver: DriverEdits | None = None
        self._stamp: object = None  # of the files that it was read from
        self._written: object = None
        with self._warning_log.attempt("cannot read which GPUs Podman tasks were given"):
            self._sets = store.read_cdi_sets()
        with self._warning_log.attempt("cannot read the copy of the toolkit's CDI spec"):
            self._kept = store.read_driver_edits()

    def follow(self, observed: Observed) -> None:
        """Lists the devices whose /dev nodes are known to be theirs."""
        epoch = driver_files.epoch()
        cards = [card for card in observed.cards if card.epoch == epoch and not card.unlisted]
        with self._lock:
            self._devices = {each.uuid: each for card in cards for each in card.gpu.devices}
            self._on_demand = observed.on_demand
            self._write()

    def add(self, offers: Sequence[Offer]) -> None:
        """Makes sure that the spec has the device which stands for a reservation."""
        uuids = [device.uuid for device in devices_of(offers)]
        with self._lock:
            if len(uuids) > 1 and self._sets.get(offers[0].id) != uuids:
                self._sets = self._on_demand.without_lost_names(self._sets, uuids[0])
                self._sets[offers[0].id] = uuids
                with self._warning_log.attempt("cannot store which GPUs a task was given"):
                    self._store.write_cdi_sets(self._sets)
            self._write()

    def _write(self) -> None:
        """Writes the spec. Without the toolkit's, its last copy serves: old devices must go."""
        with self._warning_log.attempt("Podman tasks may not get the driver's libraries"):
            stamp = cdi.files_stamp()
            if stamp != self._stamp:
                self._driver, self._stamp = cdi.driver_edits(self._kept), stamp
        with self._warning_log.attempt("cannot keep a copy of the toolkit's CDI spec"):
            if self._driver and self._driver != self._kept:
                self._store.write_driver_edits(self._driver)
                self._kept = self._driver
        with self._warning_log.attempt("Podman tasks cannot be given their GPUs"):
            nodes = self._nodes()
            if self._driver is None or not nodes:  # a spec must have a device
                remove_cdi_spec()
            elif (self._driver, nodes) != self._written or not on_host(CDI_SPEC).exists():
                cdi.write_own(self._driver.edits, nodes)
                self._written = self._driver, nodes

    def _nodes(self) -> dict[str, list[str]]:
        """The /dev nodes of each CDI device. One that lacks a GPU is left out, and so fails."""
        nodes = {}
        for uuid, device in self._devices.items():
            with suppress(RefusedError):  # which keeps it out of service, with that reason
                nodes[uuid] = device_nodes([device])
        for uuids in self._sets.values():
            if all(uuid in nodes for uuid in uuids):
                paths = (path for uuid in uuids for path in nodes[uuid])
                nodes[cdi_name(uuids)] = list(dict.fromkeys(paths))
        return nodes
