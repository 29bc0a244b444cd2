"""The reset of GPUs, which goes through nvidia-smi since NVML has no call for it."""

import subprocess
from collections.abc import Sequence

from nomad_gpu.errors import DriverError, RefusedError
from nomad_gpu.model import Gpu
from nomad_gpu.nvidia import driver_files
from nomad_gpu.text import quoted_output

_DEADLINE = 180.0


def program() -> str:
    if found := driver_files.find_program("nvidia-smi"):
        return found
    raise RefusedError(
        "nvidia-smi is not in /usr/bin or on PATH, and a reset needs it",
        fix="install the driver's utilities",
    )


def reset(gpus: Sequence[Gpu]) -> None:
    """Resets the GPUs in one call, since some linked GPUs can only be reset together."""
    try:
        process = subprocess.Popen(
            [program(), "-r", "-i", ",".join(gpu.uuid for gpu in gpus)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=driver_files.program_environment(),
            start_new_session=True,
        )
    except OSError as error:
        raise DriverError(f"cannot run nvidia-smi: {error.strerror}") from None
    output = _await_end(process)
    if process.returncode:
        said = quoted_output(output) or f"status {process.returncode}"
        raise DriverError(f"`nvidia-smi -r` failed with {said}")


def _await_end(process: "subprocess.Popen[bytes]") -> bytes:
    """Waits for nvidia-smi, and returns its output.

    Ctrl-C takes effect only afterwards, since half a reset can leave a GPU needing a reboot.
    """
    try:
        return process.communicate(timeout=_DEADLINE)[0]
    except KeyboardInterrupt:
        _await_end(process)
        raise
    except subprocess.TimeoutExpired:
        process.kill()
        raise DriverError(f"`nvidia-smi -r` did not end within {_DEADLINE:g} s") from None
