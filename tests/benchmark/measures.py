"""Each measure yields rows of a name and a figure."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import mean, median, quantiles

from benchmark.bench import SEVENTHS, cpu_seconds, family, memory_mib, rates
from support.cluster import TestCluster, device, job
from support.processes import children

from nomad_gpu.sim.nomad.binary import find_nomad

_SIZES = {
    "1 GPU": (1, False),
    "8 GPUs": (8, False),
    "56 slices": (8, True),
    "80 GPUs": (80, False),
    "560 slices": (80, True),
}


def _bare_interpreter():
    command = [sys.executable, "-I", "-c", "import grpc; print(flush=True); open(0).read()"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def launch(bench):
    rig, bare, handshake, answer = bench.rig(8), [], [], []
    for _ in range(40):
        start = time.perf_counter()
        with _bare_interpreter() as process:
            process.stdout.readline()
            bare.append(time.perf_counter() - start)
        start = time.perf_counter()
        with bench.launch(rig) as host:
            handshake.append(host.handshake_at - start)
            host.call("PluginInfo")
            answer.append(time.perf_counter() - start)
    yield "Start of Python with grpc, ms", median(bare) * 1000
    yield "Launch to handshake, ms", median(handshake) * 1000
    yield "Launch to first answer, ms", median(answer) * 1000


def idle(bench):
    """The sizes run side by side, so that the machine's mood is the same for each."""
    sizes = _SIZES if bench.rig_type.scripted else {"these GPUs": (0, False)}
    with ExitStack() as stack:
        rigs = {name: bench.rig(*size) for name, size in sizes.items()}
        hosts = {name: stack.enter_context(bench.serving(rig)) for name, rig in rigs.items()}
        counters = {
            f"CPU, {name}, % of a core": lambda pid=host.process.pid: 100 * cpu_seconds(family(pid))
            for name, host in hosts.items()
        }
        counters |= {f"NVML calls a second, {n}": r.calls for n, r in rigs.items() if r.scripted}
        yield from zip(counters, rates(bench.seconds, *counters.values()), strict=True)
        for name, host in hosts.items():
            with_memory = [
                s for s in host.stats().values() if s.summary.HasField("int_numerator_val")
            ]
            yield f"Devices with stats, {name}", len(with_memory)


def agent(bench):
    """Under a real Nomad client, with 56 slices. Never on real GPUs, where another may run."""
    if not bench.rig_type.scripted:
        return
    with _bare_interpreter() as process:
        process.stdout.readline()
        yield "PSS of Python with grpc, MiB", memory_mib(process.pid, "Pss")
        yield "RSS of Python with grpc, MiB", memory_mib(process.pid, "Rss")
    rig = bench.rig(8, sliced=True)
    with bench.launch(rig) as host:
        is_ours = "state_dir" in bench.keys(host)
    with TestCluster(find_nomad(print)) as cluster:
        cluster.start()
        client = cluster.add_client(rig.env)
        (client.plugin_dir / client.label).unlink()
        (client.plugin_dir / client.label).symlink_to(bench.executable)
        if not is_ours:
            client.configure("gpu", {"plugin": {client.label: {"config": {"enabled": True}}}})
        cluster.start_client(client)
        (plugin,) = children(client.process.pid)
        own, agents = rates(
            bench.seconds,
            lambda: cpu_seconds(family(plugin)),
            lambda: cpu_seconds([client.process.pid], with_ended_children=False),
        )
        yield "CPU under Nomad, % of a core", own * 100
        yield "CPU of the Nomad client, % of a core", agents * 100
        yield "PSS under Nomad, MiB", memory_mib(plugin, "Pss")
        yield "RSS under Nomad, MiB", memory_mib(plugin, "Rss")
        cluster.run(job("held", device(), count=len(SEVENTHS) * 8))
        (own,) = rates(bench.seconds, lambda: cpu_seconds(family(plugin)))
        yield "CPU with a job on each slice, % of a core", own * 100


def mig(bench):
    """Six plugins, with changes spread evenly over the minute between their full scans."""

    def sample(offset):
        rig = bench.rig(8)
        with bench.serving(rig) as host:
            time.sleep(offset)
            start = time.perf_counter()
            rig.partition(3, SEVENTHS)
            while not any(name.startswith("MIG-") for name in host.devices()):
                if time.perf_counter() > start + 130:
                    return float("inf")
                time.sleep(0.005)
            return time.perf_counter() - start

    if bench.rig_type.scripted:
        with ThreadPoolExecutor(6) as threads:
            times = list(threads.map(sample, range(5, 60, 10)))
        yield "MIG change to fingerprint, mean, s", mean(times)
        yield "MIG change to fingerprint, longest, s", max(times)


def reserve(bench):
    troubles = {"healthy": lambda rig: None}
    if bench.rig_type.scripted:
        troubles |= {"slow": lambda rig: rig.slow_down(0.05), "hung": lambda rig: rig.hang(0)}
    for name, trouble in troubles.items():
        rig, times = bench.rig(8), []
        with bench.serving(rig) as host:
            wanted = list(host.devices())[-1]
            time.sleep(2)
            trouble(rig)
            for _ in range(3000):  # long enough to cover a call's deadline, and the scan after it
                start = time.perf_counter()
                host.call("Reserve", device_ids=[wanted])
                times.append(time.perf_counter() - start)
                time.sleep(0.005)
        yield f"Reserve, 99th percentile, NVML {name}, ms", quantiles(times, n=100)[98] * 1000
        # The calls are one after another, so a stall is a single sample, which only this shows.
        yield f"Reserve, longest, NVML {name}, ms", max(times) * 1000


MEASURES = {measure.__name__: measure for measure in (launch, idle, agent, mig, reserve)}
