"""Copies a task's output from its log files, each byte once and in order.

It reads by file and offset, so it carries on after any request that fails. Nomad's own stream
cannot: its offsets move when a log file is rotated out, and it does not say when it has sent all.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from nomad_gpu.cluster.run.wish import TASK
from nomad_gpu.nomad.own_job import Attempt, OwnJob

_MOST_AT_ONCE = 4 * 1024**2
_LONGEST_LINE = 65536  # that is held back for its end


class MarkedLines:
    """Writes a stream in whole lines, each after a mark, so that several can share a terminal."""

    def __init__(self, mark: str, write: Callable[[bytes], None]) -> None:
        self._mark, self._write, self._rest = mark.encode(), write, b""

    def write(self, data: bytes) -> None:
        data = self._rest + data
        # A progress bar's lines end in \r. The last one is held back, since \n may follow it.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        lines, self._rest = data[:end].splitlines(keepends=True), data[end:]
        if lines:
            self._write(b"".join(self._mark + line for line in lines))
        if len(self._rest) > _LONGEST_LINE:
            self.finish()

    def finish(self) -> None:
        """Writes a line that has no end, and ends it."""
        if rest := self._rest:
            self._rest = b""
            self._write(self._mark + rest + b"\n")


@dataclass
class _Stream:
    """Standard output or error, and how far it has been copied."""

    name: str
    write: Callable[[bytes], None]
    file: int = 0
    offset: int = 0


class Output:
    """The output of one allocation. `writers` are by the name of the stream."""

    def __init__(
        self,
        job: OwnJob,
        attempt: Attempt,
        writers: Mapping[str, Callable[[bytes], None]],
        say: Callable[[str], None],
    ) -> None:
        self._job, self._attempt, self._say = job, attempt, say
        self._streams = [_Stream(name, write) for name, write in writers.items()]
        self.is_whole = True  # no output has been missed

    def copy(self) -> bool:
        """Copies some of what is new, and returns whether there was any."""
        sizes = self._job.log_sizes(self._attempt)
        return sum(self._copy(stream, sizes) for stream in self._streams) > 0

    def _copy(self, stream: _Stream, sizes: Mapping[str, int]) -> bool:
        prefix = f"{TASK}.{stream.name}."
        numbers = (name.removeprefix(prefix) for name in sizes)
        files = sorted(int(number) for number in numbers if number.isdecimal())
        for file in (each for each in files if each >= stream.file):
            # Nomad finishes one file before it makes the next, and the list has the names first.
            if file > stream.file:
                if stream.file not in files:
                    self.is_whole = False
                    self._say(f"some of its {stream.name} was rotated out before it could be read")
                stream.file, stream.offset = file, 0
            name = f"{prefix}{file}"
            if (count := min(sizes[name] - stream.offset, _MOST_AT_ONCE)) > 0:
                data = self._job.read_log(self._attempt, name, stream.offset, count)
                stream.offset += count
                stream.write(data)
                return True
        return False
