"""Checks what Nomad reads before it launches the plugin."""

import os
from collections.abc import Iterator
from pathlib import Path

from nomad_gpu import __version__
from nomad_gpu.agent import launcher
from nomad_gpu.agent.config import AgentConfig, PluginBlock
from nomad_gpu.agent.plugin_block import lookalike_block, missing_block
from nomad_gpu.installation import try_plugin
from nomad_gpu.workflows.doctor.check import Check, Result, failed


def check_label(agent: AgentConfig, block: PluginBlock | None) -> Check:
    installed = launcher.launchers_in(agent.plugin_dir) if agent.plugin_dir else []
    if block and (not installed or block.label in [path.name for path in installed]):
        return Check("label", Result.OK, f'plugin "{block.label}" is in {block.source}')
    if not installed:
        return failed("label", missing_block(agent))
    name = installed[0].name
    if not (alike := lookalike_block(agent)):
        finding = f"no plugin block names the launcher {installed[0]}, so Nomad skips it"
        fix = f'add `plugin "{name}" {{ config {{}} }}` to the agent\'s config, and restart Nomad'
        return Check("label", Result.FAIL, finding, fix)
    finding = f'the block is labelled "{alike.label}", but the launcher\'s file name is {name}'
    fix = f'change it to `plugin "{name}"` in {alike.source}, and restart Nomad'
    return Check("label", Result.FAIL, finding, fix)


def check_launcher(agent: AgentConfig, block: PluginBlock | None) -> Check:
    def problem(finding: str, fix: str, result: Result = Result.FAIL) -> Check:
        return Check("launcher", result, finding, fix)

    if (folder := agent.plugin_dir) is None:
        return problem("the agent's config has no plugin_dir or data_dir", "check --config")
    if _is_closed(folder):
        return problem(f"this user cannot look into {folder}", "run as root")
    path = folder / (block.label if block else launcher.DEFAULT_NAME)
    installed = launcher.launchers_in(folder)
    if installed and path not in installed:
        path = installed[0]
    command = "nomad-gpu install"
    if path.name != launcher.DEFAULT_NAME:
        command += f" --name {path.name}"
    install = f"run `{command}`, and restart Nomad"
    if not os.path.lexists(path):
        return problem(f"{path} does not exist", install)
    if not installed:
        return problem(f"{path} is another program", f"run `{command} --force`, and restart Nomad")
    if not os.access(path, os.X_OK):
        mode_is_fine = path.stat().st_mode & 0o111
        fix = "put plugin_dir on a mount without noexec" if mode_is_fine else install
        return problem(f"{path} is not executable", fix)
    python = launcher.interpreter_of(path) or "its interpreter"
    works, answer = try_plugin(python)
    if not works:
        return problem(f"{python} cannot start the plugin: {answer}", install)
    if answer != __version__:
        return problem(
            f"it starts version {answer}, and this is {__version__}", install, Result.WARN
        )
    return Check("launcher", Result.OK, f"{path} starts version {answer}")


def _is_closed(folder: Path) -> bool:
    try:
        folder.stat()
    except OSError as error:
        return isinstance(error, PermissionError)
    return not os.access(folder, os.R_OK)


def check_rivals(agent: AgentConfig) -> Iterator[Check]:
    folder = agent.plugin_dir
    ours = [path.name for path in launcher.launchers_in(folder)] if folder else []
    rivals = [
        block
        for label, block in agent.plugins.items()
        if folder and "nvidia" in label and label not in ours and os.path.lexists(folder / label)
    ]
    if not rivals or not any(name in agent.plugins for name in ours):
        yield Check("rivals", Result.OK, "no second NVIDIA plugin is loaded")
        return
    for rival in rivals:
        finding = f'plugin "{rival.label}" is loaded as well, and offers the same GPUs'
        yield Check(
            "rivals",
            Result.FAIL,
            finding,
            f"remove its block from {rival.source}, and restart Nomad",
        )
