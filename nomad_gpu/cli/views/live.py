"""A view that fills the terminal and is kept up to date, until q or Ctrl-C."""

import os
import select
import signal
import termios
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

from rich.console import Console
from rich.live import Live
from rich.text import Text

from nomad_gpu.cli.views.output import prose

_TICK = 0.1


class Screen(Protocol):
    """What a live view shows."""

    def update(self) -> None: ...

    def wait(self, seconds: float) -> None: ...

    def title(self) -> str: ...

    def lines(self, height: int) -> list[Text]:
        """The lines under the title. Any past that height are left out."""


def keep_showing(screen: Screen, interval: float) -> None:
    console = Console(highlight=False)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is restored
    live = Live(console=console, screen=True, auto_refresh=False)
    with suppress(KeyboardInterrupt), _keyboard() as quit_pressed, live:
        while True:
            live.update(_frame(screen, console.height), refresh=True)
            due = time.monotonic() + interval
            while time.monotonic() < due:
                if quit_pressed():
                    return
                screen.wait(_TICK)
            screen.update()


def as_notes(notes: Sequence[str]) -> list[Text]:
    return [line for note in notes for line in prose(note, "yellow")]


def cropped(lines: list[Text], height: int) -> list[Text]:
    """The lines that fit, of which the last then says that some do not."""
    if len(lines) <= height:
        return lines
    return [*lines[: max(height - 1, 0)], Text("... a taller window shows the rest", "dim")]


def _frame(screen: Screen, height: int) -> Text:
    title = Text(f"{time.strftime('%H:%M:%S')}  {screen.title()}.  q quits", "bold")
    lines = cropped([title, *screen.lines(height - 1)], height)
    return Text("\n", no_wrap=True, overflow="crop").join(lines)


@contextmanager
def _keyboard() -> Iterator[Callable[[], bool]]:
    """A context that gives a test of whether q has been pressed."""
    if not os.isatty(0):
        yield lambda: False
        return
    settings = termios.tcgetattr(0)
    tty.setcbreak(0)
    try:
        yield lambda: bool(select.select([0], [], [], 0)[0]) and os.read(0, 1) in b"qQ"
    finally:
        termios.tcsetattr(0, termios.TCSAFLUSH, settings)
