"""A simulated machine in a folder. Edits show at once in every process that uses the folder."""

from __future__ import annotations

import fcntl
import os
import shutil
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, cast

import msgspec

from nomad_gpu.core.mig.profiles import split_profile
from nomad_gpu.errors import ConfigError
from nomad_gpu.model import DRAIN_AND_RESET
from nomad_gpu.paths import SIMULATOR_VARIABLE
from nomad_gpu.sim import files
from nomad_gpu.sim.boards import BOARDS
from nomad_gpu.sim.hardware import (
    ECC_EVENT,
    MIG_EVENT,
    UNAVAILABLE_EVENT,
    XID_EVENT,
    Machine,
    SimulatedCard,
    SimulatedProcess,
)
from nomad_gpu.sim.nvml.codes import Code, require

_FIRMWARE_TIMEOUT = 119


class SimulatedNode:
    """A machine with simulated GPUs, and the things that can be made to happen to it.

    All its state is in `folder`. A process uses it in place of the real driver when given `env`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = folder / "root"
        self.tally = folder / "calls"  # if it is there, it grows by a byte for each NVML call
        self.recording = folder / "recording.json"  # if it is there, it gives the answers
        self._path = folder / "machine.json"
        self._latest: tuple[BinaryIO, Machine] | None = None
        self._reading = threading.Lock()

    @classmethod
    def create(cls, folder: Path, models: Sequence[str]) -> SimulatedNode:
        """A new machine. `models` has one for each GPU, or else the name of one of the `BOARDS`."""
        board = BOARDS.get(models[0]) if len(models) == 1 else None
        if board:
            models = [board.model] * len(board.numa_nodes)
        # Minor numbers run against the indexes, since nothing may assume that they agree.
        cards = [
            SimulatedCard(kind, f"GPU-{uuid.uuid4()}", minor=len(models) - 1 - index, bus=7 + index)
            for index, kind in enumerate(models)
        ]
        node, machine = cls(folder), Machine(cards)
        if board:
            board.fit(machine)
        files.write_fixed_files(node.root, machine)
        files.boot(node.root)
        files.load_module(node.root)
        node._save(machine)
        return node

    @property
    def env(self) -> dict[str, str]:
        """What makes a process use this machine in place of the real driver."""
        return {SIMULATOR_VARIABLE: str(self.folder)}

    def read(self) -> Machine:
        """The machine now. Do not change the result: use edit()."""
        with self._reading:
            return self._read()

    def _read(self) -> Machine:
        # A save replaces the file, which leaves the one we have open with no name.
        if self._latest is None or os.fstat(self._latest[0].fileno()).st_nlink == 0:
            try:
                file = self._path.open("rb")
            except OSError:
                raise ConfigError(
                    f"NOMAD_GPU_SIMULATOR names {self.folder}, which holds no simulated GPUs",
                    fix="unset it to use the real ones",
                ) from None
            if self._latest:
                self._latest[0].close()
            self._latest = file, msgspec.json.decode(file.read(), type=Machine)
        return self._latest[1]

    @contextmanager
    def edit(self) -> Iterator[Machine]:
        with (self.folder / "edit.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            machine = msgspec.json.decode(self._path.read_bytes(), type=Machine)
            yield machine
            self._save(machine)

    def _save(self, machine: Machine) -> None:
        draft = self._path.with_suffix(".new")
        draft.write_bytes(msgspec.json.encode(machine))
        draft.replace(self._path)
        files.write_changing_files(self.root, machine)

    def partition(self, index: int, layout: Mapping[int, str] | None) -> None:
        """Change a GPU from outside: profiles by placement start, or None for MIG off.

        `1c.3g.20gb` fills its GPU instance with compute instances of that size.
        """
        with self.edit() as machine:
            card = machine.cards[index]
            require(card.model.profiles, Code.NOT_SUPPORTED)
            card.mig = card.mig_pending = layout is not None
            if card.instances or layout:  # a change of mode alone sends no event
                machine.emit(index, MIG_EVENT)
            card.instances = []
            for start, name in (layout or {}).items():
                slices, profile_name = split_profile(name)
                profile = card.model.profile(profile_name)
                instance = card.add_instance(profile, start)
                offered = card.model.compute_profiles(profile_name).values()
                sized = [each for each in offered if each.slices == slices]
                compute = sized[-1] if slices == profile.slices else sized[0]
                for _ in compute.starts:
                    card.add_compute(instance, compute.id)

    def remove_instance(self, index: int, start: int) -> None:
        """Remove one GPU instance from outside. That fails while a query holds it."""
        with self.edit() as machine:
            card = machine.cards[index]
            instance = next(each for each in card.instances if each.start == start)
            require(not self.is_open(card.name_of_hold(instance.id)), Code.IN_USE)
            card.instances.remove(instance)
            machine.emit(index, MIG_EVENT)

    def xid(self, index: int, xid: int, slot: int | None = None, text: str = "") -> None:
        """Report an Xid as the driver does: in the kernel log, and mostly as an event too."""
        with self.edit() as machine:
            card = machine.cards[index]
            instance = None if slot is None else card.slots()[slot][0]
            place = card.address if instance is None else f"{card.address} GPU-I:{instance:02}"
            text = text or "pid=1, name=simulated"
            files.log_in_kernel(self.root, f"NVRM: Xid (PCI:{place}): {xid}, {text}")
            if xid != _FIRMWARE_TIMEOUT:
                machine.emit(index, XID_EVENT, xid, instance)
            elif machine.branch >= 570:
                machine.emit(index, UNAVAILABLE_EVENT, xid)

    def crash_firmware(self, index: int) -> None:
        """Xid 119, after which the GPU's readings answer that it needs a reset."""
        self.xid(index, _FIRMWARE_TIMEOUT)
        self.change(index, kernel_error=Code.RESET_REQUIRED, recovery_action=1)

    def contain_memory_error(self, index: int, slot: int | None = None) -> None:
        """A double-bit error that the driver confines to one process, as it reports that.

        Only Xid 94 names the instance. From R570, the driver then asks for a drain and reset.
        """
        with self.edit() as machine:
            machine.cards[index].uncorrectable_errors += 1
            machine.emit(index, ECC_EVENT)
        self.xid(index, 48)
        self.xid(index, 63)
        self.xid(index, 94, slot)
        self.change(index, remap_pending=True, recovery_action=DRAIN_AND_RESET)

    def unplug(self, index: int) -> SimulatedCard:
        """Take a GPU off the bus. The later ones move down an index."""
        with self.edit() as machine:
            return machine.cards.pop(index)

    def plug_in(self, card: SimulatedCard) -> None:
        with self.edit() as machine:
            machine.cards = sorted([*machine.cards, card], key=lambda each: each.bus)

    def change(self, index: int, **fields: object) -> None:
        """Set fields of one card, such as `hung` or `recovery_action`."""
        with self.edit() as machine:
            machine.cards[index] = replace(machine.cards[index], **cast(Any, fields))

    def reset(self, index: int) -> None:
        """Reset a GPU, as `nvidia-smi -r` does. It leaves no trace in the kernel log."""
        require(not self.is_open(index), Code.IN_USE)
        require(not (self.root / "sys/module/nvidia_drm").exists(), Code.IN_USE)
        with self.edit() as machine:
            card = machine.cards[index]
            require(not card.running(), Code.IN_USE)
            card.mig, card.instances = card.mig_pending, []
            card.resets += 1
            card.uncorrectable_errors, card.remap_pending = 0, False
            if card.reset_cures:
                card.recovery_action = card.kernel_error = 0

    def reload_driver(self) -> None:
        require(not self.is_open("driver"), Code.IN_USE)
        files.load_module(self.root)
        with self.edit() as machine:
            for card in machine.cards:
                card.mig = card.mig_pending = card.mig_pending and card.model.is_ampere
                card.instances, card.processes, card.compute_mode = [], [], 0
                card.recovery_action = card.uncorrectable_errors = card.kernel_error = 0

    def reboot(self) -> None:
        self.reload_driver()
        files.boot(self.root)
        for folder in ("run", "var/run"):
            shutil.rmtree(self.root / folder, ignore_errors=True)

    def replace_cards(self, *indexes: int) -> None:
        """Reboots with new cards of the same models in these slots, like a VM on a new host."""
        with self.edit() as machine:
            new = {machine.cards[index].uuid: f"GPU-{uuid.uuid4()}" for index in indexes}
            for index, old in enumerate(machine.cards):
                old.links = [new.get(end, end) for end in old.links]
                if old.uuid in new:
                    card = SimulatedCard(old.kind, new[old.uuid], old.minor, bus=old.bus)
                    card.links, card.numa_node = old.links, old.numa_node
                    card.passthrough = old.passthrough
                    machine.cards[index] = card
        self.reboot()

    def load_drm(self) -> None:
        """Gives each GPU its nodes in /dev/dri, as nvidia_drm does with modeset=0."""
        files.write_drm_files(self.root, self.read())

    def start_process(
        self,
        index: int,
        pid: int,
        memory_mib: int,
        slot: int | None = None,
        mps: bool = False,
        gpu_percent: float = 90,
    ) -> None:
        """Have a real process count as running on a GPU or MIG device, until it ends."""
        with self.edit() as machine:
            card = machine.cards[index]
            instance, compute = (None, 0) if slot is None else card.slots()[slot]
            card.processes = [other for other in card.running() if other.pid != pid]
            card.processes.append(
                SimulatedProcess(pid, memory_mib, instance, compute, mps, gpu_percent)
            )

    def set_load(self, pid: int, gpu: float = 0, encoder: int = 0, decoder: int = 0) -> None:
        """Set how busy a started process keeps each engine, in percent. By default it rests."""
        with self.edit() as machine:
            for process in (each for card in machine.cards for each in card.processes):
                if process.pid == pid:
                    process.gpu_percent = gpu
                    process.encoder_percent, process.decoder_percent = encoder, decoder

    def uuid(self, index: int) -> str:
        return self.read().cards[index].uuid

    def mig_uuids(self, index: int) -> list[str]:
        card = self.read().cards[index]
        return [card.mig_uuid(*slot) for slot in card.slots()]

    def open_handle(self, what: int | str) -> BinaryIO:
        """Hold a GPU (by index or UUID), an instance or "driver", until the result is closed."""
        file = self._handle_file(what).open("ab")
        fcntl.flock(file, fcntl.LOCK_SH)
        return file

    def is_open(self, what: int | str) -> bool:
        with self._handle_file(what).open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _handle_file(self, what: int | str) -> Path:
        return self.folder / f"hold-{self.uuid(what) if isinstance(what, int) else what}"
