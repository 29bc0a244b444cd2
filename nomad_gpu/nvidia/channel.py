"""The connections between a session and its child process.

multiprocessing has the like, but importing it would double the time that a child takes to start.
"""

import os
import pickle
import select
from typing import Any

_PIPE_SIZE = 65536


class Channel:
    """One end of a socket pair that carries pickled messages.

    It raises OSError or EOFError once the other end has gone.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._poller = select.poll()
        self._poller.register(descriptor, select.POLLIN)

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        unsent = memoryview(len(data).to_bytes(4, "big") + data)
        while unsent:
            written = os.write(self.descriptor, unsent)
            unsent = unsent[written:]

    def has_message(self, seconds: float) -> bool:
        return self.descriptor < 0 or bool(self._poller.poll(seconds * 1000))

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(4), "big")))

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (part := os.read(self.descriptor, count - len(data))):
                raise EOFError
            data += part
        return data

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class Progress:
    """One end of a pipe on which the child sends a byte for each GPU that it has finished with.

    It is apart from the answers so that the parent does not wake up for each GPU.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        os.set_blocking(descriptor, False)

    def report_one(self) -> None:
        os.write(self._descriptor, b".")

    def take(self) -> int:
        """How many GPUs were reported since the last call. It does not wait."""
        try:
            return len(os.read(self._descriptor, _PIPE_SIZE))
        except BlockingIOError:
            return 0

    def close(self) -> None:
        os.close(self._descriptor)
