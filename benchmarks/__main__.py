"""Times torch_ext against its peers: python -m benchmarks [suite ...]"""

import argparse
import importlib
import pkgutil
import time
from pathlib import Path

import torch

from benchmarks import chart, pages

PREFIX = "bench_"
FIGURES = Path(__file__).parents[1] / "docs" / "figures"
modules = pkgutil.iter_modules([str(Path(__file__).parent)])
suites = [module.name.removeprefix(PREFIX) for module in modules if module.name.startswith(PREFIX)]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of {', '.join(suites)} (default: all)")
    parser.add_argument("--device", help="default: cpu with --docs, or else cuda if there is one")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--quick", action="store_true", help="only a few cases of each suite")
    extent.add_argument("--docs", action="store_true", help="rewrite docs/figures, and its chart")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(suites):
        parser.error(f"no such suite: {', '.join(unknown)}")
    on_gpu = torch.cuda.is_available() and not arguments.docs
    device = arguments.device or ("cuda" if on_gpu else "cpu")

    print(pages.setting(device), flush=True)
    for suite in arguments.suites or suites:
        module = importlib.import_module(f"benchmarks.{PREFIX}{suite}")
        if arguments.docs:
            start = time.monotonic()
            page = pages.measure(suite, module.__doc__, device)
            FIGURES.mkdir(exist_ok=True)
            (FIGURES / f"{suite}.md").write_text(page)
            (FIGURES / "speedup.svg").write_text(chart.draw(pages.speedups(FIGURES)))
            print(f"{suite}: {time.monotonic() - start:.0f} s", flush=True)
        else:
            module.run(device, arguments.quick)
