"""The loss and the head under TorchScript, torch.compile and torch.export."""

import copy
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


class Policy(nn.Linear):
    def __init__(self):
        super().__init__(FEATURES, CLASSES)

    def forward(self, x, target):
        ids = torch.stack([target, target // 2], -1)
        result = te.fc_log_probs(x, self.weight, ids, self.bias, temperature=0.7, entropy=True)
        entropy = result.entropy
        assert entropy is not None
        loss = te.fc_softmax_loss(
            x,
            self.weight,
            target,
            cosine_scale=self.bias[0].exp(),
            arc_margin=x[:, 0].tanh(),
            cos_margin=0.1,
            workspace_mib=1,
        )
        return loss + entropy * result.log_probs.sum(-1) + result.logsumexp, result


class LearnedMargins(nn.Module):
    def __init__(self, **options):
        super().__init__()
        options |= {"cosine_scale": nn.Parameter(torch.tensor([8.0])), "temperature": 1.5}
        self.head = te.DistributedFCSoftmax(
            FEATURES, CLASSES, cos_margin=torch.tensor(0.1), **options
        )

    def forward(self, x, target):
        ids = torch.stack([target // 2, target // 3], -1)
        loss = self.head(x, target, arc_margin=x[:, 0].tanh()) + self.head(x, target, None, 0.2)
        log_probs, logsumexp, _ = self.head.log_probs(x, ids)
        queries = self.head.topk(x, 3, ids), self.head.target_rank(x, target, ids)
        return loss + log_probs.sum(-1) * logsumexp, queries, self.head.logits(x)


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


MODELS = pytest.mark.parametrize("make_model", [Loss, Classifier, Policy, LearnedMargins])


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


@pytest.mark.parametrize(
    ("make_model", "backend"),
    [
        (Loss, "aot_eager"),
        (Classifier, "inductor"),
        (Policy, "aot_eager"),
        (LearnedMargins, "aot_eager"),
    ],
)
def test_compile_needs_one_graph_for_all_batches(make_model, backend, device):
    model = make_model().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    assert_same(compiled, model, device, BATCHES[:1])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled, model, device, BATCHES[1:])


def follow_a_schedule(kind, dynamic, is_compiled=True, **options):
    """Unless it is told, Dynamo takes a number for a constant until it has changed once."""
    compiling_steps = 1 if dynamic or kind == "tensor" else 2
    margin = torch.tensor(0.0)
    head = te.DistributedFCSoftmax(FEATURES, CLASSES, cosine_scale=8, **options)
    twin, batch = copy.deepcopy(head), batch_of(5)

    def loss(x, target, given):
        if kind == "function":
            return te.fc_softmax_loss(x, head.weight, target, cosine_scale=8, arc_margin=given)
        return head(x, target, arc_margin=given)

    torch.compiler.reset()
    if is_compiled:
        whole = head.group_size == 1 or head.max_rows is not None
        loss = torch.compile(loss, fullgraph=whole, dynamic=dynamic, backend="aot_eager")
    for step in range(5):
        value = step / 20
        if kind in ("tensor", "attribute"):
            head.arc_margin = margin.fill_(value) if kind == "tensor" else value
        with torch.compiler.set_stance(
            "default" if step < compiling_steps else "fail_on_recompile"
        ):
            actual = loss(*batch, value if kind in ("argument", "function") else None)
        assert_close(actual, twin(*batch, arc_margin=value))


@pytest.mark.parametrize("kind", ["tensor", "attribute", "argument", "function"])
def test_a_schedule_compiles_once(kind):
    follow_a_schedule(kind, dynamic=None)
    follow_a_schedule(kind, dynamic=True)


def sampled_steps(function, head, device="cpu"):
    """Gradients through tied embeddings, and the counts that they leave."""
    torch.manual_seed(1)
    for rows in 5, 9, 9:
        function(*torch.randint(500, (2, rows), device=device)).backward()
    grads = [each.grad for each in head.parameters()]
    assert {grad.is_sparse for grad in grads} == {head.sparse}
    return [grad.to_dense() for grad in grads], head.class_counts, head.counted_steps


class Tied(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.head = te.DistributedFCSoftmax(8, 500, sample_rate=0.1, **options)

    def forward(self, ids, target):
        return self.head(self.head.embed(ids).sin(), target)


def sample_when_converted(route, sparse, device="cpu", **options):
    model = Tied(sparse=sparse, device=device, **options)
    converted = other = copy.deepcopy(model)
    if route == "script":
        converted = other = reloaded(torch.jit, torch.jit.script(other))
    elif route == "compile":
        torch.compiler.reset()
        converted = torch.compile(other, fullgraph=not sparse, dynamic=True, backend="aot_eager")
    else:
        example = tuple(torch.zeros(4, dtype=torch.int64, device=device) for _ in range(2))
        converted = torch.export.export(other, example, dynamic_shapes=DYNAMIC_BATCH).module()
    actual = sampled_steps(converted, other.head, device)
    assert_close(actual, sampled_steps(model, model.head, device))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "route", [pytest.param("script", marks=needs_torchscript), "compile", "export"]
)
def test_sampling(route, sparse, device):
    sample_when_converted(route, sparse, device)


def test_a_whole_graph_cannot_hold_a_sparse_gradient():
    compiled = torch.compile(Tied(sparse=True), fullgraph=True, backend="eager")
    batch = torch.randint(500, (2, 5))
    with torch.no_grad():
        compiled(*batch)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="sparse_gradient"):
        compiled(*batch)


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
    head = te.DistributedFCSoftmax(
        FEATURES, 500, sample_rate=0.1, sampling_correction=False, device=device
    )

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


def convert_margins_and_samples(rank, size):
    model = LearnedMargins(max_rows=MAX_ROWS)
    program = torch.export.export(model, batch_of(4), dynamic_shapes=DYNAMIC_BATCH)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    scripts = [torch.jit.script(model)] if hasattr(torch.jit, "script") else []
    for converted in program.run_decompositions().module(), compiled, *scripts:
        assert_same_on_ranks(converted, model, batches=BATCHES[:2])
    for kind, max_rows in ("attribute", MAX_ROWS), ("argument", MAX_ROWS), ("argument", None):
        follow_a_schedule(kind, None, is_compiled=rank > 0, max_rows=max_rows)
    for route, sparse in ("compile", False), ("compile", True), *[("script", True)] * len(scripts):
        sample_when_converted(route, sparse, max_rows=9)


def test_margins_and_samples_on_ranks_compile_export_and_script():
    run_ranks(2, convert_margins_and_samples, backend="shm")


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
