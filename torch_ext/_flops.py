"""Tells `FlopCounterMode` what the loss, the log-probabilities and the rankings cost.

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
_UNIT_GRADS, _SAMPLE, _FINISHED, _FIRST_SAVED = 4, 6, 10, 2
_ALL_LISTED, _FIRST_SAVED_OF_LOG_PROBS = 6, 3
_REPLICATED_INPUT = 5


def _product(weight: Size, outputs: Sequence[Size], first: int = 0) -> int:
    """`outputs` are forward's, from the place `first` on."""
    rows, sampled = outputs[_UNIT_GRADS - first][0], outputs[_SAMPLE - first][0]
    return 2 * rows * weight[1] * (sampled or weight[0])


def _matrices(gradients: Sequence[Size]) -> int:
    """How many of the input's and the weight's there are. Unwanted ones are [0]."""
    return sum(len(gradient) == 2 for gradient in gradients[:2])


def _forward(input: Size, weight: Size, *_: Any, out_shape: Sequence[Size]) -> int:
    return (1 + _matrices(out_shape[_FINISHED:])) * _product(weight, out_shape)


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
    if _matrices(saved[_FINISHED - _FIRST_SAVED :]):
        return 0
    return _matrices(out_shape) * _product(weight, saved, _FIRST_SAVED)


def _log_probs(input: Size, weight: Size, *_: Any, out_shape: Sequence[Size]) -> int:
    return 2 * out_shape[_ALL_LISTED][0] * weight[0] * weight[1]


def _log_probs_backward(
    incoming: Size,
    input: Size,
    weight: Size,
    bias: Size | None,
    saved: Sequence[Size],
    *_: Any,
    out_shape: Sequence[Size],
) -> int:
    rows = saved[_ALL_LISTED - _FIRST_SAVED_OF_LOG_PROBS][0]
    return _matrices(out_shape) * 2 * rows * weight[0] * weight[1]


def _ranking(input: Size, weight: Size, *others: Any, out_shape: object) -> int:
    """Of topk and target_rank, whose tensors are followed by the same arguments."""
    place = next(place for place, other in enumerate(others) if isinstance(other, str))
    group, rank_rows, _, integers = others[place : place + 4]
    senders = process_group(group).size() if group and not integers[_REPLICATED_INPUT] else 1
    return 2 * (senders * rank_rows if senders > 1 else input[0]) * weight[0] * weight[1]


def _register(counter: ModuleType) -> None:
    formulas = {
        "fc_softmax_forward": _forward,
        "fc_softmax_backward": _backward,
        "fc_log_probs_forward": _log_probs,
        "fc_log_probs_backward": _log_probs_backward,
        "fc_topk": _ranking,
        "fc_target_rank": _ranking,
    }
    for name, formula in formulas.items():
        ops = [getattr(torch.ops.torch_ext, prefix + name) for prefix in ("_", "_sharded_")]
        counter.register_flop_formula(ops)(formula)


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
