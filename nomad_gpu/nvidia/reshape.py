"""The change of one GPU to a MIG layout.

It starts from whatever the GPU has now, so a second run finishes an interrupted one.
"""

from collections.abc import Callable, Collection

from nomad_gpu.core.mig.steps import SetMode, steps_towards
from nomad_gpu.errors import DriverError, ModePendingError
from nomad_gpu.model import Gpu, Layout
from nomad_gpu.nvidia.scan import open_only
from nomad_gpu.nvidia.session import Session

Report = Callable[[str], None]

_PASSES = 3  # up to the mode change, after it, and reading back


def reshape(gpu: Gpu, layout: Layout, keep: Collection[str], report: Report) -> Gpu:
    """Gives a GPU a layout, and keeps the devices in `keep` where there is a choice.

    Each pass has a new session, since an old one can go on seeing what it has removed. Returns
    the GPU as it was read back.
    """
    for _ in range(_PASSES):
        with open_only([gpu]) as session:
            if done := _make_pass(session, gpu, layout, keep, report):
                return done
    raise DriverError("the layout that was read back is not the one that was made")


def rebuild(session: Session, gpu: Gpu, layout: Layout, report: Report) -> bool:
    """Makes a layout that only adds, all in a session that is already open.

    False if that session cannot work with the new MIG mode, which leaves the rest to `reshape`.
    """
    if session.find(gpu).mig_enabled == (layout is not None):
        return any(_make_pass(session, gpu, layout, (), report) for _ in range(_PASSES))
    _make_pass(session, gpu, layout, (), report)
    try:
        return any(_make_pass(session, gpu, layout, (), report) for _ in range(_PASSES))
    except DriverError:
        if _has_instances(session, gpu):
            raise
    return False


def _has_instances(session: Session, gpu: Gpu) -> bool:
    try:
        return bool(session.find(gpu).partitions)
    except DriverError:
        return False


def _make_pass(
    session: Session, gpu: Gpu, layout: Layout, keep: Collection[str], report: Report
) -> Gpu | None:
    """Takes the steps up to the next mode change. If there were none left, it returns the GPU."""
    found = session.find(gpu)
    if found.mode_guessed:
        raise DriverError("the driver does not say whether MIG is on")
    steps = steps_towards(found, layout, keep)
    for step in steps:
        report(f"GPU {gpu.index}: {step}")
        try:
            session.perform(gpu.uuid, step)
        except ModePendingError:
            raise
        except DriverError as error:
            raise DriverError(f"{step} failed: {error.cause}", error.code, fix=error.fix) from None
        if isinstance(step, SetMode):
            break  # handles do not survive it
    return None if steps else found
