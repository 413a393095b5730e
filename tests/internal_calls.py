"""The loss's calls to its internal ops, as a decomposed or compiled program stores them.

Those ops take their options as two lists of numbers, whose order no schema pins down.
"""

import json

import torch
from torch.utils._python_dispatch import TorchDispatchMode

ops = torch.ops.torch_ext
FORWARD, BACKWARD, TOPK = "_fc_softmax_forward", "_fc_softmax_backward", "_fc_topk"
SAVED = 6  # backward's argument that takes forward's outputs, after the loss and `correct`
CLASSES = 7

TOPK_OPTIONS = {
    "softcap": None,
    "cosine_scale": None,
    "workspace_mib": 3.0,
    "shard": torch.tensor([0, CLASSES, CLASSES]),
    "num_classes": CLASSES,
    "group": "",
    "replicated_input": False,
    "verify_replicas": False,
    "max_rows": None,
}
LOSS_OPTIONS = TOPK_OPTIONS | {
    "class_weight": None,
    "reduction": "mean",
    "ignore_index": -100,
    "label_smoothing": 0.0,
    "z_loss": 0.0,
    "arc_margin": 0.0,
    "cos_margin": 0.0,
    "sample_rate": 1.0,
}

# Options, what is trained, and the dtype. Any two places of a list differ in one case or more.
CASES = [
    ({"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0}, "input weight bias", torch.float32),
    ({"cosine_scale": 4.0, "arc_margin": 0.2, "cos_margin": 0.3}, "weight", torch.float32),
    ({"reduction": "none", "ignore_index": 1, "max_rows": 6}, "input", torch.float64),
    ({"reduction": "sum", "sample_rate": 0.6, "replicated_input": True}, "bias", torch.float32),
    ({"replicated_input": True, "verify_replicas": True}, "input weight", torch.float32),
]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        if op.namespace == "torch_ext":
            name = op.overloadpacket.__name__
            arguments = list(args)
            if name == BACKWARD:
                arguments[SAVED] = None  # it lives no longer than a step
            self.calls.append({"op": name, "arguments": arguments, "results": shown(name, results)})
        return results


def shown(name, results):
    """The results that reach the user."""
    return list(results[:2] if name == FORWARD else results)


def record():
    """The calls that this version makes."""
    with Recorder() as recorder:
        for options, trained, dtype in CASES:
            shapes = {"input": (3, 4), "weight": (CLASSES, 4), "bias": (CLASSES,)}
            layer = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
            if "cosine_scale" in options:
                layer["bias"] = None
            for name in trained.split():
                layer[name].requires_grad_()
            target = torch.tensor([4, 0, 1])
            loss, _ = ops.sharded_fc_softmax_loss(**layer, target=target, **LOSS_OPTIONS | options)
            loss.square().sum().backward()
            shared = {name: options.get(name, value) for name, value in TOPK_OPTIONS.items()}
            ops.sharded_fc_topk(**layer, k=5, **shared)
    return recorder.calls


def replay(calls):
    """What this version makes of these calls."""
    results = []
    for call in calls:
        arguments = list(call["arguments"])
        if call["op"] == BACKWARD:
            arguments[SAVED] = results[2:]  # its forward came just before
        results = getattr(ops, call["op"])(*arguments)
        yield shown(call["op"], results)


def save(calls, path):
    def encode(tensor):
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"dtype": dtype, "values": tensor.tolist()}

    path.write_text("".join(json.dumps(call, default=encode) + "\n" for call in calls))


def load(path):
    def decode(entry):
        if "dtype" not in entry:
            return entry
        return torch.tensor(entry["values"], dtype=getattr(torch, entry["dtype"]))

    return [json.loads(line, object_hook=decode) for line in path.read_text().splitlines()]
