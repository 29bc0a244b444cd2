"""Operations that run in the test's process, so that each of their requests can be spoiled."""

import traceback

from nomad_gpu.core.requests import Operation, Request, Source
from nomad_gpu.errors import BusyError
from nomad_gpu.workflows import meta_layouts, runner
from nomad_gpu.workflows.execution import Hooks

THIRDS = dict.fromkeys((0, 2, 4), "2g.10gb")


def call_site():
    """The lines of nomad-gpu that have led to the request that is being sent."""
    lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return tuple(each for each in lines if "/nomad_gpu/" in each[0])


def run_drain(local, uuid):
    request = Request(Operation.DRAIN, (uuid,), Source.OPERATOR, True, 600)
    runner.run(local, request, local.current_gpus(), Hooks())


def apply_unattended(local, uuid, layout):
    observed = local.current_gpus()
    for _ in range(50):  # as the plugin comes back to a run that had to wait
        try:
            return meta_layouts.apply(local, observed, {uuid: layout}, Hooks())[uuid]
        except BusyError as error:
            print(error)
    raise AssertionError("the layout was never applied")
