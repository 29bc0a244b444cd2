"""Fixtures for every folder of tests."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import closing
from functools import cache, partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import processes
from support.cluster import TestCluster
from support.host import PluginHost
from support.prometheus import find_prometheus
from support.secured import secured_cluster
from support.shared_server import SharedServers

from nomad_gpu.installation import try_plugin
from nomad_gpu.sim.node import SimulatedNode
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nomad.binary import find_nomad
from nomad_gpu.state.store import Store

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--fast",
        action="store_true",
        help="Run only the unit and cli tests that need neither Nomad nor Prometheus, with few "
        "examples of the state machines.",
    )
    parser.addoption(
        "--packages",
        metavar="DIR",
        help="With -m package, test the packages in this folder, in place of a new build.",
    )


def pytest_configure(config):
    # Each child would inherit a signal that is ignored, as by a background job or under nohup.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if config.getoption("fast"):
        os.environ.setdefault("EXAMPLES", "5")


@pytest.hookimpl(trylast=True)  # after those that are not selected have gone
def pytest_collection_modifyitems(config, items):
    if config.getoption("fast"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_fast(item)])
        items[:] = filter(_is_fast, items)
    _keep_workers_busy(items, getattr(config, "workerinput", {}).get("workercount", 1))


def _is_fast(item):
    needs_a_server = "nomad" in item.fixturenames or "prometheus_bin" in item.fixturenames
    return item.path.parent.name in ("unit", "cli") and not needs_a_server


def _keep_workers_busy(items, workers):
    """Orders the tests so that the cores stay busy, and no slow one is left until the end.

    xdist gives each worker an equal run of the list, and idle ones take from the others' ends. All
    workers but one start with the tests that mostly wait, and the longest of those. So the last
    has those that only compute to itself, until the others have done their waiting.
    """
    long, end_to_end, plugin, others = [], [], [], []
    for item in items:
        if item.get_closest_marker("long"):
            long.append(item)
        else:
            {"e2e": end_to_end, "plugin": plugin}.get(item.path.parent.name, others).append(item)
    unplaced = len(items)
    items.clear()
    for left in range(workers, 0, -1):
        sharers = max(left - 1, 1)
        run = long[::sharers]
        del long[::sharers]
        for waiting in (end_to_end, plugin):
            run += _take(waiting, len(waiting) // sharers)
        run += _take(others, max(unplaced // left - len(run), 0))
        items += run
        unplaced -= len(run)


def _take(tests, count):
    taken, tests[:count] = tests[:count], []
    return taken


@pytest.fixture(autouse=True, scope="session")
def _away_from_real_clusters():
    for name in [name for name in os.environ if name.startswith("NOMAD_")]:
        del os.environ[name]
    os.environ["NOMAD_ADDR"] = "unset-for-tests"  # not a URL, so nothing is ever sent
    os.environ["NOMAD_GPU_CONFIG"] = os.devnull
    os.environ["DOCKER_HOST"] = "unix:///nonexistent"  # or doctor would ask this machine's engine


@pytest.fixture(autouse=True)
def _cli_in_own_process_if_marked(request, monkeypatch):
    if request.node.get_closest_marker("own_process"):
        monkeypatch.setattr(processes, "run_cli", processes.run_cli_in_own_process)


@pytest.fixture(autouse=True, scope="session")
def _our_plugin_is_tried_once():
    """`doctor` loads the whole plugin to see that it can, which ours does alike each time."""
    ours = cache(partial(try_plugin, sys.executable))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "nomad_gpu.workflows.doctor.setup.try_plugin",
            lambda python: ours() if python == sys.executable else try_plugin(python),
        )
        yield


class OutOfCpuTime(BaseException):
    """It is no Exception, or Hypothesis would catch it and run the example again."""


@pytest.fixture
def cpu_time_limit():
    """Fails a test after 300 s of CPU time. A busy machine does not bring that limit nearer."""

    def give_up(*_):
        raise OutOfCpuTime

    before = signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, 300)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)


@pytest.fixture(scope="session")
def nomad():
    """Fails, and never skips, when Nomad cannot be had."""
    return find_nomad(print)


@pytest.fixture(scope="session")
def prometheus_bin():
    """The folder with `prometheus` and `promtool`. Like Nomad's, it fails and never skips."""
    return find_prometheus()


@pytest.fixture(scope="session")
def shared_servers(nomad):
    """Under xdist, each worker has its own."""
    with closing(SharedServers(nomad)) as servers:
        yield servers


@pytest.fixture
def cluster(shared_servers):
    """An empty server that other tests use before and after. The test adds its own clients."""
    with shared_servers.cluster() as cluster:
        yield cluster
        cluster.print_logs()


@pytest.fixture
def private_cluster(nomad):
    """For a test that stops the server, or changes its settings."""
    with TestCluster(nomad) as cluster:
        cluster.start()
        yield cluster
        cluster.print_logs()


@pytest.fixture
def three_servers(nomad):
    """A private cluster that outlives its leader, and in which several schedulers run at once."""
    with TestCluster(nomad, servers=3) as cluster:
        cluster.start()
        wait_until("every server to schedule", lambda: all(cluster.schedulers()))
        yield cluster
        cluster.print_logs()


@pytest.fixture
def secured(nomad, tmp_path):
    with secured_cluster(nomad, tmp_path) as cluster:
        yield cluster


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """Makes simulated GPUs, and points this process and its children at them."""

    def make(*models, mig=None):
        gpus = SimulatedNode.create(tmp_path / "gpus", models)
        for index, layout in (mig or {}).items():
            gpus.partition(index, layout)
        monkeypatch.setenv("NOMAD_GPU_SIMULATOR", str(gpus.folder))
        return gpus

    return make


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Launches the plugin as Nomad would, to test what Nomad gives no control over."""
    hosts, run_cli = [], processes.run_cli

    def run_cli_once_stored(*arguments):
        for host in hosts:
            host.await_stored()
        return run_cli(*arguments)

    def start(gpus, env=None, **config):
        hosts.append(PluginHost(tmp_path, gpus.env | (env or {}) if gpus else os.environ))
        hosts[-1].set_config({"state_dir": str(tmp_path / "state"), **config})
        return hosts[-1]

    monkeypatch.setattr(processes, "run_cli", run_cli_once_stored)
    yield start
    for host in hosts:
        host.close()


@pytest.fixture
def faulted(simulate, launch, tmp_path):
    """Two GPUs and no plugin. The first has a stored fault."""
    gpus = simulate("l4", "l4")
    plugin = launch(gpus)
    plugin.devices()
    gpus.xid(0, 119)
    spare = tmp_path / "state/memory.spare.json"
    wait_until("the fault to be stored", lambda: spare.exists() and "Xid 119" in spare.read_text())
    plugin.close()
    wait_until("the driver to be free", lambda: not gpus.is_open("driver"))
    return gpus


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    """Points the CLI at the state_dir that `launch` uses, and at no Nomad."""

    def write(**config):
        settings = {"state_dir": str(tmp_path / "state"), **config}
        path = tmp_path / "agent.json"
        path.write_text(json.dumps({"plugin": {"nomad-gpu": {"config": settings}}}))
        monkeypatch.setenv("NOMAD_GPU_CONFIG", str(path))

    write()
    return write


@pytest.fixture
def history(tmp_path):
    """Gives the reasons of the entries with an action, from the state_dir that `launch` uses."""
    log = Store(tmp_path / "state").history
    return lambda action: [entry.reason for entry in log.entries() if entry.action == action]


@pytest.fixture
def sleeper():
    """A process that is no allocation's."""
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


@pytest.fixture
def open_folder():
    """Short, and open to every user, as MPS needs. Removing it ends the simulated daemons."""
    with tempfile.TemporaryDirectory(prefix="nomad-gpu-", ignore_cleanup_errors=True) as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)
