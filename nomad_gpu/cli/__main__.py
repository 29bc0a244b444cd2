"""Runs the CLI as `python -m nomad_gpu.cli`."""

from nomad_gpu.cli.main import main

main(prog_name="nomad-gpu")
