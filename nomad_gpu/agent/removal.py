"""The check that the deb and the rpm run before they are removed: `python -m ... FOLDER`.

A Nomad agent does not start while its plugin_dir has a launcher whose Python is gone. So the
removal is refused, with status 3, for as long as Nomad depends on that folder.
"""

import shlex
import sys
from contextlib import suppress
from pathlib import Path

from nomad_gpu.agent import launcher
from nomad_gpu.agent.config import DEFAULT_CONFIG, read_agent_config
from nomad_gpu.errors import ConfigError
from nomad_gpu.processes import all_pids, read_proc
from nomad_gpu.text import printable

_REFUSED = 3


def objection(home: Path) -> list[str]:
    """The lines that say why this installation cannot be removed yet, and what to do; or none."""
    if paths := _launchers_into(home):
        lines = [f"{path} starts the plugin from {home}." for path in paths]
        lines.append("Nomad would not start again without it. First run:")
        for path in paths:
            options = shlex.join(["--plugin-dir", str(path.parent), "--name", path.name])
            lines.append(f"  nomad-gpu uninstall {options}")
        return [*lines, "Do what that says, restart Nomad, and then remove the package again."]
    if pids := _plugins_running_from(home):
        return [
            f"Nomad is still running the plugin from {home}, as pid {pids[0]}.",
            "Run `nomad-gpu uninstall` if you have not yet. Then restart Nomad, and remove the "
            "package again.",
        ]
    return []


def _launchers_into(home: Path) -> list[Path]:
    paths = set(launcher.listed())
    with suppress(ConfigError):
        if folder := read_agent_config([DEFAULT_CONFIG]).plugin_dir:
            paths.update(launcher.launchers_in(folder))
    present = [path for path in sorted(paths) if path.is_file() and launcher.is_launcher(path)]
    return [path for path in present if _is_in(home, launcher.interpreter_of(path) or "")]


def _plugins_running_from(home: Path) -> list[int]:
    pids = []
    for pid in all_pids():
        program, *arguments = read_proc(pid, "cmdline").split("\0")
        if "nomad_gpu.plugin" in arguments and _is_in(home, program):
            pids.append(pid)
    return pids


def _is_in(home: Path, python: str) -> bool:
    """Whether an interpreter is in that folder, by either path where /opt is a link."""
    return Path(python).is_relative_to(home) or Path(python).is_relative_to(home.resolve())


if __name__ == "__main__" and (reasons := objection(Path(sys.argv[1]))):
    print("nomad-gpu was not removed.", *map(printable, reasons), sep="\n", file=sys.stderr)
    sys.exit(_REFUSED)
