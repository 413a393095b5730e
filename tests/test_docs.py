"""The programs in the README and the manual run, and their links lead somewhere."""

import os
import re
from pathlib import Path

import pytest

from tests.ranks import run_job

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ON_TWO_RANKS = "distributed.md", "tools.md"
ONE_PROGRAM = ("margins.md",)  # their examples continue one another


def programs_in(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
    return ["\n".join(blocks)] if page.name in ONE_PROGRAM else blocks


PROGRAMS = [
    pytest.param(code, 2 if page.name in ON_TWO_RANKS else 1, id=page.name)
    for page in PAGES
    for code in programs_in(page)
]


def run_program(rank, size, code, folder):
    os.chdir(folder)
    exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize(("code", "ranks"), PROGRAMS)
def test_programs(code, ranks, tmp_path):
    run_job(ranks, run_program, code, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+\.\w+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
