"""Finds out whether an optimizer updates a matrix's rows independently of one another."""

import contextlib
import copy
import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_ext import _compat

# Large enough for optimizers to factor their state. A row is one block of the 8-bit ones.
_ROWS, _COLUMNS, _STEPS = 128, 256, 3


def couples_rows(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Tries `group`'s settings on two matrices that have only their first rows in common."""
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        return False  # the one that it wraps is tried by itself
    generator = torch.Generator().manual_seed(0)
    shape = _STEPS + 1, _ROWS, _COLUMNS
    calm = torch.randn(shape, dtype=torch.float64, device="cpu", generator=generator)
    # The gradients are orthogonal to the rows, as with a cosine, and in the second trial are not.
    calm[1:] -= calm[0] * (calm[1:] * calm[0]).sum(2, True) / calm[0].square().sum(1, True)
    steady = calm.clone()
    steady[:, 1:] = 7 * calm[0, 1:]
    # Some optimizers have kernels only for a GPU, and none for float64.
    places = ("cpu", torch.float64), (group["params"][0].device, torch.float32)
    # Some, like Adagrad, expect the state that their constructor has made.
    matrices = [each for each in group["params"] if each.dim() == 2 and each.numel() > 0]
    states: list[Any] = [{}, *(optimizer.state.get(each, {}) for each in matrices[:1])]
    for state, place in itertools.product(states, places):
        with contextlib.suppress(Exception):
            first, second = (
                _first_rows_change(optimizer, group, state, each.to(*place))
                for each in (calm, steady)
            )
            return not torch.allclose(first, second, rtol=1e-6, atol=1e-12, equal_nan=True)
    return False  # it steps only the parameters that it was made for, so there is no telling


def _first_rows_change(
    optimizer: Optimizer, group: dict[str, Any], state: dict[str, Any], values: Tensor
) -> Tensor:
    """`values` holds the matrix, and then its gradient in each step."""
    matrix = nn.Parameter(values[0].clone())
    trial = object.__new__(type(optimizer))
    options = {**_own_copy(group), "params": [matrix]}
    if group.get("lr") is not None:  # a warm-up's would hide everything
        options["lr"] = 0.01
    vars(trial).update(_own_copy(vars(optimizer)), state=defaultdict(dict), param_groups=[options])
    trial.state[matrix] = {name: _fitted(value, matrix) for name, value in _own_copy(state).items()}
    with torch.random.fork_rng(devices=[values.device] if values.is_cuda else []):
        torch.default_generator.manual_seed(0)
        if values.is_cuda:
            torch.cuda.default_generators[values.device.index].manual_seed(0)
        for matrix.grad in values[1:]:
            _compat.step_without_hooks(trial, lambda: torch.tensor(1.0))
    return matrix[0].detach() - values[0, 0]


def _fitted(value: Any, matrix: Tensor) -> Any:
    """An entry of another matrix's state, remade for `matrix` from its first element."""
    if not isinstance(value, Tensor) or value.dim() != 2:
        return value
    shape = [1 if size == 1 else own for size, own in zip(value.shape, matrix.shape, strict=True)]
    return matrix.new_full(shape, float(value[0, 0]))


def _own_copy(attributes: dict[str, Any]) -> dict[str, Any]:
    """Counters and lists that a step changes in place must stay as they are in the original."""

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone() if value.numel() == 1 else value
        return copy.copy(value) if isinstance(value, (list, dict)) else value

    return {name: copied(value) for name, value in attributes.items()}
