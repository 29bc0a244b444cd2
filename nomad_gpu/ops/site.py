"""What a workflow works with: the stored state, the running plugin, and this node's agent."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.health import assess
from nomad_gpu.core.mps import is_freed
from nomad_gpu.core.records import Memory, State
from nomad_gpu.core.survey import survey
from nomad_gpu.errors import DriverError, RefusedError
from nomad_gpu.model import Scan
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nvidia.scan import scan_once
from nomad_gpu.ops import mps
from nomad_gpu.state.store import Store

_PLUGIN_WAIT = 60.0


class Site:
    def __init__(self, config: Config, report: Callable[[str], None]) -> None:
        self.config = config
        self.report = report
        self.store = Store(config.state_dir)
        self.http = NomadHttp(config.nomad)

    def seen(self, scan: Scan) -> Memory:
        """What the plugin remembers, brought up to date with a scan."""
        return self.updated(self.store.read_memory(), scan, self.store.read_state())

    def updated(self, memory: Memory, scan: Scan, state: State) -> Memory:
        memory = memory.with_cards(survey(memory.cards, scan, time.time()))
        return replace(
            memory, health=assess(memory, (), state, self.config.health, time.time()).health
        )

    def known(self) -> Memory:
        """The GPUs, without touching the driver if the plugin is running."""
        if self.store.read_status() and (memory := self.store.read_memory()).cards:
            return memory
        memory = self.seen(scan := scan_once())
        if scan.outage and not memory.cards:
            raise DriverError(scan.outage)
        return memory

    def node(self, memory: Memory) -> NomadNode:
        node = NomadNode(self.http)
        node.prove(memory.uuids_of(memory.gpus))
        return node

    def stop(self, node: NomadNode, allocation: Allocation, cause: Cause, reason: str) -> None:
        node.stop(allocation)
        if allocation.kind == "sysbatch":
            reason += "; Nomad does not rerun a sysbatch job, so change and submit the job again"
        self.store.history.record(
            "stop",
            str(allocation),
            reason,
            cause=cause.value,
            allocation=allocation.id,
            namespace=allocation.namespace,
            job=allocation.job,
            devices=",".join(grant.id for grant in allocation.grants),
            node=node.id,
        )

    def await_plugin(self, released: Collection[str] = ()) -> bool:
        """Wait until the stored state is in force. False if the plugin is not running."""
        revision = self.store.read_state().revision
        deadline = time.monotonic() + _PLUGIN_WAIT
        while status := self.store.read_status():
            if status.revision >= revision and not set(status.held) & set(released):
                return True
            if time.monotonic() > deadline:
                raise RefusedError(
                    f"the plugin (pid {status.pid}) has not taken up the change, which is stored; "
                    "Nomad's log may say why"
                )
            time.sleep(0.05)
        if released:
            state = self.store.read_state()
            mps.stop_all(self.config.state_dir, lambda r: is_freed(r.gpu.uuid, r.device, state))
        return False
