"""The command group, and the one place where failures become messages."""

import gc
import io
import os
import sys
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from nomad_gpu import __version__
from nomad_gpu.errors import NoDriverError, NomadGpuError, RefusedError
from nomad_gpu.text import is_unicode, printable

# Each is the function of that name in the module of that name, but for those in _MODULES.
COMMANDS = (
    "completion",
    "config",
    "cordon",
    "demo",
    "devices",
    "doctor",
    "drain",
    "explain",
    "health",
    "history",
    "install",
    "make-room",
    "mig",
    "nodes",
    "policy",
    "queue",
    "reset",
    "resume",
    "run",
    "top",
    "topology",
    "ui",
    "uncordon",
    "uninstall",
    "usage",
)
_MODULES = {"make-room": "make_room", "uncordon": "cordon"}
# At Python's default, a third of the time to read a large fleet goes to the garbage collector.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_FLEET_FORMS = {
    "devices": "`nomad-gpu nodes`, or this with --node NAME or --cluster",
    "health": "`nomad-gpu health --cluster`, or this with --node NAME",
    "top": "`nomad-gpu top --cluster`",
    "topology": "`nomad-gpu nodes`, or else run this on the node itself",
}


class _Commands(click.Group):
    """A group that loads only the command that is run, and ends a failure with one message."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        for name in [cmd_name] if cmd_name in COMMANDS else COMMANDS:  # all, for click to suggest
            module = import_module(f"nomad_gpu.cli.{_MODULES.get(name, name)}")
            self.add_command(getattr(module, name.replace("-", "_")))
        gc.freeze()  # or the collector would go through every module again, as at the exit
        return super().get_command(ctx, cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not ctx.resilient_parsing:  # as it is while the shell completes a word
            _require_text(args)
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (NomadGpuError, OSError) as error:
            message = str(error)
            if isinstance(error, NoDriverError):
                message += f"\n{_fleet_form(ctx.invoked_subcommand)}"
            lines = map(printable, message.split("\n"))
            raise click.ClickException("\n  ".join(lines)) from None


def _fleet_form(command: str | None) -> str:
    """The advice for a command that was run on a machine with no GPU."""
    form = _FLEET_FORMS.get(command or "", "this with --node NAME or --node-pool POOL")
    return f"If you meant other nodes, set NOMAD_ADDR and run {form}"


def _require_text(arguments: list[str]) -> None:
    """Refuses an argument that is not UTF-8, unless it names a file, which may have any bytes."""
    for before, argument in pairwise(["nomad-gpu", *arguments]):
        value = argument
        if argument.startswith("--") and "=" in argument:
            before, _, value = argument.partition("=")
        if not is_unicode(value) and not os.path.lexists(value):
            cause = f'the argument after "{before[:60]}" is not UTF-8 text'
            raise RefusedError(cause, fix="give it in UTF-8")


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option(
    "--config",
    "paths",
    multiple=True,
    envvar="NOMAD_GPU_CONFIG",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE_OR_DIR",
    help="The Nomad agent's own configuration. Repeatable.  [default: /etc/nomad.d]",
)
@click.version_option(__version__, prog_name="nomad-gpu")
@click.pass_context
def main(ctx: click.Context, paths: tuple[Path, ...]) -> None:
    """NVIDIA GPUs and MIG instances for Nomad.

    \b
    Examples:
      nomad-gpu run COMMAND       # run it on a GPU
      nomad-gpu doctor            # why does Nomad show no GPU?
      nomad-gpu explain JOB       # why is my job pending?
      nomad-gpu queue             # who waits, and what is being made for them?
      nomad-gpu top               # who is using what?
      nomad-gpu usage             # who holds GPUs, and uses how much of them?
      nomad-gpu nodes             # how is the whole fleet?
      nomad-gpu ui                # the fleet and the queue in a browser

    Exit status: 0 done, 1 failed or found a problem, 2 wrong usage. `run` passes on its command's.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a job's name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    # Imported late, like the commands, so that --version answers at once.
    from nomad_gpu.cli.context import Context

    ctx.obj = Context(paths)
