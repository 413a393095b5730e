"""The head's logits and embed, against one whole layer."""

import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import torch_ext as te
from tests.conftest import needs_torchscript
from tests.fc_softmax_helpers import ARCFACE, OPTIONS, TOLERANCE, relative_error
from tests.ranks import run_ranks
from tests.reference import fc_softmax as reference
from tests.test_head_ranks import FEATURES, make_head, on_each_backend, use

MODES = [{}, {"max_rows": 8}, {"replicated_input": True}, {"replicated_input": True, "max_rows": 8}]


def own_rows(head, whole, rank):
    """Of a batch of [ranks, 4, ...]: none for rank 0, and more for each rank after it."""
    return whole[0] if head.replicated_input else whole[rank, : 2 * rank]


def check_logits(rank, size, head, linear, logits):
    input = own_rows(head, torch.randn(size, 4, FEATURES, 2), rank).mT.requires_grad_()
    expected = reference.logits(input, linear.weight, linear.bias, head.softcap, head.cosine_scale)
    actual = logits(input)
    torch.testing.assert_close(actual, expected)
    assert not actual.requires_grad


def check_embed(rank, size, head, linear, embed):
    ids = torch.randint(head.num_classes, (size, 4, 2), dtype=torch.int16)
    incoming = torch.randn(size, 4, 2, FEATURES)
    vectors = embed(own_rows(head, ids, rank))
    assert torch.equal(vectors, linear.weight[own_rows(head, ids, rank).long()])
    (grad,) = torch.autograd.grad(vectors, head.weight, own_rows(head, incoming, rank))
    objective = sum(
        (linear.weight[own_rows(head, ids, r).long()] * own_rows(head, incoming, r)).sum() / size
        for r in range(size)
    )
    (expected,) = torch.autograd.grad(objective, linear.weight)
    torch.testing.assert_close(grad, expected[head.class_start : head.class_end])


def query_shards(rank, size, device):
    use(device)
    for classes, options, mode, group in itertools.product(
        [4, 50], [{}, OPTIONS["softcap"], ARCFACE], MODES, [None, [2, 1, 0]]
    ):
        head, linear, _ = make_head(classes, options, group=group, **mode)
        check_logits(rank, size, head, linear, head.logits)
        check_embed(rank, size, head, linear, head.embed)
        assert head.logits(torch.empty(0, FEATURES)).shape == (0, classes)
        head.embed(torch.empty(0, dtype=torch.int64)).sum().backward()
        assert head.logits(torch.ones(FEATURES)).shape == (classes,)
        assert torch.equal(head.embed(torch.tensor(3)), linear.weight[3])


@on_each_backend
def test_queries_follow_one_layer(backend, where):
    run_ranks(3, query_shards, where, backend=backend)


@pytest.mark.parametrize("options", [{"softcap": 2.0}, ARCFACE])
@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
def test_one_process(device, dtype, options):
    head = te.DistributedFCSoftmax(64, 30, device=device, dtype=dtype, **options)
    nn.init.zeros_(head.weight[7])
    input = torch.randn(9, 64, device=device, dtype=dtype)
    layer = [None if x is None else x.detach().double() for x in (input, head.weight, head.bias)]
    logits = head.logits(input)
    expected = reference.logits(*layer, head.softcap, head.cosine_scale)
    assert logits.dtype == dtype
    assert relative_error(logits, expected) < TOLERANCE[dtype]
    assert relative_error(head.logits(input[2].double()), expected[2]) < TOLERANCE[dtype]
    batched = head.logits(input.view(3, 3, 64).transpose(0, 1).requires_grad_())
    assert not batched.requires_grad
    assert relative_error(batched.transpose(0, 1).flatten(0, 1), expected) < TOLERANCE[dtype]
    ids = torch.tensor([[29, 0]], device=device)
    assert torch.equal(head.embed(ids), F.embedding(ids, head.weight))
    with torch.autocast(device, torch.bfloat16):
        assert head.logits(input).dtype == (dtype if dtype == torch.float64 else torch.bfloat16)


def sum_frequent_ids(rank, size, script):
    for dtype, count, features in itertools.product(TOLERANCE, [0, 300, 3000], [3, 40]):
        head = te.DistributedFCSoftmax(features, 3, dtype=dtype, replicated_input=True)
        ids = torch.randint(3, (count, 2))[:, :1]
        incoming = torch.rand(count, 1, features).to(dtype)
        vectors = (torch.jit.script(head) if script else head).embed(ids)
        assert torch.equal(vectors, head.to_linear().weight[ids])
        vectors.backward(incoming)
        expected = torch.zeros(3, features, dtype=torch.float64)
        expected.index_add_(0, ids[:, 0], incoming[:, 0].double())
        own = expected[head.class_start : head.class_end]
        torch.testing.assert_close(head.weight.grad, own.to(dtype))


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("script", [False, pytest.param(True, marks=needs_torchscript)])
def test_a_frequent_id_loses_no_gradient(size, script):
    run_ranks(size, sum_frequent_ids, script)


def test_embed_has_a_second_derivative():
    head, ids = te.DistributedFCSoftmax(2, 3, dtype=torch.float64), torch.randint(3, (600,))
    [grad] = torch.autograd.grad(head.embed(ids).square().sum(), head.weight, create_graph=True)
    [second] = torch.autograd.grad(grad.sum(), head.weight)
    assert torch.equal(second, 2 * ids.bincount().double().unsqueeze(1).expand(3, 2))


@pytest.mark.parametrize("count", [5, 600])
def test_embed_works_under_torch_func_and_forward_mode(count):
    model, ids = Query(te.DistributedFCSoftmax(2, 3), embeds=True), torch.arange(count) % 3
    weight, tangent = model.head.weight, torch.randn(3, 2)

    def embed(weight):
        return torch.func.functional_call(model, {"head.weight": weight}, ids)

    grad = torch.func.grad(lambda weight: embed(weight).sum())(weight)
    assert torch.equal(grad, ids.bincount().float().unsqueeze(1).expand(3, 2))
    with forward_ad.dual_level():
        vectors = embed(forward_ad.make_dual(weight, tangent))
        assert torch.equal(forward_ad.unpack_dual(vectors).tangent, tangent[ids])


def test_to_linear_copies_a_transposed_weight():
    head = te.DistributedFCSoftmax(FEATURES, 9)
    head.weight = nn.Parameter(head.weight.T.contiguous().T)
    weight = head.to_linear().weight
    assert torch.equal(weight, head.weight)
    assert weight.data_ptr() != head.weight.data_ptr()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_mistakes_on_one_process(transposed, dtype):
    head = te.DistributedFCSoftmax(FEATURES, 9, max_rows=3, dtype=dtype)
    if transposed:
        head.weight = nn.Parameter(head.weight.T.contiguous().T)
    for bad in -1, 9:
        for ids in torch.tensor(bad), torch.tensor([[0, bad]], dtype=torch.int8):
            with pytest.raises(IndexError, match=rf"embed: .*ids in \[0, 9\), but got {bad}"):
                head.embed(ids)
    with pytest.raises(RuntimeError, match="embed: expected ids to have an integer dtype"):
        head.embed(torch.zeros(1))
    with pytest.raises(RuntimeError, match=r"logits: .*\[\.\.\., 6\], but got \[3, 5\]"):
        head.logits(torch.zeros(3, 5))
    with pytest.raises(RuntimeError, match="logits: expected at most max_rows=3 rows, but got 4"):
        head.logits(torch.zeros(2, 2, FEATURES))


def make_mistakes(rank, size):
    input, ids = torch.randn(3, FEATURES), torch.tensor([0, 5, 8])
    for max_rows in None, 3:
        head = te.DistributedFCSoftmax(FEATURES, 9, max_rows=max_rows)
        for bad in -1, 9:
            with pytest.raises(IndexError, match=rf"embed: .*ids in \[0, 9\), but got {bad}"):
                head.embed(torch.tensor([bad]) if rank == 1 else ids)
        for method, good, bad, message in [
            (head.embed, ids, ids.float(), "embed: expected ids to have an integer dtype"),
            (head.logits, input, input[:, :5], r"logits: .*\[\.\.\., 6\], but got \[3, 5\]"),
            (head.logits, input, input.to("meta"), "logits: expected input on the head's device"),
        ]:
            with pytest.raises(RuntimeError, match=message if rank == 1 else "argument.*rank 1"):
                method(bad if rank == 1 else good)
        with torch.set_grad_enabled(rank == 1), pytest.raises(RuntimeError, match="gradient mode"):
            head.embed(ids)
        with pytest.raises(RuntimeError, match="differ in their calls"):
            head.embed(ids) if rank == 1 else head.logits(input)
    with pytest.raises(RuntimeError, match="max_rows=3 rows, but got 6" if rank else "rank 1"):
        head.embed(ids.repeat(1 + rank))

    head = te.DistributedFCSoftmax(FEATURES, 9, replicated_input=True)
    for method, argument in (head.embed, ids % (3 + rank)), (head.logits, input + rank):
        with pytest.raises(RuntimeError, match=r"replicated_input=True.*they differ"):
            method(argument)
        with pytest.raises(RuntimeError, match=r"replicated_input=True.*the same rows"):
            method(argument[rank:])


def test_a_mistake_on_one_rank_is_an_error_on_all():
    run_ranks(2, make_mistakes)


def overflow_one_vector(rank, size):
    for mode in MODES:
        head = te.DistributedFCSoftmax(FEATURES, 9, **mode)
        factor = torch.inf if rank == 0 or head.replicated_input else 1
        (head.embed(torch.tensor([0])) * factor).sum().backward()
        assert not head.weight.grad.isfinite().all()


def test_an_overflow_shows_on_all_ranks():
    run_ranks(2, overflow_one_vector)


class Query(nn.Module):
    def __init__(self, head, embeds):
        super().__init__()
        self.head, self.embeds = head, embeds

    def forward(self, argument):
        return self.head.embed(argument) if self.embeds else self.head.logits(argument)


def convert_queries(rank, size, convert, modes):
    use("cpu")
    for mode in modes:
        head, linear, _ = make_head(11, OPTIONS["softcap"], **mode)
        examples = torch.zeros(3, 2, FEATURES), torch.zeros(3, 2, dtype=torch.int16)
        for check, example in zip([check_logits, check_embed], examples, strict=True):
            converted = convert(Query(head, check is check_embed), example)
            for _ in range(2):
                check(rank, size, head, linear, converted)


def scripted(module, _):
    module = torch.jit.script(module)
    torch.jit.save(module, io.BytesIO())
    return module


def traced(module, example):
    module = torch.jit.trace(module, example)
    torch.jit.save(module, io.BytesIO())
    return module


def compiled(module, _):
    torch.compiler.reset()
    whole_graph = module.head.max_rows is not None or module.head.group_size == 1
    return torch.compile(module, backend="aot_eager", fullgraph=whole_graph, dynamic=True)


def exported(module, example):
    shapes = [{0: torch.export.Dim("rows", max=4)}]
    program = torch.export.export(module, (example,), dynamic_shapes=shapes)
    return (program.run_decompositions() if module.embeds else program).module()


@pytest.mark.parametrize("convert", [scripted, traced, compiled, exported])
def test_converted(convert):
    if convert in (scripted, traced) and not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    modes = {exported: MODES[1::2], compiled: MODES[:2]}.get(convert, MODES)
    run_ranks(2, convert_queries, convert, modes)
    run_ranks(1, convert_queries, convert, [{"replicated_input": True}])
