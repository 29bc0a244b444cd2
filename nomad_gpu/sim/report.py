"""The file that `doctor --report` writes, and the simulated machine that replays it."""

import re
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from nomad_gpu.errors import ConfigError
from nomad_gpu.sim import files
from nomad_gpu.sim.node import SimulatedNode
from nomad_gpu.sim.nvml.recording import Recording

FORMAT = 1
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_PRIVATE_FIELDS = ("clusterUuid", "cliqueId", "clique")


@dataclass
class Report:
    """What `doctor --report` records of a machine: its versions, and its driver's answers."""

    format: int
    versions: dict[str, str]
    system_memory_mib: int
    recording: Recording
    seen: list[Any]  # the GPUs as the plugin read them there


def anonymous(report: Report) -> bytes:
    """The report as JSON, in which each UUID and process id has one stand-in throughout."""
    stand_ins: dict[object, int] = {}

    def number(real: object) -> int:
        return stand_ins.setdefault(real, len(stand_ins) + 1)

    def cleaned(value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {k: cleaned(v, k) for k, v in value.items() if k not in _PRIVATE_FIELDS}
        if isinstance(value, list | tuple):
            return [cleaned(each) for each in value]
        if isinstance(value, str):
            return _UUID.sub(lambda match: str(uuid.UUID(int=number(match[0]))), value)
        return number(value) if name == "pid" else value

    encoded = msgspec.json.encode(cleaned(msgspec.to_builtins(report)))
    return encoded.replace(b'{"symbol"', b'\n{"symbol"')  # one answer to a line


def read_report(file: Path) -> Report:
    try:
        report = msgspec.json.decode(file.read_bytes(), type=Report)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ConfigError(
            f"{file} is not a file from `nomad-gpu doctor --report`: {error}"
        ) from None
    if report.format > FORMAT:
        raise ConfigError(f"{file} has format {report.format}", fix="install a newer nomad-gpu")
    return report


def replay(file: Path, folder: Path) -> SimulatedNode:
    """A machine that gives the report's answers. Its GPUs cannot be changed."""
    report = read_report(file)
    node = SimulatedNode.create(folder, [])
    files.write_meminfo(node.root, report.system_memory_mib << 10)
    node.recording.write_bytes(msgspec.json.encode(report.recording))
    return node
