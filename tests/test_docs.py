"""The docs' Python examples run. A page's examples share their names, as they do for a reader."""

import re

import pytest

from .helpers import ROOT

EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if EXAMPLE.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page):
    exec(compile("\n".join(EXAMPLE.findall(page.read_text())), str(page), "exec"), {"__name__": "example"})
