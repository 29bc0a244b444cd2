"""Checks that a Docker task gets the devices that Nomad gave it, and no others."""

import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from nomad_gpu.agent.config import AgentConfig
from nomad_gpu.config import Config
from nomad_gpu.core.records import Observed
from nomad_gpu.errors import ConfigError, Problem
from nomad_gpu.workflows.doctor import toolkit
from nomad_gpu.workflows.doctor.check import Check, Result, failed

_NAME = "docker"


class _DockerRuntime(msgspec.Struct):
    """One of Docker's runtimes."""

    path: str = ""


class _DockerInfo(msgspec.Struct):
    """What is read of `docker info`."""

    Runtimes: dict[str, _DockerRuntime]
    DefaultRuntime: str


def check_docker(agent: AgentConfig, observed: Observed, config: Config) -> list[Check]:
    block, program = agent.plugins.get("docker"), shutil.which("docker")
    if not _uses_docker(agent) or not (program or block):
        return [Check(_NAME, Result.SKIP, "this agent does not use Docker")]
    if not program:
        return [Check(_NAME, Result.WARN, "it was not checked", "put `docker` on PATH")]
    settings = block.config if block and isinstance(block.config, dict) else {}
    engine = _ask(program, settings)
    if engine is None:
        # An agent that says nothing of Docker looks for it anyway, and may be meant to do without.
        is_wanted = block or agent.get("client", "options", "driver.allowlist")
        result = Result.FAIL if is_wanted else Result.WARN
        return [Check(_NAME, result, "it does not answer", "start Docker, or run as root")]
    runtime = str(settings.get("nvidia_runtime") or "nvidia")
    checks: list[Check] = []
    try:
        checks += _check_default_runtime(engine)
        if config.device_delivery == "nodes":
            finding = 'device_delivery = "nodes" needs no runtime'
            return checks or [Check(_NAME, Result.SKIP, finding)]
        if problem := _runtime_problem(engine, runtime, settings):
            return [*checks, failed(_NAME, problem)]
        checks += _check_toolkit(engine.Runtimes[runtime].path, observed, config)
    except ConfigError as error:
        checks.append(failed(_NAME, error.problem))
    return checks or [Check(_NAME, Result.OK, f'it has the "{runtime}" runtime')]


def _uses_docker(agent: AgentConfig) -> bool:
    allowed = agent.get("client", "options", "driver.allowlist")
    denied = agent.get("client", "options", "driver.denylist")
    return "docker" in str(allowed or "docker") and "docker" not in str(denied)


def _ask(program: str, settings: Mapping[str, Any]) -> _DockerInfo | None:
    host = ["--host", str(settings["endpoint"])] if settings.get("endpoint") else []
    command = [program, *host, "info", "--format", "{{json .}}"]
    try:
        said = subprocess.run(command, input=b"", capture_output=True, timeout=15, check=False)
        return msgspec.json.decode(said.stdout, type=_DockerInfo)
    except (OSError, msgspec.DecodeError, subprocess.TimeoutExpired):
        return None


def _check_default_runtime(engine: _DockerInfo) -> Iterator[Check]:
    default = engine.DefaultRuntime
    program = engine.Runtimes.get(default, _DockerRuntime()).path
    is_nvidia = default == "nvidia" or Path(program).name.startswith(toolkit.RUNTIME_PROGRAM)
    if is_nvidia and toolkit.read_toolkit(program).reads_variable:
        finding = (
            f'its default runtime is "{default}", so a task with no device block gets every GPU '
            "if its image sets NVIDIA_VISIBLE_DEVICES=all, as NVIDIA's images do"
        )
        fix = (
            'set "default-runtime" to "runc" in /etc/docker/daemon.json, and run '
            "`systemctl reload docker`; Nomad picks NVIDIA's runtime for the tasks that need it"
        )
        yield Check(_NAME, Result.FAIL, finding, fix)


def _runtime_problem(
    engine: _DockerInfo, runtime: str, settings: Mapping[str, Any]
) -> Problem | None:
    if runtime not in engine.Runtimes:
        fix = (
            "install the NVIDIA Container Toolkit, and run "
            "`nvidia-ctk runtime configure --runtime=docker && systemctl restart docker`"
        )
        return Problem(f'it has no "{runtime}" runtime', fix)
    allowed = settings.get("allow_runtimes", ["runc", "nvidia"])
    if isinstance(allowed, list) and runtime not in allowed:
        fix = 'add it to allow_runtimes in plugin "docker", and restart Nomad'
        return Problem(f'Nomad may not use the "{runtime}" runtime', fix)
    return None


def _check_toolkit(program: str, observed: Observed, config: Config) -> Iterator[Check]:
    settings = toolkit.read_toolkit(program)
    if not settings.reads_variable:
        finding = (
            f"its tasks start with no GPU: {toolkit.CONFIG} has {toolkit.VARIABLE_KEY} = false, "
            "so the NVIDIA Container Toolkit ignores NVIDIA_VISIBLE_DEVICES"
        )
        yield Check(_NAME, Result.FAIL, finding, toolkit.set_command(toolkit.VARIABLE_KEY, "true"))
    mode = f'the NVIDIA Container Toolkit is in the mode "{settings.mode}"'
    if settings.mode not in toolkit.MODES:
        yield Check(_NAME, Result.FAIL, f"{mode}, which it does not have", settings.to_auto)
    elif settings.mode == "cdi":
        mode += ", where tasks get only what a CDI spec lists"
        if problem := toolkit.static_cdi_problem(settings, observed, config):
            yield Check(_NAME, Result.FAIL, f"{mode}, and {problem.cause}", problem.fix)
        elif toolkit.gpus_with_mig(observed, config):
            finding = f"{mode}. The spec is right today, but will not follow a change of MIG"
            yield Check(_NAME, Result.WARN, finding, settings.to_auto)
