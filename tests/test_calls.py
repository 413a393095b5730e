"""The package's functions treat subclasses, modes and arguments as PyTorch's ops do."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ext as te


def test_a_subclass_sees_the_op_and_wraps_its_result():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.randn(3)
    assert type(te.minimum(x, x.as_subclass(Watched))) is Watched
    assert seen == [torch.ops.torch_ext.minimum]


def test_modes_see_the_op():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    class Dispatch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    x = torch.randn(3)
    for mode in (Functions(), Dispatch()):
        with mode:
            te.maximum(x, x)
    assert seen == [torch.ops.torch_ext.maximum, torch.ops.torch_ext._extremum.default]


def test_fx_traces_the_op():
    graph = torch.fx.symbolic_trace(lambda x: te.channel_shuffle(x, 2)).graph
    assert torch.ops.torch_ext.channel_shuffle in [node.target for node in graph.nodes]


def test_numbers_of_other_types_are_converted():
    x, weight, target = torch.randn(2, 4, 3), torch.randn(5, 3), torch.randint(5, (2, 4))
    assert torch.equal(te.channel_shuffle(x, np.int64(2)), te.channel_shuffle(x, 2))
    losses = [te.fc_softmax_loss(x, weight, target, softcap=cap) for cap in (2, 2.0)]
    assert torch.equal(*losses)


@pytest.mark.parametrize("groups", ["2", None, 2.0, 2**70])
def test_an_argument_of_the_wrong_type_is_named(groups):
    with pytest.raises(RuntimeError, match="groups"):
        te.channel_shuffle(torch.randn(2, 4, 3), groups)


def test_errors_keep_their_python_class():
    with pytest.raises(IndexError, match="class ids"):
        te.fc_softmax_loss(torch.randn(1, 3), torch.randn(5, 3), torch.tensor([5]))
    with pytest.raises(TypeError, match="integer"):
        te.fc_softmax_loss(torch.randn(1, 3), torch.randn(5, 3), torch.tensor([0.5]))
