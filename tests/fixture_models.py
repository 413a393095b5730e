"""What tests/fixtures holds. Files of a released version are never written again.

`python -m tests.fixture_models` adds those of this version, under a PyTorch with TorchScript.
"""

import io
import zipfile
from pathlib import Path

import torch
from torch import Tensor, nn

import torch_ext as te
from tests import internal_calls
from tests.ranks import run_ranks

FIXTURES = Path(__file__).parent / "fixtures"
FEATURES = 4
CLASSES = 5
EXTRA = {"step": 3, "class_names": ["a", "b", "c", "d", "e"]}


def ramp(*shape):
    """Values that depend on no random number generator."""
    return torch.arange(torch.Size(shape).numel()).view(shape).sin()


def layer_state(factor=1.0):
    return {"weight": factor * ramp(CLASSES, FEATURES), "bias": factor * ramp(CLASSES)}


def make_head(**options):
    head = te.DistributedFCSoftmax(FEATURES, CLASSES, **options)
    head.load_state_dict(layer_state())
    return head


class EveryOp(nn.Module):
    """Its outputs may only grow at the end, as earlier versions' files have the first ones."""

    def __init__(self):
        super().__init__()
        self.head = make_head(label_smoothing=0.1, z_loss=0.01, softcap=3.0)
        self.split = te.ChannelShuffle(2 * FEATURES)
        self.whole = te.ChannelShuffle(2 * FEATURES, groups=4, split_shuffle=False)

    def forward(self, x: Tensor, target: Tensor) -> list[Tensor]:
        y, planes = x.flip(1), x.unsqueeze(2)
        outputs = [
            te.fc_softmax_loss(x, self.head.weight, target, cosine_scale=4.0, arc_margin=0.2),
            self.head(x, target),
            self.head.logits(x),
            self.head.embed(target),
            te.distributed.reduce_scatter(te.distributed.all_gather(x), "mean"),
            te.distributed.all_reduce(x, "max"),
            te.channel_shuffle(planes, 2),
            self.whole(planes, -planes),
            te.minimum(x, y),
            te.maximum(x, y, "split"),
            te.scatter(x, 1, target.expand(x.size(0), -1) % 2, y, "mean", False),
        ]
        for first, second in [
            self.head.topk(x, 2),
            self.split(planes, -planes),
            te.minimum_grad(x, y, x),
            te.maximum_grad(x, y, x, "split"),
        ]:
            outputs += [first, second]
        scale, margins = x.sum().abs() + 1, x[:, 0] / 4
        outputs += [
            te.fc_log_probs(x, self.head.weight, target, temperature=0.5).log_probs,
            self.head.log_probs(x, target).logsumexp,
            self.head.target_rank(x, target),
            te.fc_softmax_loss(x, self.head.weight, target, cosine_scale=scale, arc_margin=margins),
        ]
        return outputs


def make_training_state():
    model = nn.ModuleDict({"backbone": nn.Linear(FEATURES, CLASSES), "head": make_head()})
    return model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def save_checkpoint(rank, size, folder):
    model, optimizer = make_training_state()
    for module, factor in [(model.backbone, 2), (model.head, 3)]:
        module.load_state_dict(layer_state(factor))
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = -parameter.detach()
    optimizer.param_groups[0]["lr"] = 0.25
    te.save_checkpoint(folder / "checkpoint", model, optimizer, EXTRA)


def save_every_op(path):
    """Leaves out the debug records, which hold the paths of the source files."""
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.script(EveryOp()), buffer)
    with zipfile.ZipFile(buffer) as saved, zipfile.ZipFile(path, "w") as stripped:
        for entry in saved.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                stripped.writestr(entry.filename, saved.read(entry), entry.compress_type)


if __name__ == "__main__":
    folder = FIXTURES / te.__version__
    folder.mkdir()
    save_every_op(folder / "every_op.pt")
    run_ranks(2, save_checkpoint, folder)
    internal_calls.save(internal_calls.record(), folder / "internal_calls.jsonl")
    schemas = [str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("torch_ext::")]
    (folder / "schemas.txt").write_text("\n".join(sorted(schemas)) + "\n")
