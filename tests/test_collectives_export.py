import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ext as te
from tests.conftest import needs_torchscript
from tests.ranks import run_ranks


class Model(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.gather = te.distributed.AllGather([1, 0])
        self.scatter = te.distributed.ReduceScatter("prod", group)
        self.reduce = te.distributed.AllReduce("max")

    def forward(self, x):
        # Rank 1 never uses this, but rank 0 would wait for ever if it were dropped.
        te.distributed.all_reduce(x.detach()[0], "min", [1, 0])
        y = self.reduce(self.scatter(self.gather(x).sin()))
        return te.distributed.reduce_scatter(te.distributed.all_gather(y) * x.sum(), "mean")


def assert_same_as_eager(converted, eager, where="cpu", batches=(3, 5, 8)):
    """Rank 0 runs eagerly throughout, so the converted model must make the very same calls."""

    def run(model, x):
        x = x.clone().requires_grad_()
        output = model(x)
        return output, torch.autograd.grad(output.square().sum(), x)

    rank = dist.get_rank()
    for batch in batches:
        x = torch.randn(2, batch, 3, dtype=torch.float64).to(where)[rank]
        assert_close(run(converted if rank == 1 else eager, x), run(eager, x))


def save_models(rank, size, folder):
    model, x = Model(dist.new_group()), torch.randn(4, 3).double()
    for name, converted in [
        ("script", torch.jit.script(model)),
        ("trace", torch.jit.trace(model, x)),
    ]:
        assert_same_as_eager(converted, model)
        torch.jit.save(converted, folder / f"{name}{rank}.pt")


def load_models(rank, size, folder):
    loaded = [torch.jit.load(folder / f"{name}{rank}.pt") for name in ["script", "trace"]]
    with pytest.raises(RuntimeError, match=r"call torch_ext.distributed.group\(\[1,0\]\)"):
        loaded[0](torch.randn(4, 3).double())
    te.distributed.group([1, 0])
    te.distributed.group([0, 1])
    for model in loaded:
        assert_same_as_eager(model, Model([0, 1]))


@needs_torchscript
def test_torchscript_models_find_their_groups_in_another_job(tmp_path):
    run_ranks(2, save_models, tmp_path, backend="shm")
    run_ranks(2, load_models, tmp_path, backend="shm")


def export(rank, size, folder):
    model = Model(dist.new_group())
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    for strict in [False, True]:
        program = torch.export.export(
            model, (torch.randn(4, 3).double(),), dynamic_shapes=shapes, strict=strict
        )
        torch.export.save(program, folder / f"{rank}.pt2")
        assert_same_as_eager(torch.export.load(folder / f"{rank}.pt2").module(), model)
    assert_same_as_eager(program.run_decompositions().module(), model)


def load_on_more_ranks(rank, size, folder):
    te.distributed.group([0, 1])
    if te.distributed.group([1, 0]) is not None:
        with pytest.raises(RuntimeError, match="expects 2 ranks, but the job has 3"):
            torch.export.load(folder / f"{rank}.pt2").module()(torch.randn(4, 3).double())


def test_export(tmp_path):
    run_ranks(2, export, tmp_path, backend="shm")
    run_ranks(3, load_on_more_ranks, tmp_path, backend="shm")


def compiled(rank, size, where):
    model, group = Model(None), dist.new_group()

    def step(x):
        # Left to itself, Inductor moves the large one last to save memory, and merges the twins.
        large = te.distributed.all_gather(x.repeat(1000, 1))
        twins = te.distributed.all_reduce(x, group=group) * te.distributed.all_reduce(
            x, group=group
        )
        later = te.distributed.all_reduce((twins.T @ twins).repeat(100, 1))
        return model(x).sum() + later.mean().cos() * large[::1000]

    fast = torch.compile(step, fullgraph=True, dynamic=True)
    assert_same_as_eager(fast, step, where, batches=[5])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(fast, step, where, batches=[7, 10])

    gather = torch.compile(te.distributed.all_gather, fullgraph=True, backend="eager")
    own = torch.tensor([rank], device=where)
    for ranks in [[0, 1], [1, 0], [rank]]:
        assert gather(own, ranks).tolist() == ranks
        assert gather(own, te.distributed.group(ranks)).tolist() == ranks

    def checkpointed(x):
        return checkpoint(
            lambda x: te.distributed.all_gather(x.sin()).cos(), x, use_reentrant=False
        )

    # Here both ranks compile, because only eager mode gathers again in backward.
    x = torch.randn(3, device=where).add(rank).requires_grad_()
    functions = [checkpointed, torch.compile(checkpointed, fullgraph=True, backend="aot_eager")]
    assert_close(*(torch.autograd.grad(function(x).sum(), x) for function in functions))


def test_compile_keeps_every_call_in_order(device):
    run_ranks(2, compiled, device, backend="shm", timeout=240)
