"""The build's choices and refusals, with stand-ins for the tools. Nothing here is compiled.

scripts/check_install makes real builds.
"""

import os
import shutil
import subprocess
import venv
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.cpp_extension import _get_cuda_arch_flags

CHECKOUT = Path(__file__).parents[1]
CMAKE = shutil.which("cmake")
CPU_ONLY = "TORCH_EXT_CPU_ONLY=1"
GPU_CODES = {
    "11.8": "50 60 70 72 75 80 86 87 89 90",
    "12.0": "50 60 70 72 75 80 86 87 89 90",
    "12.8": "50 60 70 72 75 80 86 87 89 90 100 101 120",
    "13.0": "75 80 86 87 88 89 90 100 110 103 120 121",
}
CHOOSE = f"""
cmake_minimum_required(VERSION 4.4)
include("{CHECKOUT}/cmake/CudaCompiler.cmake")
include("{CHECKOUT}/cmake/CudaTargets.cmake")
find_nvcc(nvcc)
if(nvcc)
  choose_cuda_targets(description architectures "${{nvcc}}")
endif()
file(WRITE choice "${{nvcc}}|${{description}}|${{architectures}}")
"""


class Refused(Exception):
    pass


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def write_nvcc(folder, version, compile_step="true"):
    return write_program(
        folder / "bin" / "nvcc",
        f"""case "$*" in
          *--version) echo "Cuda compilation tools, release {version}, V{version}.88" ;;
          *--list-gpu-code) printf 'sm_%s\\n' {GPU_CODES[version]} ;;
          *) {compile_step} ;;
        esac""",
    )


def run_cmake(folder, arguments, environment):
    run = subprocess.run(
        [CMAKE, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    if run.returncode != 0:
        raise Refused(run.stderr)


def choose(folder, torch_cuda="13.0", **variables):
    """nvcc's command, the reported targets and CMake's, with only `folder`/bin on PATH."""
    (folder / "choose.cmake").write_text(CHOOSE)
    arguments = [f"-DTORCH_CUDA_VERSION={torch_cuda}", "-P", "choose.cmake"]
    run_cmake(folder, arguments, {"PATH": str(folder / "bin"), **variables})
    return (folder / "choice").read_text().split("|")


@pytest.mark.parametrize(
    ("cuda", "wanted", "description", "architectures"),
    [
        ("13.0", "8.0;9.0+PTX", "8.0 9.0+PTX", "80-real;90a-real;90-virtual"),
        ("13.0", " 7.5  8.6;;7.5; ", "7.5 8.6", "75-real;86-real"),
        ("13.0", "9.0 9.0a Hopper", "9.0 9.0a 9.0+PTX", "90a-real;90-virtual"),
        ("13.0", "10.0a 12.0f+PTX", "10.0a 12.0f+PTX", "100a-real;120f-real;120-virtual"),
        ("13.0", "Ampere", "8.0 8.6+PTX", "80-real;86-real;86-virtual"),
        ("12.8", "Blackwell", "10.0 12.0+PTX", "100-real;120-real;120-virtual"),
        ("12.0", "Volta Volta+Tegra", "7.0+PTX 7.2", "70-real;70-virtual;72-real"),
    ],
)
def test_named_targets(tmp_path, cuda, wanted, description, architectures):
    write_nvcc(tmp_path, cuda)
    assert choose(tmp_path, cuda, TORCH_CUDA_ARCH_LIST=wanted)[1:] == [description, architectures]


NUMBERS = ["7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0"]
FAMILIES = ["Turing", "Ampere", "Ampere+Tegra", "Ada", "Hopper", "Blackwell", "Blackwell+Tegra"]


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(NUMBERS + [f"{n}+PTX" for n in NUMBERS] + FAMILIES), min_size=1),
    st.sampled_from(" ;"),
)
def test_targets_are_those_of_pytorchs_extensions(tmp_path, monkeypatch, entries, separator):
    wanted = separator.join(entries)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", wanted)
    expected = {flag.split("code=")[-1] for flag in _get_cuda_arch_flags()}
    write_nvcc(tmp_path, "13.0")
    architectures = choose(tmp_path, TORCH_CUDA_ARCH_LIST=wanted)[2].replace("90a", "90")
    prefixes = {"real": "sm", "virtual": "compute"}
    codes = [architecture.split("-") for architecture in architectures.split(";")]
    assert {f"{prefixes[kind]}_{number}" for number, kind in codes} == expected


@pytest.mark.parametrize("variables", [{}, {"TORCH_CUDA_ARCH_LIST": "native"}], ids=str)
@pytest.mark.parametrize(
    ("cuda", "nvidia_smi", "description"),
    [
        ("13.0", "echo 8.6", "8.6+PTX"),
        ("13.0", "printf '%s\\n' 12.0 8.0 9.0 8.0", "8.0 9.0 12.0+PTX"),
        ("12.0", "echo 12.0", "9.0+PTX"),
        ("13.0", "printf '%s\\n' 6.1 [N/A] 8.9", "8.9+PTX"),
        ("13.0", "echo NVML library version: 580.9; exit 18", "7.5 8.0 9.0+PTX"),
        ("13.0", None, "7.5 8.0 9.0+PTX"),
        ("12.0", None, "7.0 7.5 8.0 9.0+PTX"),
    ],
    ids=["one", "several", "too new", "one too old", "broken driver", "none", "none, CUDA 12"],
)
def test_detected_targets(tmp_path, cuda, nvidia_smi, description, variables):
    write_nvcc(tmp_path, cuda)
    if nvidia_smi:
        write_program(tmp_path / "bin" / "nvidia-smi", nvidia_smi)
    assert choose(tmp_path, cuda, **variables)[1] == description


@pytest.mark.parametrize(
    "entry", ["80", "0", "sm_80", "8.0,9.0", "8.0a", "9.0f", "6.0", "12.0", "Pascal", "Blackwell"]
)
def test_a_bad_target_is_refused_with_the_good_ones(tmp_path, entry):
    write_nvcc(tmp_path, "12.0")
    with pytest.raises(Refused, match=f"has {entry}, but .* are 7.0 7.2 7.5 8.0 8.6 8.7 8.9 9.0"):
        choose(tmp_path, "12.6", TORCH_CUDA_ARCH_LIST=entry)


def test_nvcc_is_sought_in_cudacxx_then_cuda_home_then_path(tmp_path):
    assert choose(tmp_path) == ["", "", ""]
    on_path = write_nvcc(tmp_path, "13.0")
    assert choose(tmp_path, "13.2", CUDA_HOME=str(tmp_path / "absent"))[0] == on_path
    home = tmp_path / "the toolkit"
    in_home = write_nvcc(home, "13.0")
    assert choose(tmp_path, CUDA_HOME=str(home))[0] == in_home
    assert choose(tmp_path, CUDA_PATH=str(home))[0] == in_home
    assert choose(tmp_path, CUDACXX=in_home)[0] == in_home
    assert choose(tmp_path, CUDA_HOME=str(home), CUDACXX=f"{on_path} -w")[0] == f"{on_path};-w"


@pytest.mark.parametrize(
    ("nvcc", "torch_cuda", "message"),
    [
        (["12.8"], "13.0", "is for CUDA 12.8, but PyTorch was built with CUDA 13.0.\n.*CUDA 13"),
        (["13.0"], "12.6", "is for CUDA 13.0, but PyTorch was built with CUDA 12.6.\n.*CUDA 12"),
        (["11.8"], "12.6", "is for CUDA 11.8, but torch_ext needs 12.0"),
        (["13.0", "echo unsupported GNU version; false"], "13.0", "(?s)CUDAHOSTCXX.*GNU version"),
        (None, "13.0", "nvcc is not a working nvcc"),
    ],
    ids=["older", "newer", "too old", "host compiler", "absent"],
)
def test_an_unusable_nvcc_is_refused_with_ways_out(tmp_path, nvcc, torch_cuda, message):
    if nvcc:
        write_nvcc(tmp_path, *nvcc)
    program = str(tmp_path / "bin" / "nvcc")
    with pytest.raises(Refused, match=message) as refusal:
        choose(tmp_path, torch_cuda, CUDACXX=program)
    for fact in [program, "CUDACXX", CPU_ONLY]:
        assert fact in str(refusal.value)
    assert choose(tmp_path, torch_cuda, CUDACXX=program, TORCH_EXT_CPU_ONLY="1") == ["", "", ""]
    assert choose(tmp_path, torch_cuda="", CUDACXX=program) == ["", "", ""]


def test_nvcc_is_tried_with_the_users_host_compiler_and_flags(tmp_path):
    nvcc = write_nvcc(tmp_path, "13.0", 'test "$1 $2" = "-w -ccbin=/opt/g++"')
    variables = {"CUDAHOSTCXX": "/opt/g++", "CUDAFLAGS": "-w", "TORCH_EXT_CPU_ONLY": "0"}
    assert choose(tmp_path, **variables)[0] == nvcc


@pytest.mark.parametrize(("name", "old", "new"), [("GNU", "15.2", "16.1"), ("Clang", "21", "22.1")])
def test_an_old_compiler_is_refused(tmp_path, name, old, new):
    def check(version):
        compiler = [f"-DCMAKE_CXX_COMPILER_ID={name}", f"-DCMAKE_CXX_COMPILER_VERSION={version}"]
        run_cmake(tmp_path, [*compiler, "-P", CHECKOUT / "cmake" / "HostCompiler.cmake"], {})

    check(new)
    with pytest.raises(Refused, match="Point CXX at GCC 16 or newer, or at Clang 22 or newer"):
        check(old)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a PyTorch with CUDA")
def test_the_project_obeys_these_choices(tmp_path):
    places = [
        f"-DTORCH_ROOT={Path(torch.__file__).parent}",
    ]
    arguments = [f"-S{CHECKOUT}", "-B.", *places]
    environment = {**os.environ, "CUDACXX": write_nvcc(tmp_path, "11.8"), "TORCH_EXT_CPU_ONLY": ""}
    with pytest.raises(Refused, match=CPU_ONLY):
        run_cmake(tmp_path, arguments, environment)
    run_cmake(tmp_path, arguments, environment | {"TORCH_EXT_CPU_ONLY": "1"})
    assert 'cuda_targets = ""' in (tmp_path / "build_info.py").read_text()
    assert "TORCH_EXT_WITH_CUDA" not in (tmp_path / "compile_commands.json").read_text()


# As pip does under --use-feature=venv-isolation.
INSTALLER = """
import os, subprocess, sys
subprocess.run(sys.argv[1:], cwd="/", env={**os.environ, "PYTHONPATH": ""}, check=True)
"""
PRINT_REQUIREMENT = f"""
import runpy, sys, types
names = dict(setup=lambda **options: print(*options["install_requires"]), build_ext=object)
names["bdist_wheel"] = object
stand_in = types.SimpleNamespace(Extension=lambda *_, **__: None, **names)
for module in "", ".command.bdist_wheel", ".command.build_ext":
    sys.modules["setuptools" + module] = stand_in
runpy.run_path("{CHECKOUT}/setup.py")
"""


def write_torch(folder, version):
    (folder / "torch").mkdir(parents=True)
    (folder / "torch" / "__init__.py").touch()
    (folder / f"torch-{version}.dist-info").mkdir()
    (folder / f"torch-{version}.dist-info" / "METADATA").write_text(f"Version: {version}\n")


@pytest.mark.parametrize(
    ("installer", "variables", "requirement"),
    [
        ("python", {}, "torch==2.12.0"),
        ("mine/bin/python", {}, "torch==2.13.0"),
        ("bare/bin/python", {}, "torch>=2.11"),
        ("bare/bin/python", {"PYTHONPATH": "module"}, "torch==2.14.0"),
    ],
    ids=["active", "not active", "none", "on PYTHONPATH"],
)
def test_isolation_does_not_hide_the_installers_pytorch(
    tmp_path, installer, variables, requirement
):
    for name in ["active", "mine", "bare", "isolated"]:
        venv.create(tmp_path / name, symlinks=True)
    for name, version in [("active", "2.12.0"), ("mine", "2.13.0+cpu")]:
        write_torch(next(tmp_path.glob(f"{name}/lib/*/site-packages")), version)
    write_torch(tmp_path / "module", "2.14.0")
    write_torch(tmp_path, "2.15.0")  # pip does not import from the working folder
    backend = [tmp_path / "isolated" / "bin" / "python", "-c", PRINT_REQUIREMENT]
    output = subprocess.check_output(
        [installer, "-c", INSTALLER, *backend],
        cwd=tmp_path,
        env={"PATH": str(tmp_path / "active" / "bin"), **variables},
        text=True,
    )
    assert output.strip() == requirement
