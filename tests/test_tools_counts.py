"""A sampling head's counts go where its weight goes, and no tool mixes or converts them."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import torch_ext as te
from tests.conftest import needs_torchscript
from tests.jobs import CLASSES, FEATURES, adamw, in_ddp, make_models, refused, train
from tests.ranks import run_ranks
from tests.test_tools_saving import ROUTES, load_by_dcp, save_by_dcp, through_a_file


def whole_counts(classes):
    return torch.arange(2 * classes, dtype=torch.int32).view(-1, 2) + 2**24 + 1


def counting(classes=CLASSES, filled=True, **options):
    """A model whose head has counts, which no float32 could hold, but does not update them."""
    model, _ = make_models(classes, **options)
    head = model.head
    head._keep_counts()
    if filled:
        head.class_counts += whole_counts(classes)[head.class_start : head.class_end]
        head.counted_steps += 7
    return model


def assert_counts(head, filled=True):
    expected = whole_counts(head.num_classes)[head.class_start : head.class_end]
    assert_close(head.class_counts, expected * filled, rtol=0, atol=0)
    assert_close(head.counted_steps, torch.tensor(7 * filled))


def test_counts_follow_the_weight_but_not_its_dtype():
    model = counting()
    assert_counts(copy.deepcopy(model).half().type(torch.float64).head)
    assert not list(model.buffers())
    assert model.to("meta").head.class_counts.is_meta
    assert_counts(copy.deepcopy(model).to_empty(device="cpu").head, filled=False)
    model.load_state_dict(counting().state_dict(), assign=True)
    assert_counts(model.head)
    model.head.reset_parameters()
    assert_counts(model.head, filled=False)


def test_a_state_and_a_head_may_each_lack_counts(tmp_path):
    def through_a_checkpoint(source, target):
        te.save_checkpoint(tmp_path, source)
        te.load_checkpoint(tmp_path, target)

    for move in through_a_checkpoint, lambda a, b: b.load_state_dict(a.state_dict()):
        for wrap in lambda head: head, checkpoint_wrapper:
            model, (plain, linear) = counting(), make_models()
            model.head = wrap(model.head)
            move(model, plain)
            assert plain.head.class_counts is None
            move(linear, model)
            assert_counts(model.head, filled=False)
            move(counting(), model)
            assert_counts(model.head)

    model.load_state_dict(model.backbone.state_dict(prefix="backbone."), strict=False)
    assert_counts(model.head)
    state = counting().state_dict()
    for counts, advice in (None, "both"), (torch.ones(3, 2), "whole"), (torch.ones(11), "shape"):
        with refused(advice):
            model.load_state_dict(state | {"head.class_counts": counts})


def check_routes(rank, size, folder, saves):
    for number, ((save, load), classes) in enumerate(itertools.product(ROUTES, [4, 11])):
        model = counting(classes, filled=saves)
        wrapped, optimizer = in_ddp(model), adamw(model)
        if saves:
            train(wrapped, optimizer, range(2))
        (save if saves else load)(folder / str(number), wrapped, optimizer)
        assert_counts(model.head)

    model = counting() if not saves else make_models()[0]
    (save_by_dcp if saves else load_by_dcp)(folder / "no counts", model, adamw(model))
    if not saves:
        assert_counts(model.head, filled=False)

    mesh = init_device_mesh("cpu", (size,))
    model = counting(filled=saves, group=mesh)
    (te.save_checkpoint if saves else te.load_checkpoint)(folder / "mesh", model)
    assert_counts(model.head)
    for options in {}, {"group": mesh}:
        model = counting(filled=False, **options)
        model.load_state_dict(through_a_file(counting().state_dict(), folder / f"{rank}.pt"))
        assert_counts(copy.deepcopy(model).head)
    dist.barrier()


def test_every_route_reshards_counts(tmp_path):
    run_ranks(2, check_routes, tmp_path, True)
    run_ranks(3, check_routes, tmp_path, False)


class Counter(te.DistributedFCSoftmax):
    __annotations__ = te.DistributedFCSoftmax.__annotations__ | dict.fromkeys(
        ["class_counts", "counted_steps"], torch.Tensor | None
    )

    def forward(self):
        self._keep_counts()
        steps = self.counted_steps
        assert steps is not None
        return steps.add_(1)


@pytest.mark.parametrize("how", [pytest.param("script", marks=needs_torchscript), "compile"])
def test_a_program_starts_and_saves_counts(how):
    head = Counter(FEATURES, CLASSES)
    if how == "script":
        head = torch.jit.script(head)
    else:
        head.compile(backend="eager", fullgraph=True)
    head(), head()
    assert head.double().state_dict()["counted_steps"] == 2
    head.load_state_dict(nn.Linear(FEATURES, CLASSES).state_dict())
    assert head() == 1


def test_counts_of_a_layer_that_was_dropped_from_the_state_are_ignored():
    state = counting().head.state_dict()
    del state["weight"], state["bias"]
    head = counting(CLASSES + 5, filled=False).head
    assert head.load_state_dict(state, strict=False).missing_keys == ["weight", "bias"]
    assert_counts(head, filled=False)
