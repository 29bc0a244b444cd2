"""Brings one GPU to a layout from wherever it is, so a second run finishes an interrupted one."""

from collections.abc import Callable, Collection

from nomad_gpu.core.steps import SetMode, steps_towards
from nomad_gpu.errors import DriverError, ModePendingError
from nomad_gpu.model import Gpu, Layout
from nomad_gpu.nvidia.session import Session

_PASSES = 3  # up to the mode change, after it, and reading back


def read_again(session: Session, gpu: Gpu) -> Gpu:
    """Never works on another card that has come to have this index."""
    found = session.read_gpu(gpu.index)
    if found.uuid != gpu.uuid:
        raise DriverError(f"index {gpu.index} is no longer {gpu.uuid}; run this again")
    return found


def reshape(gpu: Gpu, layout: Layout, keep: Collection[str], report: Callable[[str], None]) -> None:
    for _ in range(_PASSES):
        with Session() as session:
            steps = steps_towards(read_again(session, gpu), layout, keep)
            if not steps:
                return
            for step in steps:
                report(f"GPU {gpu.index}: {step}")
                try:
                    session.perform(gpu.index, step)
                except ModePendingError:
                    raise
                except DriverError as error:
                    raise DriverError(f"{step} failed: {error}", error.code) from None
                if isinstance(step, SetMode):
                    break  # handles do not survive it
    raise DriverError("the layout that was read back is not the one that was made")
