"""NVIDIA's MPS control daemon, one for each device.

A daemon is detached and outlives the plugin. Its folder under state_dir is how it is found again.
"""

import fcntl
import hashlib
import os
import re
import stat
import struct
import subprocess
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from nomad_gpu.errors import DriverError, RefusedError
from nomad_gpu.nvidia import driver_files
from nomad_gpu.paths import on_host
from nomad_gpu.processes import read_proc
from nomad_gpu.text import quoted_output

PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
LARGEST_LOG = 1 << 20
_FLOCK = struct.Struct("hhqqi4x")  # C's struct flock: kind, whence, start, length and pid
_PROGRAM = "nvidia-cuda-mps-control"
_DEADLINE = 5.0
_LONGEST_PIPE_FOLDER = 88  # the daemon's socket paths must fit in about 107 bytes


def root_folder(state_dir: str) -> Path:
    return Path(state_dir, "mps")


def is_ours(pid: int, folder: Path) -> bool:
    """Whether a process is a daemon or server that logs under this folder, as no client does."""
    variables = read_proc(pid, "environ").split("\0")
    return any(each.startswith(f"CUDA_MPS_LOG_DIRECTORY={folder}/") for each in variables)


class Daemon:
    """The MPS control daemon of one device, whether or not it is running."""

    def __init__(self, state_dir: str, uuid: str) -> None:
        self.folder = root_folder(state_dir) / hashlib.sha256(uuid.encode()).hexdigest()[:12]
        self.pipes = self.folder / "pipe"
        self._uuid = uuid
        self._see_log = f"see {self.folder}/log/control.log"

    def is_running(self) -> bool:
        """Whether the daemon runs, by the lock that it keeps, or from R550 also by its pid file."""
        for name, read_pid in (("control_lock", _lock_owner), (f"{_PROGRAM}.pid", _written_pid)):
            with suppress(OSError, ValueError):
                # Tasks can write here, so the file may be a trap such as a FIFO.
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                with os.fdopen(os.open(self.pipes / name, flags), "rb") as file:
                    if is_ours(read_pid(file), self.folder):
                        return True
        return False

    def mounts(self) -> dict[str, Path]:
        """What a client needs, by its path in the task: the host's, so that raw_exec finds it."""
        if not self.is_running():
            raise RefusedError("its MPS daemon is not running, so the task would have no limits")
        return {str(self.pipes): self.pipes, "/dev/shm": on_host("/dev/shm")}

    def check(self) -> None:
        """Raises unless the daemon could start, and every user could reach it."""
        _program()
        if len(os.fsencode(self.pipes)) > _LONGEST_PIPE_FOLDER:
            raise DriverError("state_dir is too long for MPS's sockets", fix="choose a shorter one")
        for parent in self.folder.parents:
            if parent.exists() and not parent.stat().st_mode & stat.S_IXOTH:
                raise DriverError(
                    "tasks that are not root cannot reach MPS", fix=f"chmod o+x {parent}"
                )

    def start(self) -> None:
        # A folder that running tasks have mounted must stay the same folder.
        for folder in (self.folder.parent, self.folder, self.pipes, self.folder / "log"):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
        if os.geteuid() == 0:
            with suppress(_Rejected):  # as it is before R555
                self._run(["-d", "-multiuser-server"], "")
                return
        self._run(["-d"], "")

    def has_limits(self, percent: int, memory_mib: int | None) -> bool:
        return not self._wrong_limit(percent, memory_mib)

    def set_limits(self, percent: int, memory_mib: int | None) -> None:
        """Sets each client's limits, and reads them back: the program exits 0 on a refusal too."""
        self.command(f"set_default_active_thread_percentage {percent}")
        if memory_mib:
            self.command(f"set_default_device_pinned_mem_limit 0 {memory_mib}M")
        if wrong := self._wrong_limit(percent, memory_mib):
            raise DriverError(f"its daemon refused {wrong}", fix=self._see_log)

    def _wrong_limit(self, percent: int, memory_mib: int | None) -> str:
        answer = self.command("get_default_active_thread_percentage")
        if not re.fullmatch(rb"\s*%d(\.0*)?\s*" % percent, answer):
            return (
                f"a limit of {percent}% of the threads, and has {quoted_output(answer) or 'none'}"
            )
        if memory_mib:
            answer = self.command("get_default_device_pinned_mem_limit 0")
            if not _is_size(answer, memory_mib):
                return f"a limit of {memory_mib} MiB, and has {quoted_output(answer) or 'none'}"
        return ""

    def command(self, text: str) -> bytes:
        return self._run([], f"{text}\n")

    def has_clients(self) -> bool:
        servers = _pids(self.command("get_server_list"))
        return any(_pids(self.command(f"get_client_list {server}")) for server in servers)

    def trim_logs(self) -> None:
        """Rotates the logs, to which the daemon appends every command without limit."""
        for name in ("control.log", "server.log"):
            path = self.folder / "log" / name
            with suppress(OSError):
                if path.stat().st_size > LARGEST_LOG:
                    with path.open("rb+") as log:
                        log.seek(-LARGEST_LOG, os.SEEK_END)
                        latest = log.read(LARGEST_LOG)
                        log.truncate(0)
                    path.with_suffix(".old.log").write_bytes(latest)

    def _run(self, options: list[str], text: str) -> bytes:
        """What the program printed on stdout."""
        env = driver_files.program_environment()
        env[PIPE_VARIABLE], env["CUDA_VISIBLE_DEVICES"] = str(self.pipes), self._uuid
        env["CUDA_MPS_LOG_DIRECTORY"] = str(self.folder / "log")
        what = f"{_PROGRAM} {text.strip() or ' '.join(options)}"
        try:
            # A daemon must not inherit our stdout or stderr, nor a pipe that we wait on.
            with tempfile.TemporaryFile(dir=self.folder) if options else nullcontext() as file:
                result = subprocess.run(
                    [_program(), *options],
                    input=text.encode(),
                    stdout=file or subprocess.PIPE,
                    stderr=file or subprocess.PIPE,
                    env=env,
                    cwd="/",
                    start_new_session=True,
                    timeout=_DEADLINE,
                    check=False,
                )
                complaint = os.pread(file.fileno(), 4096, 0) if file else result.stderr
        except subprocess.TimeoutExpired:
            raise DriverError(f"`{what}` does not answer") from None
        except OSError as error:
            raise DriverError(f"cannot run {_PROGRAM}: {error.strerror}") from None
        if result.returncode:
            said = quoted_output(complaint) or f"status {result.returncode}"
            raise _Rejected(f"`{what}` failed with {said}", fix=self._see_log)
        return result.stdout or b""


class _Rejected(DriverError):
    """The program ran, and exited with an error."""


def _program() -> str:
    if found := driver_files.find_program(_PROGRAM):
        return found
    raise DriverError(
        f"{_PROGRAM} is not in /usr/bin or on PATH", fix="install the driver's compute utilities"
    )


def _lock_owner(file: BinaryIO) -> int:
    """The process that has a POSIX lock on the file, or 0."""
    question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, question))
    return 0 if kind == fcntl.F_UNLCK else int(pid)


def _written_pid(file: BinaryIO) -> int:
    return int(file.read(32) or b"")


def _pids(answer: bytes) -> list[int]:
    """The pids on lines of their own, which leaves out the 12 of `Server 12 not found`."""
    return [int(line) for line in answer.splitlines() if line.strip().isdigit()]


def _is_size(answer: bytes, mib: int) -> bool:
    """Whether the answer is this size. The program rounds down: 11282M reads back as 11G."""
    match = re.fullmatch(rb"\s*(\d+(?:\.\d+)?) ?([MG])i?B?\s*", answer)
    if match is None:
        return False
    unit = 1024 if match[2] == b"G" else 1
    return abs(float(match[1]) * unit - mib) < unit
