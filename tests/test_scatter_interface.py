"""How te.scatter fits in: errors, ONNX's cases, the compilers and CUDA's streams and graphs."""

import io
import subprocess
import sys

import onnx
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import torch_ext as te
from tests.conftest import EMULATED, needs_gpu
from tests.reference import scatter as reference
from tests.reference.scatter import REDUCTIONS
from tests.test_scatter import LARGE_PATHS, deterministic, make_case, run


def test_the_onnx_packages_cases(device):
    from onnx.backend.test.case.node import _NodeTestCases, scatter, scatterelements  # noqa: F401

    cases = [
        case
        for case in _NodeTestCases
        if case.model.graph.node[0].op_type in ("Scatter", "ScatterElements")
    ]
    assert len(cases) >= 9
    for case in cases:
        node = case.model.graph.node[0]
        attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        reduce = attributes.get("reduction", b"").decode() or None
        for inputs, (expected,) in case.data_sets:
            input, index, src = (torch.tensor(x, device=device) for x in inputs)
            output = te.scatter(input, attributes.get("axis", 0), index, src, reduce)
            torch.testing.assert_close(output.cpu(), torch.tensor(expected), msg=case.name)


@pytest.mark.parametrize(
    ("alias", "name"),
    [("add", "sum"), ("mul", "prod"), ("avg", "mean"), ("amax", "max"), ("amin", "min")],
)
def test_other_spellings(alias, name):
    arguments = torch.randn(3), 0, torch.tensor([0, 0, 2, 0]), torch.randn(4)
    torch.testing.assert_close(te.scatter(*arguments, alias), reference.scatter(*arguments, name))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dim": 2}, IndexError, r"dim in \[-2, 2\), but got 2"),
        ({"reduce": "median"}, ValueError, r'reduce to be "sum", .* but got "median"'),
        ({"index": torch.zeros(2, 3)}, TypeError, "index to be int32, .* but got Float"),
        ({"index": torch.zeros(3).long()}, RuntimeError, r"as many dimensions, .* \[3\] and"),
        ({"index": torch.zeros(3, 3).long()}, RuntimeError, r"than src \[2, 4\], but got \[3, 3\]"),
        ({"index": torch.zeros(2, 4).long()}, RuntimeError, r"than input \[5, 3\] apart from dim"),
        ({"index": torch.zeros(2, 3, device="meta").long()}, RuntimeError, "cpu, but got meta"),
        ({"input": torch.zeros(0, 3)}, RuntimeError, "an empty index, as input is empty"),
        ({"src": torch.zeros(2, 4).half()}, RuntimeError, "src to have .* but got Half"),
        ({"input": torch.zeros(5, 3).cfloat()}, TypeError, "input to be .* but got ComplexFloat"),
        ({"input": torch.zeros(5, 3).bool(), "reduce": "mean"}, TypeError, "numbers for a mean"),
    ],
)
def test_bad_arguments(changes, error, message):
    index = torch.zeros(2, 3).long()
    arguments = {"input": torch.zeros(5, 3), "dim": 0, "index": index, "src": torch.zeros(2, 4)}
    with pytest.raises(error, match=f"scatter: expected .*{message}"):
        te.scatter(**(arguments | changes))


@pytest.mark.kernels
@pytest.mark.parametrize("reduce", [None, "sum"])
@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [(5, torch.int32), (-6, torch.int64), (2**32 - 1, torch.uint32), (-(2**63), torch.int64)],
)
def test_an_index_out_of_range(reduce, width, value, dtype):
    index = torch.tensor([0] * 256 + [value, 1], dtype=dtype)[:, None].expand(-1, width)
    message = "device-side assert" if EMULATED else rf"scatter: .* \[-5, 5\).* holds {value}"
    for ordered in (False, True):
        with deterministic(ordered), pytest.raises(RuntimeError, match=message):
            te.scatter(torch.zeros(5, width), 0, index, torch.ones(index.shape), reduce)


@pytest.mark.parametrize("reduce", [None, "sum"])
@pytest.mark.parametrize("path", LARGE_PATHS)
def test_an_index_out_of_range_among_many(path, reduce):
    input, dim, index, src, _ = make_case(*LARGE_PATHS[path], reduce, torch.float32, "cpu")
    index[-1, -2, -1] = slots = input.shape[dim]
    with pytest.raises(RuntimeError, match=f"device-side assert|index holds {slots}"):
        te.scatter(input, dim, index, src, reduce)


@pytest.mark.parametrize("path", LARGE_PATHS)
def test_memory_grows_with_the_inputs(path):
    input, dim, index, src, grad = make_case(*LARGE_PATHS[path], "max", torch.float32, "cpu")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the profiler sees only this thread
    try:
        with profile(
            activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
        ) as log:
            run(te.scatter, input, dim, index, src, grad, "max")
    finally:
        torch.set_num_threads(threads)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in log.events())
    assert input.nbytes < allocated <= 5 * (input.nbytes + src.nbytes)  # results, and 3 tallies


def test_torch_func_is_refused():
    input, index = torch.randn(3), torch.tensor([1, 1])
    with pytest.raises(RuntimeError, match=r"^scatter: torch\.func"):
        torch.func.grad(lambda x: te.scatter(x, 0, index, x).sum())(input)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_opcheck(device, reduce):
    input = torch.randn(4, 3, device=device, requires_grad=True)
    src = torch.randn(6, 4, device=device, requires_grad=True)
    index = torch.randint(-4, 4, (5, 2), device=device)
    include_self = reduce in ("sum", "max")
    torch.library.opcheck(torch.ops.torch_ext.scatter, (input, 0, index, src, reduce, include_self))
    if reduce in (None, "max"):
        values = input.detach(), src.detach(), te.scatter(input, 0, index, src, reduce).detach()
        arguments = input, 0, index, src.shape, *values, reduce, True, [reduce is None, True]
        torch.library.opcheck(torch.ops.torch_ext._scatter_backward, arguments)


class Pool(torch.nn.Module):
    def forward(self, input, index, src):
        rows = te.scatter(input, 0, index.unsqueeze(1).expand_as(src), src, "max", False)
        return te.scatter(rows, 0, index.unsqueeze(1), src)


def pool_arguments(batch, device):
    input = torch.randn(5, 8, device=device, requires_grad=True)
    src = torch.randn(batch, 8, device=device, requires_grad=True)
    return input, torch.randint(5, (batch,), device=device), src


def assert_pools(module, device):
    for batch in (3, 11):
        input, index, src = pool_arguments(batch, device)
        outputs = module(input, index, src), Pool()(input, index, src)
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), (input, src)) for x in outputs))


def test_compile_and_export_with_a_dynamic_batch(device):
    compiled = torch.compile(Pool(), fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*pool_arguments(7, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_pools(compiled, device)
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(
        Pool(), pool_arguments(7, device), dynamic_shapes=(None, batch, batch)
    )
    assert_pools(program.module(), device)


def test_compiled_autograd():
    input, index, src = pool_arguments(7, "cpu")
    loss = Pool()(input, index, src).square().sum()
    expected = torch.autograd.grad(loss, (input, src), retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close((input.grad, src.grad), expected)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript(device):
    for module in torch.jit.script(Pool()), torch.jit.trace(Pool(), pool_arguments(7, device)):
        file = io.BytesIO()
        torch.jit.save(module, file)
        assert_pools(torch.jit.load(io.BytesIO(file.getvalue())), device)


@needs_gpu
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("reduce", [None, "mean", "max"])
def test_cuda_graph_capture_on_a_side_stream(reduce, ordered):
    """Capture fails on a sync, and misses a kernel that went to another stream."""
    case = make_case(*LARGE_PATHS["shared rows"], reduce, torch.float32, "cuda")
    graph = torch.cuda.CUDAGraph()
    with deterministic(ordered), torch.cuda.graph(graph):
        results = run(te.scatter, *case, reduce)
    for _ in range(2):
        case[0].add_(1)
        case[3].copy_(case[3].flip(1))
        graph.replay()
        torch.testing.assert_close(results, run(reference.scatter, *case, reduce))


@needs_gpu
def test_an_index_out_of_range_on_cuda():
    code = (
        "import torch, torch_ext as te; x = torch.ones(3, device='cuda');"
        "te.scatter(x, 0, x.long() * 3, x).cpu()"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode != 0
    assert "scatter: an index is out of range" in result.stdout + result.stderr


@needs_gpu
@pytest.mark.parametrize("reduce", [None, "mean", "max"])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.huge(gib=48)
def test_more_than_two_to_the_31_elements(dim, reduce):
    shape = 2**19 + 3, 4096
    input = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    src = torch.randint(1, 100, shape, dtype=torch.bfloat16, device="cuda")
    index = torch.arange(shape[dim], device="cuda").flip(0).unsqueeze(1 - dim).expand(shape)
    output, grad_input, grad_src = run(te.scatter, input, dim, index, src, src, reduce, False)
    del input
    assert torch.equal(output, src.flip(dim))
    assert torch.equal(grad_src, output)
    assert not grad_input.any()
    del output, grad_input, grad_src, src
    torch.cuda.empty_cache()
