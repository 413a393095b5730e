"""The programs in the README and the manual run, and their links lead somewhere."""

import multiprocessing
import os
import re
from pathlib import Path

import pytest

import tests.ranks  # noqa: F401 (it has the fork server import PyTorch once)

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
]


def run_as_only_rank(code, folder):
    os.chdir(folder)
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    exec(code, {})


@pytest.mark.parametrize("code", PROGRAMS)
def test_programs(code, tmp_path):
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=run_as_only_rank, args=(code, tmp_path), daemon=True)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+\.\w+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
