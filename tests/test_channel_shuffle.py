import io
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import torch_ext as te
from tests.conftest import needs_torchscript
from tests.layouts import FLOATING, INTEGRAL, draw_strided, random_values
from tests.reference import channel_shuffle as reference

FORMATS = [torch.contiguous_format, torch.channels_last]


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_matches_reference(inputs, groups, split, make_grad=torch.randn_like):
    """Returns the outputs and gradients."""
    module = te.ChannelShuffle(sum(x.size(1) for x in inputs), groups, split)
    actual = as_tuple(module(*inputs))
    expected = reference.concat_shuffle(inputs, groups, split)
    if trained := [x for x in inputs if x.requires_grad]:
        grads = [make_grad(output) for output in actual]
        actual += torch.autograd.grad(actual, trained, grads)
        expected += torch.autograd.grad(expected, trained, grads)
    assert_equal(actual, expected)
    return actual


def test_one_input_given_twice_is_shuffled_alone(device):
    x = torch.randn(2, 2, 3, 3, device=device, requires_grad=True)
    module = te.ChannelShuffle(2, split_shuffle=False)
    for output in (module(x), module(x, x), module(x, x.clone())):
        assert_equal(output, F.channel_shuffle(x, 2))
        assert_equal(torch.autograd.grad(output.sum(), x)[0], torch.ones_like(x))


def test_one_input_given_twice_is_joined_when_in_channels_says_so(device):
    x = torch.randn(2, 2, 3, 3, device=device, requires_grad=True)
    first, second = te.ChannelShuffle(4, split_shuffle=True)(x, x)
    assert_equal((first, second), (x[:, [0, 0]], x[:, [1, 1]]))
    (first.sum() + second.sum()).backward()
    assert_equal(x.grad, torch.full_like(x, 2))


@pytest.mark.parametrize("groups", [1, 2, 3, 4, 12])
@pytest.mark.parametrize("shape", [(2, 12, 5), (2, 12, 3, 3), (2, 12, 2, 3, 2)], ids=str)
def test_function_equals_pytorch(device, shape, groups):
    x = torch.randn(shape, device=device)
    assert_equal(te.channel_shuffle(x, groups), F.channel_shuffle(x, groups))


@pytest.mark.kernels
@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_shufflenet_widths(device, dtype, memory_format):
    for width, batch, side in [(24, 3, 14), (58, 35, 7), (61, 9, 3), (122, 9, 2), (232, 2, 7)]:
        inputs = [random_values((batch, width, side, side), dtype, device) for _ in range(2)]
        inputs = [x.contiguous(memory_format=memory_format) for x in inputs]
        inputs = [x.requires_grad_(dtype.is_floating_point) for x in inputs]
        for split in (True, False):
            for result in assert_matches_reference(inputs, 2, split):
                assert result.is_contiguous(memory_format=memory_format)


@pytest.mark.kernels
@settings(max_examples=150)
@given(data=st.data())
def test_any_shape_stride_and_dtype(device, data):
    groups = data.draw(st.integers(1, 6))
    channels = groups * data.draw(st.integers(1, 24))
    cut = data.draw(st.integers(0, channels))
    widths = data.draw(st.sampled_from([[cut, channels - cut], [channels]]))
    batch = data.draw(st.sampled_from([1, 2, 9, 0]))
    plane = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    dtype = data.draw(st.sampled_from([*FLOATING, torch.complex128]) | st.sampled_from(INTEGRAL))
    inputs = [draw_strided(data, (batch, width, *plane), dtype, device) for width in widths]
    inputs = [x.requires_grad_(dtype in FLOATING and data.draw(st.booleans())) for x in inputs]
    assert_matches_reference(
        inputs,
        groups,
        split=data.draw(st.booleans()),
        make_grad=lambda output: draw_strided(data, output.shape, dtype, device),
    )


@pytest.mark.kernels
@pytest.mark.parametrize("groups", [2, 3, 16])
def test_channels_last_slices_of_one_tensor(device, groups):
    for dtype in (torch.int8, torch.float16, torch.float32):
        x = random_values((2, 5, 3, 97), dtype, device).permute(0, 3, 1, 2)
        assert_matches_reference([x[:, 40:], x[:, :39]], groups, split=True)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "shape", [(1, 3, 50_001), (3, 2, 20_000), (3000, 9, 1), (1, 500, 99)], ids=str
)
def test_threads_may_part_inside_a_plane(device, shape):
    x = torch.randn(shape, device=device, requires_grad=True)
    assert_matches_reference([x, -x.detach()], 2, split=True)
    assert_matches_reference([x], shape[1], split=True)


@pytest.mark.kernels
@pytest.mark.parametrize("groups", [2, 3, 4, 5, 8])
@pytest.mark.parametrize("dtype", [torch.uint8, *FLOATING[:3]], ids=str)
def test_channels_last_rows_of_every_width_class(device, dtype, groups):
    for members in (1, 2, 3, 5, 9, 17, 33):
        channels = groups * members
        x = random_values((2, 3, 6, channels), dtype, device).permute(0, 3, 1, 2)[..., 1:]
        x.requires_grad_(dtype.is_floating_point)
        assert_matches_reference([x], groups, split=False)
        assert_matches_reference([x], members, split=False)
        assert_matches_reference(
            [x[:, channels // 3 :], x[:, : channels // 3].detach()], groups, split=True
        )


@pytest.mark.kernels
@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
def test_other_layouts_across_many_tiles(device, memory_format):
    (other,) = set(FORMATS) - {memory_format}
    x1, x2 = (
        torch.randn(3, width, 21, 23, device=device).to(memory_format=layout).requires_grad_()
        for width, layout in [(37, memory_format), (23, torch.contiguous_format)]
    )
    assert_matches_reference(
        [x1, x2], 3, True, lambda output: torch.randn_like(output, memory_format=other)
    )


@pytest.mark.kernels
def test_more_dimensions_than_the_kernels_take(device):
    x = torch.randn([2] * 11, device=device).permute(*range(10, -1, -1))
    assert_matches_reference([x, x.contiguous()], 2, split=True)


@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [
        ((20, 6, 1, 35_001), FORMATS[0]),
        ((3500, 6, 1, 201), FORMATS[0]),
        ((18, 58, 45, 47), FORMATS[1]),
    ],
    ids=str,
)
def test_outputs_too_large_for_the_cache(shape, memory_format):
    x = torch.arange(math.prod(shape), dtype=torch.float32).view(shape)
    x = x.to(memory_format=memory_format).requires_grad_()
    assert_matches_reference([x], 2, split=False, make_grad=lambda y: y.detach().contiguous())


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3), (2, 4, 0, 3)], ids=str)
def test_empty_tensors(device, shape):
    x = torch.randn(shape, device=device, requires_grad=True)
    te.channel_shuffle(x, 2).sum().backward()
    assert x.grad.shape == shape


def test_channels_last_3d_stays_whatever_the_gradient(device):
    x = torch.randn(2, 6, 2, 3, 4, device=device).to(memory_format=torch.channels_last_3d)
    output = te.channel_shuffle(x.requires_grad_(), 3)
    (grad,) = torch.autograd.grad(output, x, torch.randn(x.shape, device=device))
    assert output.stride() == grad.stride() == x.stride()


def test_dtypes_are_promoted_as_by_cat(device):
    x1 = torch.randn(2, 3, 4, device=device, requires_grad=True)
    x2 = torch.randn(2, 3, 4, device=device, dtype=torch.bfloat16, requires_grad=True)
    assert_matches_reference([x1, x2], 2, split=True)


@pytest.mark.parametrize("trained", [(True, True), (True, False), (False, True)], ids=str)
@pytest.mark.parametrize(("groups", "split"), [(1, True), (2, True), (3, True), (3, False)])
def test_first_and_second_derivatives(device, groups, split, trained):
    inputs = [
        torch.randn(2, width, 2, device=device, dtype=torch.float64, requires_grad=flag)
        for width, flag in zip((4, 2), trained, strict=True)
    ]
    module = te.ChannelShuffle(6, groups, split)
    assert gradcheck(module, inputs)
    assert gradgradcheck(module, inputs)


@pytest.mark.parametrize("used", [0, 1])
def test_one_output_unused_and_backward_twice(device, used):
    x = torch.randn(2, 6, 3, device=device, requires_grad=True)
    output = te.ChannelShuffle(6, 3)(x)[used]
    expected = torch.autograd.grad(reference.concat_shuffle([x], 3, True)[used].sum(), x)
    for _ in range(2):
        assert_equal(torch.autograd.grad(output.sum(), x, retain_graph=True), expected)


def test_unsupported_differentiation_is_refused():
    x = torch.randn(2, 4, 3)
    with pytest.raises(RuntimeError, match=r"^channel_shuffle: torch\.func"):
        torch.func.grad(lambda x: te.channel_shuffle(x, 2).sum())(x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp is not implemented"):
        te.channel_shuffle(forward_ad.make_dual(x, x), 2)


@pytest.mark.parametrize(
    ("shape", "groups", "message"),
    [
        ((2, 4, 3), 0, "groups must be a positive divisor of the 4 channels, got 0"),
        ((2, 4, 3), -2, "groups must be a positive divisor of the 4 channels, got -2"),
        ((2, 4, 3), 3, "groups must be a positive divisor of the 4 channels, got 3"),
        ((2, 4), 2, r"input must have 3 or more dimensions .* got shape \[2, 4\]"),
    ],
)
def test_function_refuses_bad_arguments(shape, groups, message):
    with pytest.raises(RuntimeError, match=f"channel_shuffle: {message}"):
        te.channel_shuffle(torch.zeros(shape), groups)


@pytest.mark.parametrize(("in_channels", "groups"), [(0, 2), (4, 0), (4, 3)])
def test_module_refuses_bad_settings(in_channels, groups):
    with pytest.raises(ValueError, match=r"ChannelShuffle: (in_channels|groups) must be"):
        te.ChannelShuffle(in_channels, groups)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 6, 3)], "x1 alone must have in_channels = 4 channels, got 6"),
        ([(2, 2, 3), (2, 4, 3)], "in_channels = 4 channels together, got 2 and 4"),
        ([(2, 4, 3), (2, 2, 3)], "in_channels = 4 channels together, got 4 and 2"),
        ([(2, 4, 3), (2, 4, 3)], "x2 must hold the same data, .* set in_channels = 8"),
        ([(2, 2, 3), (1, 2, 3)], r"x2 must match x1's shape \[2, 2, 3\] .* got \[1, 2, 3\]"),
        ([(2, 2, 3), (2, 2, 3, 1)], "x2 must match x1's shape"),
        ([(2, 2, 3), (2,)], "x2 must have 3 or more dimensions"),
    ],
)
def test_module_refuses_bad_inputs(device, shapes, message):
    with pytest.raises(RuntimeError, match=f"ChannelShuffle: .*{message}"):
        te.ChannelShuffle(4)(*(torch.randn(shape, device=device) for shape in shapes))


def test_module_refuses_two_devices():
    with pytest.raises(RuntimeError, match="x2 must be on x1's device, cpu, got meta"):
        te.ChannelShuffle(4)(torch.zeros(1, 2, 3), torch.zeros(1, 2, 3, device="meta"))


@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
def test_opcheck(device, memory_format):
    x1, x2 = (
        torch.randn(2, width, 3, 2, device=device).to(memory_format=memory_format).requires_grad_()
        for width in (4, 2)
    )
    ops = torch.ops.torch_ext
    torch.library.opcheck(ops.channel_shuffle, (x1, 2))
    torch.library.opcheck(ops.concat_shuffle_split, (x1, x2, 6, 3))
    torch.library.opcheck(ops._shuffle, (x1, x2, 6, 3, 2, [False, True], memory_format))


@needs_torchscript
@pytest.mark.parametrize("split", [True, False])
def test_scripts_saves_and_loads(split):
    x = torch.randn(2, 3, 4)
    module = te.ChannelShuffle(6, 3, split)
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module), file)
    file.seek(0)
    assert_equal(torch.jit.load(file)(x, -x), module(x, -x))
    assert_equal(torch.jit.script(te.channel_shuffle)(x, 3), te.channel_shuffle(x, 3))


def test_compiles_once_for_all_batches_and_keeps_channels_last(device):
    module = te.ChannelShuffle(6)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for batch, stance in [(5, "default"), (7, "fail_on_recompile")]:
        x1, x2 = (
            torch.randn(batch, 4, 2, 3, device=device).permute(0, 3, 1, 2).detach().requires_grad_()
            for _ in range(2)
        )
        with torch.compiler.set_stance(stance):
            outputs = compiled(x1, x2)
        grads = torch.autograd.grad(outputs, (x1, x2), outputs)
        assert_equal((outputs, grads), (module(x1, x2), (x1, x2)))
        assert all(result.stride() == x1.stride() for result in (*outputs, *grads))


def test_compiled_module_still_checks_for_the_same_data():
    compiled = torch.compile(te.ChannelShuffle(4), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="x2 must hold the same data"):
        compiled(torch.randn(2, 4, 3), torch.randn(2, 4, 3))


def test_compiled_autograd():
    x1, x2 = (torch.randn(2, width, 3, requires_grad=True) for width in (4, 2))
    loss = te.ChannelShuffle(6, 3)(x1, x2)[1].square().sum()
    expected = torch.autograd.grad(loss, (x1, x2), retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_equal((x1.grad, x2.grad), expected)
