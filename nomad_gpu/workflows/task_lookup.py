"""Finds the task behind a call of Reserve, to which Nomad passes only device ids."""

import os
from collections.abc import Sequence
from concurrent.futures import TimeoutError as TimedOutError

from nomad_gpu.agent.client_state import stored_task_with
from nomad_gpu.core.offers.tasks import DeviceTask
from nomad_gpu.errors import NomadError, NomadGpuError, StateError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.waiting import in_a_thread

_API_WAIT = 3.0


def find_task(ids: Sequence[str], node: NomadNode | None) -> DeviceTask:
    """The task that was given these ids. Raises if it cannot be found.

    The database of the agent that launched us comes first, as it costs the servers nothing.
    `node` is for asking the API, where that can be had.
    """
    try:
        if task := stored_task_with(ids, os.getppid()):
            return task
        why = "the agent's state.db does not have it"
    except StateError as error:
        why = error.cause
    if node is None:
        raise NomadGpuError(f"{why}, and Nomad's API cannot be used")
    try:
        task = in_a_thread(lambda: node.task_with(ids)).result(_API_WAIT)
    except (NomadError, TimedOutError) as error:
        raise NomadGpuError(f"{why}, and {str(error) or 'the API did not answer'}") from None
    if task is None:
        raise NomadGpuError(f"{why}, and the API does not list it")
    return task
