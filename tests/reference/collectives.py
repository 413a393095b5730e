"""The collectives in one process: from every rank's input to every rank's output."""

import torch
from torch import Tensor

OPS = ["sum", "mean", "prod", "max", "min"]


def reduce(inputs: list[Tensor], op: str) -> Tensor:
    result = inputs[0]
    for other in inputs[1:]:
        if op in ("max", "min"):
            keeps = result >= other if op == "max" else result <= other
            result = torch.where(keeps | result.isnan(), result, other)
        else:
            result = result * other if op == "prod" else result + other
    if op == "mean":
        return result / len(inputs) if result.is_floating_point() else result // len(inputs)
    return result


def all_reduce(inputs: list[Tensor], op: str) -> list[Tensor]:
    return [reduce(inputs, op)] * len(inputs)


def reduce_scatter(inputs: list[Tensor], op: str) -> list[Tensor]:
    return list(reduce(inputs, op).tensor_split(len(inputs)))


def all_gather(inputs: list[Tensor]) -> list[Tensor]:
    return [torch.cat(torch.atleast_1d(inputs))] * len(inputs)
