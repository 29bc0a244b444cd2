"""The look-up of a task gives up soon and clearly when neither of its sources can answer."""

import os
import random
import struct
import threading

import pytest
from support.stand_in import NomadStandIn

from nomad_gpu.agent.client_state import stored_task_with
from nomad_gpu.errors import NomadGpuError, StateError
from nomad_gpu.workflows import task_lookup

META = struct.pack("=16xIII4xQ32x", 0xED0CDAED, 2, 4096, 2).ljust(4096, b"\0")
POINTS_AT_ITSELF = struct.pack("=8xHHI8xQ", 1, 1, 0, 2)


@pytest.mark.parametrize(
    "contents",
    [b"", b"SQLite format 3\0" * 99, META * 2, META * 2 + POINTS_AT_ITSELF]
    + [META * 2 + b"\0" * 8 + b"\2\0" + random.Random(n).randbytes(8192) for n in range(5)],
    ids=lambda contents: str(len(contents)),
)
def test_a_damaged_or_unknown_database_is_an_error_and_no_answer(tmp_path, contents):
    (tmp_path / "state.db").write_bytes(contents)
    with (tmp_path / "state.db").open(), pytest.raises(StateError, match="cannot read the agent's"):
        stored_task_with(["GPU-1"], os.getpid())


def test_an_api_that_hangs_is_given_up_on(monkeypatch):
    nomad, released = NomadStandIn(), threading.Event()
    nomad.serve(nomad.ALLOCATIONS, lambda request: released.wait() and [])
    monkeypatch.setattr(task_lookup, "_API_WAIT", 0.1)
    with pytest.raises(NomadGpuError, match="the API did not answer"):
        task_lookup.find_task(["GPU-1"], nomad.node)
    released.set()
