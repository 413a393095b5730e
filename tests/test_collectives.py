"""Values and gradients. Every rank draws all ranks' inputs from the same seed."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torch_ext as te
from tests.backends import on_every_backend
from tests.conftest import needs_gpu
from tests.ranks import run_ranks
from tests.reference import collectives as reference

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
CALLS = [("all_gather",), *itertools.product(["reduce_scatter", "all_reduce"], reference.OPS)]
NAN, INF = float("nan"), float("inf")


def ours(call, input):
    return getattr(te.distributed, call[0])(input, *call[1:])


def expected(call, inputs):
    return getattr(reference, call[0])(inputs, *call[1:])


def draw(shape, dtype):
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=torch.float64).to(dtype)
    return torch.randint(-100 if dtype.is_signed else 0, 128 if dtype.is_signed else 256, shape).to(
        dtype
    )


def assert_rounded_once(actual, exact):
    """16-bit results get half a unit in the last place, which a narrow accumulator would miss."""
    rtol, atol = {
        torch.float64: (1e-13, 1e-13),
        torch.float32: (1e-6, 1e-6),
        torch.bfloat16: (2**-8 * 1.001, 1e-6),
        torch.float16: (2**-11 * 1.001, 1e-6),
    }.get(actual.dtype, (0, 0))
    if not actual.is_floating_point():
        exact = exact.to(actual.dtype)
    assert_close(actual.cpu().to(exact.dtype), exact, rtol=rtol, atol=atol, equal_nan=True)


def check_value(call, inputs, where, layout=lambda tensor: tensor):
    rank = dist.get_rank()
    input = layout(inputs[rank].to(where, copy=True))
    output = ours(call, input)
    wide = torch.float64 if input.is_floating_point() else torch.int64
    assert (output.dtype, output.device) == (input.dtype, input.device)
    assert_rounded_once(output, expected(call, [layout(x).to(wide) for x in inputs])[rank])
    output.view(-1).fill_(1)
    assert_close(input.cpu(), layout(inputs[rank]), rtol=0, atol=0, equal_nan=True)


def check_gradient(call, inputs, where, make_grad=torch.randn_like):
    rank = dist.get_rank()
    exact = [x.double().requires_grad_() for x in map(torch.clone, inputs)]
    outputs = expected(call, exact)
    grads = [make_grad(output, dtype=inputs[0].dtype) for output in outputs]
    torch.autograd.backward(outputs, [grad.double() for grad in grads])
    input = inputs[rank].to(where, copy=True).requires_grad_()
    output = ours(call, input)
    for create_graph in [False, True]:
        (gradient,) = torch.autograd.grad(output, input, grads[rank].to(where), True, create_graph)
        assert_close(gradient.cpu(), exact[rank].grad.to(input.dtype), equal_nan=True)


def check_dtypes(size, where):
    # CUDA's reductions in PyTorch lack the wider unsigned types.
    dtypes = FLOATS + SIGNED + (UNSIGNED if where == "cpu" else [torch.uint8])
    for dtype, call in itertools.product(dtypes, CALLS):
        check_value(call, [draw((size, 1043), dtype) for _ in range(size)], where)
    flags = [torch.rand(size * 20) < 0.5 for _ in range(size)]
    own, stack = flags[dist.get_rank()].to(where), torch.stack(flags).to(where)
    for op, result in [("sum", stack.any(0)), ("max", stack.any(0)), ("min", stack.all(0))]:
        assert torch.equal(te.distributed.all_reduce(own, op), result)
    complex_numbers = [torch.randn(3, dtype=torch.complex64).to(where) for _ in range(size)]
    gathered = te.distributed.all_gather(complex_numbers[dist.get_rank()].conj())
    assert torch.equal(gathered, torch.cat(complex_numbers).conj())


def check_sizes(size, where):
    for call in CALLS:
        for shape in [(0,), (size, 0), (0, 3), *([()] if call[0] != "reduce_scatter" else [])]:
            inputs = [torch.randn(shape) for _ in range(size)]
            check_value(call, inputs, where)
            check_gradient(call, inputs, where)
    # Several rounds on shm, and an all-reduce that does not divide by the ranks.
    for op, rows in itertools.product(["mean", "max"], [size, size + 1]):
        inputs = [torch.randn(rows, 70_001) for _ in range(size)]
        check_value(("all_reduce", op), inputs, where)
        check_value(("reduce_scatter", op), [x[:size] for x in inputs], where)
    check_value(("all_gather",), inputs, where)


def check_layouts(size, where):
    layouts = [
        lambda x: x.transpose(0, 1),
        lambda x: x[:, 0, 1],
        lambda x: x[..., 1::2],
        lambda x: x[:1].expand(2 * size, -1, -1),
        lambda x: x.flatten()[1 : size + 1],
    ]

    # Shrinking would send the ranks different ways.
    @settings(max_examples=30, phases=[Phase.generate])
    @given(
        st.sampled_from(CALLS),
        st.sampled_from(layouts),
        st.sampled_from([*FLOATS, torch.int32]),
        st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(2, 70)),
    )
    def check(call, layout, dtype, extents):
        shape = (extents[0] * size, extents[1] * size, extents[2])
        check_value(call, [draw(shape, dtype) for _ in range(size)], where, layout)

    check()


def check_special_values(size, where):
    for dtype, call in itertools.product([torch.float32, torch.float16], CALLS):
        inputs = [torch.ones(size, 64, dtype=dtype) for _ in range(size)]
        for rank, input in enumerate(inputs):
            input[:, rank::16] = torch.tensor([NAN, INF, -INF, 0])
        check_value(call, inputs, where)
    if where == "cpu":
        assert te.distributed.all_reduce(torch.tensor(2**63 - 1), "mean") == 2**63 - 1
    # Sums that overflow the dtype, and means that do not.
    for value, dtype in [(60000, torch.float16), (-127, torch.int8), (2**31 - 1, torch.int32)]:
        check_value(("all_reduce", "mean"), [torch.full((9,), value, dtype=dtype)] * size, where)


def check_gradients(size, where):
    for call in CALLS:
        shape = (size, 1100) if call[0] == "reduce_scatter" else (7, 1)
        check_gradient(call, [draw(shape, torch.float64) for _ in range(size)], where)
        for dtype in [torch.float32, torch.bfloat16, torch.float16]:
            # Many ties and zeros, and gradients that every dtype holds exactly.
            ties = [torch.randint(0, 3, (size, 41)).to(dtype) for _ in range(size)]
            check_gradient(call, ties, where, torch.ones_like)
        if call[-1] in ("max", "min"):
            holes = [x.float().masked_fill(x == 1, NAN) for x in ties]
            check_gradient(call, holes, where, functools.partial(torch.full_like, fill_value=INF))


def check_derivatives(size, where):
    """Finite differences of the summed loss, and of a summed function of its gradient."""

    def total(value):
        value = value.detach().sum()
        dist.all_reduce(value)
        return value

    def losses(call, x):
        x = x.detach().requires_grad_()
        output = ours(call, x)
        # The gradient of a sum has stride 0.
        loss = output.sin().sum() + ours(call, x).sum()
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        penalty = gradient.square().sum()
        (second,) = torch.autograd.grad(penalty, x, retain_graph=True)
        assert_close(torch.autograd.grad(loss, x)[0], gradient)
        return torch.stack([total(loss), total(penalty)]), gradient, second

    for call in CALLS:
        x, step = torch.randn(size, 2, size, 2, dtype=torch.float64).to(where)[dist.get_rank()]
        _, *gradients = losses(call, x)
        slopes = (losses(call, x + 1e-6 * step)[0] - losses(call, x - 1e-6 * step)[0]) / 2e-6
        assert_close(
            torch.stack([total(g * step) for g in gradients]), slopes, rtol=1e-5, atol=1e-6
        )


def check_bitwise_agreement(size, where):
    for count in [1000, 300_007]:
        inputs = torch.randn(size, count) * 10 ** (6 * torch.rand(size, count))
        output = te.distributed.all_reduce(inputs[dist.get_rank()].to(where))
        assert torch.equal(te.distributed.all_gather(output), output.repeat(size))
        if dist.get_backend() == "shm" and where == "cpu":
            assert torch.equal(output, reference.reduce(list(inputs), "sum"))


def suite(rank, size, where):
    check_dtypes(size, where)
    check_sizes(size, where)
    check_layouts(size, where)
    check_special_values(size, where)
    check_gradients(size, where)
    check_derivatives(size, where)
    check_bitwise_agreement(size, where)


@on_every_backend
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_values_and_gradients(backend, where, size):
    run_ranks(size, suite, where, backend=backend, timeout=240)


def kernel_suite(rank, size):
    check_dtypes(size, "cpu")
    check_special_values(size, "cpu")
    check_gradients(size, "cpu")


@pytest.mark.kernels
def test_kernels():
    run_ranks(3, kernel_suite, backend="shm")


def known_values(rank, size, where):
    steps = torch.arange(12.0, device=where)
    shard = te.distributed.ReduceScatter(group=[0, 1, 2])(0.1 * steps)
    assert_close(shard, 0.3 * steps[4 * rank : 4 * rank + 4], rtol=0, atol=1e-6)
    assert_close(te.distributed.AllGather([0, 1, 2])(shard), 0.3 * steps, rtol=0, atol=1e-6)
    for alias, op in zip(["add", "avg", "mul", "amax", "amin"], reference.OPS, strict=True):
        module = te.distributed.AllReduce(alias)
        assert torch.equal(module(steps + rank), te.distributed.all_reduce(steps + rank, op))
    with torch.autocast(where), torch.inference_mode():
        assert te.distributed.all_reduce(steps.half(), "prod").dtype == torch.float16

    with pytest.raises(ValueError, match=r"reduce_scatter: .* group's 3 ranks, .* \[4, 3\]"):
        te.distributed.reduce_scatter(steps.view(4, 3))
    with pytest.raises(ValueError, match=r"reduce_scatter: .* got shape \[\]"):
        te.distributed.reduce_scatter(steps[0])
    with pytest.raises(ValueError, match=r'all_reduce: expected op .* got "median"'):
        te.distributed.all_reduce(steps, "median")
    with pytest.raises(TypeError, match=r"all_reduce: expected input .* got ComplexFloat"):
        te.distributed.all_reduce(steps.cfloat())
    for name in ("all_reduce", "all_gather", "reduce_scatter"):
        with pytest.raises(RuntimeError, match=rf"^{name}: torch\.func"):
            torch.func.vjp(getattr(te.distributed, name), steps)


@on_every_backend
def test_known_values_and_bad_arguments(backend, where):
    run_ranks(3, known_values, where, backend=backend)


def never_syncs(rank, size):
    x = torch.randn(4, 100_000, device="cuda", requires_grad=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        for mode in ["default", "error"]:
            torch.cuda.set_sync_debug_mode(mode)
            for call in CALLS:
                ours(call, x).sum().backward()
    torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_nccl_never_waits_on_the_host():
    run_ranks(2, never_syncs, backend="nccl")


def test_errors_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        te.distributed.AllReduce()(torch.ones(2))
    with pytest.raises(ValueError, match=r'expected op .* got "median"'):
        te.distributed.ReduceScatter("median")
