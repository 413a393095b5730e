"""Drives CMake against the PyTorch that will run the result."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).resolve().parent
PROBE = """
import sys
sys.path = list(filter(None, sys.path))  # without the working folder
from importlib import metadata, util
print(metadata.version("torch").split("+")[0], *util.find_spec("torch").submodule_search_locations)
"""


def ask_for_torch(python: str, **process_options: Any) -> list[str] | None:
    """Returns the version and folder of the PyTorch that `python` would import."""
    probe = subprocess.run([python, "-c", PROBE], capture_output=True, text=True, **process_options)
    return probe.stdout.strip().split(" ", 1) if probe.returncode == 0 else None


def find_installers_torch() -> list[str] | None:
    """Looks past build isolation, by starting Python as the parent process, pip, was started.

    An installer passes on nothing that names its environment, which need not be the active one.
    """
    parent = Path("/proc", str(os.getppid()))
    try:
        if "python" not in (parent / "exe").readlink().name:
            return None
        python = os.fsdecode((parent / "cmdline").read_bytes().split(b"\0")[0])
        variables = (parent / "environ").read_bytes().split(b"\0")
        environment = dict(entry.split(b"=", 1) for entry in variables if b"=" in entry)
        return ask_for_torch(python, env=environment, cwd=parent / "cwd")
    except OSError:  # another user's process, or one that has changed its title
        return None


class CMakeBuild(build_ext):
    def run(self) -> None:
        assert TORCH is not None
        version, root = TORCH
        build = SOURCE / "build" / f"torch-{version}"
        package = (SOURCE if self.inplace else Path(self.build_lib).resolve()) / "torch_ext"
        jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
        # --fresh: a cache would remember tools from an isolated environment that is gone.
        self.spawn(
            ["cmake", "--fresh", f"-S{SOURCE}", f"-B{build}", "-GNinja", f"-DTORCH_ROOT={root}"]
        )
        self.spawn(["cmake", "--build", str(build), "--parallel", jobs])
        self.spawn(["cmake", "--install", str(build), "--prefix", str(package / "_native")])


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # The library does not link Python.
        return "py3", "none", super().get_tag()[2]


TORCH = ask_for_torch(sys.executable) or find_installers_torch()
setup(
    ext_modules=[Extension("torch_ext._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild, "bdist_wheel": AnyPythonWheel},
    setup_requires=[] if TORCH else ["torch>=2.11"],
    install_requires=[f"torch=={TORCH[0]}" if TORCH else "torch>=2.11"],
)
