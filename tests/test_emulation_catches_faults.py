"""Plants faults in a copy of the fused kernels, and checks that the emulation fails their tests.

One build holds them all, and an environment variable of a fault's name turns it on.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.conftest import EMULATED

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not EMULATED, reason="tests the emulation")]

# As tests/emulation/run lays them out.
STAGE = Path(__file__).parents[1]
BUILD = STAGE.parent
KERNELS = "fc_softmax/cuda"

# Up to 128 features the kernels also sum the vectors, and beyond they store the exponentials.
SUMS, STORES = (
    f"test_fc_softmax_fused.py::test_every_width[{features}-weighted-torch.float16-True]"
    for features in (128, 512)
)
SOFTMAX_TERM = (
    "test_fc_softmax.py::test_softmax_term_apart_from_the_targets[cpu-H100-72-bias-torch.float16-0]"
)
WRONG_VALUES = r"(?s)assert .* 1 failed"


class Fault(NamedTuple):
    header: str
    right: str  # an expression
    wrong: str
    test: str
    symptom: str


FAULTS = {
    "DESCRIPTOR_WITHOUT_SWIZZLE": Fault(
        "sm90/descriptor.cuh", "8 * 128 / 16 | kSwizzle128", "8 * 128 / 16", STORES, WRONG_VALUES
    ),
    "DESCRIPTOR_WITH_HALF_THE_STRIDE": Fault(
        "sm90/descriptor.cuh", "panel / 16 << 16", "panel / 32 << 16", SUMS, WRONG_VALUES
    ),
    "PHASE_NEVER_FLIPS": Fault(
        "sm90/pipeline.cuh", "phase ^= 1", "phase", STORES, "CUDA emulation: .*mbarrier"
    ),
    "PRODUCER_AWAITS_THE_WRONG_PHASE": Fault(
        "sm90/pipeline.cuh",
        "pipeline.phase ^ 1",
        "pipeline.phase",
        SUMS,
        "CUDA emulation: deadlock",
    ),
    "STAGE_RELEASED_WHILE_WGMMA_READS_IT": Fault(
        "sm90/pipeline.cuh", "wgmma_wait<1>()", "void()", STORES, WRONG_VALUES
    ),
    "ONE_CLASS_PAST_THE_EDGE": Fault(
        "fused/stream_classes.cuh",
        "index < logits.slab.count",
        "index <= logits.slab.count",
        SOFTMAX_TERM,
        WRONG_VALUES,
    ),
    "ONE_ROW_PAST_THE_EDGE": Fault(
        "fused/tile.cuh",
        "index < stream.held_count",
        "index <= stream.held_count",
        SUMS,
        "AddressSanitizer: heap-buffer-overflow",
    ),
}


def plant_faults(stage):
    for name, fault in FAULTS.items():
        copy = stage / KERNELS / fault.header
        original = BUILD.parents[1] / "csrc" / KERNELS / fault.header
        source = (copy if copy.exists() else original).read_text()
        assert fault.right in source, f"{name} needs a new place"
        either = f'(std::getenv("{name}") ? {fault.wrong} : ({fault.right}))'
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(source.replace(fault.right, either))


@pytest.fixture(scope="module")
def faulty_stage(tmp_path_factory):
    """A copy of the package and its tests, whose library is linked with the faulty kernels."""
    stage = tmp_path_factory.mktemp("faulty") / "stage"
    shutil.copytree(STAGE, stage)
    plant_faults(stage)
    listing = subprocess.check_output(
        ["ninja", "-t", "commands", "torch_ext"], cwd=BUILD, text=True
    )
    compiler, linker = (line for line in listing.splitlines() if "launch.cu.o" in line)
    kernels = shlex.quote(str(stage / "launch.cu.o"))
    library = shlex.quote(str(stage / "torch_ext/_native/lib/libtorch_ext.so"))
    for command in (
        f"{compiler} -iquote {shlex.quote(str(stage))}",
        linker.replace("-o libtorch_ext.so", f"-o {library}"),
    ):
        command = re.sub(r"\S+/launch\.cu\.o", kernels, command)
        subprocess.run(command, shell=True, cwd=BUILD, check=True)
    return stage


def run_loss_test(stage, test, *faults):
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "tests.emulation.cards", "-s", f"tests/{test}"],
        cwd=stage,
        env=os.environ | {"PYTEST_ADDOPTS": ""} | dict.fromkeys(faults, "1"),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def test_the_copy_passes_with_no_fault_turned_on(faulty_stage):
    result = run_loss_test(faulty_stage, SOFTMAX_TERM)
    assert "1 passed" in result.stdout, result.stdout


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught(faulty_stage, name):
    result = run_loss_test(faulty_stage, FAULTS[name].test, name)
    assert result.returncode != 0
    assert re.search(FAULTS[name].symptom, result.stdout), result.stdout
