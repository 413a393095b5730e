"""A small job with a sharded head, and the same job in one process with an nn.Linear."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset

import torch_ext as te

INPUTS, FEATURES, CLASSES, ROWS = 5, 8, 11, 12
MAX_NORM = 0.05  # small enough to clip every step


class Classifier(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Linear(INPUTS, FEATURES), nn.Tanh(), nn.Linear(FEATURES, FEATURES)
        )
        self.head = head

    def forward(self, input, target):
        features = self.backbone(input)
        if isinstance(self.head, nn.Linear):
            return F.cross_entropy(self.head(features), target)
        return self.head(features, target)


def one_process_model(classes=CLASSES):
    torch.manual_seed(0)
    return Classifier(nn.Linear(FEATURES, classes))


def make_models(classes=CLASSES, **options):
    """A model with a head, and its like with an nn.Linear."""
    alone = one_process_model(classes)
    model = Classifier(te.DistributedFCSoftmax(FEATURES, classes, **options))
    model.load_state_dict(alone.state_dict())
    return model, alone


def sampling_model():
    return make_models(sample_rate=0.5, sparse=True)[0]


def in_ddp(model, **options):
    te.exclude_from_ddp(model)
    return DistributedDataParallel(model, **options)


def batch(step, classes=CLASSES):
    generator = torch.Generator().manual_seed(step)
    input = torch.randn(ROWS, INPUTS, generator=generator, device="cpu")
    return input, torch.randint(classes, (ROWS,), generator=generator, device="cpu")


def own_batch(step, classes=CLASSES, place=None):
    rank, size = place or (dist.get_rank(), dist.get_world_size())
    return [whole.tensor_split(size)[rank] for whole in batch(step, classes)]


def clip(model):
    return nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)


def adamw(model, **options):
    # With the default eps, Adam's step would hardly depend on the factor of clipping.
    return torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3, **options)


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), 0.5, momentum=0.9, **options)


def train(model, optimizer, steps, before_step=clip, place=None):
    """Steps on this rank's rows, or with an nn.Linear on all. Returns what `before_step` does."""
    head = next(module for name, module in model.named_modules() if name.endswith("head"))
    is_alone = isinstance(head, nn.Linear)
    classes = head.out_features if is_alone else head.num_classes
    results = []
    for step in steps:
        optimizer.zero_grad()
        model(*own_batch(step, classes, (0, 1) if is_alone else place)).backward()
        results.append(before_step(model))
        optimizer.step()
    return results


def assert_same(model, alone, optimizer=None, alone_optimizer=None, **tolerances):
    """Rank 0 checks the whole state of the model, and of the optimizer."""
    state, optimizer_state = te.full_state_dict(model, optimizer)
    if not dist.is_initialized() or dist.get_rank() == 0:
        assert_close(list(state.values()), list(alone.state_dict().values()), **tolerances)
        if optimizer is not None:
            expected = alone_optimizer.state_dict()["state"]
            assert_close(optimizer_state["state"], expected, **tolerances)


def assert_follows(model, alone, make_optimizer=adamw, before_step=clip, place=None):
    """Three steps give the results of one process. Returns both optimizers."""
    optimizers = make_optimizer(model), make_optimizer(alone)
    results = train(model, optimizers[0], range(3), before_step, place)
    results = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in results]
    assert_close(results, train(alone, optimizers[1], range(3), before_step))
    assert_same(model, alone, *optimizers)
    return optimizers


def refused(advice):
    """Expects an error that names the head, and then `advice`."""
    return pytest.raises(Exception, match=f"(?s)DistributedFCSoftmax.*{advice}")


def from_rank_zero(value):
    contents = [copy.deepcopy(value)]
    dist.broadcast_object_list(contents)
    return contents[0]


class Batches(Dataset):
    """This rank's rows of `count` batches, from that of step `first` on."""

    def __init__(self, first, count):
        self.steps = range(first, first + count)

    def __len__(self):
        return len(self.steps)

    def __getitem__(self, index):
        return (own_batch if dist.is_initialized() else batch)(self.steps[index])

    def loader(self):
        return DataLoader(self, batch_size=None)
