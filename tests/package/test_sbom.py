"""The SBOM, as it is read out of the packages, against what they really hold."""

import hashlib
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name
from support.bundles import oldest_glibc, unpack
from support.processes import REPOSITORY

pytestmark = [pytest.mark.package, pytest.mark.timeout(1500)]

SBOM = "share/sbom.spdx.json"
REPORT_VERSIONS = """
import importlib.metadata, json, pyexpat, ssl, sys, zlib, nomad_gpu
print(json.dumps({
    "python": sys.version.split()[0],
    "openssl": ssl.OPENSSL_VERSION.split()[1],
    "libexpat": pyexpat.EXPAT_VERSION.removeprefix("expat_"),
    "libzlib": zlib.ZLIB_RUNTIME_VERSION,
    "nomad-gpu": nomad_gpu.__version__,
    **{wheel.name: wheel.version for wheel in importlib.metadata.distributions()},
}))
"""
# The conda-forge package of each file in runtime/lib.
OWNERS = {
    "libbz2": "bzip2",
    "libcrypto": "openssl",
    "libexpat": "libexpat",
    "libffi": "libffi",
    "libgcc_s": "libgcc",
    "liblzma": "liblzma",
    "libmpdec": "libmpdec",
    "libssl": "openssl",
    "libstdc++": "libstdcxx",
    "libuuid": "libuuid",
    "libz": "libzlib",
}


@pytest.fixture(scope="module", params=["x86_64", "aarch64"])
def arch(request):
    return request.param


@pytest.fixture(scope="module")
def bundle(built, arch):
    with tempfile.TemporaryDirectory() as folder:
        yield unpack(built("tar.gz", arch), Path(folder, "unpacked"))


@pytest.fixture
def sbom(bundle):
    return json.loads((bundle / SBOM).read_text())


def reported_versions(bundle, arch, folder):
    command = [bundle / "runtime/bin/python3", "-I", "-c", REPORT_VERSIONS]
    if arch == "aarch64":
        command = ["qemu-aarch64-static", "-L", oldest_glibc(arch, folder), *command]
    versions = json.loads(subprocess.check_output(command, env={"PATH": "/usr/bin"}))
    return {canonicalize_name(name): version for name, version in versions.items()}


def test_it_lists_what_is_bundled_in_its_true_version_and_nothing_else(
    sbom, bundle, arch, tmp_path
):
    lock = (REPOSITORY / f"packager/locks/conda-{arch}.txt").read_text()
    locked = dict(re.findall(r"^(\S+)==([^=]+)=", lock, re.MULTILINE))
    libraries = {OWNERS[path.name.partition(".")[0]] for path in bundle.glob("runtime/lib/*.so*")}
    bundled = {name: locked[name] for name in libraries}
    bundled |= reported_versions(bundle, arch, tmp_path / "glibc")
    listed = [(canonicalize_name(each["name"]), each["versionInfo"]) for each in sbom["packages"]]
    assert sorted(listed) == sorted(bundled.items())


def test_it_is_spdx_with_the_names_by_which_scanners_know_python_and_openssl(sbom):
    assert (sbom["spdxVersion"], sbom["SPDXID"]) == ("SPDX-2.3", "SPDXRef-DOCUMENT")
    packages = {each["name"]: each for each in sbom["packages"]}
    for name in ("python", "openssl"):
        cpe = f"cpe:2.3:a:{name}:{name}:{packages[name]['versionInfo']}:*:*:*:*:*:*:*"
        assert cpe in [each["referenceLocator"] for each in packages[name]["externalRefs"]]


def test_every_path_in_it_is_of_a_file_in_the_bundle(sbom, bundle):
    assert sbom["files"]
    for file in sbom["files"]:
        digest = hashlib.sha256((bundle / file["fileName"]).read_bytes()).hexdigest()
        assert {"algorithm": "SHA256", "checksumValue": digest} in file["checksums"]
    records = [path.read_text() for path in bundle.glob("runtime/conda-meta/*")]
    text = "".join([json.dumps(sbom), *records])
    paths = re.findall(r"""(?<=[" ])/[^", ]+""", text)
    assert paths
    assert [path for path in paths if not (bundle / path[1:]).is_file()] == []
    assert "bundle-" not in text  # the name of the folder that was scanned


def test_the_deb_the_rpm_and_the_folder_of_packages_have_the_same_one(
    built, bundle, arch, equipped, tmp_path
):
    subprocess.run(["dpkg-deb", "--extract", built("deb", arch), tmp_path / "deb"], check=True)
    equipped.run("rpm", "--install", "--nodeps", "--noscripts", "--ignorearch", built("rpm", arch))
    copies = [root / f"opt/nomad-gpu/{SBOM}" for root in (tmp_path / "deb", equipped)]
    for copy in [*copies, built("spdx.json", arch)]:
        assert copy.read_bytes() == (bundle / SBOM).read_bytes(), copy
        assert copy.stat().st_mode & 0o777 == 0o644, copy


def test_the_build_stops_if_syft_misses_python_and_openssl(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(REPOSITORY, source, ignore=shutil.ignore_patterns(".*", "dist", "tests"))
    settings = source / "packager/syft.yaml"
    settings.write_text(settings.read_text().replace("  - conda-meta-cataloger\n", ""))
    command = [source / "scripts/package", "--arch", "x86_64", "--format", "tar"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.search("^Error: the SBOM lacks python, .*openssl", result.stderr, re.MULTILINE)
    assert list(source.glob("dist/*")) == []
