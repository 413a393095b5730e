"""The head's logits, lookups and whole parameters, as scriptable functions of its shard."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_scripting

from torch_ext._agreement import (
    Layout,
    LayoutFields,
    agree,
    check_replicas,
    class_range,
    shard_size,
    size_mistake,
)
from torch_ext._compat import is_exporting
from torch_ext._lookup import check_ids, look_up_and_check, look_up_own


def _pad_rows(tensor: Tensor, rows: int) -> Tensor:
    return F.pad(tensor, [0, 0] * (tensor.dim() - 1) + [0, rows - tensor.size(0)])


def _first_rows(tensor: Tensor, dim: int, count: int) -> Tensor:
    if not is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
        if is_compiling():
            # A slice's layout would depend on whether it is the whole, and fix the row count.
            return tensor.index_select(dim, torch.arange(count, device=tensor.device))
    return tensor.narrow(dim, 0, count)


def _layer_mistake(name: str, tensor: Tensor, weight: Tensor, layout: Layout) -> str:
    if tensor.device == weight.device:
        return size_mistake(layout, weight)
    return f"expected {name} on the head's device, {weight.device}, but got {tensor.device}"


def _local_logits(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    softcap: float | None,
    cosine_scale: float | None,
    cosine_scale_tensor: Tensor | None,
    temperature: float,
) -> Tensor:
    if cosine_scale is not None:
        wide = torch.promote_types(weight.dtype, torch.float32)
        lengths = torch.linalg.vector_norm(weight, 2, [1], dtype=wide).clamp_min(1e-12)
        row_lengths = torch.linalg.vector_norm(rows, 2, [-1], True, dtype=wide).clamp_min(1e-12)
        directions = (rows / row_lengths).to(weight.dtype)
        factors = lengths.reciprocal_().mul_(cosine_scale / temperature)
        if cosine_scale_tensor is not None:
            factors.mul_(cosine_scale_tensor.detach())
        return F.linear(directions, weight).mul_(factors)
    scores = F.linear(rows, weight, bias)
    if softcap is not None:
        return scores.div_(softcap).tanh_().mul_(softcap / temperature)
    return scores if temperature == 1 else scores.div_(temperature)


def logits(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    softcap: float | None,
    cosine_scale: float | None,
    cosine_scale_tensor: Tensor | None,
    temperature: float,
    record: Tensor,
    fields: LayoutFields,
    verify_replicas: bool,
) -> Tensor:
    layout = Layout(*fields)
    weight, bias = weight.detach(), None if bias is None else bias.detach()
    features, count = weight.size(1), 0
    mistake = _layer_mistake("input", input, weight, layout)
    if input.dim() == 0 or input.size(-1) != features:
        mistake = f"expected input of shape [..., {features}], but got {list(input.shape)}"
    elif not input.is_floating_point():
        mistake = "expected input to have a floating-point dtype, but got another"
    else:
        count = input.numel() // features
    product_bytes = F.linear(weight[:0], weight[:0]).element_size() if layout.ranks > 1 else 0
    padded = agree("logits", layout, weight, record, count, product_bytes, mistake)

    rows = input.detach()
    if rows.dtype != weight.dtype:
        rows = rows.to(weight.dtype)
    layer = weight, bias, softcap, cosine_scale, cosine_scale_tensor, temperature
    if layout.ranks == 1:
        return _local_logits(rows, *layer)

    rows = rows.reshape(count, features)
    if not layout.replicated_input:
        rows = torch.ops.torch_ext.all_gather(_pad_rows(rows, padded), layout.group)
    elif verify_replicas:
        check_replicas("logits", layout, rows, may_wait=True)
    scores = _local_logits(rows, *layer)
    width = shard_size(layout)
    if weight.size(0) < width:
        scores = F.pad(scores, [0, width - weight.size(0)])
    if layout.replicated_input:
        scores = torch.ops.torch_ext.all_gather(scores, layout.group)
    else:
        scores = torch.ops.torch_ext._all_to_all(scores, layout.group)
    blocks = _first_rows(scores.view(layout.ranks, padded, width), 1, count)
    remaining = [max(layout.classes - r * width, 0) for r in range(layout.ranks)]
    scores = torch.cat([blocks[r, :, :classes] for r, classes in enumerate(remaining)], 1)
    return scores.view(list(input.shape[:-1]) + [layout.classes])  # noqa: RUF005 (TorchScript)


def _without_gradient(tensor: Tensor) -> Tensor:
    if not is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
        if is_exporting():  # decomposing an exported program turns detach into a plain alias
            return tensor.view(torch.uint8).view(tensor.dtype)
    return tensor.detach()


def embed(
    ids: Tensor, weight: Tensor, record: Tensor, fields: LayoutFields, sparse: bool
) -> Tensor:
    layout = Layout(*fields)
    mistake = _layer_mistake("ids", ids, weight, layout)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        mistake = "expected ids to have an integer dtype, but got another"
    needs_grad = torch.is_grad_enabled() and weight.requires_grad
    count = ids.numel()
    padded = agree("embed", layout, weight, record, count, int(needs_grad), mistake)

    if layout.ranks == 1:
        return look_up_and_check(ids.long(), weight, sparse)

    rows = ids.flatten().long()
    may_wait = layout.max_rows is None
    if layout.replicated_input:
        check_replicas("embed", layout, rows, may_wait)
        check_ids(rows, layout.classes)
    else:
        padding = -(1 << 62)  # no class, or it would be in a sparse gradient
        rows = F.pad(rows.clamp_min(padding + 1), [0, padded - count], value=float(padding))
        rows = torch.ops.torch_ext.all_gather(rows, layout.group)
        check_ids(rows.masked_fill(rows == padding, 0), layout.classes)

    local = look_up_own(rows, weight, class_range(layout)[0], sparse, may_wait)
    fixed = _without_gradient(local)
    if layout.replicated_input:
        # Every rank gets the whole gradient, so backward has nothing to exchange.
        vectors = torch.ops.torch_ext.all_reduce(fixed, "sum", layout.group) + (local - fixed)
    else:
        # The same values, with the gradient of the mean over ranks and not of the sum.
        local = torch.lerp(fixed, local, 1 / layout.ranks)
        vectors = _first_rows(
            torch.ops.torch_ext.reduce_scatter(local, "sum", layout.group), 0, count
        )
    return vectors.view(list(ids.shape) + [weight.size(1)])  # noqa: RUF005 (TorchScript)


def whole_layer(
    weight: Tensor, bias: Tensor | None, record: Tensor, layout: Layout
) -> tuple[Tensor, Tensor | None]:
    """Copies of all ranks' classes."""
    agree("to_linear", layout, weight, record, 0, int(bias is None), size_mistake(layout, weight))

    def whole(own: Tensor) -> Tensor:
        if layout.ranks == 1:
            return own.clone()  # as in a deep copy, the layout stays
        own = _pad_rows(own, shard_size(layout)) if len(own) < shard_size(layout) else own
        return torch.ops.torch_ext.all_gather(own, layout.group)[: layout.classes]

    return whole(weight.detach()), None if bias is None else whole(bias.detach())
