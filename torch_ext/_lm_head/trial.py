"""Tries a model on a few tokens, with its own logits and with the stand-in."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from torch_ext import _compat
from torch_ext._dtensors import is_dtensor
from torch_ext._lm_head.call import Call
from torch_ext._lm_head.layer import is_fsdp_unit, run_with_lazy_logits, without_logits
from torch_ext._lm_head.logits import LazyLogits

SEQUENCES, TOKENS = 2, 8
# Larger buffers are quantised weights or tables, which forward only reads.
LARGEST_STATE = 1 << 20
# In these a module keeps its submodules, buffers and hooks.
_TABLES = dict, OrderedDict


def can_run_alone(model: nn.Module) -> bool:
    """Whether this process has all the weights, so that forward involves no other."""
    absent = (each.is_meta or is_dtensor(each) or each.numel() == 0 for each in model.parameters())
    return not any(absent) and not any(map(is_fsdp_unit, model.modules()))


def compare_with_stock(caller: nn.Module, model: Any, path: str) -> None:
    """Refuses `model` unless both ways agree. `caller` is the model, or PEFT's wrapper of it."""
    layer, call = model.get_submodule(path), Call(type(model).__name__, checks=True)
    ids = torch.arange(SEQUENCES * TOKENS, device=next(model.parameters()).device)
    ids = (7 * ids.view(SEQUENCES, TOKENS) + 5) % layer.weight.size(0)

    def forward() -> Any:
        labels = ids.clone()
        labels[0, TOKENS // 2] = -100
        with _training_without_trace(caller):
            return caller(input_ids=ids, labels=labels, return_dict=True)

    # Both runs give the layer the same input, as the rest of the model may not repeat exactly.
    inputs: list[Any] = []

    def repeat_first_input(module: nn.Module, args: Any) -> Any:
        inputs.append(args)
        return inputs[0]

    call.is_grad_enabled = True
    with layer.register_forward_pre_hook(repeat_first_input, prepend=True), torch.enable_grad():
        try:
            own = forward()
        except Exception:
            # It needs other inputs, or a GPU that it is not on yet. Its first step is checked.
            return
        if not isinstance(getattr(own, "loss", None), Tensor):
            call.refuse("it returns no loss for `labels`")
        try:
            ours = run_with_lazy_logits(model, path, call, forward)
            if caller is not model:  # it will get no logits
                stock = model.forward
                with mock.patch.object(
                    model, "forward", lambda *args, **kwargs: without_logits(stock(*args, **kwargs))
                ):
                    run_with_lazy_logits(model, path, call, forward)
        except (TypeError, AttributeError) as error:
            call.refuse(f"it needs its logits as a tensor ({error})")
    if not isinstance(ours.logits, LazyLogits):
        call.refuse(f"its logits are not those of `{path}`")
    call.require_close("a trial's logits", ours.logits.multiply_out(), own.logits, ours.logits.eps)
    call.require_close("a trial's loss", ours.loss, own.loss, ours.logits.eps)


@contextlib.contextmanager
def _training_without_trace(model: nn.Module) -> Iterator[None]:
    """Puts attributes, submodules, running statistics and the random streams back afterwards.

    BigBird, for one, changes its attention for good when it sees a short sequence.
    """
    modes = {module: module.training for module in model.modules()}
    attributes = [vars(module) for module in modes]
    tables = [each for table in attributes for each in table.values() if type(each) in _TABLES]
    saved = [(each, dict(each)) for each in attributes + tables]
    writes = {each: _compat.write_count(each) for each in model.parameters()}
    try:
        model.train()
        for module in modes:
            for name, buffer in list(module.named_buffers(recurse=False)):
                if buffer.numel() <= LARGEST_STATE:
                    setattr(module, name, buffer.clone())
        with torch.random.fork_rng(list({each.device for each in writes if each.is_cuda})):
            yield
    finally:
        # RWKV rescales its weights for each mode, and must not forget which they are in.
        if all(_compat.write_count(each) == count for each, count in writes.items()):
            for table, contents in saved:
                table.clear()
                table.update(contents)
        for module, mode in modes.items():
            module.training = mode
