"""torch.onnx.export with no set-up, checked in ONNX Runtime on other batch sizes."""

import itertools

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_ext as te
from tests.ranks import run_ranks


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


def run_onnx(model, inputs):
    """Checks that an ONNX model holds only standard ops, and runs it."""
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [argument.name for argument in session.get_inputs()]
    feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


def assert_onnx_agrees(function, make_inputs, exported_first=False):
    """`function` returns a list, and `make_inputs(batch)` a list of tensors that lead with it."""
    module, example = Call(function).eval(), make_inputs(4)
    shapes = ([{0: torch.export.Dim.DYNAMIC}] * len(example),)
    if exported_first:
        program = torch.onnx.export(torch.export.export(module, (example,), dynamic_shapes=shapes))
    else:
        program = torch.onnx.export(module, (example,), dynamic_shapes=shapes)
    for batch in [1, 7]:
        inputs = make_inputs(batch)
        assert_close(run_onnx(program.model_proto, inputs), function(*inputs), equal_nan=True)


def with_ties_and_nans(*shape):
    values = torch.randint(-3, 4, shape).float()
    return values.masked_fill(torch.rand(shape) < 0.1, torch.nan)


@pytest.mark.parametrize("exported_first", [False, True])
def test_shuffle(exported_first):
    def shuffles(x, y, line):
        return [
            te.channel_shuffle(x, 2),
            te.channel_shuffle(line, 3).view(-1),
            te.channel_shuffle(x.contiguous(memory_format=torch.channels_last), 4),
            te.ChannelShuffle(4, split_shuffle=False)(x, x),
            *te.ChannelShuffle(9, groups=3)(x, y),
            *te.ChannelShuffle(4, groups=1)(x),
        ]

    def make_inputs(batch):
        shapes = [(batch, 4, 3, 2), (batch, 5, 3, 2), (batch, 6, 5)]
        return [torch.randn(shape) for shape in shapes]

    assert_onnx_agrees(shuffles, make_inputs, exported_first)


def test_minimum_and_maximum():
    def extrema(x, y, grad, integers):
        outputs = [te.minimum(x, y), te.maximum(x, y, "split"), te.maximum(integers, y)]
        for function, ties in itertools.product(
            [te.minimum_grad, te.maximum_grad], ["first", "split"]
        ):
            outputs += function(x, y, grad, ties)
        return [*outputs, te.minimum(integers, integers[0])]

    def make_inputs(batch):
        x, y = with_ties_and_nans(batch, 5, 6), with_ties_and_nans(batch, 1, 6)
        return [x, y, torch.randn_like(x), torch.randint(-3, 4, (batch, 5, 1))]

    assert_onnx_agrees(extrema, make_inputs)


@pytest.mark.parametrize(
    ("dtype", "index_dtype"),
    [(torch.float32, torch.int64), (torch.float16, torch.uint32), (torch.int64, torch.int32)],
)
def test_scatter(dtype, index_dtype):
    def scatters(input, index, src):
        reductions = itertools.product(["add", "mean", "prod", "max", "amin"], [True, False])
        options = [(None, True), *reductions]
        return [te.scatter(input, -2, index, src, *option) for option in options]

    def make_inputs(batch):
        input, src = with_ties_and_nans(batch, 5, 4), with_ties_and_nans(batch, 9, 4)
        if not dtype.is_floating_point:
            input, src = input.nan_to_num(), src.nan_to_num()
        index = torch.randint(-5 * index_dtype.is_signed, 5, (batch, 7, 3))
        return [input.to(dtype), index.to(index_dtype), src.to(dtype)]

    assert_onnx_agrees(scatters, make_inputs)


def test_scatter_of_scalars_flags_and_nothing():
    def scatters(flags, index):
        number = flags.float().sum()
        return [
            te.scatter(number, 0, index[0, 0] * 0, number + 1, "sum"),
            te.scatter(flags, 1, index[:, :0], flags),
            *(te.scatter(flags, 1, index, ~flags, name) for name in [None, "sum", "prod", "min"]),
        ]

    assert_onnx_agrees(
        scatters, lambda batch: [torch.rand(batch, 6) < 0.5, torch.randint(6, (batch, 6))]
    )


def test_logits_and_embed_of_a_head():
    heads = [
        te.DistributedFCSoftmax(4, 9, softcap=2),
        te.DistributedFCSoftmax(4, 9, cosine_scale=8),
    ]

    def queries(x, ids):
        return [*(head.logits(x) for head in heads), heads[0].embed(ids).detach()]

    assert_onnx_agrees(queries, lambda batch: [torch.randn(batch, 4), torch.randint(9, (batch, 2))])


def export(function, *inputs):
    torch.onnx.export(Call(function).eval(), (list(inputs),))


def test_refuses_the_fused_calls():
    head, x, target = te.DistributedFCSoftmax(4, 9), torch.randn(3, 4), torch.arange(3)
    with pytest.raises(torch.onnx.OnnxExporterError, match="fc_softmax_loss: ONNX has no such op"):
        export(head, x, target)
    with pytest.raises(torch.onnx.OnnxExporterError, match="topk: ONNX has no such op"):
        export(lambda x: head.topk(x, 2), x)
    with pytest.raises(torch.onnx.OnnxExporterError, match="fc_log_probs: ONNX has no such op"):
        export(lambda *batch: head.log_probs(*batch)[0], x, target)
    with pytest.raises(torch.onnx.OnnxExporterError, match="target_rank: ONNX has no such op"):
        export(head.target_rank, x, target)


def refuse_collectives(rank, size):
    def unused(x):
        te.distributed.all_reduce(x)
        return x.sin()

    head = te.DistributedFCSoftmax(4, 9, max_rows=3)
    if rank == 0:
        with pytest.raises(torch.onnx.OnnxExporterError, match=r"torch_ext\.all_reduce"):
            export(unused, torch.randn(3, 4))
    else:
        with pytest.raises(torch.onnx.OnnxExporterError, match="sharded_fc_softmax"):
            export(head, torch.randn(3, 4), torch.arange(3))


def test_refuses_collectives():
    run_ranks(2, refuse_collectives, backend="shm")
