"""The memory behind the ops' large CPU tensors."""

import io
import re
import resource
from pathlib import Path

import pytest
import torch

import torch_ext as te
from benchmarks.memory import peak_bytes
from tests.ranks import run_ranks


def output(mebibytes, value=1.0):
    source = torch.tensor(value).expand(int(mebibytes * 2**18))
    return te.minimum(source, source)


def test_a_freed_block_is_used_again_and_a_live_one_is_not():
    te.empty_cache()
    first, second = output(20, 1.0), output(20, 2.0)
    address = first.data_ptr()
    del first
    third = output(20, 3.0)
    assert third.data_ptr() == address
    assert second.eq(2).all()
    assert third.eq(3).all()


def test_changing_sizes_do_not_pile_up():
    def step():
        for turn in range(30):
            output(40 * 0.8 ** (turn % 10))

    assert peak_bytes(step, "cpu") < 64 << 20


def allocate_under_a_limit(rank, size, limit, counter):
    output(1)
    in_use = int(re.findall(rf"{counter}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10
    held = output(20), output(100)
    del held
    resource.setrlimit(limit, (in_use + (128 << 20), resource.getrlimit(limit)[1]))
    for mebibytes in 24, 80, 100, 70, 12:
        assert output(mebibytes, 2.0)[-1] == 2
        torch.empty(100 << 20, dtype=torch.uint8)
    with pytest.raises(torch.OutOfMemoryError, match="cannot allocate"):
        output(200)
    assert output(120, 3.0)[-1] == 3


@pytest.mark.parametrize(
    ("limit", "counter"), [(resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")]
)
def test_kept_blocks_give_way_under_ulimit(limit, counter):
    run_ranks(1, allocate_under_a_limit, limit, counter)


@pytest.mark.parametrize("mebibytes", [0.01, 1, 20])
def test_lazy_clones(mebibytes):
    original = output(mebibytes)
    address = original.data_ptr()
    clone, dropped = original._lazy_clone(), original._lazy_clone()
    del dropped
    original.add_(1)
    assert clone.add_(2).data_ptr() == address  # the last owner takes the block over
    assert original.eq(2).all()
    assert clone.eq(3).all()


def test_outputs_are_ordinary_tensors():
    tensor = output(1)
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    assert torch.load(file).eq(1).all()
    assert tensor.resize_(2**20)[: 2**18].eq(1).all()
    assert tensor.share_memory_()[: 2**18].eq(1).all()
