"""One NVML session, in a child process, with a deadline on every request.

A thread stuck in the driver cannot be cancelled, but a process can be killed. Closing the
session lets go of every GPU, and a new one sees the current library and MIG layout.
"""

from __future__ import annotations

import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import Any, cast

from nomad_gpu.errors import NoAnswerError, NomadGpuError
from nomad_gpu.model import Gpu, Readings

QUERY_DEADLINE = 5.0
ATTACH_DEADLINE = 8.0  # without persistence mode, the first call has to wake the GPU
START_DEADLINE = 20.0
_MOST_STUCK = 16

# Killed children that the kernel has not let go, because they are inside the driver.
_stuck: list[subprocess.Popen[bytes]] = []


class Session:
    def __init__(self) -> None:
        _stuck[:] = [process for process in _stuck if process.poll() is None]
        if len(_stuck) >= _MOST_STUCK:
            raise NoAnswerError(f"{len(_stuck)} processes are stuck in the NVIDIA driver; reboot")
        self._child, theirs = Pipe()
        with theirs:
            # Nomad notices a plugin's exit only when its stdout and stderr close everywhere.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-m", "nomad_gpu.nvidia.child", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        try:
            self.gpu_count: int = self._ask(START_DEADLINE, "start")
        except BaseException:
            self.close()
            raise

    def read_gpu(self, index: int) -> Gpu:
        """Describe a GPU. The session holds it open from here on."""
        return cast(Gpu, self._ask(ATTACH_DEADLINE, "read_gpu", index))

    def sample(self, index: int) -> dict[str, Readings]:
        return cast(dict[str, Readings], self._ask(QUERY_DEADLINE, "sample", index))

    def _ask(self, deadline: float, request: str, *arguments: object) -> Any:
        try:
            self._child.send((request, arguments))
            if not self._child.poll(deadline):
                self.close()
                raise NoAnswerError(f"the driver did not answer within {deadline:g} s")
            answer = self._child.recv()
        except (OSError, EOFError):
            self.close()
            raise NoAnswerError("the process that talks to the driver died") from None
        if isinstance(answer, NomadGpuError):
            raise answer
        return answer

    def close(self) -> None:
        if self._child.closed:
            return
        self._child.close()
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        if self._process.returncode is None:
            _stuck.append(self._process)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
