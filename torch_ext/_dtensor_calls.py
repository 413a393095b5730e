"""Runs the loss, the log-probabilities and a head's calls on the local parts of DTensors."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard

from torch_ext import _groups
from torch_ext._agreement import Layout
from torch_ext._cosine import COSINE_OPTIONS

# All ranks of a group sweep the same rows, so nothing is padded, and none has to wait to learn
# how many the others have.
ANY_ROWS = 1 << 62


class Rows:
    """How the rows of a call are spread over a mesh.

    The ranks along `class_axis` hold different classes, so they all need the same rows. Along the
    other axes the rows stay as they are split.
    """

    def __init__(self, op: str, input: DTensor, row_dims: int, class_axis: int | None) -> None:
        self.op, self.mesh, self.shape = op, input.device_mesh, input.shape[:row_dims]
        self.class_axis = class_axis
        self.given = [
            each if isinstance(each, Shard) and each.dim < row_dims else Replicate()
            for each in input.placements
        ]
        self.swept = [
            Replicate() if axis == class_axis else each for axis, each in enumerate(self.given)
        ]
        self.are_split = any(each.is_shard() for each in self.swept)

    def local(self, name: str, tensor: Tensor) -> Tensor:
        """This rank's rows of a DTensor, or of a whole plain tensor."""
        if not isinstance(tensor, DTensor) and tensor.shape[: len(self.shape)] != self.shape:
            raise ValueError(
                f"{self.op}: expected {name} to be a DTensor, or plain and of the whole shape "
                f"{list(self.shape)}, but got {list(tensor.shape)}"
            )
        return self._place(name, tensor, self.swept).to_local()

    def layer(self, name: str, tensor: Tensor) -> Tensor:
        """This rank's classes of a weight or bias."""
        placements = [
            Shard(0) if axis == self.class_axis else Replicate() for axis in range(self.mesh.ndim)
        ]
        return self._shared_by_rows(name, tensor, placements)

    def cosine_option(self, name: str, tensor: Tensor) -> Tensor:
        """A scalar for all rows, or this rank's rows of a margin."""
        if name != "cosine_scale" and (tensor.shape == self.shape or tensor.numel() != 1):
            return self.local(name, tensor)
        # Without a dimension, it cannot pass for the margin of a rank's only row.
        return self._shared_by_rows(name, tensor, _whole(self.mesh)).squeeze()

    def per_row(self, local: Tensor) -> DTensor:
        """A result for the swept rows, split as the input's rows were."""
        whole = torch.empty([*self.shape, *local.shape[len(self.shape) :]], device="meta")
        result = DTensor.from_local(
            local, self.mesh, self.swept, shape=whole.shape, stride=whole.stride()
        )
        return result.redistribute(placements=self.given)

    def total(self, local: Tensor) -> DTensor:
        """The sum of a scalar over the ranks that swept different rows."""
        parts = [Partial() if each.is_shard() else each for each in self.swept]
        return DTensor.from_local(local, self.mesh, parts).redistribute(
            placements=_whole(self.mesh)
        )

    def _shared_by_rows(self, name: str, tensor: Tensor, placements: Sequence[Placement]) -> Tensor:
        pairs = zip(placements, self.swept, strict=True)
        grads = [Partial() if rows.is_shard() else each for each, rows in pairs]
        return self._place(name, tensor, placements).to_local(grad_placements=grads)

    def _place(self, name: str, tensor: Tensor, placements: Sequence[Placement]) -> DTensor:
        placed = _lift(tensor, self.mesh)
        if placed.device_mesh != self.mesh:
            raise ValueError(
                f"{self.op}: expected {name} on input's mesh, {self.mesh}, but got "
                f"{placed.device_mesh}"
            )
        return placed.redistribute(placements=placements)


def _whole(mesh: DeviceMesh) -> list[Placement]:
    return [Replicate()] * mesh.ndim


def _lift(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh, _whole(mesh))


def _rows_for(op: str, input: Tensor, weight: Tensor, others: Iterable[Tensor | None]) -> Rows:
    mesh = next(each.device_mesh for each in (input, weight, *others) if isinstance(each, DTensor))
    placements = weight.placements if isinstance(weight, DTensor) else ()
    class_axes = [axis for axis, each in enumerate(placements) if each == Shard(0)]
    return Rows(op, _lift(input, mesh), input.dim() - 1, max(class_axes, default=None))


def _placement(rows: Rows, input: Tensor, weight: Tensor) -> dict[str, Any]:
    """The arguments by which a sharded op knows where the classes and rows are."""
    axis = rows.class_axis
    return {
        # DTensors know their places, and need no record of them.
        "shard": torch.empty(0, dtype=torch.int64, device=input.device),
        "num_classes": len(weight),
        "group": "" if axis is None else _groups.group_name(rows.mesh.get_group(axis)),
        "replicated_input": True,
        "verify_replicas": not isinstance(input, DTensor) and not torch.compiler.is_compiling(),
        "max_rows": ANY_ROWS,
    }


def fc_softmax_loss(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    *options: Any,
) -> Tensor:
    """Takes the op's arguments, of which some are DTensors. Plain ones count as replicated."""
    numbers, temperature, cosines = options[:-4], options[-4], options[-3:]
    rows = _rows_for("fc_softmax_loss", input, weight, [target, bias, class_weight, *cosines])
    own_target = rows.local("target", target)
    if isinstance(class_weight, DTensor):
        class_weight = class_weight.full_tensor()
    own_cosines = {
        f"{name}_tensor": rows.cosine_option(name, tensor)
        for name, tensor in zip(COSINE_OPTIONS, cosines, strict=True)
        if tensor is not None
    }
    divides_later = reduction == "mean" and rows.are_split
    loss, _ = torch.ops.torch_ext.sharded_fc_softmax_loss(
        rows.local("input", input),
        rows.layer("weight", weight),
        own_target,
        None if bias is None else rows.layer("bias", bias),
        class_weight,
        "sum" if divides_later else reduction,
        ignore_index,
        *numbers,
        **_placement(rows, input, weight),
        sample_rate=1.0,
        temperature=temperature,
        **own_cosines,
        needs_correct=False,
    )
    result: Any = rows.per_row(loss) if reduction == "none" else rows.total(loss)
    if divides_later:
        ids = own_target.long()
        counted = ids != ignore_index
        weights = counted if class_weight is None else class_weight[ids * counted] * counted
        result = result / rows.total(weights.sum(dtype=loss.dtype))
    return result if isinstance(input, DTensor) else result.to_local()


def fc_log_probs(
    input: Tensor,
    weight: Tensor,
    ids: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    softcap: float | None,
    temperature: float,
    entropy: bool,
    workspace_mib: float | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As `fc_softmax_loss` here. The entropy is None unless it is asked for."""
    rows = _rows_for("fc_log_probs", input, weight, [ids, bias])
    log_probs, logsumexp, entropies = torch.ops.torch_ext.sharded_fc_log_probs(
        rows.local("input", input),
        rows.layer("weight", weight),
        rows.local("ids", ids),
        None if bias is None else rows.layer("bias", bias),
        ignore_index,
        softcap,
        temperature,
        entropy,
        workspace_mib,
        cosine_scale=None,
        cosine_scale_tensor=None,
        **_placement(rows, input, weight),
    )

    def place(result: Tensor) -> Tensor:
        return rows.per_row(result) if isinstance(input, DTensor) else result

    return place(log_probs), place(logsumexp), place(entropies) if entropy else None


def call_head(
    method: Any, layout: Layout, input: DTensor, row_dims: int, arguments: dict[str, Any]
) -> Any:
    """Calls `method` on all rows of `input`, whose mesh must be the head's."""
    op, mesh = "DistributedFCSoftmax", input.device_mesh
    if mesh.ndim != 1 or _groups.group_name(mesh.get_group()) != layout.group:
        raise ValueError(f"{op}: expected a DTensor on the head's mesh, but got one on {mesh}")
    rows = Rows(op, input, row_dims, class_axis=0)
    own = {
        name: (rows.cosine_option if name in COSINE_OPTIONS else rows.local)(name, value)
        for name, value in arguments.items()
        if isinstance(value, Tensor)
    }
    layout = Layout(layout.group, layout.rank, layout.ranks, layout.classes, True, ANY_ROWS)
    results = method(layout, rows.local("input", input), **{**arguments, **own})

    def place(result: Tensor | None) -> DTensor | None:
        if result is None:
            return None
        return rows.per_row(result) if result.dim() > 0 else rows.total(result)

    return tuple(map(place, results)) if isinstance(results, tuple) else place(results)
