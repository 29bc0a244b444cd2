"""Shorter timers for the plugin and the commands of one simulated machine."""

import json
from dataclasses import asdict

from nomad_gpu.timers import timers_file_name


def set_timers(gpus, *timers):
    """Takes values such as `PlannerTimers(idle_for=2)`. Call it before the plugin starts."""
    for each in timers:
        (gpus.folder / timers_file_name(type(each))).write_text(json.dumps(asdict(each)))
