"""A bundle out of its tarball, and a system with just enough to run it."""

import subprocess

_CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}


def unpack(tarball, folder):
    folder.mkdir(parents=True)
    subprocess.run(["tar", "-xf", tarball, "-C", folder], check=True)
    (bundle,) = folder.iterdir()
    return bundle


def oldest_glibc(arch, folder):
    """A root, made in this folder, that has glibc 2.28 and nothing else."""
    platform = _CONDA_PLATFORMS[arch]
    channel = ["--override-channels", "--channel", "conda-forge", "--platform", platform]
    create = ["micromamba", "create", "--yes", "--quiet", "--no-deps", "--always-copy", *channel]
    subprocess.run([*create, "-p", folder, f"sysroot_{platform}=2.28"], check=True)
    return folder / f"{arch}-conda-linux-gnu/sysroot"
