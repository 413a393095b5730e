"""Turns a suite's output into a page of docs/figures, and reads the pages' speed-ups back."""

import os
import platform
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import torch

HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
# Page faults are much of these peers' time, so they also run with PyTorch's huge pages.
MEMORY_BOUND = ["channel_shuffle", "minmax", "scatter"]


def setting(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}."
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{torch.get_num_threads()} threads of {names[0] if names else platform.machine()} "
        f"({torch.backends.cpu.get_cpu_capability()}), PyTorch {torch.__version__}."
    )


def output_of(suite: str, device: str, huge_pages: bool) -> list[str]:
    """From a process of its own, as PyTorch reads the allocator's setting only once."""
    environment = {name: value for name, value in os.environ.items() if name != HUGE_PAGES}
    command = [sys.executable, "-m", "benchmarks", suite, "--device", device]
    environment |= {HUGE_PAGES: "1"} if huge_pages else {}
    return subprocess.check_output(command, env=environment, text=True).splitlines()


def cells(line: str) -> list[str]:
    return line[2:-2].split(" | ") if line.startswith("| ") else []


def with_huge_pages(default: list[str], huge: list[str]) -> list[str]:
    """Adds our time and the speed-up to each row, and each sentence that differs."""
    lines, kept, lower = [], [], []
    for line, other in zip(default, huge, strict=True):
        row = cells(other)
        if "speed-up" in row:
            kept = [place for place, name in enumerate(row) if name in ("torch_ext", "speed-up")]
            column = row.index("speed-up")
            row = [f"{name}, huge pages" for name in row]
        elif row and row[0] != "---":
            lower.append(min(float(row[column]), float(cells(line)[column])))
        if row:
            lines.append(line + "".join(f" {row[place]} |" for place in kept))
        else:
            lines += [line] if line == other else [line, "", f"With huge pages. {other}"]
    return [
        *lines,
        "",
        "Huge pages slow some peers down. With each case's lower speed-up, the geometric mean of "
        f"all cases is {statistics.geometric_mean(lower):.2f}x.",
    ]


def measure(suite: str, description: str, device: str) -> str:
    lines = output_of(suite, device, huge_pages=False)
    if suite in MEMORY_BOUND and device == "cpu":
        lines = with_huge_pages(lines, output_of(suite, device, huge_pages=True))
        lines.insert(1, f'"Huge pages" is a second run of all contenders with `{HUGE_PAGES}=1`.')
    command = f"python -m benchmarks --docs {suite}" + f" --device {device}" * (device != "cpu")
    title = [f"# Figures: {suite}", "", description.strip(), "", f"Written by `{command}` on"]
    return "\n".join([*title, *lines, ""])


def speedups(folder: Path) -> dict[str, list[float]]:
    """Every figure in a column named "speed-up", by suite and setting."""
    found = defaultdict(list)
    for page in sorted(folder.glob("*.md")):
        for table in re.findall(r"(?:^\| .*\n)+", page.read_text(), re.MULTILINE):
            header, _, *rows = map(cells, table.splitlines())
            for row in rows:
                for name, cell in zip(header, row, strict=True):
                    if name.startswith("speed-up"):
                        found[name.replace("speed-up", page.stem)].append(float(cell))
    return dict(found)
