"""Checks the driver, the GPUs and the state folder."""

import stat
from collections.abc import Iterator

from nomad_gpu.config import Config
from nomad_gpu.core.health.faults import Advice
from nomad_gpu.core.offers.warnings import (
    matching_mistakes,
    mig_warnings,
    unfinished_changes,
    unused_entries,
)
from nomad_gpu.core.records import Intent, Observed, PluginStatus
from nomad_gpu.core.sharing.modes import is_ignored
from nomad_gpu.errors import Problem, StateError
from nomad_gpu.model import Scan
from nomad_gpu.state import files
from nomad_gpu.state.store import CANNOT_STORE, CORDONS_LOST, Store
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
    yield from _check_matches(observed, config)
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


def _check_matches(observed: Observed, config: Config) -> list[Check]:
    mistakes = matching_mistakes(observed.cards, config)
    if observed.devices and all(is_ignored(device, config) for device in observed.devices):
        mistakes.append(Problem("every device is ignored", "remove entries from ignored_gpu_ids"))
    checks = [failed("matches", problem) for problem in mistakes]
    for problem in unused_entries(observed.cards, config):
        fix = f"none, if it is meant for other nodes; otherwise, {problem.fix}"
        checks.append(Check("matches", Result.WARN, problem.cause, fix))
    return checks or [Check("matches", Result.OK, "every share and ignore entry matches something")]


def _fix(advice: Advice) -> str:
    return f"run `{advice.action}`" if advice.is_command else advice.action


def check_state(store: Store, status: PluginStatus | None) -> Check:
    """Checks state_dir, also by the plugin's word: systemd can make it read-only to Nomad alone."""
    if status and status.state_problem:
        return failed("state", status.state_problem.within(CANNOT_STORE))
    folder, existing = store.folder, files.nearest_existing(store.folder)
    try:
        files.require_writable(folder)
        with files.explained("read", existing):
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
