"""Files that this and earlier versions wrote must still load, and mean the same."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import torch_ext as te
from tests import internal_calls
from tests.conftest import needs_torchscript
from tests.fixture_models import (
    EXTRA,
    FEATURES,
    FIXTURES,
    EveryOp,
    layer_state,
    make_training_state,
    ramp,
)
from tests.ranks import run_ranks

VERSIONS = pytest.mark.parametrize("version", sorted(path.name for path in FIXTURES.iterdir()))
RECORDINGS = pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("*/internal_calls.jsonl")), ids=lambda path: path.parent.name
)


def load_checkpoint(rank, size, version):
    model, optimizer = make_training_state()
    assert te.load_checkpoint(FIXTURES / version / "checkpoint", model, optimizer) == EXTRA
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert_close(dict(model.backbone.state_dict()), layer_state(2))
    assert_close(dict(model.head.to_linear().state_dict()), layer_state(3))
    for parameter in model.parameters():
        assert_close(optimizer.state[parameter]["momentum_buffer"], -parameter.detach())


@VERSIONS
def test_checkpoint_of_two_ranks_loads_on_one_and_three(version):
    load_checkpoint(0, 1, version)
    run_ranks(3, load_checkpoint, version)


def run_every_op(rank, size, version):
    def results(model, count=None):
        x = ramp(3, FEATURES).requires_grad_()
        outputs = model(x, torch.tensor([4, 0, 1]))[:count]
        total = sum(output.square().sum() for output in outputs)
        return outputs, torch.autograd.grad(total, [x, *model.parameters()])

    stored = results(torch.jit.load(FIXTURES / version / "every_op.pt"))
    assert_close(stored, results(EveryOp(), len(stored[0])))


@needs_torchscript
@VERSIONS
def test_torchscript_file_runs(version):
    run_ranks(1, run_every_op, version)


@needs_torchscript
def test_this_version_has_a_file_with_every_public_op():
    graph = str(torch.jit.load(FIXTURES / te.__version__ / "every_op.pt").inlined_graph)
    names = torch._C._dispatch_get_all_op_names()
    public = [name for name in names if name.startswith("torch_ext::") and "::_" not in name]
    assert len(public) >= 14
    assert [name for name in public if f"{name}(" not in graph] == []


@VERSIONS
def test_schemas_stay_compatible(version):
    """Internal ops too: AOTInductor's packages and decomposed programs call them by name."""
    schemas = (FIXTURES / version / "schemas.txt").read_text().splitlines()
    assert schemas
    for old in map(torch._C.parse_schema, schemas):
        now = getattr(torch.ops.torch_ext, old.name.removeprefix("torch_ext::")).default._schema
        assert now.is_backward_compatible_with(old), f"{old} became {now}"


@pytest.mark.kernels
@RECORDINGS
def test_recorded_internal_calls_give_the_same_results(path):
    calls = internal_calls.load(path)
    assert_close(list(internal_calls.replay(calls)), [call["results"] for call in calls])


@RECORDINGS
def test_lists_of_options_grow_only_at_the_end(path):
    """This also pins the options that change nothing in one process."""
    for old, new in zip(internal_calls.load(path), internal_calls.record(), strict=False):
        assert old["op"] == new["op"]
        for stored, made in zip(*map(internal_calls.lists_of, (old, new)), strict=True):
            assert stored == made[: len(stored)]


def test_recorded_calls_tell_all_options_apart():
    calls = internal_calls.record()
    for lists in zip(*map(internal_calls.lists_of, calls), strict=True):
        assert all(a != b for a, b in itertools.combinations(zip(*lists, strict=True), 2))


def test_missing_options_take_their_defaults_and_unknown_ones_are_refused():
    call = internal_calls.record()[0]
    *others, reals, integers = call["arguments"]
    forward = torch.ops.torch_ext._fc_softmax_forward
    with torch.no_grad():
        assert_close(forward(*others, reals[:3], integers[:3])[:2], call["results"])
        for longer in [([*reals, 0.0], integers), (reals, [*integers, 0])]:
            with pytest.raises(RuntimeError, match="made by a newer version of torch_ext"):
                forward(*others, *longer)
