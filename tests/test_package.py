"""What holds for the package as a whole. scripts/check_install covers the ways to install it."""

import inspect
import re
import runpy
import subprocess
import sys
import types
from functools import partial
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


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)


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


def test_first_use():
    run = python("-m", "tests.first_use")
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("bad_rows", [[0], [-1], [0, 32, -1]], ids=str)
def test_an_error_on_any_thread_reaches_the_caller(request, bad_rows):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    values = torch.ones(64, 4096)
    index = torch.zeros(64, 4096, dtype=torch.long)
    index[bad_rows, 7] = 5000
    with pytest.raises(RuntimeError, match="but index holds 5000"):
        te.scatter(values, 1, index, values, reduce="sum")


def test_library_needs_nothing_that_only_some_builds_of_pytorch_have():
    section = subprocess.check_output(["readelf", "--dynamic", te.library_path], text=True)
    needed = re.findall(r"NEEDED.*\[(.+)\]", section)
    assert "libtorch_cpu.so" in needed
    assert [name for name in needed if re.search("omp|cuda|sleef", name)] == []


@pytest.fixture
def load_library(tmp_path, monkeypatch):
    """Runs _library.py on a build that has no library."""

    def load(built_for, running):
        build = types.ModuleType("torch_ext._native")
        build.torch_version, build.__path__ = built_for, [str(tmp_path)]
        monkeypatch.setitem(sys.modules, build.__name__, build)
        monkeypatch.setattr(torch, "__version__", running)
        with pytest.raises(ImportError, match=REBUILD) as error:
            runpy.run_path(CHECKOUT / "torch_ext" / "_library.py")
        return str(error.value)

    return load


@pytest.mark.parametrize(
    ("built_for", "running"),
    [
        ("2.10.0+cpu", "2.11.0+cpu"),
        ("2.14.0", "2.14.1"),
        ("2.17.0.dev20270101+cpu", "2.17.0.dev20270102+cpu"),
        ("2.12.0a0+git1a2b3c4", "2.12.0a0+git5d6e7f8"),
        ("2.12.0a0+git1a2b3c4", "2.12.0"),
    ],
)
def test_a_build_for_another_release_is_refused_before_it_loads(load_library, built_for, running):
    assert f"built for PyTorch {built_for}, but this is {running}" in load_library(
        built_for, running
    )


@pytest.mark.parametrize(
    ("built_for", "running"),
    [
        ("2.16.0+cu132", "2.16.0+cpu"),
        ("2.16.0+cpu", "2.16.0"),
        ("2.17.0.dev20270101+cu132", "2.17.0.dev20270101+cpu"),
        ("2.12.0a0+git1a2b3c4", "2.12.0a0+git1a2b3c4"),
    ],
)
def test_another_build_of_the_release_passes_on_to_the_next_check(load_library, built_for, running):
    assert "does not load with this build of PyTorch" in load_library(built_for, running)


def test_a_build_without_cuda_says_how_to_rebuild(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 4.4)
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
