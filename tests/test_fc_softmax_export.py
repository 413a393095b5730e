"""The loss and the head under TorchScript, torch.compile and torch.export."""

import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ext as te
from tests.conftest import needs_torchscript
from tests.ranks import run_ranks

FEATURES = 64  # wide enough for forward to keep its tiles, whose size depends on the batch
CLASSES = 37
MAX_ROWS = 200
BATCHES = (5, 9, 150)
DYNAMIC_BATCH = [{0: torch.export.Dim.DYNAMIC}] * 2


class Loss(nn.Linear):
    def __init__(self):
        super().__init__(FEATURES, CLASSES)

    def forward(self, x, target):
        loss = te.fc_softmax_loss(
            x, self.weight, target, self.bias, None, "none", label_smoothing=0.1, softcap=5.0
        )
        return (loss * x[..., 0],)


class Classifier(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.head = te.DistributedFCSoftmax(
            FEATURES, CLASSES, cosine_scale=8, arc_margin=0.2, **options
        )

    def forward(self, x, target):
        loss, correct = self.head.loss_and_correct(x.sin(), target)
        log_probs, classes = self.head.topk(x, 3)
        return loss + self.head(x, target, "sum") / 7, correct, log_probs, classes


class Job(nn.Module):
    """Mixes the head's collectives with others, and leaves one of its results unused."""

    def __init__(self, **options):
        super().__init__()
        self.classifier = Classifier(**options)
        self.mean = te.distributed.AllReduce("mean")

    def forward(self, x, target):
        self.classifier.head.topk(x * 2, 1)
        loss, correct, log_probs, classes = self.classifier(x + self.mean(x.sum(0)), target)
        return loss + self.mean(x.square().mean()), correct, log_probs, classes


MODELS = pytest.mark.parametrize("make_model", [Loss, Classifier])


def batch_of(rows, device="cpu"):
    return torch.randn(rows, FEATURES).to(device), torch.randint(CLASSES, (rows,)).to(device)


def results(function, model, x, target):
    x = x.clone().requires_grad_()
    outputs = function(x, target)
    return outputs, torch.autograd.grad(outputs[0].sum(), [x, *model.parameters()])


def assert_same(converted, model, device="cpu", batches=BATCHES):
    owner = converted if isinstance(converted, nn.Module) else model
    for rows in batches:
        batch = batch_of(rows, device)
        expected = results(model, model, *batch)
        assert_close(results(converted, owner, *batch), expected, rtol=1e-4, atol=1e-5)


def reloaded(saver, value):
    file = io.BytesIO()
    saver.save(value, file)
    file.seek(0)
    return saver.load(file)


@needs_torchscript
@MODELS
def test_script_and_trace(make_model, device):
    model = make_model().to(device)
    for converted in [torch.jit.script(model), torch.jit.trace(model, batch_of(4, device))]:
        assert_same(reloaded(torch.jit, converted), model, device)


@MODELS
def test_export(make_model, device):
    model = make_model().to(device)
    for strict in [False, True]:
        program = torch.export.export(
            model, batch_of(4, device), dynamic_shapes=DYNAMIC_BATCH, strict=strict
        )
        assert_same(reloaded(torch.export, program).module(), model, device)
    assert_same(reloaded(torch.export, program.run_decompositions()).module(), model, device)


@pytest.mark.parametrize(("make_model", "backend"), [(Loss, "aot_eager"), (Classifier, "inductor")])
def test_compile_needs_one_graph_for_all_batches(make_model, backend, device):
    model = make_model().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    assert_same(compiled, model, device, BATCHES[:1])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled, model, device, BATCHES[1:])


def test_compile_takes_sequences_under_autocast(device):
    model = Loss().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in [3, 8]:
        x, target = (rows.unflatten(0, (2, length)) for rows in batch_of(2 * length, device))
        x = x.bfloat16()  # which a float32 weight takes only under autocast
        with pytest.raises(TypeError, match="to have input's dtype"):
            model(x, target)
        with torch.autocast(device, torch.bfloat16):
            actual, expected = (results(each, model, x, target) for each in [compiled, model])
        assert_close(actual, expected)


def test_compiled_checkpoint_keeps_no_tiles(device):
    model, graphs = Loss().to(device), []

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    backend = aot_autograd(
        fw_compiler=record,
        partition_fn=torch._functorch.partitioners.min_cut_rematerialization_partition,
    )
    compiled = torch.compile(
        lambda *batch: checkpoint(model, *batch, use_reentrant=False),
        fullgraph=True,
        dynamic=True,
        backend=backend,
    )
    assert_same(compiled, model, device)
    assert ["_fc_softmax_forward.default(" in code for code in graphs] == [True, True]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_checkpoint_draws_the_same_sample_again(backend, device):
    head = te.DistributedFCSoftmax(FEATURES, 500, sample_rate=0.1, device=device)

    def checkpointed(*batch):
        return (checkpoint(head, *batch, use_reentrant=False),)

    if backend:
        checkpointed = torch.compile(checkpointed, fullgraph=True, dynamic=True, backend=backend)
    for rows in [5, 80]:
        input = torch.randn(rows, FEATURES, device=device)
        target = torch.randint(500, (rows,), device=device)
        (loss,) = checkpointed(input, target)
        (grad,) = torch.autograd.grad(loss, head.weight)
        # The classes that backward used must be those that gave forward's loss.
        sample = grad.any(1).nonzero()[:, 0]
        columns = torch.searchsorted(sample, target)
        expected = te.fc_softmax_loss(input, head.weight[sample], columns, head.bias[sample])
        assert len(sample) < 100
        assert_close((loss, grad), (expected, *torch.autograd.grad(expected, head.weight)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_opcheck(reduction, device):
    x, target = batch_of(6, device)
    layer = Loss().to(device)
    arguments = (x.requires_grad_(), layer.weight, target, layer.bias, None, reduction)
    torch.library.opcheck(torch.ops.torch_ext.fc_softmax_loss.default, arguments)


def assert_same_on_ranks(converted, model, device="cpu", batches=BATCHES):
    """Rank 0 stays eager, so the converted model must make the very same calls."""
    torch.manual_seed(dist.get_rank())
    if dist.get_rank() == 0:
        assert_same(model, model, device, batches)
    else:
        assert_same(converted, model, device, [rows + 2 for rows in batches])


def save_jobs(rank, size, folder):
    model = Job()
    torch.jit.save(torch.jit.script(model), folder / f"script{rank}.pt")
    torch.jit.save(torch.jit.trace(model, batch_of(4 + rank)), folder / f"trace{rank}.pt")


def load_jobs(rank, size, folder):
    model = Job()
    for name in ["script", "trace"]:
        assert_same_on_ranks(torch.jit.load(folder / f"{name}{rank}.pt"), model)
    with pytest.raises(RuntimeError, match="this rank's weight to have 19 of"):
        torch.jit.load(folder / f"script{1 - rank}.pt")(*batch_of(4))


@needs_torchscript
def test_torchscript_job_runs_in_another_job(tmp_path):
    run_ranks(2, save_jobs, tmp_path, backend="shm")
    run_ranks(2, load_jobs, tmp_path, backend="shm")


def export_on_ranks(rank, size):
    with pytest.raises(RuntimeError, match="export needs max_rows"):
        torch.export.export(Classifier(), batch_of(4))
    model = Job(max_rows=MAX_ROWS)
    program = torch.export.export(model, batch_of(4), dynamic_shapes=DYNAMIC_BATCH)
    for converted in [program, program.run_decompositions()]:
        assert_same_on_ranks(reloaded(torch.export, converted).module(), model)


def test_export_on_ranks():
    run_ranks(2, export_on_ranks, backend="shm")


def compile_on_ranks(rank, size, device):
    model = Job(max_rows=MAX_ROWS).to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    assert_same_on_ranks(compiled, model, device, BATCHES[:1])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_on_ranks(compiled, model, device, [9, 40])  # Inductor's own sums change at 64


def test_compile_on_ranks_keeps_every_call_in_order(device):
    run_ranks(2, compile_on_ranks, device, backend="shm", timeout=280)


def break_graph(rank, size):
    model, counter = Job(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, dynamic=True, backend=counter)
    assert_same_on_ranks(compiled, model, batches=BATCHES[:1])
    graphs = counter.frame_count
    assert graphs >= 2 * rank
    assert_same_on_ranks(compiled, model, batches=BATCHES[1:])
    assert counter.frame_count == graphs
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="max_rows"):
        torch.compile(Classifier(), fullgraph=True, backend="eager")(*batch_of(4))


def test_compile_on_ranks_breaks_the_graph_without_max_rows():
    run_ranks(2, break_graph, backend="shm")


def checkpoint_on_ranks(rank, size, replicated):
    model = Classifier(max_rows=MAX_ROWS, replicated_input=replicated)

    def checkpointed(*batch):
        return checkpoint(model, *batch, use_reentrant=False)

    # All ranks do the same here, because only eager mode communicates again in backward.
    torch.manual_seed(0 if replicated else rank)
    compiled = torch.compile(checkpointed, fullgraph=True, dynamic=True, backend="aot_eager")
    for converted in [checkpointed, compiled]:
        assert_same(converted, model)


@pytest.mark.parametrize("replicated", [False, True])
def test_checkpoint_on_ranks(replicated):
    run_ranks(2, checkpoint_on_ranks, replicated, backend="shm")
