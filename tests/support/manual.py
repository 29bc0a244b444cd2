"""The manual's pages, and the code blocks in them."""

import re

from support.processes import REPOSITORY

PAGES = {path: path.read_text() for path in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*")]}


def snippets(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
