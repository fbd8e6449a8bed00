"""The docs' Python examples run. A page's examples share their names, as they do for a reader."""

import os
import re
from unittest import mock

import pytest
import torch

import cutenorm

from .helpers import ROOT

EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
MANUAL = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in MANUAL if EXAMPLE.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@mock.patch.dict(os.environ)  # Trainer sets variables.
def test_examples(page, device, fresh_dynamo):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the examples pick the GPU")
    try:
        exec(compile("\n".join(EXAMPLE.findall(page.read_text())), str(page), "exec"), {"__name__": "example"})
    finally:
        cutenorm.disable()
        torch.set_float32_matmul_precision("highest")  # Trainer changes it.


def test_the_tour_of_the_kernels_quotes_real_code():
    source = " ".join(" ".join(path.read_text() for path in (ROOT / "cutenorm").rglob("*.py")).split())
    quotes = re.findall(r"```py\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.DOTALL)
    assert len(quotes) > 3 and [quote for quote in quotes if " ".join(quote.split()) not in source] == []


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        assert (target := page.parent / (file or page.name)).is_file(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (file, anchor)
