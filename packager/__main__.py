"""The program behind `scripts/package`, which builds the packages or renews their locks."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import archives
import bundle
import locks
import sbom
from tools import ARCHITECTURES, REPOSITORY, BuildError, announce


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/package",
        description="Build packages of nomad-gpu that bring their own Python. "
        "It needs micromamba, and for a deb or an rpm also nfpm or Go.",
    )
    parser.add_argument(
        "--arch", action="append", choices=ARCHITECTURES, help="repeatable; default: both"
    )
    parser.add_argument(
        "--format", action="append", choices=archives.FORMATS, help="repeatable; default: all"
    )
    parser.add_argument(
        "--output", type=Path, default=REPOSITORY / "dist", metavar="DIR", help="default: dist"
    )
    parser.add_argument(
        "--release",
        type=int,
        default=1,
        metavar="N",
        help="2 or more for a rebuild of one version, so that apt and dnf see it as newer",
    )
    parser.add_argument(
        "--lock", action="store_true", help="lock the newest dependencies, and build nothing"
    )
    arguments = parser.parse_args()
    if arguments.release < 1:
        parser.error("--release must be 1 or more")
    return arguments


def build(architectures: list[str], formats: list[str], release: int, output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    if set(formats) != {"tar"}:
        archives.find_nfpm()  # so that its absence is reported before the slow steps
    with tempfile.TemporaryDirectory() as work:
        announce("Installing syft, which writes the SBOM")
        syft = sbom.install_syft(Path(work))
        announce("Making the shell completions")
        completions = bundle.make_completions(Path(work))
        for arch in architectures:
            folder = bundle.make_bundle(Path(work), arch, completions, syft)
            for kind in formats:
                announce(f"{arch}: packing the {archives.FORMATS[kind]}")
                print(archives.write(kind, folder, arch, release, output), flush=True)
            print(archives.copy_sbom(folder, arch, release, output), flush=True)
    announce("Writing SHA256SUMS")
    archives.write_checksums(output)


def main() -> None:
    arguments = parse_arguments()
    os.umask(0o022)
    architectures = list(dict.fromkeys(arguments.arch or ARCHITECTURES))
    try:
        if arguments.lock:
            for arch in architectures:
                announce(f"{arch}: looking for the newest dependencies")
                locks.renew(arch)
        else:
            formats = arguments.format or list(archives.FORMATS)
            build(architectures, formats, arguments.release, arguments.output)
    except (BuildError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


main()
