"""Random cases of the collectives, for ranks whose default group is on shm."""

import functools

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives  # registers the gradients of its ops
import torch.distributed.nn.functional as differentiable

import torch_ext as te
from benchmarks.draw.dice import Dice, Draw

RANKS = 2
functional = torch.ops._c10d_functional


@functools.cache
def gloo() -> dist.ProcessGroup:
    return dist.new_group(backend="gloo")


def stock_collectives(name: str, op: str) -> tuple[dict, dict]:
    """Both of torch.distributed's differentiable kinds, on Gloo."""
    group, group_name = gloo(), gloo().group_name
    op_name = {"prod": "product", "mean": "sum"}.get(op, op)
    reduce_op = getattr(dist.ReduceOp, op_name.upper())

    def by_op(input):
        input = input.contiguous()
        if name == "all_gather":
            output = functional.all_gather_into_tensor(input, RANKS, group_name)
        elif name == "all_reduce":
            output = functional.all_reduce(input, op_name, group_name)
        else:
            output = functional.reduce_scatter_tensor(input, op_name, RANKS, group_name)
        return functional.wait_tensor(output)

    def by_function(input):
        if name == "all_gather":
            return torch.cat(differentiable.all_gather(input, group))
        if name == "all_reduce":
            return differentiable.all_reduce(input, reduce_op, group)
        parts = input.chunk(RANKS)
        return differentiable.reduce_scatter(
            input.new_empty(parts[0].shape), parts, reduce_op, group
        )

    def finish(peer):
        return (lambda input: peer(input) / RANKS) if op == "mean" else peer

    return {"functional": finish(by_op)}, {"nn.functional": finish(by_function)}


def collective(dice: Dice, name: str) -> Draw:
    op = (
        "sum" if name == "all_gather" else dice.choice(["sum", "sum", "mean", "prod", "max", "min"])
    )
    if op != "mean" and dice.chance(0.15):
        dice.dtype = dice.choice([torch.uint8, torch.int32, torch.int64])  # Gloo has these
    width = dice.size(1, 1024)
    torch.manual_seed(dice.getrandbits(32) + dist.get_rank())
    input = dice.tensor(RANKS * max(1, dice.elements() // 8 // width), width)
    if op in ("sum", "mean"):  # PyTorch has no true gradients for the others
        dice.want_gradients(input)
    backend = dice.choice(["shm", "Gloo"])
    options = {"group": gloo() if backend == "Gloo" else None}
    options |= {} if name == "all_gather" else {"op": op}
    module = getattr(te.distributed, name.title().replace("_", ""))(**options)
    as_module, function = dice.chance(0.3), getattr(te.distributed, name)
    return Draw(
        f"{type(module).__name__ if as_module else name} {op} {list(input.shape)} on {backend}",
        [input],
        module if as_module else functools.partial(function, **options),
        *stock_collectives(name, op),
        peers_trace=False,  # the tracer of PyTorch 2.15 refuses their group argument
    )


NAMES = ["reduce_scatter", "all_gather", "all_reduce"]
FAMILIES = {"collectives": [functools.partial(collective, name=name) for name in NAMES]}
