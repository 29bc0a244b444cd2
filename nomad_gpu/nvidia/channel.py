"""The line between a session and its child. multiprocessing's would double the child's start."""

import os
import pickle
import select


class Channel:
    """One end of a socket pair. Raises OSError or EOFError once the other has gone."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._poller = select.poll()
        self._poller.register(descriptor, select.POLLIN)

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        left = memoryview(len(data).to_bytes(4, "big") + data)
        while left:
            left = left[os.write(self.descriptor, left) :]

    def has_message(self, seconds: float) -> bool:
        return self.descriptor < 0 or bool(self._poller.poll(seconds * 1000))

    def receive(self) -> object:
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


class Mark:
    """A number that both processes see, even while one is stuck: the offset of a shared descriptor.

    Unlike shared memory, that needs neither a writable folder nor a Python built with memfd.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def get(self) -> int:
        return os.lseek(self.descriptor, 0, os.SEEK_CUR)

    def set(self, number: int) -> None:
        os.lseek(self.descriptor, number, os.SEEK_SET)
