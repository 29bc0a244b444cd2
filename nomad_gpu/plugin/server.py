"""The go-plugin life cycle: handshake, socket, and every way of ending.

The process always ends abruptly, with its streams open. Nomad relaunches a plugin that exits, but
drops every device for good when a Fingerprint stream ends.
"""

import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import grpc

from nomad_gpu import installation
from nomad_gpu.plugin import upgrade
from nomad_gpu.plugin.logs import log_to_nomad

log = logging.getLogger(__name__)

_FOLDER_PREFIX = "nomad-gpu-socket-"
_LONGEST_PARENT = 60  # a socket's whole path must fit in about 107 bytes
# Two are for the streams, and each Reserve that turns an allocation away has one for some seconds.
_WORKERS = 256  # each is started only when the others are busy
_AGENT_CHECK_PERIOD = 2.0


def serve() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the agent, which then ends us
    log_to_nomad()
    if "2" not in os.environ.get("PLUGIN_PROTOCOL_VERSIONS", "2").split(","):
        sys.exit("this Nomad does not speak version 2 of the plugin protocol, as nomad-gpu does")
    agent = os.getppid()
    finished = threading.Event()

    def crash(failure: threading.ExceptHookArgs) -> None:
        log.error("exiting, so that Nomad starts the plugin again", exc_info=failure.exc_value)
        finished.set()

    def exit_after_upgrade() -> None:
        upgrade.await_new_version()
        finished.set()

    def give_up() -> NoReturn:
        log.exception("exiting, so that Nomad starts the plugin again")
        _exit(folder)

    threading.excepthook = crash
    upgrade_watch = threading.Thread(target=exit_after_upgrade, name="upgrade")
    folder = _private_folder()
    signal.signal(signal.SIGTERM, lambda *_: _exit(folder))
    try:
        server = grpc.server(ThreadPoolExecutor(max_workers=_WORKERS))
        server.add_insecure_port(f"unix:{folder}/grpc")
        print(f"1|2|unix|{folder}/grpc|grpc", flush=True)
        _remove_abandoned_folders(folder.parent)
        # The handshake need not wait for protobuf to load: Nomad's first call queues on the socket.
        from nomad_gpu.plugin.routes import routes

        installation.check_not_replaced()
        server.add_generic_rpc_handlers(routes(finished.set, give_up))
        server.start()
        while not finished.wait(_AGENT_CHECK_PERIOD) and os.getppid() == agent:
            if upgrade_watch.ident is None and installation.is_replaced():
                upgrade_watch.start()
        time.sleep(0.02)  # lets the answer to Shutdown leave
    except Exception:
        log.exception("cannot serve Nomad")
    _exit(folder)


def _exit(folder: Path) -> NoReturn:
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _private_folder() -> Path:
    """Makes a folder for the socket, whose mode is the socket's only protection."""
    parent = os.environ.get("PLUGIN_UNIX_SOCKET_DIR") or tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_PARENT or "|" in parent:
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix=f"{_FOLDER_PREFIX}{os.getpid()}-", dir=parent))


def _remove_abandoned_folders(parent: Path) -> None:
    """Removes the socket folders of plugins that were killed before they could do so."""
    for folder in parent.glob(f"{_FOLDER_PREFIX}*"):
        pid = folder.name.removeprefix(_FOLDER_PREFIX).partition("-")[0]
        with suppress(OSError):
            ours = folder.lstat().st_uid == os.geteuid()
            if ours and pid.isdigit() and not Path("/proc", pid).exists():
                shutil.rmtree(folder)
