"""Lets a simulated machine have shorter timers, so that tests need not wait them out."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from nomad_gpu.paths import simulator_folder

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")


def timers_file_name(timers: type) -> str:
    """The name of the file in the simulator's folder that has new values for such timers."""
    return f"{timers.__name__}.json"


def on_this_machine(usual: T) -> T:
    """The timers to use. On a real machine, they are always the usual ones."""
    folder = simulator_folder()
    if folder is None or not (file := folder / timers_file_name(type(usual))).exists():
        return usual
    return replace(usual, **json.loads(file.read_text()))
