"""Random cases of the loss, the head and gradient clipping."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ext as te
from benchmarks import stock
from benchmarks.draw.dice import Dice, Draw

COSFACE = {"cosine_scale": 30.0, "cos_margin": 0.35}


def logit_options(dice: Dice) -> dict:
    return dict(dice.choice([{}, {}, {}, {"softcap": 30.0}, {"cosine_scale": 64.0}]))


def loss_options(dice: Dice) -> dict:
    options = dict(dice.choice([stock.ARCFACE, COSFACE, *(logit_options(dice) for _ in range(5))]))
    extras = {"label_smoothing": 0.1, "z_loss": 1e-3, "reduction": dice.choice(["sum", "none"])}
    return options | {name: value for name, value in extras.items() if dice.chance(0.2)}


def layer_tensors(dice: Dice, options: dict) -> tuple[Tensor, Tensor, Tensor | None]:
    rows, features, classes = dice.layer()
    has_bias = "cosine_scale" not in options and dice.chance(0.5)
    weight = dice.tensor(classes, features, spread=features**-0.5)
    return dice.tensor(rows, features), weight, dice.tensor(classes) if has_bias else None


def head_of(weight: Tensor, bias: Tensor | None, **options: object) -> te.DistributedFCSoftmax:
    classes, features = weight.shape
    head = te.DistributedFCSoftmax(
        features, classes, bias is not None, device=weight.device, dtype=weight.dtype, **options
    )
    head.weight = nn.Parameter(weight, weight.requires_grad)
    if bias is not None:
        head.bias = nn.Parameter(bias, bias.requires_grad)
    return head


def describe(name: str, input: Tensor, weight: Tensor, options: dict, **present: object) -> str:
    words = [value if key == "reduction" else key for key, value in options.items()]
    words += [key for key, value in present.items() if value is not None and value is not False]
    return " ".join([f"{name} {len(input)}, {weight.size(1)}, {len(weight)}", *words])


def loss(dice: Dice, name: str = "loss") -> Draw:
    options = loss_options(dice)
    input, weight, bias = layer_tensors(dice, options)
    dice.want_gradients(input, weight, bias)
    target = torch.randint(len(weight), (len(input),), device=dice.device)
    if ignored := dice.chance(0.25):
        target[1:][torch.rand(len(target) - 1) < dice.random()] = -100
    class_weight = dice.tensor(len(weight), mean=1, spread=0.1) if dice.chance(0.2) else None
    autocast = dice.dtype == torch.float32 and dice.chance(0.3)
    present = {"bias": bias, "class_weight": class_weight, "ignored": ignored, "autocast": autocast}
    chunks = [size for size in (64, 256, 1024) if size < 4 * len(input)]
    return Draw(
        describe(name, input, weight, options, **present),
        [input, weight, target, bias, class_weight],
        functools.partial(te.fc_softmax_loss, **options),
        {"eager": stock.loss(**options)},
        stock.chunked_losses(chunks, **options),
        cpp=("loss", options),
        autocast=autocast,
    )


def head_loss(dice: Dice, name: str = "head") -> tuple[Draw, te.DistributedFCSoftmax]:
    draw = loss(dice, name)
    input, weight, target, bias, class_weight = draw.inputs
    head = head_of(weight, bias, class_weight=class_weight, **draw.cpp[1])
    draw.inputs, draw.cpp = [input, head.weight, target, head.bias, head.class_weight], None
    return draw, head


def forward(dice: Dice) -> Draw:
    draw, head = head_loss(dice)
    draw.ours = lambda input, weight, target, bias, class_weight: head(input, target)
    return draw


def loss_and_correct(dice: Dice) -> Draw:
    draw, head = head_loss(dice, "loss_and_correct")
    names = ["reduction", "label_smoothing", "z_loss", "arc_margin", "cos_margin"]
    options = {name: getattr(head, name) for name in names}
    softcap, cosine_scale = head.softcap, head.cosine_scale

    def peer(input, weight, target, bias, class_weight):
        logits = stock.logits(input, weight, bias, softcap, cosine_scale)
        correct = logits.max(1).indices == target  # faster than argmax
        return stock.loss_of_logits(logits, target, class_weight, cosine_scale, **options), correct

    draw.ours = lambda input, weight, target, *_: head.loss_and_correct(input, target)
    draw.peers, draw.python_peers = {"eager": peer}, {}
    return draw


def sampling(dice: Dice) -> Draw:
    input, weight, _ = layer_tensors(dice, stock.ARCFACE)
    rate, classes = dice.choice([0.05, 0.1, 0.3, 0.7]), len(weight)
    target = torch.randint(classes, (len(input),), device=dice.device)
    head = head_of(weight, None, sample_rate=rate, **stock.ARCFACE)

    def with_our_sample(input, weight, target):
        # The draw depends on neither the values nor the dtype, and these leave no gradient zero.
        twin = head_of(weight.new_ones(classes, 1, requires_grad=True), None, sample_rate=rate)
        torch.manual_seed(torch.initial_seed())
        [grad] = torch.autograd.grad(twin(input.new_ones(len(input), 1), target), twin.weight)
        sample = torch.cat([grad[:, 0].nonzero()[:, 0], target]).unique()
        return stock.sampled_arcface(input, weight, target, sample)

    def partial_fc(input, weight, target):
        sample = stock.draw_classes(target, classes, rate, least)
        return stock.sampled_arcface(input, weight, target, sample)

    least = len(target.unique())
    dice.want_gradients(input, head.weight)
    return Draw(
        describe(f"sampling {rate} of", input, weight, {}),
        [input, head.weight, target],
        lambda input, weight, target: head(input, target),
        {"eager": partial_fc},
        reference=with_our_sample,
    )


def topk(dice: Dice) -> Draw:
    options = logit_options(dice)
    input, weight, bias = layer_tensors(dice, options)
    head, k = head_of(weight, bias, **options), dice.size(1, min(100, len(weight)))

    def peer(input, weight, bias):
        return stock.logits(input, weight, bias, **options).log_softmax(1).topk(k)[0]

    return Draw(
        describe(f"topk {k} of", input, weight, options, bias=bias),
        [input, head.weight, head.bias],
        lambda input, weight, bias: head.topk(input, k)[0],
        {"eager": peer},
    )


def logits(dice: Dice) -> Draw:
    options = logit_options(dice)
    input, weight, bias = layer_tensors(dice, options)
    head = head_of(weight, bias, **options)
    return Draw(
        describe("logits", input, weight, options, bias=bias),
        [input, head.weight, head.bias],
        lambda input, weight, bias: head.logits(input),
        {"eager": functools.partial(stock.logits, **options) if options else F.linear},
    )


def embed(dice: Dice) -> Draw:
    features = dice.size(8, 2048)
    rows, classes = (max(1, dice.elements() // features) for _ in range(2))
    head = head_of(dice.tensor(classes, features), None)
    dice.want_gradients(head.weight)
    return Draw(
        f"embed {rows}, {features}, {classes}",
        [torch.randint(classes, (rows,), device=dice.device), head.weight],
        lambda ids, weight: head.embed(ids),
        {
            "F.embedding": lambda ids, weight: F.embedding(ids, weight),
            "index_select": lambda ids, weight: weight.index_select(0, ids),
        },
    )


def to_linear(dice: Dice) -> Draw:
    features = dice.size(8, 2048)
    classes = max(1, dice.elements() // features)
    head = head_of(dice.tensor(classes, features), dice.tensor(classes))
    linear = nn.Linear(features, classes, device="meta")
    linear.weight, linear.bias = head.weight, head.bias
    return Draw(
        f"to_linear {features}, {classes}",
        [],
        lambda: head.to_linear().weight,
        {},
        {"eager": lambda: copy.deepcopy(linear).weight},
    )


def clip_grad_norm(dice: Dice) -> Draw:
    count, norm_type = dice.size(1, 200), dice.choice([2.0, 2.0, 1.0, torch.inf])
    most = dice.elements() / count
    model = nn.Sequential(*(nn.Linear(16, dice.size(1, most / 16)) for _ in range(count - 1)))
    model.append(te.DistributedFCSoftmax(16, dice.size(1, most * count / 16)))
    for parameter in model.to(dice.device, dice.dtype).parameters():
        parameter.grad = dice.tensor(*parameter.shape, spread=1e-3)
    # Every call has to find the same norm. A negative limit scales the gradients, but by -1.
    clips = dice.chance(0.5)
    limit = -1.0 if clips else 6e4

    def peer(foreach):
        return nn.utils.clip_grad_norm_(model.parameters(), limit, norm_type, foreach=foreach)

    for _ in range(3):
        peer(True)
    elements = sum(parameter.numel() for parameter in model.parameters())
    return Draw(
        f"clip_grad_norm_ {norm_type:g} of {elements} in {count} layers" + " clips" * clips,
        [],
        lambda: te.clip_grad_norm_(model, limit, norm_type),
        {},
        {"eager": lambda: peer(True), "one by one": lambda: peer(False)},
    )


FAMILIES = {
    "loss": [loss],
    "head": [forward, loss_and_correct, sampling],
    "topk": [topk],
    "queries": [logits, embed, to_linear, clip_grad_norm],
}
