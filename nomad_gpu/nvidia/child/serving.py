"""The life of the child process: it answers one request at a time, and ends with its parent."""

import os
import select
import threading
from collections.abc import Sequence
from typing import NoReturn

from nomad_gpu.nvidia.channel import Channel, Progress
from nomad_gpu.nvidia.child import hiding
from nomad_gpu.nvidia.child.driver import Driver


def serve(
    parent: Channel, events: Channel, progress: Progress, nodes_to_hide: Sequence[str]
) -> NoReturn:
    hiding_error = ""
    if nodes_to_hide:
        try:
            hiding.hide(nodes_to_hide)
        except OSError as error:
            hiding_error = f"this process may not make a mount namespace ({error.strerror})"
    threading.Thread(target=_exit_with_parent, args=[parent], daemon=True).start()
    driver = Driver(events, progress, hiding_error)
    while True:
        name, arguments, keywords = parent.receive()
        parent.send(driver.answer(name, *arguments, **keywords))


def _exit_with_parent(parent: Channel) -> NoReturn:
    """Runs in its own thread, because the main one may be stuck in the driver."""
    hangup = select.poll()
    hangup.register(parent.descriptor, select.POLLHUP)
    hangup.poll()
    os._exit(0)
