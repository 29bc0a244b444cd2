"""A headless Chromium, and `nomad-gpu ui` for it to look at."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from subprocess import PIPE, STDOUT

from playwright.sync_api import expect, sync_playwright

from nomad_gpu.sim.nomad.agent import clean_environment
from support.debian_packages import unpacked

WIDE, NARROW = {"width": 1440, "height": 900}, {"width": 390, "height": 844}
# Playwright already turns off Chromium's own traffic. This leaves it no way to another host.
_FLAGS = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.*"]
_FONTS = """<fontconfig>
  <dir>{root}/usr/share/fonts</dir> <dir>/usr/share/fonts</dir> <cachedir>{root}/cache</cachedir>
  <alias><family>system-ui</family><prefer><family>Inter</family></prefer></alias>
  <alias><family>monospace</family><prefer><family>DejaVu Sans Mono</family></prefer></alias>
</fontconfig>"""


def _find_chromium():
    """The program and its variables. Like Nomad, it fails and never skips."""
    for name in ("chromium", "chromium-browser", "google-chrome"):
        if found := shutil.which(name):
            return found, {}
    root = unpacked("chromium", "chromium", "fonts-inter", with_dependencies=True)
    (root / "fonts.conf").write_text(_FONTS.format(root=root))
    folders = {str(each.parent) for each in root.rglob("lib*.so*")}
    env = {
        "LD_LIBRARY_PATH": ":".join(sorted(folders)),
        "FONTCONFIG_FILE": str(root / "fonts.conf"),
    }
    return str(root / "usr/lib/chromium/chromium"), env


@contextmanager
def chromium():
    expect.set_options(timeout=90_000)
    program, env = _find_chromium()
    with sync_playwright() as playwright:
        options = {"executable_path": program, "args": _FLAGS, "env": {**os.environ, **env}}
        with playwright.chromium.launch(**options) as browser:
            yield browser


def open_page(browser, url, viewport=WIDE, **options):
    """A page of its own visitor. It lists its requests in `urls`, and its `errors`."""
    page = browser.new_page(viewport=viewport, **options)
    page.urls, page.errors = [], []
    page.on("request", lambda request: page.urls.append(request.url))
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on(
        "console", lambda each: "Content Security" in each.text and page.errors.append(each.text)
    )
    page.goto(url)
    return page


@contextmanager
def served(env, host="127.0.0.1", program=(sys.executable, "-m", "nomad_gpu.cli")):
    """The running command, with its `url`. What else it `printed` is known once it has ended."""
    command = [*program, "ui", "--listen", f"{host}:0"]
    env = {**clean_environment(), "NOMAD_GPU_CONFIG": os.devnull, **env}
    with subprocess.Popen(command, env=env, stdout=PIPE, stderr=STDOUT, text=True) as process:
        try:
            said = ""
            while not (match := re.search(r"Open http://\S+:(\d+)/", said)):
                line = process.stdout.readline()
                assert line, said
                said += line
            process.url = f"http://127.0.0.1:{match[1]}/"
            yield process
        finally:
            process.terminate()
            process.printed = said + process.stdout.read()
            print(process.printed)
