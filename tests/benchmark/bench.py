"""Starts any device plugin on a rig, and reads what its processes cost."""

import os
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from support.host import PluginHost
from support.processes import children

from nomad_gpu.processes import stat_fields

SEVENTHS = dict.fromkeys(range(7), "1g.10gb")
DEFAULTS = {"enabled": True, "ignored_gpu_ids": [], "fingerprint_period": "1m"}


class Bench:
    """One plugin to measure, and the kind of rig to run it on."""

    def __init__(self, executable, rig_type, folder, seconds):
        self.executable, self.rig_type, self.seconds = executable, rig_type, seconds
        self._folder = folder

    def folder(self):
        return Path(tempfile.mkdtemp(dir=self._folder))

    def rig(self, count, sliced=False):
        rig = self.rig_type(self.folder(), count)
        if sliced and rig.scripted:
            for index in range(count):
                rig.partition(index, SEVENTHS)
        return rig

    def launch(self, rig):
        return closing(PluginHost(self.folder(), rig.env, self.executable))

    @staticmethod
    def keys(host):
        return host.call("ConfigSchema").spec.object.attributes

    @contextmanager
    def serving(self, rig):
        """At default settings, with both streams open, as under Nomad."""
        with self.launch(rig) as host:
            own = {"state_dir": str(self.folder())} if "state_dir" in self.keys(host) else {}
            host.set_config(DEFAULTS | own)
            host.received("Fingerprint")
            host.received("Stats", collection_interval={"seconds": 1})
            yield host


def family(pid):
    return [pid, *(each for child in children(pid) for each in family(child))]


def cpu_seconds(pids, with_ended_children=True):
    ticks = 0
    for pid in pids:
        ticks += sum(map(int, stat_fields(pid)[11 : 15 if with_ended_children else 13]))
    return ticks / os.sysconf("SC_CLK_TCK")


def memory_mib(pid, kind):
    kib = 0
    for each in family(pid):
        with suppress(OSError):
            kib += int(
                Path(f"/proc/{each}/smaps_rollup").read_text().split(f"{kind}:")[1].split()[0]
            )
    return kib / 1024


def rates(seconds, *counters):
    """How fast each counter rises, after a warm-up."""
    time.sleep(5)
    before, start = [counter() for counter in counters], time.monotonic()
    time.sleep(seconds)
    elapsed = time.monotonic() - start
    return [(counter() - was) / elapsed for counter, was in zip(counters, before, strict=True)]
