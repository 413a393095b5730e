import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ext as te
from tests.conftest import needs_gpu, needs_torchscript
from tests.layouts import FLOATING, INTEGRAL, draw_strided, random_values
from tests.reference import minmax as reference

NAMES = ["minimum", "maximum"]
TIES = ["first", "split"]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def small_integers(shape, dtype, device):
    """They tie often, and their sums are exact, so that a single lost term shows."""
    return torch.randint(-4, 5, shape, device=device).to(dtype)


def assert_matches_reference(name, x, y, grad, ties="first", trained=(True, True)):
    x, y = (t.detach().requires_grad_(flag) for t, flag in zip((x, y), trained, strict=True))
    result = getattr(te, name)(x, y, ties)
    assert_equal(result, getattr(torch, name)(x, y))
    exact = reference.gradients(name, x.double(), y.double(), grad.double(), ties)
    expected = [value.to(x.dtype) for value in itertools.compress(exact, trained)]
    assert_equal(
        torch.autograd.grad(result, list(itertools.compress((x, y), trained)), grad), expected
    )


def test_a_tie_goes_to_x_or_is_split(device):
    x, y, grad = torch.tensor([[1.0, 2, 3], [2, 2, 2], [10, 20, 30]], device=device)
    for function, ties, expected in [
        (te.minimum_grad, "first", [[10, 20, 0], [0, 0, 30]]),
        (te.maximum_grad, "first", [[0, 20, 30], [10, 0, 0]]),
        (te.minimum_grad, "split", [[10, 10, 0], [0, 10, 30]]),
        (te.maximum_grad, "split", [[0, 10, 30], [10, 10, 0]]),
    ]:
        assert torch.stack(function(x, y, grad, ties)).tolist() == expected


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_nan_infinity_and_denormals(device, dtype):
    info = torch.finfo(dtype)
    denormal = 3 * info.tiny * info.eps
    values = [math.nan, math.inf, -math.inf, 0.0, -0.0, info.max, denormal, -1.2345678]
    values = torch.tensor(values, dtype=torch.float64).to(device, dtype)
    x, y, grad = torch.cartesian_prod(values, values, values)[1:].T.contiguous()
    for name, ties in itertools.product(NAMES, TIES):
        assert_matches_reference(name, x, y, grad, ties)


@st.composite
def broadcast_shapes(draw):
    sizes = st.sampled_from([1, 2, 3, 8, 17, 40, 0])
    shape = draw(st.lists(sizes, max_size=4).filter(lambda shape: math.prod(shape) < 30_000))

    def part():
        if draw(st.booleans()):
            return shape
        return [size if draw(st.booleans()) else 1 for size in shape][draw(st.integers(0, 2)) :]

    return part(), part()


@pytest.mark.kernels
@settings(max_examples=200)
@given(shapes=broadcast_shapes(), dtype=st.sampled_from(FLOATING), data=st.data())
def test_any_floating_shape_and_stride(device, shapes, dtype, data):
    x, y, grad = (
        draw_strided(data, shape, dtype, device, small_integers)
        for shape in (*shapes, torch.broadcast_shapes(*shapes))
    )
    trained = data.draw(st.sampled_from([(True, True), (True, False), (False, True)]))
    name, ties = data.draw(st.sampled_from(NAMES)), data.draw(st.sampled_from(TIES))
    assert_matches_reference(name, x, y, grad, ties, trained)


@pytest.mark.kernels
@given(shapes=broadcast_shapes(), name=st.sampled_from(NAMES), data=st.data())
@pytest.mark.parametrize("dtype", INTEGRAL, ids=str)
def test_any_integer_shape_and_stride(device, dtype, shapes, name, data):
    x, y = (draw_strided(data, shape, dtype, device) for shape in shapes)
    result = getattr(te, name)(x, y)
    assert_equal(result, getattr(torch, name)(x, y))
    grad = random_values(result.shape, torch.int32, device)
    expected = [value.int() for value in reference.gradients(name, x, y, grad, "first")]
    assert_equal(getattr(te, f"{name}_grad")(x, y, grad), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((100_003,), (100_003,)),
        ((150_001,), ()),
        ((40_001, 3), (3,)),
        ((1500, 58), (58,)),
        ((27, 4100), (4100,)),
        ((61, 8999), (8999,)),
        ((30, 4100), (30, 1)),
        ((30, 2049), (30, 1)),
        ((9000, 3), (9000, 1)),
        ((50, 13), (50, 1)),
        ((50, 64), (50, 1)),
        ((33, 58, 7, 7), (58, 1, 1)),
        ((14, 3, 50, 50), (3, 1, 1)),
        ((3, 500, 70), (3, 1, 70)),
        ((300, 1), (1, 301)),
        ((700, 11, 4, 2), (700, 1, 4, 1)),
        ((20_011, 1), (5,)),
        ((3, 1, 20_011), (2, 1)),
        ((20, 1, 300), (21, 300)),
        ((50, 1, 7, 1), (40, 1, 9)),
    ],
    ids=str,
)
def test_sums_that_span_many_tiles_and_blocks(device, dtype, x_shape, y_shape):
    shape = torch.broadcast_shapes(x_shape, y_shape)
    x, y, grad = (small_integers(size, dtype, device) for size in (x_shape, y_shape, shape))
    assert_matches_reference("minimum", x, y, grad)
    assert_matches_reference("maximum", y, x, grad[:1].expand(shape), "split")


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_transposed_inputs(device, dtype):
    for shape in [(150, 150), (2, 5001), (3, 5001), (4, 37), (5, 99), (8, 37), (9, 11), (3, 2)]:
        x, y, grad = small_integers((3, *shape), dtype, device)
        turned = y.T.contiguous().T
        assert_matches_reference("minimum", x, turned, grad)
        assert_matches_reference("minimum", turned, x[0], grad)
        assert_matches_reference("maximum", turned, x, grad)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
def test_lines_of_every_length_class(device, dtype):
    for length in (2, 3, 5, 9, 17, 33, 65, 129, 803):
        x = small_integers((3, 7, 3 * length), dtype, device)
        for y in (
            x[..., 1 : length + 1],
            x[..., ::3],
            x[..., :1],
            x[..., :length].mT.contiguous().mT,
        ):
            assert_equal(te.minimum(x[..., -length:], y), torch.minimum(x[..., -length:], y))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [3, 4])
def test_coordinates_of_boxes(device, dtype, width):
    first, second = (small_integers((count, width), dtype, device) for count in (70, 101))
    for start in (0, 1, width - 2):
        x, y = first[:, None, start : start + 2], second[:, start : start + 2]
        assert_matches_reference("maximum", x, y, small_integers((70, 101, 2), dtype, device))
    grad = small_integers(second.shape, dtype, device)
    assert_matches_reference("minimum", second[:, 0], second[:, 1], grad[:, 2])
    assert_matches_reference("minimum", second, second[:, 1:2].contiguous(), grad)


@pytest.mark.parametrize("y_shape", [(4099, 1025), (4099, 1)], ids=str)
def test_outputs_that_are_written_around_the_cache(y_shape):
    x, y = (small_integers(shape, torch.float32, "cpu") for shape in [(4099, 1025), y_shape])
    assert_matches_reference("minimum", x, y, x + 1)


@pytest.mark.kernels
def test_more_dimensions_than_the_kernels_take(device):
    x, grad = small_integers([2] * 12, torch.float32, device)
    assert_matches_reference("minimum", x, small_integers([2, 1] * 5, x.dtype, device), grad)
    assert_matches_reference("maximum", x, x.permute(*range(10, -1, -1)), grad)
    x, y = (small_integers(sizes * 5, x.dtype, device) for sizes in ([1, 2], [2, 1]))
    assert_matches_reference("minimum", x, y, grad[0])


@pytest.mark.parametrize("y_shape", [(), (4,)], ids=str)
def test_long_sums_stay_accurate(device, y_shape):
    x = torch.ones((), device=device).expand(5_000_000, 4)
    _, dy = te.minimum_grad(x, torch.zeros(y_shape, device=device), (x[0, 0] / 10).expand_as(x))
    torch.testing.assert_close(dy, torch.full_like(dy, 2e6 / dy.numel()), rtol=2e-6, atol=0)


def test_sums_do_not_depend_on_the_thread_count():
    x, grad = torch.randn(2, 3000, 100)
    threads = torch.get_num_threads()
    results = []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append([te.minimum_grad(first, x[0], grad) for first in (x, x[:, :1])])
    torch.set_num_threads(threads)
    assert_equal(*results)


@given(shapes=broadcast_shapes(), data=st.data())
def test_result_is_laid_out_as_pytorchs(shapes, data):
    x, y = (draw_strided(data, shape, torch.float32, "cpu") for shape in shapes)
    actual, expected = te.minimum(x, y), torch.minimum(x, y)
    if actual.numel():
        assert actual.squeeze().stride() == expected.squeeze().stride()


def test_channels_last_stays_in_result_and_gradient(device):
    x = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    result = te.maximum(torch.randn(3, 1, 1, device=device), x.requires_grad_())
    (grad,) = torch.autograd.grad(result, x, torch.randn(x.shape, device=device))
    assert result.stride() == grad.stride() == x.stride()


@pytest.mark.parametrize("y_shape", [(), (5,)], ids=str)
def test_types_are_promoted_as_by_pytorch(device, y_shape):
    for x_dtype, y_dtype in itertools.product(FLOATING + INTEGRAL, repeat=2):
        x, y = random_values((5,), x_dtype, device), random_values(y_shape, y_dtype, device)
        assert_equal(te.minimum(x, y), torch.minimum(x, y))


def test_gradients_have_their_inputs_dtypes_and_devices(device):
    x = small_integers((5,), torch.bfloat16, device).requires_grad_()
    y = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    grad = small_integers((5,), x.dtype, device)
    expected = reference.gradients("minimum", x, y.to(x), grad, "first")
    expected = expected[0], expected[1].to(y)
    assert_equal(te.minimum_grad(x, y, grad), expected)
    assert_equal(torch.autograd.grad(te.minimum(x, y), (x, y), grad), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOATING + INTEGRAL, ids=str)
def test_a_cpu_scalar_goes_with_any_device(device, dtype):
    scalar = torch.tensor(1, dtype=dtype)
    many_dims = small_integers([2] * 11, dtype, device).permute(*range(10, -1, -1))
    for tensor in small_integers((), dtype, device), many_dims, many_dims.flatten()[3:]:
        for x, y in (tensor, scalar), (scalar, tensor):
            assert_equal(te.maximum(x, y), torch.maximum(x, y))
            grad = small_integers(tensor.shape, torch.float64, device)
            exact = reference.gradients("maximum", x.to(grad), y.to(grad), grad, "first")
            for actual, expected, input in zip(
                te.maximum_grad(x, y, grad), exact, (x, y), strict=True
            ):
                assert_equal(actual, expected.to(input.device, actual.dtype))


@pytest.mark.kernels
def test_second_derivative_beside_a_cpu_scalar(device):
    x = torch.randn(5, device=device, dtype=torch.float64, requires_grad=True)
    scalar = torch.tensor(0.1, dtype=x.dtype)
    assert gradgradcheck(lambda x: te.minimum(scalar, x).square(), (x,))


class RefuseTransfers(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.copy_):
            assert all(arg.device == result.device for arg in args if torch.is_tensor(arg))
        return result


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_a_cpu_scalar_is_not_copied_to_the_device(dtype):
    x, scalar = torch.empty(5, device="meta", requires_grad=True), torch.tensor(1, dtype=dtype)
    with RefuseTransfers():
        result = te.maximum(scalar, te.minimum(x, scalar))
        (grad,) = torch.autograd.grad(result, x, result, create_graph=True)
        (second,) = torch.autograd.grad(grad.sum(), x)
    assert result.is_meta
    assert second.is_meta


@needs_gpu
def test_a_cpu_scalar_can_be_captured_in_a_graph():
    x, scalar = torch.zeros(100, device="cuda"), torch.tensor(0.5)
    te.minimum(x, scalar)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = te.minimum(x, scalar)
    x.normal_()
    graph.replay()
    assert_equal(result, x.clamp(max=0.5))


def test_large_integers_do_not_tie(device):
    x = 2**60 + torch.arange(3, device=device)
    dx, dy = te.minimum_grad(x, x[1], torch.tensor([1.0, 2, 4], device=device), "split")
    assert (dx.tolist(), dy.item()) == ([1, 1, 0], 5)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "shapes", [[(3, 2), (3, 2)], [(3, 2), (2,)], [(3, 1), (2,)], [(), (3,)]], ids=str
)
def test_first_and_second_derivatives(device, name, shapes):
    x, y, grad = (
        torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True)
        for shape in (*shapes, torch.broadcast_shapes(*shapes))
    )
    for inputs in [(x, y), (x.detach(), y)]:
        assert gradcheck(getattr(te, name), inputs)
        assert gradgradcheck(getattr(te, name), inputs)
    assert gradgradcheck(getattr(te, f"{name}_grad"), (x, y, grad))


@pytest.mark.parametrize(("ties", "expected"), [("first", [1, 2, 30]), ("split", [1, 11, 30])])
def test_second_derivative_at_a_tie_and_beside_infinity(device, ties, expected):
    rows = [[1, 2, 3], [2, 2, 2], [0, 0, 0], [1, 2, math.inf], [math.inf, 20, 30]]
    x, y, grad, ddx, ddy = torch.tensor(rows, device=device)
    grads = te.minimum_grad(x, y, grad.requires_grad_(), ties)
    assert torch.autograd.grad(grads, grad, (ddx, ddy))[0].tolist() == expected


def test_backward_twice(device):
    x = torch.tensor([1.0, 3], device=device, requires_grad=True)
    loss = te.minimum(x, torch.tensor(2.0, device=device)).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert x.grad.tolist() == [2, 0]


def test_unsupported_differentiation_is_refused():
    x = torch.randn(3)
    with pytest.raises(RuntimeError, match=r"^minimum: torch\.func"):
        torch.func.grad(lambda x: te.minimum(x, -x).sum())(x)
    with pytest.raises(RuntimeError, match=r"^maximum_grad: torch\.func"):
        torch.func.grad(lambda grad: te.maximum_grad(x, -x, grad)[0].sum())(x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp is not implemented"):
        te.minimum(x, forward_ad.make_dual(x, x))


ROW = torch.zeros(3)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (te.minimum, (ROW, ROW[:2]), r"x and y must have shapes that broadcast, got \[3\] and \[2"),
        (te.maximum, (ROW, ROW, "last"), 'ties must be "first" or "split", got "last"'),
        (te.minimum, (ROW, ROW.cfloat()), "y must be float16, .* got ComplexFloat"),
        (te.maximum, (ROW.to(torch.uint32), ROW), "x must be float16, .* got UInt32"),
        (te.minimum, (ROW, ROW.to("meta")), "y must be on x's device, cpu, got meta"),
        (
            te.minimum_grad,
            (ROW, ROW, ROW[:2]),
            r"grad must have the result's shape, \[3\], got \[2",
        ),
        (te.maximum_grad, (ROW.int(), ROW[:2].int(), ROW), "x and y must have shapes that"),
        (te.maximum_grad, (*[ROW.int()] * 3, "split"), "grad must be floating-point with ties"),
    ],
)
def test_bad_arguments_are_refused(function, arguments, message):
    with pytest.raises(RuntimeError, match=f"{function.__name__}: {message}"):
        function(*arguments)


def test_opcheck(device):
    x, y, grad = (
        torch.randn(shape, device=device, requires_grad=True) for shape in [(4, 3), (4,), (3, 4)]
    )
    x = x.detach().T.requires_grad_()
    ops = torch.ops.torch_ext
    torch.library.opcheck(ops.minimum, (x, y))
    torch.library.opcheck(ops._extremum, (x, y, True, True))
    torch.library.opcheck(ops.maximum_grad, (x.detach(), y.detach(), grad, "split"))


def clamp_and_gradient(x, y):
    return te.maximum(te.minimum(x, y), -y, "split"), te.minimum_grad(x.detach(), y.detach(), x)[1]


@needs_torchscript
def test_scripts():
    x, y = torch.randn(4, 3), torch.rand(3)
    assert_equal(torch.jit.script(clamp_and_gradient)(x, y), clamp_and_gradient(x, y))


def test_compiles_once_for_all_batches(device):
    compiled = torch.compile(clamp_and_gradient, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, stance in [(5, "default"), (7, "fail_on_recompile")]:
        inputs = [
            torch.randn(shape, device=device, requires_grad=True) for shape in [(batch, 3), (3,)]
        ]
        results = []
        for function in (compiled, clamp_and_gradient):
            with torch.compiler.set_stance(stance):
                outputs = function(*inputs)
            results.append([outputs, torch.autograd.grad(outputs, inputs, outputs)])
        torch.testing.assert_close(*results)


def test_compiled_autograd():
    x, y = (torch.randn(shape, requires_grad=True) for shape in [(4, 3), (3,)])
    loss = sum(output.square().sum() for output in clamp_and_gradient(x, y))
    expected = torch.autograd.grad(loss, (x, y), retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close((x.grad, y.grad), expected)
