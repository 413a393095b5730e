"""Drives CMake against the PyTorch that will run the result."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).resolve().parent
PROBE = (
    "import importlib.metadata as m, importlib.util as u;"
    "print(m.version('torch').split('+')[0], u.find_spec('torch').submodule_search_locations[0])"
)


def find_torch() -> list[str] | None:
    """Returns PyTorch's version and folder. -E looks past pip's build isolation."""
    for flags in ([], ["-E"]):
        probe = subprocess.run(
            [sys.executable, *flags, "-c", PROBE], capture_output=True, text=True
        )
        if probe.returncode == 0:
            return probe.stdout.strip().split(" ", 1)
    return None


class CMakeBuild(build_ext):
    def run(self) -> None:
        assert TORCH is not None
        version, root = TORCH
        build = SOURCE / "build" / f"torch-{version}"
        package = (SOURCE if self.inplace else Path(self.build_lib).resolve()) / "torch_ext"
        jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
        # --fresh: a cache would remember tools from an isolated environment that is gone.
        places = [f"-DTORCH_ROOT={root}", f"-DPython_EXECUTABLE={sys.executable}"]
        self.spawn(["cmake", "--fresh", f"-S{SOURCE}", f"-B{build}", "-GNinja", *places])
        self.spawn(["cmake", "--build", str(build), "--parallel", jobs])
        self.spawn(["cmake", "--install", str(build), "--prefix", str(package / "_native")])


TORCH = find_torch()
setup(
    ext_modules=[Extension("torch_ext._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=[] if TORCH else ["torch>=2.11"],
    install_requires=[f"torch=={TORCH[0]}" if TORCH else "torch>=2.11"],
)
