"""Checks the driver, the GPUs, Docker and the state folder."""

import json
import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator

from nomad_gpu.agent.config import AgentConfig
from nomad_gpu.config import Config
from nomad_gpu.core.health.faults import Advice
from nomad_gpu.core.offers.warnings import matching_warnings, mig_warnings, unfinished_changes
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.modes import is_ignored
from nomad_gpu.errors import Problem, StateError
from nomad_gpu.model import Scan
from nomad_gpu.state import files
from nomad_gpu.state.store import CORDONS_LOST, Store
from nomad_gpu.text import plural
from nomad_gpu.workflows.doctor.check import Check, Result, each_or_ok, failed

_LOOK = "see what dmesg says of NVRM; a reboot may be needed"


def check_driver(scan: Scan) -> Iterator[Check]:
    if scan.outage:
        yield failed("driver", scan.outage, _LOOK)
    elif scan.gpus:
        version = scan.gpus[0].driver_version or "unknown"
        finding = f"version {version} reads {plural(len(scan.gpus), 'GPU')}"
        yield Check("driver", Result.OK, finding)
    elif scan.closed and not scan.failures:
        yield Check("driver", Result.SKIP, "every GPU is to stay closed, so it was not opened")
    elif not scan.failures:
        yield Check(
            "driver", Result.FAIL, "it lists no GPU", f"look for one with lspci, and {_LOOK}"
        )
    for each in scan.failures:
        yield Check("driver", Result.FAIL, f"GPU {each.index} cannot be read: {each.why}", _LOOK)


def check_gpus(observed: Observed, intent: Intent, config: Config) -> Iterator[Check]:
    instances = plural(sum(len(gpu.mig_devices) for gpu in observed.gpus), "instance")
    mig_problems = mig_warnings(observed.cards, config) + unfinished_changes(observed.gpus, intent)
    yield from each_or_ok("mig", mig_problems, f"{instances}, and no change pending")
    unmatched = matching_warnings(observed.cards, config)
    if observed.devices and all(is_ignored(device, config) for device in observed.devices):
        unmatched.append(Problem("every device is ignored", "remove entries from ignored_gpu_ids"))
    yield from each_or_ok("matches", unmatched, "every share and ignore entry matches something")
    faults = [
        Check("health", Result.FAIL, f"{card.name}: {fault.reason}", _fix(fault.advice(card.gpu)))
        for card in observed.cards
        for fault in observed.health.of(card.gpu)
    ]
    faults += [
        Check(
            "health",
            Result.WARN,
            f"GPU {gpu.index} is cordoned: {cordon.why}",
            f"run `nomad-gpu {'reset' if cordon.reset else 'uncordon'} {gpu.index}`",
        )
        for gpu in observed.gpus
        if (cordon := intent.cordons.get(gpu.uuid))
    ]
    faults += [
        failed("health", status.explained.within(uuid), "see Nomad's log")
        for uuid, status in observed.mps.items()
        if status.problem
    ]
    yield from faults or [Check("health", Result.OK, "no fault and no cordon")]


def _fix(advice: Advice) -> str:
    return f"run `{advice.action}`" if advice.is_command else advice.action


def check_docker(agent: AgentConfig, config: Config) -> Check:
    block = agent.plugins.get("docker")
    settings = block.config if block and isinstance(block.config, dict) else {}
    runtime = str(settings.get("nvidia_runtime") or "nvidia")
    if config.device_delivery == "nodes":
        return Check("docker", Result.SKIP, 'device_delivery = "nodes" needs no runtime')
    if not _uses_docker(agent) or not (docker := shutil.which("docker")):
        return Check("docker", Result.SKIP, "this agent does not use Docker")
    host = ["--host", str(settings["endpoint"])] if settings.get("endpoint") else []
    command = [docker, *host, "info", "--format", "{{json .Runtimes}}"]
    try:
        said = subprocess.run(command, input=b"", capture_output=True, timeout=15, check=False)
        runtimes = json.loads(said.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        runtimes = None
    if not isinstance(runtimes, dict):
        return Check("docker", Result.WARN, "it does not answer", "start Docker, or run as root")
    if runtime not in runtimes:
        fix = (
            "install the NVIDIA Container Toolkit, and run "
            "`nvidia-ctk runtime configure --runtime=docker && systemctl restart docker`"
        )
        return Check("docker", Result.FAIL, f'it has no "{runtime}" runtime', fix)
    allowed = settings.get("allow_runtimes", ["runc", "nvidia"])
    if isinstance(allowed, list) and runtime not in allowed:
        fix = 'add it to allow_runtimes in plugin "docker", and restart Nomad'
        return Check("docker", Result.FAIL, f'Nomad may not use the "{runtime}" runtime', fix)
    return Check("docker", Result.OK, f'it has the "{runtime}" runtime')


def _uses_docker(agent: AgentConfig) -> bool:
    allowed = agent.get("client", "options", "driver.allowlist")
    denied = agent.get("client", "options", "driver.denylist")
    return "docker" in str(allowed or "docker") and "docker" not in str(denied)


def check_state(store: Store) -> Check:
    folder = store.folder
    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    try:
        with files.explained("write to", existing), tempfile.TemporaryFile(dir=existing) as probe:
            os.write(probe.fileno(), bytes(16384))
            mode = existing.stat().st_mode
        lost, damage = store.read_intent().lost, list(store.warnings)
        store.read_observed()
    except StateError as error:
        return failed("state", error.problem)
    if lost:
        return failed("state", CORDONS_LOST)
    if damage := damage + store.warnings:
        fix = "check the disk; the file is written afresh at the next change"
        return Check("state", Result.WARN, damage[0], fix)
    if existing != folder:
        return Check("state", Result.OK, f"{folder} will be made when the plugin starts")
    if mode & (stat.S_IWGRP | stat.S_IWOTH):
        return Check(
            "state", Result.WARN, f"other users can write to {folder}", f"run `chmod go-w {folder}`"
        )
    return Check("state", Result.OK, f"{folder} is writable, and its files are whole")
