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


def test_the_tour_of_the_kernels_quotes_real_code():
    source = " ".join(" ".join(path.read_text() for path in (ROOT / "cutenorm").rglob("*.py")).split())
    quotes = re.findall(r"```py\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.DOTALL)
    assert len(quotes) > 3 and [quote for quote in quotes if " ".join(quote.split()) not in source] == []
