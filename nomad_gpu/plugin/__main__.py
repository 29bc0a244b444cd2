"""The command that the launcher runs. It checks who is calling before it loads gRPC."""

import os
import sys

from nomad_gpu import __version__, installation  # noqa: F401 (notes the files before any other loads)

_COOKIE = "e4327c2e01eabfd75a8a67adb114fb34a757d57eee7728d857a8cec6e91a7255"

# A running plugin of an earlier release asks this before it makes way, so it must stay.
if sys.argv[1:] == ["--check"]:
    from nomad_gpu.plugin import check  # noqa: F401

    print(__version__)
    sys.exit()

if os.environ.get("NOMAD_PLUGIN_MAGIC_COOKIE") != _COOKIE:
    sys.exit(
        f"This is nomad-gpu {__version__}, a Nomad device plugin for NVIDIA GPUs.\n"
        "Nomad starts it from its plugin_dir; it is not meant to be run by hand.\n"
        "To see this node's GPUs, run: nomad-gpu devices"
    )

from nomad_gpu.plugin.server import serve

serve()
