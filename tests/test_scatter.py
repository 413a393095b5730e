"""The values and gradients of te.scatter."""

import contextlib
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_ext as te
from tests.conftest import needs_gpu
from tests.layouts import FLOATING, INTEGRAL, draw_strided
from tests.reference import scatter as reference
from tests.reference.scatter import REDUCTIONS

INDEX_DTYPES = [torch.int64, torch.int32, torch.uint32]
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


@contextlib.contextmanager
def deterministic(enabled=True):
    torch.use_deterministic_algorithms(enabled)  # which also fills new tensors with NaN
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def run(function, input, dim, index, src, grad, *options, wanted=(True, True)):
    """The output, and the gradients that are wanted."""
    input, src = (x.detach().requires_grad_(on) for x, on in zip((input, src), wanted, strict=True))
    output = function(input, dim, index, src, *options)
    leaves = [x for x in (input, src) if x.requires_grad]
    return [output.detach(), *(torch.autograd.grad(output, leaves, grad) if leaves else ())]


def check(input, dim, index, src, grad, *options, ordered, wanted=(True, True)):
    """Compares with the reference, on the CPU in float64 or int64."""
    floating = input.is_floating_point()
    wanted = wanted if floating else (False, False)
    with deterministic(ordered):
        results = run(te.scatter, input, dim, index, src, grad, *options, wanted=wanted)
    wide = (x.to("cpu", torch.float64 if floating else torch.int64) for x in (input, src, grad))
    expected = run(reference.scatter, next(wide), dim, index.cpu(), *wide, *options, wanted=wanted)
    rtol = TOLERANCES.get(input.dtype, 0)
    for result, value in zip(results, expected, strict=True):
        torch.testing.assert_close(result.cpu(), value.to(input.dtype), rtol=rtol, atol=rtol * 1e-4)


def exact_values(shape, dtype, device):
    """Few distinct values, so that there are ties, whose sums are exact in any order."""
    return torch.randint(-8, 9, shape, device=device).div(4).to(dtype)


def exact_factors(shape, dtype, device, rate=1.0):
    """Signs, and at that rate powers of two and zeros."""
    choices = torch.tensor([0.0, 0.5, 0.5, 0.5, 2.0, 2.0, 2.0, 1.0], device=device)
    rare = choices[torch.randint(len(choices), shape, device=device)]
    signs = torch.randint(2, shape, device=device) * 2 - 1
    return (rare.where(torch.rand(shape, device=device) < rate, 1) * signs).to(dtype)


def small_integers(shape, dtype, device):
    return torch.randint(-3, 4, shape, device=device).to(dtype)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("input", "dim", "index", "index_dtype", "src", "output", "grad_input", "grad_src"),
    [
        (
            [[0.0] * 3] * 3,
            0,
            [[1, 0, 2], [0, 2, 1]],
            torch.int32,
            [[-1, -1.1, -1.2], [2, 2.1, 2.2]],
            [[2, -1.1, 0], [-1, 0, 2.2], [0, 2.1, -1.2]],
            [[0, 0, 1], [0, 1, 0], [1, 0, 0]],
            [[1] * 3] * 2,
        ),
        (
            [[0.0] * 3] * 3,
            1,
            [[1, 0, 2], [0, 2, 1]],
            torch.int32,
            [[-1, -1.1, -1.2], [2, 2.1, 2.2]],
            [[-1.1, -1, -1.2], [2, 2.2, 2.1], [0, 0, 0]],
            [[0, 0, 0], [0, 0, 0], [1, 1, 1]],
            [[1] * 3] * 2,
        ),
        (
            [[1, 2, 3, 4, 5]],
            1,
            [[1, 3]],
            torch.int32,
            [[-1.1, 2.1]],
            [[1, -1.1, 3, 2.1, 5]],
            [[1, 0, 1, 0, 1]],
            [[1, 1]],
        ),
        (
            [[0.0] * 5] * 3,
            0,
            [[0, 1, 2, 0]],
            torch.uint32,
            [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]],
            [[1, 0, 0, 4, 0], [0, 2, 0, 0, 0], [0, 0, 3, 0, 0]],
            [[0, 1, 1, 0, 1], [1, 0, 1, 1, 1], [1, 1, 0, 1, 1]],
            [[1, 1, 1, 1, 0], [0] * 5],
        ),
        ([1, 2], 0, [0, 0], torch.int64, [3, 4], [4, 2], [0, 1], [0, 1]),
    ],
)
def test_known_values(device, input, dim, index, index_dtype, src, output, grad_input, grad_src):
    input, src, *expected = (
        torch.tensor(x, dtype=torch.float32, device=device)
        for x in (input, src, output, grad_input, grad_src)
    )
    index = torch.tensor(index, dtype=index_dtype, device=device)
    results = run(te.scatter, input, dim, index, src, input.new_ones(()).expand_as(input))
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.kernels
@pytest.mark.parametrize("reduce", REDUCTIONS)
@given(data=st.data())
def test_any_shape_strides_and_dtype(device, reduce, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    dtype = data.draw(
        st.sampled_from(FLOATING) | st.sampled_from(INTEGRAL[: -1 if reduce == "mean" else None])
    )
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 5, 8, 9]), min_size=1, max_size=4))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    margins = st.just([0] * len(shape)) | st.tuples(*[st.integers(0, 2)] * len(shape))
    src_shape, input_shape = (
        [size + extra for size, extra in zip(shape, data.draw(margins), strict=True)] for _ in "ab"
    )
    slots = input_shape[dim] = data.draw(st.integers(1, 7))

    def indices(shape, dtype, device):
        return torch.randint(-slots * dtype.is_signed, slots, shape, device=device).to(dtype)

    index = draw_strided(data, shape, data.draw(st.sampled_from(INDEX_DTYPES)), device, indices)
    if data.draw(st.booleans()):
        leading = dim % len(shape) + 1
        index = index[(slice(None),) * leading + (slice(1),) * (len(shape) - leading)].expand(shape)
    fill = exact_factors if reduce == "prod" else exact_values
    input, src, grad = (
        draw_strided(data, sizes, dtype, device, fill if dtype in FLOATING else small_integers)
        for sizes in (input_shape, src_shape, input_shape)
    )
    before = input.clone(), index.clone(), src.clone()
    wanted = data.draw(st.sampled_from([(True, True), (True, False), (False, True)]))
    include_self, ordered = data.draw(st.tuples(st.booleans(), st.booleans()))
    check(input, dim, index, src, grad, reduce, include_self, ordered=ordered, wanted=wanted)
    torch.testing.assert_close((input, index, src), before, rtol=0, atol=0)


def make_case(sizes, kind, reduce, dtype, device):
    """Tensors of [outer, slots or positions, inner], to be scattered along dim 1."""
    outer, slots, positions, inner = sizes
    shape = outer, positions, inner
    index = torch.randint(slots, (outer, positions, 1) if "rows" in kind else shape, device=device)
    if "skewed" in kind:
        index = index.where(torch.rand(index.shape, device=device) < 0.2, slots // 2)
    if "sorted" in kind:
        index = index.sort(1).values
    if "negative" in kind:
        index = index.where(torch.rand(index.shape, device=device) < 0.9, index - slots)
    input, grad = (exact_values((outer, slots, inner), dtype, device) for _ in "ab")
    src = exact_values(shape, dtype, device)
    if reduce == "prod":
        src = exact_factors(shape, dtype, device, rate=4 / positions)
    if "transposed" in kind:
        input, src, grad = (x.mT.contiguous().mT for x in (input, src, grad))
    return input, 1, index.expand(shape), src, grad


# Sizes are (outer, slots, positions, inner). Each case is just large enough for one way of
# dividing the work.
PATHS = {
    "short lines": ((700, 3, 2, 1), "elements"),
    "long lines": ((3, 300, 1100, 1), "skewed negative elements"),
    "one line": ((1, 13001, 5003, 1), "elements"),
    "one skewed line": ((1, 50, 5003, 1), "skewed elements"),
    "a sorted line": ((1, 9, 700, 1), "sorted elements"),
    "sparse lines": ((3, 400, 41, 1), "negative elements"),
    "columns": ((2, 5, 7, 603), "negative elements"),
    "crowded columns": ((1, 2, 90, 3), "skewed elements"),
    "sparse columns": ((2, 90, 9, 11), "skewed elements"),
    "transposed columns": ((1, 140, 30, 19), "transposed elements"),
    "sparse rows": ((2, 50, 11, 35), "skewed negative rows"),
    "skewed columns": ((1, 9, 2100, 3), "skewed elements"),
    "rows": ((2, 300, 260, 20), "rows"),
    "wide rows": ((1, 5, 9, 2060), "rows"),
    "skewed rows": ((1, 6, 1300, 9), "skewed rows"),
    "skewed rows of whole groups": ((1, 6, 1300, 8), "skewed rows"),
}
LARGE_PATHS = {
    "splits of a line": ((1, 100, 70_003, 1), "skewed elements"),
    "a line beyond the cache": ((1, 530_000, 40_003, 1), "skewed negative elements"),
    "tiles of few slots": ((4, 23, 5000, 1), "elements"),
    "tiles of lines": ((151, 200, 250, 1), "elements"),
    "tiles of columns": ((1, 4100, 300, 65), "elements"),
    "splits of a line of many slots": ((1, 9000, 150_003, 1), "skewed negative elements"),
    "splits of columns": ((2, 10, 3000, 11), "elements"),
    "tiles of sparse columns": ((1, 400, 30, 203), "elements"),
    "tiles of transposed columns": ((1, 300, 500, 161), "transposed elements"),
    "splits of rows": ((1, 20, 3000, 33), "negative rows"),
    "narrow rows": ((2, 900, 4000, 5), "negative rows"),
    "mostly unnamed rows": ((2, 1000, 300, 70), "rows"),
    "transposed rows": ((1, 900, 3000, 16), "transposed rows"),
    "rows wider than a copy's chunk": ((1, 5, 2, 33_000), "rows"),
    "many wide rows": ((1, 8, 20, 2060), "rows"),
    "many skewed rows": ((2, 900, 3000, 16), "skewed rows"),
}


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(
    "path", [*(pytest.param(path, marks=pytest.mark.kernels) for path in PATHS), *LARGE_PATHS]
)
def test_every_division_of_the_work(device, path, reduce):
    for dtype, include_self, ordered in [
        (torch.float32, True, False),
        (torch.float16, False, False),
        (torch.float64 if path in PATHS else torch.bfloat16, True, True),
        (torch.int32 if path in PATHS else torch.int16, False, False),
    ]:
        case = make_case(*(PATHS | LARGE_PATHS)[path], reduce, dtype, device)
        check(*case, reduce, include_self, ordered=ordered)


@pytest.mark.parametrize("reduce", [None, "sum", "max"])
@pytest.mark.parametrize("wanted", [(True, False), (False, True)])
@pytest.mark.parametrize(
    "path", ["sparse lines", "tiles of sparse columns", "tiles of columns", "mostly unnamed rows"]
)
def test_one_gradient_alone(device, path, wanted, reduce):
    case = make_case(*(PATHS | LARGE_PATHS)[path], reduce, torch.float32, device)
    check(*case, reduce, False, ordered=False, wanted=wanted)


@pytest.mark.parametrize("reduce", [None, "mean", "max"])
@pytest.mark.parametrize("shape", [(7, 50, 203), (40, 30, 5, 21), (2, 70, 50, 41), (2,) * 9])
def test_large_tensors_whose_dimensions_do_not_merge(device, shape, reduce):
    wider = (*shape[:-1], shape[-1] + 3)
    input, src, grad = (exact_values(wider, torch.float32, device)[..., 3:] for _ in "abc")
    index = torch.randint(shape[0], wider, device=device)[..., 3:]
    check(input, 0, index, src, grad, reduce, False, ordered=False)


@needs_gpu
@pytest.mark.parametrize("reduce", [None, "mean", "max"])
@pytest.mark.parametrize("sizes", [(1, 4_300_000, 8_700_001, 1), (1, 9000, 500, 301)])
def test_more_slots_than_the_cuda_cache_holds(sizes, reduce):
    case = make_case(sizes, "elements", reduce, torch.float32, "cuda")
    torch.testing.assert_close(
        run(te.scatter, *case, reduce), run(reference.scatter, *case, reduce)
    )


@pytest.mark.parametrize("case", [*LARGE_PATHS.values(), ((1, 9000, 9000, 33), "elements")])
@pytest.mark.parametrize("reduce", [None, "mean", "prod"])
def test_results_are_reproducible_on_any_number_of_threads(device, case, reduce):
    input, dim, index, src, grad = make_case(*case, "sum", torch.float32, device)
    src = 1 + torch.randn_like(src) / 1000
    results = []
    threads = torch.get_num_threads()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            with deterministic():
                results.append(run(te.scatter, input, dim, index, src, grad, reduce))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, results[0] * 2, results[1] + results[2]))


@pytest.mark.kernels
@pytest.mark.parametrize("width", [1, 12])
@pytest.mark.parametrize("slots", [4, 5000])
@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
def test_nan_wins_and_an_infinite_gradient_stays_with_the_winner(
    device, reduce, sign, slots, width
):
    def rows(values, length=0):
        padded = torch.tensor(values + [0] * (length - len(values)), device=device)
        return padded[:, None].expand(-1, width)

    nan, inf = math.nan, math.inf
    input = rows([-nan, 5.0 * sign, 0, -inf * sign], slots)
    src = rows([inf, 1, -nan, inf, 3, 2, -inf]) * sign
    index = rows([0, 1, 1, 1, 2, 2, 3])
    results = run(te.scatter, input, 0, index, src, rows([1, 2, inf, 6], slots), reduce)
    expected = [
        rows([nan, nan, 3, -inf], slots) * sign,
        rows([1.0, 0, 0, 3], slots),
        rows([0, 0, 2, 0, inf, 0, 3]),
    ]
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.kernels
@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_accumulated_in_float32(device, dtype, width):
    index = torch.zeros(6144, 1, dtype=torch.long, device=device).expand(-1, width)
    input = torch.zeros(1, width, dtype=dtype, device=device)
    src = torch.ones_like(index, dtype=dtype)
    assert te.scatter(input, 0, index, src, "sum").eq(6144).all()
    assert te.scatter(input, 0, index, src * 64, "mean", include_self=False).eq(64).all()


@pytest.mark.kernels
def test_integers_keep_all_their_bits(device):
    index = torch.tensor([0, 0, 1], device=device)
    input, src = index.new_tensor([2**62 + 1, -8]), index.new_tensor([1, 1, 1])
    assert te.scatter(input, 0, index, src, "sum").tolist() == [2**62 + 3, -7]
    assert te.scatter(input, 0, index, src, "mean").tolist() == [(2**62 + 3) // 3, -4]
    assert te.scatter(input, 0, index, src, "max").tolist() == [2**62 + 1, 1]
    narrow = torch.tensor([100, 100, -100], dtype=torch.int8, device=device)
    assert te.scatter(narrow[1:], 0, index, narrow, "sum").tolist() == [44, 56]
    assert te.scatter(narrow[1:], 0, index, narrow, "mean").tolist() == [100, -100]
    flags = torch.ones(256, dtype=torch.bool, device=device)
    output = te.scatter(~flags[:2], 0, index[:1].expand(256), flags, "sum")
    assert output.view(torch.uint8).tolist() == [1, 0]


@pytest.mark.kernels
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_empty_and_scalar_tensors(device, reduce):
    for input_shape, index_shape in [((0, 3), (0, 3)), ((2, 3), (0, 3)), ((2, 3), (0,))]:
        input, grad = torch.randn(2, *input_shape, device=device)
        index = torch.empty(index_shape, dtype=torch.long, device=device)
        src = torch.randn(4, 3, device=device)
        results = run(te.scatter, input, 0, index, src, grad, reduce, False)
        torch.testing.assert_close(results, [input, grad, src * 0], rtol=0, atol=0)

    input, src, grad = torch.randn(3, 1, device=device)
    index = torch.zeros(1, dtype=torch.long, device=device)
    expected = run(reference.scatter, input, 0, index, src, grad, reduce)
    results = run(te.scatter, input[0], -1, index[0], src[0], grad[0], reduce)
    torch.testing.assert_close(results, [x[0] for x in expected])


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("include_self", [True, False])
def test_gradients_match_finite_differences(device, reduce, include_self):
    index = torch.tensor([[0, 1], [0, -3], [2, 1], [0, 3], [2, 0]], device=device)
    input = torch.randn(4, 3, dtype=torch.float64, device=device)
    src = torch.randn(6, 3, dtype=torch.float64, device=device)
    if reduce == "prod":  # slots with one, two and three zeros
        src[[0, 1, 3, 0, 1, 2], [0, 0, 0, 1, 1, 0]] = 0
        input[3, 1] = 0

    def function(input, src):
        return te.scatter(input, 0, index, src, reduce, include_self)

    arguments = input.requires_grad_(), src.requires_grad_()
    with deterministic():
        assert torch.autograd.gradcheck(function, arguments)
        assert torch.autograd.gradgradcheck(function, arguments)
        assert torch.autograd.gradgradcheck(lambda src: function(input.detach(), src), [src])
        assert torch.autograd.gradgradcheck(lambda input: function(input, src.detach()), [input])

    output = function(*arguments)
    grad = torch.randn_like(output)
    plain = torch.autograd.grad(output, arguments, grad, retain_graph=True)
    recorded = torch.autograd.grad(output, arguments, grad, create_graph=True)
    torch.testing.assert_close(recorded, plain)


def test_ties_share_evenly_among_the_values_that_took_part(device):
    input, src = torch.ones(1, device=device), torch.tensor([1.0, 0, 1, 1], device=device)
    index = torch.zeros(3, dtype=torch.long, device=device)
    _, *grads = run(te.scatter, input, 0, index, src, input * 6, "max", True)
    assert [grad.tolist() for grad in grads] == [[2], [2, 0, 2, 0]]
    _, *grads = run(te.scatter, input, 0, index, src, input * 6, "max", False)
    assert [grad.tolist() for grad in grads] == [[0], [3, 0, 3, 0]]
