"""The loss's calls to its internal ops, as a decomposed or compiled program stores them.

Those ops take their options as two lists of numbers, whose order no schema pins down.
"""

import json

import torch
from torch.utils._python_dispatch import TorchDispatchMode

ops = torch.ops.torch_ext
FORWARD, BACKWARD = "_fc_softmax_forward", "_fc_softmax_backward"
# The argument of each backward that takes forward's outputs, and from which one on.
SAVED = {BACKWARD: (6, 2), "_fc_log_probs_backward": (4, 3)}
SHOWN = {FORWARD: 2, "_fc_log_probs_forward": 3}
NOISE = 6  # forward's, from which it draws a sample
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
    ({"workspace_mib": None, "temperature": 2.0, "needs_correct": False}, "input", torch.float32),
    ({"sample_rate": 0.6, "class_counts": True}, "input", torch.float32),
    ({"cosine_scale": 4.0, "arc_margin_tensor": 0.1}, "input", torch.float32),
    ({"cosine_scale": 4.0, "cos_margin_tensor": 0.1}, "cos_margin_tensor", torch.float32),
    ({"cosine_scale": 4.0, "cosine_scale_tensor": 2.0}, "cosine_scale_tensor", torch.float32),
]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        arguments = [x.clone() if torch.is_tensor(x) else x for x in args]  # the counts will change
        results = op(*args, **(kwargs or {}))
        if op.namespace == "torch_ext":
            name = op.overloadpacket.__name__
            if name in SAVED:
                arguments[SAVED[name][0]] = None  # it lives no longer than a step
            self.calls.append({"op": name, "arguments": arguments, "results": shown(name, results)})
        return results


def lists_of(call):
    """The options: the reals, and the integers."""
    return [argument for argument in call["arguments"] if isinstance(argument, list)][-2:]


def shown(name, results):
    """The results that reach the user."""
    return [results] if torch.is_tensor(results) else list(results[: SHOWN.get(name)])


def record():
    """The calls that this version makes."""
    with Recorder() as recorder:
        for options, trained, dtype in CASES:
            shapes = {"input": (3, 4), "weight": (CLASSES, 4), "bias": (CLASSES,)}
            layer = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
            if "cosine_scale" in options:
                layer["bias"] = None
            tensors = {name: torch.tensor(options[name]) for name in options if "_tensor" in name}
            if "class_counts" in options:
                tensors["class_counts"] = torch.zeros(CLASSES, 2, dtype=torch.int32)
                tensors["counted_steps"] = torch.tensor(0)
            for name in trained.split():
                (layer | tensors)[name].requires_grad_()
            target = torch.tensor([4, 0, 1])
            given = LOSS_OPTIONS | options | tensors
            loss, _ = ops.sharded_fc_softmax_loss(**layer, target=target, **given)
            loss.square().sum().backward()
            shared = {name: options.get(name, value) for name, value in TOPK_OPTIONS.items()}
            ops.sharded_fc_topk(**layer, k=5, **shared)
        record_rarer_options()
    return recorder.calls


def record_rarer_options():
    input, weight = torch.randn(3, 4), torch.randn(CLASSES, 4, requires_grad=True)
    ids = torch.tensor([[4, 4], [0, 6], [-100, 1]])
    for entropy in (False, True):
        sum(map(torch.sum, ops.fc_log_probs(input, weight, ids, entropy=entropy))).backward()
    shared = TOPK_OPTIONS | {"bias": None, "ignore_index": -100}
    ops.sharded_fc_target_rank(input, weight, ids[:, 1], **shared, exclude=ids)
    ops.sharded_fc_softmax_loss(input, weight, ids[:, 1], None, **LOSS_OPTIONS, sparse=True)
    # The smallest call that the CPU's planner cuts into blocks of rows.
    input, target = torch.ones(1, 48).expand(130, 48), torch.zeros(130, dtype=torch.int64)
    for trained in (False, True):
        weight = torch.ones(1, 48, requires_grad=trained).expand(128, 48)
        ops.fc_softmax_loss(input.detach().requires_grad_(), weight, target, workspace_mib=1 / 16)


def replay(calls):
    """What this version makes of these calls, in the places that they have results for."""
    results = []
    for call in calls:
        if call["op"] in SAVED:
            place, first = SAVED[call["op"]]
            results = run(call, {place: results[first:]})  # its forward came just before
        elif call["op"] == FORWARD and call["arguments"][NOISE] is not None:
            # Which sample a noise gives is no promise. These few classes have few samples.
            tries = [
                run(call, {NOISE: torch.rand_like(call["arguments"][NOISE])}) for _ in range(40)
            ]
            results = min(tries, key=lambda results: (results[0] - call["results"][0]).abs())
        else:
            results = run(call, {})
        yield shown(call["op"], results)[: len(call["results"])]


def run(call, replaced):
    arguments = [x.clone() if torch.is_tensor(x) else x for x in call["arguments"]]
    return getattr(ops, call["op"])(*(replaced.get(at, x) for at, x in enumerate(arguments)))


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
