"""Checkpoints, across numbers of ranks."""

import json
import pickle
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_ext as te
from tests.ranks import run_ranks
from tests.test_head_ranks import on_each_backend, use
from torch_ext import _checkpoint_index

OPTIMIZERS = {
    "SGD": lambda model: [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)],
    "AdamW": lambda model: [torch.optim.AdamW(model.parameters(), 0.05, fused=True)],
    "both": lambda model: [
        torch.optim.SGD(model.backbone.parameters(), 0.1, momentum=0.9),
        torch.optim.AdamW(
            [{"params": [model.head.bias], "lr": 0.2}, {"params": model.head.weight}]
        ),
    ],
}
# With 4 classes, the last of three shards is empty.
RUNS = [("SGD", 11), ("AdamW", 11), ("both", 4)]


def make_model(classes=11, device="cpu", **keywords):
    backbone = nn.Sequential(nn.Conv2d(3, 2, 2), nn.Flatten(), nn.Tanh())
    backbone.to(device, torch.float64, memory_format=torch.channels_last)
    head = te.DistributedFCSoftmax(8, classes, device=device, dtype=torch.float64, **keywords)
    return nn.ModuleDict({"backbone": backbone, "head": head})


def train(model, optimizers, steps, rank=0, size=1):
    losses = []
    for step in steps:
        torch.manual_seed(step)
        images = torch.randn(7, 3, 3, 3, dtype=torch.float64, device="cpu")
        target = torch.randint(model.head.num_classes, (7,), device="cpu")
        images, target = (
            whole.tensor_split(size)[rank].to(model.head.weight.device)
            for whole in (images, target)
        )
        model.zero_grad()
        loss = model.head(model.backbone(images), target)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9
        losses.append(loss.item())
    return losses


def finish_run(model, optimizers, rank, size):
    losses = train(model, optimizers, range(3, 6), rank, size)
    parameters = [*model.backbone.parameters(), *model.head.to_linear().parameters()]
    return losses, [parameter.detach() for parameter in parameters]


def save_runs(rank, size, folder, device):
    use(device)
    for name, classes in RUNS:
        model = make_model(classes, device)
        model.backbone = DistributedDataParallel(model.backbone)
        optimizers = OPTIMIZERS[name](model)
        train(model, optimizers, range(3), rank, size)
        te.save_checkpoint(folder / name, model, optimizers, {"rank": rank})
        torch.save(finish_run(model, optimizers, rank, size), folder / f"{name}-{rank}.pt")


def resume_runs(rank, size, folder, device):
    for name, classes in RUNS:
        model = make_model(classes, device, group=None if size == 1 else [1, 0])
        optimizers = OPTIMIZERS[name](model)
        if size > 1:
            model.backbone = DistributedDataParallel(model.backbone)
        assert te.load_checkpoint(folder / name, model, optimizers) == {"rank": 0}
        unbroken = torch.load(folder / f"{name}-0.pt")
        resumed = finish_run(model, optimizers, rank, size)
        torch.testing.assert_close(resumed, unbroken, rtol=1e-10, atol=1e-12)


@on_each_backend
def test_resumes_on_other_numbers_of_ranks(tmp_path, backend, where):
    run_ranks(3, save_runs, tmp_path, where, backend=backend)
    run_ranks(2, resume_runs, tmp_path, where, backend=backend)
    resume_runs(0, 1, tmp_path, where)


def trained(steps=1, classes=11, optimizer="AdamW"):
    model = make_model(classes)
    optimizers = OPTIMIZERS[optimizer](model)
    train(model, optimizers, range(steps))
    return model, optimizers


def snapshot(model, optimizers):
    states = [state for optimizer in optimizers for state in optimizer.state.values()]
    tensors = [*model.parameters(), *(state[key] for state in states for key in sorted(state))]
    return [tensor.tolist() for tensor in tensors], optimizers[0].param_groups[0]["lr"]


def assert_refused(path, message, model, optimizers, error=ValueError):
    before = snapshot(model, optimizers)
    with pytest.raises(error, match=f"load_checkpoint: .*{message}"):
        te.load_checkpoint(path, model, optimizers)
    assert snapshot(model, optimizers) == before


def write_index(folder, tensors):
    """With the right checksum, whatever it says."""
    index = {"version": 1, "crc32": zlib.crc32(json.dumps(tensors).encode()), "tensors": tensors}
    (folder / "index.json").write_text(json.dumps(index))


def flip_a_bit(data):
    return data[:500] + bytes([data[500] ^ 1]) + data[501:]


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*/0.bin", lambda data: data[:-1], "0.bin is truncated"),
        ("*/0.bin", flip_a_bit, "0.bin is damaged: model/head.weight"),
        ("*/0.bin", None, "0.bin is missing"),
        ("index.json", lambda data: data[:200], "index.json is truncated"),
        ("index.json", lambda data: data.replace(b"[11, 8]", b"[10, 8]"), "index.json is damaged"),
        ("index.json", lambda data: data.replace(b'"version": 1', b'"version": 2'), "version 1"),
    ],
)
def test_damage_is_named_and_changes_nothing(tmp_path, pattern, change, message):
    te.save_checkpoint(tmp_path, *trained(2))
    (file,) = tmp_path.glob(pattern)
    if change is None:
        file.unlink()
    else:
        file.write_bytes(change(file.read_bytes()))
    assert_refused(tmp_path, message, *trained())


def test_a_mismatch_is_named_and_changes_nothing(tmp_path):
    assert_refused(tmp_path, "no checkpoint in", *trained(), FileNotFoundError)
    te.save_checkpoint(tmp_path, *trained(2))
    assert_refused(tmp_path, r"head.weight of shape \[12, 8\].* has \[11, 8\]", *trained(1, 12))
    assert_refused(tmp_path, "SGD, but the checkpoint has AdamW", *trained(optimizer="SGD"))
    model, optimizers = trained()
    assert_refused(tmp_path, "no optimizer1/", model, optimizers * 2)
    model["more"] = nn.Linear(1, 1)
    assert_refused(tmp_path, "no model/more.weight", model, optimizers)
    te.save_checkpoint(tmp_path, model, optimizers)
    assert_refused(tmp_path, "no place here, such as model/more.bias", *trained())
    te.save_checkpoint(tmp_path, make_model())
    assert_refused(tmp_path, "no optimizer0/", *trained())


def test_only_optimizers_are_taken_for_optimizers(tmp_path):
    class Wrapper(torch.optim.Optimizer):
        """Like Accelerate's, it never calls the base class's constructor."""

        def __init__(self, inner):
            self.param_groups = inner.param_groups
            self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

    saved, loaded = trained(2), trained()
    te.save_checkpoint(tmp_path, saved[0], Wrapper(*saved[1]))
    te.load_checkpoint(tmp_path, loaded[0], [Wrapper(*loaded[1])])
    assert snapshot(*loaded) == snapshot(*saved)

    model, (optimizer,) = loaded
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for call in te.save_checkpoint, te.load_checkpoint:
        for bad, kind in [([optimizer, scheduler], "StepLR"), (scheduler, "StepLR"), ({}, "dict")]:
            with pytest.raises(TypeError, match=f"{call.__name__}: .* got {kind}.* into extra"):
                call(tmp_path, model, bad)


def test_needs_no_numpy(tmp_path):
    program = """
import os, sys
sys.modules["numpy"] = None
import torch, torch.distributed as dist, torch.distributed.checkpoint, torch_ext as te

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
child = os.fork()
dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=int(child == 0), world_size=2)
saved, loaded = te.DistributedFCSoftmax(3, 5), te.DistributedFCSoftmax(3, 5)
te.save_checkpoint(sys.argv[1], saved, extra=7)
assert te.load_checkpoint(sys.argv[1], loaded) == 7 and torch.equal(saved.weight, loaded.weight)
dist.destroy_process_group()
assert child == 0 or os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=100)


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_runs_no_code(tmp_path):
    folder, mark = tmp_path / "checkpoint", tmp_path / "mark"
    te.save_checkpoint(folder, *trained(), extra=1)
    with pytest.raises(ValueError, match=r"save_checkpoint: .*plain Python data"):
        te.save_checkpoint(folder, *trained(), extra=Touch(mark))
    for place in folder, *folder.glob("data-*"):
        (place / ".metadata").write_bytes(pickle.dumps(Touch(mark)))
    assert te.load_checkpoint(folder, make_model()) == 1

    other = next(folder.glob("data-*")) / "1.bin"
    torch.save({"extra": Touch(mark)}, other)
    data, file = other.read_bytes(), str(other.relative_to(folder))
    index = json.loads((folder / "index.json").read_text())
    objects = index["tensors"]["objects"]
    objects["shape"] = [len(data)]
    objects["chunks"][0].update(
        file=file, shape=[len(data)], start=0, end=len(data), crc32=[zlib.crc32(data)]
    )
    write_index(folder, index["tensors"])
    assert_refused(folder, "plain Python data", *trained())
    assert not mark.exists()


def test_other_kinds_of_state_come_back(tmp_path):
    class Counter(nn.Module):
        def __init__(self, count):
            super().__init__()
            self.count = count
            self.norm = nn.BatchNorm1d(2, dtype=torch.bfloat16)
            self.norm.num_batches_tracked += count
            self.register_buffer("mask", torch.tensor([[count > 1, False]] * 3).T)
            self.register_buffer("empty", torch.empty(0, 3))

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    saved, loaded = Counter(5), Counter(0)
    te.save_checkpoint(str(tmp_path), nn.Sequential(torch.compile(saved)))
    assert te.load_checkpoint(str(tmp_path), nn.Sequential(loaded)) is None
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict())


def fail_on_one_rank(rank, size, folder):
    _checkpoint_index.BLOCK_BYTES = 40  # so that shards start inside blocks
    model, optimizers = trained()
    te.save_checkpoint(folder, model, optimizers, extra="first")
    whole = model.head.to_linear().weight
    for group in [rank], [2, 0, 1]:
        other = make_model(group=group)
        te.load_checkpoint(folder, other)
        assert torch.equal(other.head.to_linear().weight, whole)

    with pytest.raises(ValueError, match=r"missing\. All ranks must save to one shared folder"):
        te.save_checkpoint(folder / "elsewhere" if rank == 1 else folder, model)
    assert rank != 1 or not any((folder / "elsewhere").iterdir())
    with pytest.raises(ValueError, match=r"dtype or shape of model/head\.weight differs"):
        te.save_checkpoint(folder, make_model().to(torch.half if rank else torch.bfloat16))
    factored = torch.optim.SGD(model.parameters())
    factored.state[model.head.weight]["col_var"] = torch.ones(1, 8)
    with pytest.raises(ValueError, match=r"'col_var' of head\.weight cannot be resharded"):
        te.save_checkpoint(folder, model, factored)
    by_rows, loaded = (torch.optim.SGD(model.parameters()) for _ in range(2))
    by_rows.state[model.head.weight]["row_sum"] = model.head.weight.detach().sum(1)
    te.save_checkpoint(folder / "rows", model, by_rows)
    te.load_checkpoint(folder / "rows", model, loaded)
    assert torch.equal(loaded.state[model.head.weight]["row_sum"], model.head.weight.sum(1))
    optimizers[0].state[model.head.weight]["step"] += rank
    with pytest.raises(ValueError, match=r"head\.weight/step differs between ranks"):
        te.save_checkpoint(folder, model, optimizers)
    assert te.load_checkpoint(folder, model, optimizers) == "first"

    train(model, optimizers, [1])
    if rank == 0:  # only the last rank reads this
        for file in folder.glob("*/2.bin"):
            file.write_bytes(bytes(file.stat().st_size))
    dist.barrier()
    assert_refused(folder, r"2\.bin is damaged.*on rank 2", model, optimizers)


def test_a_failure_on_one_rank_is_an_error_on_all(tmp_path):
    run_ranks(3, fail_on_one_rank, tmp_path, backend="shm")


def hold_the_head_on_two_ranks(rank, size, folder):
    def make():
        model = nn.ModuleDict({"backbone": nn.Linear(2, 2)})
        if rank > 0:
            model["head"] = te.DistributedFCSoftmax(2, 5, group=[1, 2])
        return model, [torch.optim.AdamW(model.parameters())]

    model, optimizers = make()
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizers[0].step()
    te.save_checkpoint(folder, model, optimizers)
    loaded = make()
    te.load_checkpoint(folder, *loaded)
    assert snapshot(*loaded) == snapshot(model, optimizers)


def test_ranks_may_hold_different_modules(tmp_path):
    run_ranks(3, hold_the_head_on_two_ranks, tmp_path)
