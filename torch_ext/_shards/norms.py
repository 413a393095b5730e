"""A gradient's norm that already covers all ranks, and so must not be summed over them again."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ext import _compat, _groups
from torch_ext._shards.mark import Mark
from torch_ext._shards.sparse import GradientSubclass

# The steps from the norms of single gradients to a sum of their powers.
_CONVERSIONS = {"clone", "cpu", "cuda", "detach", "double", "float", "to"}
_RESHAPES = {"cat", "reshape", "squeeze", "stack", "unsqueeze", "view"}
_SUMS = {"add", "linalg_vector_norm", "norm", "sum"}
_OVERWRITES = {"copy_", "fill_", "zero_", "__setitem__"}
_FIXED_POWERS = {"square": 2.0, "sqrt": 0.5} | dict.fromkeys(_CONVERSIONS | _RESHAPES | _SUMS, 1.0)


class WholeNorm(GradientSubclass):
    """An ordinary tensor, but that an all-reduce of its square or a higher power is refused.

    That is how code which takes norms to be local makes a global one. The norm itself may be
    reduced, since loggers average it over the ranks.
    """

    mark: Mark
    exponent: float

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        leaves = [] if torch.compiler.is_compiling() else _compat.flatten((args, kwargs))[0]
        if not (norms := [leaf for leaf in leaves if isinstance(leaf, cls)]):
            with _compat.subclasses_as_plain():
                return func(*args, **kwargs)
        mark, exponent = norms[0].mark, max(norm.exponent for norm in norms)
        if exponent > 1 and _sums_over_holders(name, args, kwargs, mark):
            raise RuntimeError(
                "DistributedFCSoftmax: this norm of the head's gradient already covers all ranks, "
                "so all_reduce would count each class several times. Drop the all_reduce"
            )
        with _compat.disguised_as_plain(norms):  # other subclasses among the arguments keep a say
            result = func(*args, **kwargs)
        if name in _OVERWRITES:
            exponents = [norm.exponent for norm in norms if norm is not args[0]]
            as_whole_norm(args[0], mark, max(exponents, default=0))
        power = _power(name, args, len(norms))
        return result if power is None else as_whole_norm(result, mark, exponent * power)


def _sums_over_holders(name: str, args: Sequence[Any], kwargs: Any, mark: Mark) -> bool:
    if name.partition(".")[0] != "all_reduce":
        return False
    if len(args) == 3 and isinstance(args[2], str):  # an operator: ours, or a functional collective
        return args[1] == "sum" and args[2] != "" and mark.overlaps(_groups.process_group(args[2]))
    return kwargs.get("op") == dist.ReduceOp.SUM and mark.overlaps(kwargs.get("group"))


def _power(name: str, args: Sequence[Any], norm_count: int) -> float | None:
    """That to which the function `name` raises a norm, or None if it makes something else."""
    name = name.strip("_")
    if name in ("pow", "ipow") and len(args) == 2 and isinstance(args[1], (int, float)):
        return args[1]
    if name == "mul" and norm_count == 2:
        return 2
    return _FIXED_POWERS.get(name)


def as_whole_norm(norm: Any, mark: Mark, exponent: float = 1) -> Any:
    if type(norm) in (Tensor, WholeNorm) and not torch.compiler.is_compiling():
        norm.__class__ = WholeNorm
        norm.__dict__.update(mark=mark, exponent=exponent)
    return norm
