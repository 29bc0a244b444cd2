"""The `top` command, which shows this node's GPUs and keeps the screen up to date."""

import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.devices import show_once
from nomad_gpu.cli.views.gpus import GpuView
from nomad_gpu.cli.views.output import wrapped
from nomad_gpu.text import plural
from nomad_gpu.workflows.overview import Observer, Overview

_TICK = 0.1


@click.command()
@click.option(
    "--interval",
    type=click.FloatRange(0.2, 3600),
    default=1.0,
    metavar="SECONDS",
    help="Between updates.  [default: 1]",
)
@json_option
@pass_context
def top(context: Context, interval: float, as_json: bool) -> None:
    """Watch each GPU's memory, health and jobs, until q. In a pipe it prints once.

    In a window that is too short for every job, each GPU gets two lines.

    \b
    Example:
      nomad-gpu top --interval 5
    """
    console = Console(highlight=False)
    if as_json or not sys.stdout.isatty() or console.is_dumb_terminal:
        show_once(context, as_json, with_ids=False)
        return
    observer = Observer(context.local, lasting=True)
    now = observer.look()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is restored
    live = Live(console=console, screen=True, auto_refresh=False)
    with suppress(KeyboardInterrupt), closing(observer), _keyboard() as quit_pressed, live:
        while True:
            live.update(_frame(now, console.height), refresh=True)
            due = time.monotonic() + interval
            while time.monotonic() < due:
                if quit_pressed():
                    return
                observer.wait(_TICK)
            now = observer.look()


def _frame(now: Overview, height: int) -> Text:
    view, devices = GpuView(now), now.observed.devices
    summary = f"{plural(len(now.observed.cards), 'GPU')}, {plural(len(devices), 'device')}"
    if now.usages is not None:
        summary += f", {len({usage.device.uuid for usage in now.usages})} in use"
    head = [Text(f"{time.strftime('%H:%M:%S')}  {summary}.  q quits", "bold")]
    notes = [Text(line, "yellow") for n in now.problems + now.warnings for line in wrapped(n, 0, 2)]
    body = list(view.full(with_ids=False))
    if len(head + body + notes) > height:
        body = list(view.compact())
    lines = head + body + notes
    if len(lines) > height:
        lines = [*lines[: height - 1], Text("... a taller window shows the rest", "dim")]
    return Text("\n", no_wrap=True, overflow="crop").join(lines)


@contextmanager
def _keyboard() -> Iterator[Callable[[], bool]]:
    """Gives a test of whether q has been pressed."""
    if not os.isatty(0):
        yield lambda: False
        return
    settings = termios.tcgetattr(0)
    tty.setcbreak(0)
    try:
        yield lambda: bool(select.select([0], [], [], 0)[0]) and os.read(0, 1) in b"qQ"
    finally:
        termios.tcsetattr(0, termios.TCSAFLUSH, settings)
