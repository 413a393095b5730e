"""What holds for the package as a whole. scripts/check_install covers the ways to install it."""

import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_ext as te

CHECKOUT = Path(__file__).parents[1]
REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir"

WATCH_IMPORT = """
import inspect, sys, torch

def forbid(name):
    def fail(*args, **kwargs):
        raise AssertionError(f"the import called torch.jit.{name}")
    setattr(torch.jit, name, fail)

for name, _ in inspect.getmembers(torch.jit, inspect.isroutine):
    forbid(name)
before = set(sys.modules)
import torch_ext
print(*set(sys.modules) - before)
"""


def python(*arguments, folder=CHECKOUT):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def public_objects():
    for module in [te, te.distributed]:
        for name in module.__all__:
            value = getattr(module, name)
            if not isinstance(value, str):
                yield pytest.param(value, id=name)
            if inspect.isclass(value):
                for method, function in vars(value).items():
                    is_new = not method.startswith("_") and not hasattr(torch.nn.Module, method)
                    if is_new and inspect.isfunction(function):
                        yield pytest.param(function, id=f"{name}.{method}")


@pytest.mark.parametrize("value", list(public_objects()))
def test_public_names_have_docstrings(value):
    assert value.__doc__


def test_package_is_typed_and_describes_its_paths():
    assert (Path(te.__file__).parent / "py.typed").is_file()
    assert "`library_path`" in te.__doc__
    assert "`cmake_prefix_path`" in te.__doc__


def test_import_calls_nothing_in_jit_and_loads_nothing_slow():
    run = python("-W", "error", "-c", WATCH_IMPORT)
    assert run.returncode == 0, run.stderr
    slow = {"torch._dynamo", "torch._inductor", "torch.onnx", "torch.distributed.tensor", "sympy"}
    assert not slow & set(run.stdout.split())


def test_module_reports_the_build():
    report = python("-m", "torch_ext").stdout
    for fact in [te.__version__, torch.__version__, "instruction set", "CUDA", te.library_path]:
        assert fact in report


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ("2.10.0+cpu", f"built for PyTorch 2.10.0+cpu, but this is {torch.__version__}"),
        (torch.__version__, "built for another Python"),
    ],
    ids=["PyTorch", "Python"],
)
def test_a_build_for_other_versions_is_refused_before_the_library_loads(tmp_path, version, message):
    package = tmp_path / "torch_ext"
    shutil.copytree(CHECKOUT / "torch_ext", package, ignore=shutil.ignore_patterns("_native"))
    (package / "_native").mkdir()
    (package / "_native" / "__init__.py").write_text(f'torch_version = "{version}"')
    error = python("-c", "import torch_ext", folder=tmp_path).stderr.splitlines()[-1]
    assert message in error
    assert REBUILD in error


def test_a_build_without_cuda_says_how_to_rebuild(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(launch CXX)
        find_package(TorchExt REQUIRED PATHS "{te.cmake_prefix_path}")
        add_executable(launch "{CHECKOUT}/tests/launch_without_cuda.cpp")
        target_include_directories(launch PRIVATE "{CHECKOUT}/csrc")
        target_link_libraries(launch PRIVATE TorchExt::LibTorch)
    """)
    subprocess.run(["cmake", "."], cwd=tmp_path, check=True)
    subprocess.run(["cmake", "--build", "."], cwd=tmp_path, check=True)
    message = subprocess.check_output(tmp_path / "launch", text=True)
    assert "built without CUDA, but got a CUDA tensor" in message
    assert REBUILD in message
