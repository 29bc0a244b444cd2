"""The `demo` command, which runs a real Nomad cluster on simulated GPUs."""

import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from nomad_gpu.cli.views.output import say, say_lines
from nomad_gpu.sim.demo import Demo
from nomad_gpu.sim.nomad.binary import find_nomad
from nomad_gpu.sim.nomad.cluster import Cluster
from nomad_gpu.sim.nomad.live_agents import refuse_beside_a_live_agent

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@click.command()
@click.option("--keep", is_flag=True, help="Leave the cluster up to explore, until Ctrl-C.")
def demo(keep: bool) -> None:
    """Run real Nomad on simulated GPUs: a card follows the queue, and a fault is mended.

    Needs no GPU and no root. Nothing listens beyond 127.0.0.1, and nothing is left behind.
    As root it refuses to run beside a Nomad agent, whose cgroups it would share.

    \b
    Example:
      nomad-gpu demo --keep
    """
    refuse_beside_a_live_agent()
    with _cleaned_up(find_nomad(say)) as cluster:
        story = Demo(cluster)
        for heading, output in story.tell():
            say()
            say(heading, "bold")
            say_lines(output)
        if keep:
            say()
            say("The cluster is up until Ctrl-C. To explore it, in another terminal:", "bold")
            for name, value in story.exports().items():
                say(f"export {name}={shlex.quote(value)}")
            say(f'export PATH={shlex.quote(str(story.tools))}:"$PATH"')
            say("nomad node status -self -stats; nomad-gpu devices; nomad-gpu top --cluster")
            say("nomad-gpu ui    # then open the address that it prints in a browser")
            try:
                while True:
                    signal.pause()
            except KeyboardInterrupt:
                return


@contextmanager
def _cleaned_up(nomad: Path) -> Iterator[Cluster]:
    """A cluster that is stopped and removed afterwards, even when a signal ends the command."""

    def interrupt(*_: object) -> None:
        _ignore_signals()
        raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        signal.signal(number, interrupt)
    cluster = Cluster(nomad)
    try:
        yield cluster
    finally:
        _ignore_signals()
        cluster.close()
        print("\nStopped Nomad and removed its files.", file=sys.stderr)


def _ignore_signals() -> None:
    """Keeps a second Ctrl-C from cutting the clean-up short."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
