"""Heads that sample, have sparse gradients or learn their scale, under the stock tools."""

import gc
import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import torch_ext as te
from tests.jobs import (
    CLASSES,
    FEATURES,
    MAX_NORM,
    Classifier,
    adamw,
    assert_follows,
    assert_same,
    clip,
    in_ddp,
    make_models,
    one_process_model,
    sgd,
    train,
)
from tests.ranks import run_ranks
from tests.test_tools_saving import ROUTES, through_a_file


def te_clip(model):
    return te.clip_grad_norm_(model, MAX_NORM)


def sample(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        train(model, optimizer, [step])


def resume_exactly(rank, size, folder):
    def save_own(path, model, optimizer):
        files[path] = through_a_file([model.state_dict(), optimizer.state_dict()], f"{path}-{rank}")

    def load_own(path, model, optimizer):
        model.load_state_dict(files[path][0])
        optimizer.load_state_dict(files[path][1])

    files, routes = {}, [*ROUTES, (save_own, load_own)]
    for number, ((save, load), sparse) in enumerate(itertools.product(routes, [False, True])):
        first, second = (make_models(101, sample_rate=0.3, sparse=sparse)[0] for _ in range(2))
        make = (lambda model: te.optim.AdamW(model.parameters(), 0.05)) if sparse else adamw
        runs = [(in_ddp(model), make(model)) for model in (first, second)]
        sample(*runs[0], range(3))
        save(folder / str(number), *runs[0])
        dist.barrier()
        load(folder / str(number), *runs[1])
        for run in runs:
            sample(*run, range(3, 5))
        assert second.head.counted_steps == 5
        assert_close(*(te.full_state_dict(*run)[0] for run in runs), rtol=0, atol=0)


def train_sparsely(rank, size):
    for clipper, group in itertools.product([clip, te_clip], [None, [rank]]):
        model, alone = make_models(sparse=True, group=group)
        wrapped, optimizers = in_ddp(model), (sgd(model), sgd(alone))
        norms = train(wrapped, optimizers[0], range(3), clipper)
        assert model.head.weight.grad.is_sparse
        assert_close(norms, train(alone, optimizers[1], range(3)))
        assert_same(model, alone)


class CosineLinear(nn.Linear):
    def __init__(self):
        super().__init__(FEATURES, CLASSES, bias=False)
        self.cosine_scale = nn.Parameter(torch.tensor(8.0))

    def forward(self, input):
        return self.cosine_scale * F.linear(F.normalize(input), F.normalize(self.weight))


def learn_the_scale(rank, size, folder):
    def make(group):
        alone, scale = one_process_model(), nn.Parameter(torch.tensor(8.0))
        alone.head = CosineLinear()
        head = te.DistributedFCSoftmax(FEATURES, CLASSES, group=group, cosine_scale=scale)
        model = Classifier(head)
        model.load_state_dict(alone.state_dict())
        return model, alone

    for number, (group, clipper, (save, load)) in enumerate(
        itertools.product([None, init_device_mesh("cpu", (size,))], [clip, te_clip], ROUTES[::4])
    ):
        model, alone = make(group)
        optimizer, alone_optimizer = assert_follows(in_ddp(model), alone, adamw, clipper)
        save(folder / f"scale-{number}", model, optimizer)
        model, _ = make(group)
        load(folder / f"scale-{number}", model, optimizer := adamw(model))
        train(in_ddp(model), optimizer, [3], clipper)
        train(alone, alone_optimizer, [3])
        assert_same(model, alone, optimizer, alone_optimizer)
        model.head = model.head.resized(CLASSES)
        assert_follows(in_ddp(model), alone, sgd, clipper)

    # The last DDP is dropped, and lingers on rank 0.
    gc.disable()
    cycle = [in_ddp(model)]
    cycle.append(cycle)
    del cycle
    if rank > 0:
        gc.collect()
    # A mesh head's optimizer may batch its shards with the scale.
    model, alone = make(init_device_mesh("cpu", (size,)))
    for each in model, alone:
        each.backbone.requires_grad_(False)
    assert_follows(model, alone, lambda each: adamw(each.head, fused=True))


def check_all(rank, size, folder):
    resume_exactly(rank, size, folder)
    train_sparsely(rank, size)
    learn_the_scale(rank, size, folder)


def test_new_options_train_and_resume(tmp_path):
    run_ranks(2, check_all, tmp_path)
