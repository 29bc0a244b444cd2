"""A stand-in for nvidia-cuda-mps-control, which behaves as NVIDIA's does on R535, R550 and R555.

The daemon ends by itself when its pipes are removed.
"""

import fcntl
import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

_PID_FILE = "nvidia-cuda-mps-control.pid"
_FIRST_WITH_MEMORY_LIMIT, _FIRST_WITH_PID_FILE, _FIRST_WITH_MULTIUSER = 495, 550, 555


def _driver_branch() -> int:
    machine = json.loads(Path(os.environ["NOMAD_GPU_SIMULATOR"], "machine.json").read_text())
    return int(machine["driver_version"].partition(".")[0])


class _SimulatedDaemon:
    """The control daemon of one simulated device.

    It plays the MPS server too, which has the GPU open and shows as a process on it.
    """

    def __init__(self) -> None:
        from nomad_gpu.sim.node import SimulatedNode  # a command starts faster without it

        self._node = node = SimulatedNode(Path(os.environ["NOMAD_GPU_SIMULATOR"]))
        wanted = os.environ["CUDA_VISIBLE_DEVICES"]
        index, self._slot = next(
            (index, None if uuid == card.uuid else node.mig_uuids(index).index(uuid))
            for index, card in enumerate(node.read().cards)
            for uuid in (node.mig_uuids(index) if card.mig else [card.uuid])
            if uuid == wanted
        )
        self._gpu = node.uuid(index)
        self._handles = [node.open_handle("driver"), node.open_handle(index)]
        self._percent, self._limit_mib = 100, 0
        node.start_process(index, os.getpid(), 30, self._slot)
        node.set_load(os.getpid(), gpu=0)

    def answer(self, command: list[str]) -> str:
        """The reply to one command. A value that it refuses is left unset, with no error."""
        has_limits = _driver_branch() >= _FIRST_WITH_MEMORY_LIMIT
        match command:
            case ["get_server_list"]:
                return f"{os.getpid()}\n"
            case ["get_client_list", server] if int(server) != os.getpid():
                return f"Server {server} not found\n"
            case ["get_client_list", _]:
                return "".join(f"{pid}\n" for pid in self._clients())
            case ["set_default_active_thread_percentage", percent]:
                if 0 < int(percent) <= 100:
                    self._percent = int(percent)
                return f"{self._percent}.0\n"
            case ["get_default_active_thread_percentage"]:
                return f"{self._percent}.0\n"
            case ["set_default_device_pinned_mem_limit", device, limit] if has_limits:
                if device == "0" and not self._node.read().mps_refuses_limits:
                    self._limit_mib = int(limit[:-1]) * (1024 if limit[-1] == "G" else 1)
                return ""
            case ["get_default_device_pinned_mem_limit", "0"] if has_limits:
                if self._limit_mib >= 1024:
                    return f"{self._limit_mib // 1024}G\n"
                return f"{self._limit_mib}M\n" if self._limit_mib else ""
            case ["quit"] | []:
                return ""
        return f'Unknown command "{command[0]}"\n'

    def _clients(self) -> list[int]:
        card = self._node.read().card(self._gpu)
        instance = None if self._slot is None else card.slots()[self._slot][0]
        return [p.pid for p in card.running() if p.mps_client and p.gpu_instance == instance]


def _serve(pipes: Path) -> None:
    daemon = _SimulatedDaemon()
    log = Path(os.environ["CUDA_MPS_LOG_DIRECTORY"], "control.log").open("a", buffering=1)  # noqa: SIM115
    print("started", *sys.argv[1:], file=log)
    (pipes / "control").unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(pipes / "control"))
    (pipes / "control").chmod(0o666)
    listener.listen()
    listener.settimeout(1)
    if _driver_branch() >= _FIRST_WITH_PID_FILE:
        (pipes / _PID_FILE).write_text(f"{os.getpid()}\n")
    fcntl.lockf(os.open(pipes / "control_lock", os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)
    command = ""
    while command != "quit" and (pipes / "control").exists():
        with suppress(OSError), listener.accept()[0] as caller:
            command = caller.recv(4096).decode().strip()
            print(command, file=log)
            caller.sendall(daemon.answer(command.split()).encode())
    (pipes / _PID_FILE).unlink(missing_ok=True)


def _is_asked_to_start() -> bool:
    """Whether the arguments start a daemon. With an unknown option, the program is a client."""
    if sys.argv[1:] == ["-d", "-multiuser-server"]:
        return _driver_branch() >= _FIRST_WITH_MULTIUSER
    return sys.argv[1:] == ["-d"]


def main() -> None:
    pipes = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
    with socket.socket(socket.AF_UNIX) as daemon:
        running = daemon.connect_ex(str(pipes / "control")) == 0
        if not _is_asked_to_start():
            if not running:
                sys.exit("Cannot find MPS control daemon process")
            daemon.sendall(sys.stdin.buffer.read() or b"\n")
            print(daemon.recv(4096).decode(), end="")
            return
    if running:
        sys.exit("An instance of this daemon is already running")
    if os.fork() == 0:
        _serve(pipes)


if __name__ == "__main__":
    main()
