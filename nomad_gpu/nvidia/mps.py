"""NVIDIA's MPS control daemon, one for each device.

A daemon is detached and outlives the plugin. Its folder under state_dir is how it is found again.
"""

import hashlib
import os
import shutil
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

from nomad_gpu.errors import DriverError, RefusedError
from nomad_gpu.paths import on_host

PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
_PROGRAM = "nvidia-cuda-mps-control"
_DEADLINE = 5.0
_LONGEST_PIPE_FOLDER = 88  # the daemon's socket paths must fit in about 107 bytes


def root_folder(state_dir: str) -> Path:
    return Path(state_dir, "mps")


def is_ours(pid: int, folder: Path) -> bool:
    """Whether a process is a daemon or server that logs under this folder, as no client does."""
    with suppress(OSError):
        variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        mark = os.fsencode(f"CUDA_MPS_LOG_DIRECTORY={folder}/")
        return any(each.startswith(mark) for each in variables)
    return False


class Daemon:
    def __init__(self, state_dir: str, uuid: str) -> None:
        self.folder = root_folder(state_dir) / hashlib.sha256(uuid.encode()).hexdigest()[:12]
        self.pipes = self.folder / "pipe"
        self._uuid = uuid

    def is_running(self) -> bool:
        with suppress(OSError, ValueError):
            # Tasks can write here, so the file may be a trap such as a FIFO.
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with os.fdopen(os.open(self.pipes / f"{_PROGRAM}.pid", flags), "rb") as file:
                return is_ours(int(file.read(32) or b""), self.folder)
        return False

    def mounts(self) -> dict[str, Path]:
        """What a client needs, by its path in the task: the host's, so that raw_exec finds it."""
        if not self.is_running():
            raise RefusedError("its MPS daemon is not running, so the task would have no limits")
        return {str(self.pipes): self.pipes, "/dev/shm": on_host("/dev/shm")}

    def check(self) -> None:
        """Raises unless the daemon could start, and every user could reach it."""
        self._program()
        if len(os.fsencode(self.pipes)) > _LONGEST_PIPE_FOLDER:
            raise DriverError("state_dir is too long for MPS's sockets; choose a shorter one")
        for parent in self.folder.parents:
            if parent.exists() and not parent.stat().st_mode & stat.S_IXOTH:
                raise DriverError(f"tasks that are not root cannot reach MPS; chmod o+x {parent}")

    def start(self) -> None:
        # A folder that running tasks have mounted must stay the same folder.
        for folder in (self.folder.parent, self.folder, self.pipes, self.folder / "log"):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
        options = ["-d", "-multiuser-server"] if os.geteuid() == 0 else ["-d"]
        # It must not inherit our stdout or stderr, nor hold a pipe that we wait on.
        self._run(options, None, subprocess.DEVNULL)

    def command(self, text: str) -> str:
        return self._run([], f"{text}\n", subprocess.PIPE)

    def has_clients(self) -> bool:
        servers = self.command("get_server_list").split()
        return any(
            self.command(f"get_client_list {int(p)}").strip() for p in servers if p.isdigit()
        )

    def _program(self) -> str:
        folders = [str(on_host(path)) for path in ("/usr/bin", "/usr/local/bin", "/bin")]
        if found := shutil.which(_PROGRAM, path=os.pathsep.join(folders)):
            return found
        raise DriverError(f"{_PROGRAM} is not in /usr/bin; install the driver's compute utilities")

    def _run(self, options: list[str], text: str | None, output: int) -> str:
        env = {name: value for name, value in os.environ.items() if name != "NOMAD_TOKEN"}
        env[PIPE_VARIABLE], env["CUDA_VISIBLE_DEVICES"] = str(self.pipes), self._uuid
        env["CUDA_MPS_LOG_DIRECTORY"] = str(self.folder / "log")
        what = f"{_PROGRAM} {(text or ' '.join(options)).strip()}"
        try:
            result = subprocess.run(
                [self._program(), *options],
                input=(text or "").encode(),
                stdout=output,
                stderr=subprocess.DEVNULL,
                env=env,
                cwd="/",
                start_new_session=True,
                timeout=_DEADLINE,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise DriverError(f"`{what}` does not answer") from None
        except OSError as error:
            raise DriverError(f"cannot run {_PROGRAM}: {error.strerror}") from None
        if result.returncode:
            raise DriverError(f"`{what}` failed; see {self.folder}/log/control.log")
        return (result.stdout or b"").decode(errors="replace")
