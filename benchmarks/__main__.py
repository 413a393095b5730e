"""Times torch_ext against its peers: python -m benchmarks [suite ...]"""

import argparse
import importlib
import pkgutil
from pathlib import Path

import torch

PREFIX = "bench_"
modules = pkgutil.iter_modules([str(Path(__file__).parent)])
suites = [module.name.removeprefix(PREFIX) for module in modules if module.name.startswith(PREFIX)]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of {', '.join(suites)} (default: all)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quick", action="store_true", help="only a few cases of each suite")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(suites):
        parser.error(f"no such suite: {', '.join(unknown)}")

    where = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    if arguments.device == "cuda":
        where = torch.cuda.get_device_name()
    print(f"PyTorch {torch.__version__}, {where}")
    for suite in arguments.suites or suites:
        module = importlib.import_module(f"benchmarks.{PREFIX}{suite}")
        module.run(arguments.device, arguments.quick)
