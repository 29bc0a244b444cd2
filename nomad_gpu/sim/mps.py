"""A stand-in for nvidia-cuda-mps-control. The daemon ends by itself when its pipes are removed."""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

_PID_FILE = "nvidia-cuda-mps-control.pid"


class _Daemon:
    """It plays the MPS server too, which holds the GPU and shows as a process on it."""

    def __init__(self) -> None:
        from nomad_gpu.sim.node import SimulatedNode  # a command starts faster without it

        self._node = node = SimulatedNode(Path(os.environ["NOMAD_GPU_SIMULATOR"]))
        wanted = os.environ["CUDA_VISIBLE_DEVICES"]
        self._index, self._slot = next(
            (index, None if uuid == card.uuid else node.mig_uuids(index).index(uuid))
            for index, card in enumerate(node.read().cards)
            for uuid in (node.mig_uuids(index) if card.mig else [card.uuid])
            if uuid == wanted
        )
        self._holds = [node.hold("driver"), node.hold(self._index)]
        node.start_process(self._index, os.getpid(), 30, self._slot)

    def answer(self, command: list[str]) -> str:
        match command:
            case ["get_server_list"]:
                return f"{os.getpid()}\n"
            case ["get_client_list", _]:
                card = self._node.read().cards[self._index]
                instance = None if self._slot is None else card.slots()[self._slot][0]
                clients = [p for p in card.running() if p.mps_client and p.gpu_instance == instance]
                return "".join(f"{client.pid}\n" for client in clients)
            case ["set_default_active_thread_percentage", percent] if 0 < int(percent) <= 100:
                return f"{percent}.0\n"
            case ["set_default_device_pinned_mem_limit", "0", limit] if limit[-1] in "MG":
                return ""
            case ["quit"]:
                return ""
        return "Invalid command\n"


def _serve(pipes: Path) -> None:
    daemon = _Daemon()
    log = Path(os.environ["CUDA_MPS_LOG_DIRECTORY"], "control.log").open("a", buffering=1)  # noqa: SIM115
    print("started", *sys.argv[1:], file=log)
    (pipes / "control").unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(pipes / "control"))
    (pipes / "control").chmod(0o666)
    listener.listen()
    listener.settimeout(1)
    (pipes / _PID_FILE).write_text(f"{os.getpid()}\n")
    command = ""
    while command != "quit" and (pipes / "control").exists():
        with suppress(OSError), listener.accept()[0] as caller:
            command = caller.recv(4096).decode().strip()
            print(command, file=log)
            caller.sendall(daemon.answer(command.split()).encode())
    (pipes / _PID_FILE).unlink(missing_ok=True)


def main() -> None:
    pipes = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
    with socket.socket(socket.AF_UNIX) as daemon:
        running = daemon.connect_ex(str(pipes / "control")) == 0
        if "-d" not in sys.argv:
            if not running:
                sys.exit("Cannot find MPS control daemon process")
            daemon.sendall(sys.stdin.buffer.read())
            reply = daemon.recv(4096).decode()
            print(reply, end="")
            sys.exit(reply.startswith("Invalid"))
    if running:
        sys.exit("An instance of this daemon is already running")
    if os.fork() == 0:
        _serve(pipes)


if __name__ == "__main__":
    main()
