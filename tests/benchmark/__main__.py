"""Measures a Nomad device plugin, acting as its go-plugin host."""

import argparse
import os
import runpy
import shutil
import tempfile
from pathlib import Path

from benchmark import rigs
from benchmark.bench import Bench
from benchmark.compare import differences
from benchmark.measures import MEASURES

from nomad_gpu.agent import launcher


def executable(text):
    if not (found := shutil.which(Path(text).absolute())):
        raise argparse.ArgumentTypeError(f"{text} is not an executable file")
    return Path(found)


def rig(text):
    if known := {"simulator": rigs.Simulator, "driver": rigs.Rig}.get(text):
        return known
    if not Path(text).is_file() or "Rig" not in (names := runpy.run_path(text)):
        raise argparse.ArgumentTypeError("give simulator, driver, or a file that defines Rig")
    return names["Rig"]


parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
parser.add_argument("--plugin", type=executable, help="default: this checkout")
parser.add_argument("--peer", type=executable, help="a second plugin, for the same run")
parser.add_argument("--rig", type=rig, default="simulator", help="simulator, driver or a file")
parser.add_argument("--seconds", type=float, default=120, help="of each idle measure")
parser.add_argument("--only", action="append", choices=MEASURES, help="repeatable")
parser.add_argument("--compare", action="store_true", help="list differing fields instead")
options = parser.parse_args()
if options.peer and options.rig is rigs.Simulator:
    parser.error("only nomad-gpu can load the simulator; give --rig driver, or a file")
if options.compare and not options.peer:
    parser.error("--compare needs --peer")

os.environ["NOMAD_ADDR"] = "unset-for-benchmarks"  # not a URL, so nothing is ever sent
with tempfile.TemporaryDirectory() as folder:
    plugins = [options.plugin or launcher.install(Path(folder)).path, *filter(None, [options.peer])]
    benches = [Bench(each, options.rig, folder, options.seconds) for each in plugins]
    if options.compare:
        print(*differences(*benches), sep="\n")
    else:
        print(f"{'':<44}", *(f"{each.name:>20}" for each in plugins))
        for name in options.only or MEASURES:
            columns = [dict(MEASURES[name](bench)) for bench in benches]
            for row in columns[0]:
                print(f"{row:<44}", *(f"{each[row]:>20.2f}" for each in columns), flush=True)
