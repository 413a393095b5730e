"""Tells `FlopCounterMode` what the loss and `topk` cost.

They count as the `F.linear` that they replace, on the rows and classes that this rank works on.
Logits that backward computes again do not count.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch
from torch import Size

from torch_ext import _library  # noqa: F401 (the library registers the ops)
from torch_ext._groups import process_group

_COUNTER = "torch.utils.flop_counter"
# Places in the internal ops' lists, which stored programs rely on, so they never move.
_UNIT_GRADS, _SAMPLE, _FIRST_SAVED = 4, 6, 2
_REPLICATED_INPUT = 5


def _product(weight: Size, outputs: Sequence[Size], first: int = 0) -> int:
    """`outputs` are forward's, from the place `first` on."""
    rows, sampled = outputs[_UNIT_GRADS - first][0], outputs[_SAMPLE - first][0]
    return 2 * rows * weight[1] * (sampled or weight[0])


def _forward(input: Size, weight: Size, *_: Any, out_shape: Sequence[Size]) -> int:
    return _product(weight, out_shape)


def _backward(
    grad: Size,
    input: Size,
    weight: Size,
    bias: Size | None,
    target: Size,
    class_weight: Size | None,
    saved: Sequence[Size],
    *_: Any,
    out_shape: Sequence[Size],
) -> int:
    matrices = sum(len(gradient) == 2 for gradient in out_shape)  # unwanted ones are [0]
    return matrices * _product(weight, saved, _FIRST_SAVED)


def _topk(input: Size, weight: Size, *_: Any, out_shape: Sequence[Size]) -> int:
    return 2 * input[0] * weight[0] * weight[1]


def _sharded_topk(
    input: Size,
    weight: Size,
    bias: Size | None,
    shard: Size,
    group: str,
    rank_rows: int,
    reals: list[float],
    integers: list[int],
    *_: Any,
    out_shape: Sequence[Size],
) -> int:
    senders = 1 if integers[_REPLICATED_INPUT] else process_group(group).size()
    return 2 * senders * rank_rows * weight[0] * weight[1]


def _register(counter: ModuleType) -> None:
    ops, formula_for = torch.ops.torch_ext, counter.register_flop_formula
    formula_for([ops._fc_softmax_forward, ops._sharded_fc_softmax_forward])(_forward)
    formula_for([ops._fc_softmax_backward, ops._sharded_fc_softmax_backward])(_backward)
    formula_for(ops._fc_topk)(_topk)
    formula_for(ops._sharded_fc_topk)(_sharded_topk)


class _RegisterOnImport:
    """The counter imports Triton, which takes a quarter of a second, and a mode copies the formulas
    when it is made. So they have to be added right when someone else imports it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(module)

            loader.exec_module = execute_and_register
        return spec


if _COUNTER in sys.modules:
    _register(sys.modules[_COUNTER])
else:
    sys.meta_path.insert(0, _RegisterOnImport())
