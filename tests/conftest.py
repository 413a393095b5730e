import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# True under tests/emulation/run, where CPU tensors go to the CUDA kernels' source. A device-side
# assertion is then a RuntimeError that says "device-side assert".
EMULATED = "TORCH_EXT_EMULATED" in os.environ
if EMULATED:
    import tests.emulation.cuda_operators  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20 if EMULATED else 50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

needs_gpu = pytest.mark.gpu
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)], scope="session")
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def room_for_huge_tests(request):
    if marker := request.node.get_closest_marker("huge"):
        gc.collect()
        torch.cuda.empty_cache()  # cached blocks must not decide
        if torch.cuda.mem_get_info()[0] < marker.kwargs["gib"] << 30:
            pytest.skip(f"needs {marker.kwargs['gib']} GiB of free GPU memory")
