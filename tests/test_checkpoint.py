"""Checkpoints, across numbers of ranks."""

import json
import os
import pickle
import shutil
import signal
import sys
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_ext as te
from tests.ranks import run_ranks
from tests.test_head_ranks import on_each_backend, use
from torch_ext import _checkpoint_files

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


def die_while_saving(_, folder):
    """Each child gets one line further through the code that writes, and is killed there."""
    torch.set_num_threads(1)
    old, new, loaded = trained(1), trained(2), trained(0)
    te.save_checkpoint(folder, *old, extra="old")
    outcomes, visited = [], set()
    while True:
        report, reporter = os.pipe()
        if (child := os.fork()) == 0:

            def kill_at_a_new_line(frame, event, _, reporter=reporter):
                if frame.f_code.co_filename not in (_checkpoint_files.__file__, shutil.__file__):
                    return None
                place = f"{frame.f_code.co_name}:{frame.f_lineno}"
                if place not in visited:
                    os.write(reporter, place.encode())
                    os.kill(os.getpid(), signal.SIGKILL)
                return kill_at_a_new_line

            sys.settrace(kill_at_a_new_line)
            te.save_checkpoint(folder, *new, extra="new")
            os._exit(0)
        os.close(reporter)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        visited.add(os.read(report, 200).decode())
        os.close(report)
        outcomes.append(te.load_checkpoint(folder, *loaded))
        assert snapshot(*loaded) == snapshot(*{"old": old, "new": new}[outcomes[-1]])
        if status != -signal.SIGKILL:
            break
    assert status == 0
    assert outcomes.count("old") > 20
    assert outcomes.count("new") > 2
    assert len(list(folder.iterdir())) == 2  # the dead saves' files are gone


def test_a_killed_save_leaves_a_whole_checkpoint(tmp_path):
    mp.start_processes(die_while_saving, (tmp_path,), start_method="forkserver")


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

    torch.save({"extra": Touch(mark)}, folder / "other")
    data = (folder / "other").read_bytes()
    index = json.loads((folder / "index.json").read_text())
    objects = index["tensors"]["objects"]
    objects["shape"] = [len(data)]
    objects["chunks"][0].update(
        file="other", shape=[len(data)], start=0, end=len(data), crc32=[zlib.crc32(data)]
    )
    index["crc32"] = zlib.crc32(json.dumps(index["tensors"]).encode())
    (folder / "index.json").write_text(json.dumps(index))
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
    _checkpoint_files.BLOCK_BYTES = 40  # so that shards start inside blocks
    model, optimizers = trained()
    te.save_checkpoint(folder, model, optimizers, extra="first")
    whole = model.head.to_linear().weight
    for group in [rank], [2, 0, 1]:
        other = make_model(group=group)
        te.load_checkpoint(folder, other)
        assert torch.equal(other.head.to_linear().weight, whole)

    with pytest.raises(ValueError, match=r"missing\. All ranks must save to one shared folder"):
        te.save_checkpoint(folder / "elsewhere" if rank == 1 else folder, model)
    adafactor = torch.optim.Adafactor(model.parameters())
    adafactor.step()
    with pytest.raises(ValueError, match=r"'row_var' of head\.weight cannot be resharded"):
        te.save_checkpoint(folder, model, adafactor)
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
