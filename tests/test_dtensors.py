"""The loss on DTensors, and the head on a mesh, beside and under FSDP2."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import torch_ext as te
from tests.fc_softmax_helpers import OPTIONS
from tests.head_helpers import leaf
from tests.jobs import (
    CLASSES,
    FEATURES,
    MAX_NORM,
    Classifier,
    adamw,
    assert_follows,
    assert_same,
    batch,
    clip,
    from_rank_zero,
    make_models,
    own_batch,
    refused,
    sgd,
    train,
)
from tests.ranks import run_ranks
from tests.reference import fc_softmax as reference
from tests.test_tools_saving import load_by_dcp, save_by_dcp

WHOLE = Replicate()


def to_whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_loss(mesh, rows, classes, reduction, options, loss=te.fc_softmax_loss, count=CLASSES):
    """`rows` and `classes` are the input's and the weight's placements, or None for plain ones."""
    options = dict(options)
    leaves = [torch.randn(3, 5, FEATURES), torch.randn(count, FEATURES)]
    leaves += [torch.randn(count)] * options.pop("bias", False)
    if "class_weight" in options:
        options["class_weight"] = torch.rand(count) + 0.1
    target, factors = torch.randint(count, (3, 5)), torch.randn(3, 5)
    target[0, :4] = options.get("ignore_index", -100)

    def place(whole, placements):
        return whole.clone() if placements is None else distribute_tensor(whole, mesh, placements)

    placed = [place(each, classes if number else rows) for number, each in enumerate(leaves)]
    for each in *leaves, *placed:
        each.requires_grad_()
    like_rows = reduction != "sum" and rows is not None and Shard(2) not in rows
    own_target = place(target, rows if like_rows else None)
    actual = loss(*placed[:2], own_target, *placed[2:], reduction=reduction, **options)
    expected = reference.fc_softmax_loss(
        *leaves[:2], target, *leaves[2:], reduction=reduction, **options
    )
    assert isinstance(actual, DTensor) == (rows is not None)
    if rows is not None:
        assert list(actual.placements) == (
            rows if like_rows and reduction == "none" else [WHOLE] * mesh.ndim
        )
        actual = actual.full_tensor()
    assert_close(actual, expected)
    for value in actual, expected:
        (value * (factors if reduction == "none" else 3)).sum().backward()
    for ours, alone in zip(placed, leaves, strict=True):
        if isinstance(ours, DTensor):
            assert_close(ours.grad.full_tensor(), alone.grad)
        else:
            assert_close(ours.grad, alone.grad)
    if classes is not None and Shard(0) in classes:
        assert placed[1].grad.placements[-1] == classes[-1] or classes[-1] == WHOLE


def check_margins_and_log_probs(mesh, rows, classes, places_options):
    """The scale and margins are plain and whole unless `places_options` is set."""
    wholes = {
        "input": (torch.randn(3, 5, FEATURES), rows),
        "weight": (torch.randn(CLASSES, FEATURES), classes),
        "cosine_scale": (torch.tensor([6.0]), [WHOLE] * mesh.ndim if places_options else None),
        "arc_margin": (torch.rand(3, 5) - 0.3, rows if places_options else None),
        "cos_margin": (torch.tensor(0.1), None),
    }
    alone = {name: leaf(whole) for name, (whole, _) in wholes.items()}
    placed = {
        name: leaf(whole if placements is None else distribute_tensor(whole, mesh, placements))
        for name, (whole, placements) in wholes.items()
    }
    ids = torch.randint(CLASSES, (3, 5, 2))
    ids[0, :4] = -100
    outputs = []
    for library, leaves in (te, placed), (reference, alone):
        loss = library.fc_softmax_loss(target=ids[..., 0], temperature=1.5, **leaves)
        layer = leaves["input"], leaves["weight"], ids
        results = library.fc_log_probs(*layer, softcap=3.0, temperature=0.7, entropy=True)
        if library is te:
            assert {isinstance(each, DTensor) for each in results} == {rows is not None}
            assert te.fc_log_probs(*layer).entropy is None
        outputs.append([to_whole(each) for each in (loss, *results)])
        sum(each.sin().sum() for each in outputs[-1]).backward()
    assert_close(*outputs)
    for name, ours in placed.items():
        assert_close(to_whole(ours.grad), alone[name].grad)


def follow_placements(rank, size):
    torch.set_default_dtype(torch.float64)
    options = itertools.cycle(OPTIONS.values())
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    for reduction in "mean", "sum", "none":
        for rows, classes in itertools.product(
            [None, [WHOLE], [Shard(0)], [Shard(1)]], [None, [WHOLE], [Shard(0)]]
        ):
            if rows or classes:
                check_loss(line, rows, classes, reduction, next(options))
        check_loss(line, [Shard(1)], [Shard(0)], reduction, next(options), count=3)
        for rows, classes in [
            ([Shard(0), Shard(1)], [WHOLE, Shard(0)]),
            ([Shard(0), WHOLE], [WHOLE, Shard(0)]),
            ([Shard(1), Shard(0)], [Shard(0), WHOLE]),
            ([Shard(0), Shard(1)], [WHOLE, WHOLE]),
            ([Shard(0), Shard(1)], [Shard(0), Shard(0)]),
        ]:
            check_loss(square, rows, classes, reduction, next(options))
    check_loss(line, [Shard(2)], [Shard(1)], "mean", {})
    for places_options, (mesh, rows, classes) in itertools.product(
        [False, True],
        [
            (line, None, [Shard(0)]),
            (line, [Shard(0)], None),
            (line, [Shard(1)], [Shard(0)]),
            (square, [Shard(0), Shard(1)], [WHOLE, Shard(0)]),
        ],
    ):
        check_margins_and_log_probs(mesh, rows, classes, places_options)


def test_the_loss_follows_placements():
    run_ranks(4, follow_placements, backend="shm")


def pass_odd_dtensors(rank, size):
    torch.set_default_dtype(torch.float64)
    mesh = init_device_mesh("cpu", (size,))
    compiled = torch.compile(te.fc_softmax_loss, fullgraph=True, backend="aot_eager")
    check_loss(mesh, [Shard(1)], [Shard(0)], "mean", OPTIONS["all_linear"], compiled, count=12)

    weight, target = torch.randn(CLASSES, FEATURES), torch.tensor([0, 9])
    shards, input = distribute_tensor(weight, mesh, [Shard(0)]), torch.randn(2, FEATURES)
    halves = DTensor.from_local(input / 2, mesh, [Partial()])
    expected = reference.fc_softmax_loss(input, weight, target)
    assert_close(te.fc_softmax_loss(halves, shards, target).full_tensor(), expected)
    with pytest.raises(RuntimeError, match="the same plain input and target, but they differ"):
        te.fc_softmax_loss(input + rank, shards, target)
    rows = distribute_tensor(input, mesh, [Shard(0)])
    with pytest.raises(
        ValueError, match=r"target to be a DTensor, or plain and of the whole shape"
    ):
        te.fc_softmax_loss(rows, shards, target[:1])
    with refused("group=mesh"):
        te.DistributedFCSoftmax(FEATURES, CLASSES)(rows, target)


def test_odd_dtensors():
    run_ranks(2, pass_odd_dtensors)


def query_a_mesh(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    drawn = te.DistributedFCSoftmax(FEATURES, CLASSES, group=mesh)
    assert drawn.weight.placements == drawn.bias.placements == (Shard(0),)
    assert len(drawn.weight.full_tensor().unique(dim=0)) == CLASSES

    model, alone = make_models(group=mesh)
    head, linear = copy.deepcopy(model.head).double().float(), alone.head
    assert_close(head.to_linear().state_dict(), linear.state_dict())
    input, ids = torch.randn(7, FEATURES), torch.randint(CLASSES, (7,))
    logits = linear(input)
    expected = [logits, *logits.log_softmax(1).topk(2), linear.weight[ids], logits.argmax(1) == ids]
    expected += reference.fc_log_probs(input, linear.weight, ids, linear.bias, entropy=True)
    expected += [reference.target_rank(logits, ids), logits.scatter(1, ids[:, None], -99).argmax(1)]

    def query(input, ids):
        results = [head.logits(input), *head.topk(input, 2), head.embed(ids)]
        results += [head.loss_and_correct(input, ids)[1], *head.log_probs(input, ids, entropy=True)]
        return [*results, head.target_rank(input, ids), head.topk(input, 1, ids[:, None])[1][:, 0]]

    assert_close(query(input[rank::size], ids[rank::size]), [each[rank::size] for each in expected])
    for placement in WHOLE, Shard(0):
        results = query(*(distribute_tensor(each, mesh, [placement]) for each in (input, ids)))
        assert {result.placements for result in results} == {(placement,)}
        assert_close([result.full_tensor() for result in results], expected)
    learn_a_scale(rank, size, mesh)
    with refused("sparse=True"):
        te.DistributedFCSoftmax(FEATURES, CLASSES, group=mesh, sparse=True)


def learn_a_scale(rank, size, mesh):
    scale = torch.nn.Parameter(torch.tensor(6.0))
    head = te.DistributedFCSoftmax(FEATURES, CLASSES, group=mesh, cosine_scale=scale)
    alone = {"weight": leaf(head.weight.full_tensor()), "cosine_scale": leaf(torch.tensor(6.0))}
    optimizers = [torch.optim.AdamW(each) for each in (head.parameters(), alone.values())]
    for as_dtensors in False, True:
        batch = {"input": torch.randn(7, FEATURES), "target": torch.randint(CLASSES, (7,))}
        batch["arc_margin"] = torch.rand(7)
        own = {
            name: distribute_tensor(whole, mesh, [Shard(0)]) if as_dtensors else whole[rank::size]
            for name, whole in batch.items()
        }
        head(**own).backward()
        reference.fc_softmax_loss(**batch, **alone).backward()
        assert_close(scale.grad, alone["cosine_scale"].grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        whole = from_rank_zero(te.full_state_dict(head, optimizers[0]))
        assert_close(dict(whole[0]), alone)
        head.load_state_dict(whole[0])
        optimizers[0].load_state_dict(whole[1])


def test_a_head_on_a_mesh_answers_queries():
    run_ranks(3, query_a_mesh)


def te_clip(model):
    return te.clip_grad_norm_(model, MAX_NORM)


def train_beside_fsdp(rank, size, folder):
    mesh = init_device_mesh("cpu", (size,))
    for group, options, before_step in [
        (mesh, {"foreach": True}, clip),
        (mesh, {"fused": True}, te_clip),
        (None, {}, clip),
        (None, {}, te_clip),
    ]:
        model, alone = make_models(group=group)
        fully_shard(model, mesh=mesh, ignored_params=set(model.head.parameters()))
        assert_follows(model, alone, functools.partial(adamw, **options), before_step)
    with refused("group=mesh"):
        train(model, adamw(model, foreach=True), [0])

    model, alone = make_models(group=mesh)
    model.backbone.requires_grad_(False)
    alone.backbone.requires_grad_(False)
    optimizer, alone_optimizer = assert_follows(model, alone)
    whole = from_rank_zero(te.full_state_dict(model, optimizer))
    model, _ = make_models(group=mesh)
    model.backbone.requires_grad_(False)
    model.load_state_dict(whole[0])
    (optimizer := adamw(model)).load_state_dict(whole[1])
    train(model, optimizer, [3])
    train(alone, alone_optimizer, [3])
    assert_same(model, alone, optimizer, alone_optimizer)

    def one_rank_head():
        model, alone = make_models(group=[rank])
        return fully_shard(model, mesh=mesh), alone

    model, alone = one_rank_head()
    optimizer, alone_optimizer = assert_follows(model, alone)
    te.save_checkpoint(folder, model, optimizer)
    model, _ = one_rank_head()
    te.load_checkpoint(folder, model, optimizer := adamw(model))
    train(model, optimizer, [3])
    train(alone, alone_optimizer, [3])
    assert_same(model, alone, optimizer, alone_optimizer)


def test_beside_fsdp(tmp_path):
    run_ranks(2, train_beside_fsdp, tmp_path)


class SequenceParallel(Classifier):
    def forward(self, input, target):
        return self.head(self.backbone(input), target).to_local()


def in_two_dimensions(mesh, rows, classes):
    """FSDP2 over "dp" and tensor parallelism over "tp". `rows` is the placement of the features."""
    model, alone = make_models(classes, group=mesh["tp"], replicated_input=rows is None)
    if rows is not None:
        model.__class__ = SequenceParallel
    last = RowwiseParallel(output_layouts=rows or WHOLE, use_local_output=rows is None)
    parallelize_module(model.backbone, mesh["tp"], {"0": ColwiseParallel(), "2": last})
    fully_shard(model.head, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"]), alone


def train_in_two_dimensions(rank, size, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    replica = rank // 2, 2
    for rows, classes, options in [
        (None, 11, {"foreach": True}),
        (Shard(0), 11, {}),
        (WHOLE, 12, {"fused": True}),
    ]:
        make_optimizer = functools.partial(adamw, **options)
        model, alone = in_two_dimensions(mesh, rows, classes)
        optimizer, alone_optimizer = assert_follows(model, alone, make_optimizer, place=replica)
        save_by_dcp(folder / "dcp", model, optimizer)
        te.save_checkpoint(folder / "te", model, optimizer)
        train(alone, alone_optimizer, [3, 4])
        for load, name, before_step in (
            (load_by_dcp, "dcp", clip),
            (te.load_checkpoint, "te", te_clip),
        ):
            model, _ = in_two_dimensions(mesh, rows, classes)
            load(folder / name, model, optimizer := make_optimizer(model))
            train(model, optimizer, [3, 4], before_step, replica)
            assert_same(model, alone, optimizer, alone_optimizer)
        dist.barrier()

    model, alone = in_two_dimensions(mesh, None, CLASSES)
    model.head.load_state_dict(alone.head.state_dict())
    model(*own_batch(0, place=replica)).backward()
    features, target = torch.randn(12, FEATURES), batch(0)[1]
    with torch.no_grad():
        assert_close(model.head.logits(features), alone.head(features))
    assert_close(model.head.to_linear().state_dict(), alone.head.state_dict())
    with refused("register_fsdp_forward_method"):
        model.head.loss_and_correct(features, target)
    register_fsdp_forward_method(model.head, "loss_and_correct")
    model.head.loss_and_correct(features, target)[0].backward()

    model.head.reset_parameters()
    assert len(model.head.weight.full_tensor().unique(dim=0)) == CLASSES

    for group in mesh["tp"], mesh["tp"].get_group():
        model, _ = make_models(group=group, replicated_input=True)
        fully_shard(model, mesh=mesh["dp"], ignored_params=set(model.head.parameters()))
        with refused("nothing averages.*group=mesh"):
            train(model, sgd(model), [0], te_clip, replica)


def test_fsdp_with_tensor_parallelism(tmp_path):
    run_ranks(4, train_in_two_dimensions, tmp_path, timeout=240)
