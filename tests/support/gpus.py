"""Watching and preparing simulated GPUs."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import CallRefused

R535 = "535.261.03"
_TRY_HIDING = "from nomad_gpu.nvidia.child.hiding import hide; hide([])"
needs_hiding = pytest.mark.skipif(
    subprocess.run([sys.executable, "-c", _TRY_HIDING], capture_output=True).returncode != 0,
    reason="closing one GPU of many needs root, or user namespaces",
)


def set_machine(gpus, **fields):
    with gpus.edit() as machine:
        vars(machine).update(fields)


def reset_by_hand(gpus):
    """Resets GPU 0 from outside, once the plugin has closed it."""

    def attempt():
        with suppress(CallRefused):  # it can meet the moment in which a probe looks
            gpus.reset(0)
            return True

    wait_until("the plugin to allow a reset", attempt)


@contextmanager
def never_opened(gpus, index):
    """Fails if any process opens the GPU meanwhile. Without persistence mode, that wakes it."""
    wait_until("the GPU to be closed", lambda: not gpus.is_open(index))
    gpus.change(index, persistence=False)
    wakes = gpus.read().cards[index].wakes
    yield
    assert gpus.read().cards[index].wakes == wakes, f"GPU {index} was opened"


@contextmanager
def kept_open(gpus, index):
    """This process has the GPU open, as a monitoring agent would."""
    node = os.open(gpus.root / f"dev/nvidia{gpus.read().cards[index].minor}", os.O_PATH)
    with gpus.open_handle(index):
        yield
    os.close(node)


@contextmanager
def stalled(gpus, index, seconds):
    gpus.change(index, hung=True)
    timer = threading.Timer(seconds, gpus.change, [index], {"hung": False})
    timer.start()
    yield
    timer.join()
