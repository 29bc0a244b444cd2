"""Checks that Podman can read the plugin's CDI spec, and that the plugin can make one."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from nomad_gpu.agent.config import AgentConfig
from nomad_gpu.config import Config
from nomad_gpu.errors import ConfigError, StateError
from nomad_gpu.nvidia import cdi
from nomad_gpu.nvidia.device_nodes import CDI_FOLDERS
from nomad_gpu.paths import on_host
from nomad_gpu.state.store import Store
from nomad_gpu.workflows.doctor.check import Check, Result, failed
from nomad_gpu.workflows.doctor.toml_files import read_toml

_NAME = "podman"
_OLDEST = (4, 1)
_FIRST_WITH_SPEC_DIRS = (5, 5)  # which is also the only one whose default lacks /var/run/cdi
_OUR_FOLDER = ("/var/run/cdi", "/run/cdi")
_DEFAULTS = "/usr/share/containers/containers.conf"
_OVERRIDES = ("/etc/containers/containers.conf", "/root/.config/containers/containers.conf")


class _EngineTable(msgspec.Struct):
    """Podman's `[engine]` table. Among the folders there can be `{ append = true }`."""

    cdi_spec_dirs: list[str | dict[str, bool]] | None = None


class _ContainersConf(msgspec.Struct):
    """What is read of a containers.conf."""

    engine: _EngineTable = msgspec.field(default_factory=_EngineTable)


def check_podman(agent: AgentConfig, config: Config, store: Store) -> Iterator[Check]:
    has_driver = any("podman" in label for label in agent.plugins)
    if config.cdi:
        if has_driver:
            yield from _check_program()
        yield _check_driver_files(store)
    elif has_driver:
        fix = "set cdi = true in the plugin's config, and restart Nomad"
        yield Check(_NAME, Result.WARN, "its tasks cannot open their GPUs", fix)


def _check_driver_files(store: Store) -> Check:
    kept = None
    with suppress(StateError):  # the plugin does without it too
        kept = store.read_driver_edits()
    try:
        driver = cdi.driver_edits(kept)
    except ConfigError as error:
        return failed(_NAME, error.problem)
    if missing := cdi.missing_files(driver):
        finding = f"{driver.source} is out of date: {missing[0]} does not exist"
        return Check(_NAME, Result.FAIL, finding, cdi.how_to_make(driver.source))
    source = f"the plugin's copy of {driver.source}" if driver is kept else driver.source
    return Check(_NAME, Result.OK, f"its tasks get the driver's files from {source}")


def _check_program() -> Iterator[Check]:
    version = _version()
    if version is None:
        finding = "`podman --version` gives no version, so Podman itself was not checked"
        yield Check(_NAME, Result.WARN, finding, "put Podman on PATH")
        return
    podman = f"Podman {version[0]}.{version[1]}"
    if version < _OLDEST:
        finding = f"{podman} is too old for the plugin's CDI spec"
        yield Check(_NAME, Result.FAIL, finding, "install Podman 4.1 or newer")
    elif version >= _FIRST_WITH_SPEC_DIRS:
        try:
            folders, source = _spec_folders(version)
        except ConfigError as error:
            yield failed(_NAME, error.problem)
            return
        if not any(os.path.normpath(folder) in _OUR_FOLDER for folder in folders):
            finding = f"{podman} does not look in {_OUR_FOLDER[0]}, where the plugin's CDI spec is"
            wanted = msgspec.json.encode([*folders, _OUR_FOLDER[0]]).decode()
            fix = (
                f"set cdi_spec_dirs = {wanted} under [engine] in {source}, "
                "and run `systemctl restart podman`"
            )
            yield Check(_NAME, Result.FAIL, finding, fix)


def _version() -> tuple[int, int] | None:
    if program := shutil.which("podman"):
        with suppress(OSError, subprocess.TimeoutExpired):
            command = [program, "--version"]
            said = subprocess.run(command, input=b"", capture_output=True, timeout=15, check=False)
            if match := re.search(rb"(\d+)\.(\d+)\.", said.stdout):
                return int(match[1]), int(match[2])
    return None


def _spec_folders(version: tuple[int, int]) -> tuple[list[str], Path]:
    """Where root's Podman looks for specs, and the file in which to change that."""
    folders = ["/etc/cdi"] if version == _FIRST_WITH_SPEC_DIRS else list(CDI_FOLDERS)
    files = [on_host(_DEFAULTS)]
    for name in _OVERRIDES:
        files += [on_host(name), *sorted(on_host(f"{name}.d").glob("*.conf"))]
    source, appends = files[1], False
    for path in files:
        entries = read_toml(path, _ContainersConf).engine.cdi_spec_dirs
        if entries is None:
            continue
        for entry in entries:
            if isinstance(entry, dict):
                appends = entry.get("append", appends)  # it holds for later files too
        named = [entry for entry in entries if isinstance(entry, str)]
        folders = folders + named if appends else named
        if path != files[0]:
            source = path
    return folders, source
