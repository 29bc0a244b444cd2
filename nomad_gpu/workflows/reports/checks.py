"""The reports of `doctor` and `config check`."""

from dataclasses import asdict
from typing import Any

from msgspec import Struct

from nomad_gpu.config import Config
from nomad_gpu.workflows.doctor.check import Check


class DoctorReport(Struct):
    """Each of `doctor`'s checks, and whether none failed."""

    passed: bool
    checks: list[Check]


class ConfigReport(Struct, omit_defaults=True):
    """A plugin block that is valid, or why none is."""

    valid: bool
    error: str | None = None
    file: str | None = None
    label: str | None = None
    config: dict[str, Any] | None = None


def settings_in(config: Config) -> dict[str, Any]:
    """Each key's value, with the deadline that applies where none is set."""
    settings = asdict(config) | {"drain_deadline": config.drain_seconds}
    return settings | {"drain_deadline_is_set": config.drain_deadline is not None}
