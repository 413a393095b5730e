"""The memory behind the ops' large CPU tensors."""

import io

import torch

import torch_ext as te
from benchmarks.memory import peak_bytes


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


def test_outputs_are_ordinary_tensors():
    tensor = output(1)
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    assert torch.load(file).eq(1).all()
    assert tensor.resize_(2**20)[: 2**18].eq(1).all()
    assert tensor.share_memory_()[: 2**18].eq(1).all()
