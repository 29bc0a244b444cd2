"""The build backend: hatchling, behind a check that gives an old Python one clear message.

The file has this name because the oldest versions of pip run nothing else. It must be valid in
every version of Python.
"""

import platform
import sys

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit(
        "nomad-gpu needs Python 3.10 or newer, and this is " + platform.python_version() + ".\n"
        "Install its deb, rpm or tarball instead, which need no Python: see docs/install.md."
    )
if __name__ == "__main__":
    sys.exit("nomad-gpu is not built with setuptools. Install it with: pip install .")

from hatchling.build import (  # noqa: F401
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)
