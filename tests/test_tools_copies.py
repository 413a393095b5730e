"""One rank alone cannot save a bare copy of its shard, but can save anything else."""

import copy
import functools
import gc
import io
import itertools
import pickle
import threading
import weakref
from datetime import timedelta

import numpy
import pytest
import safetensors.numpy
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint import CheckpointException
from torch.testing import assert_close

import torch_ext as te
from tests.jobs import FEATURES, in_ddp, make_models, refused, sgd, train
from tests.ranks import run_ranks
from torch_ext._shards import meeting

CLASSES = 201
BRIEF, PATIENT = timedelta(milliseconds=50), meeting.PATIENCE


class Job:
    def __init__(self, classes=CLASSES):
        self.model = make_models(classes, max_rows=6)[0]
        self.wrapped, self.optimizer = in_ddp(self.model), sgd(self.model)
        self.shadow = [each.clone().detach() for each in self.model.parameters()]
        self.steps = itertools.count()

    def step(self):
        train(self.wrapped, self.optimizer, [next(self.steps)], lambda _: None)
        for average, parameter in zip(self.shadow, self.model.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.1)
        dist.barrier()

    def bare(self, convert=lambda tensor: tensor):
        return {key: convert(each.detach()) for key, each in self.model.named_parameters()}


def pickle_to(value, path):
    path.write_bytes(pickle.dumps(value))


def quantised(tensor):
    return (tensor * 127 / tensor.abs().amax(-1, keepdim=True)).round().to(torch.int8)


def ways_to_save(job):
    head, example = job.model.head, (torch.ones(6, FEATURES), torch.zeros(6, dtype=torch.int64))
    yield lambda path: torch.save(job.bare(), path)
    yield lambda path: torch.save(job.bare(torch.Tensor.bfloat16), io.BytesIO())
    yield lambda path: torch.save({"shadow_params": job.shadow}, path)
    yield lambda path: pickle_to(job.bare(torch.Tensor.double), path)
    yield lambda path: save_file(job.bare(torch.clone), path)
    yield lambda path: numpy.save(path, nn.functional.normalize(head.weight).detach().numpy())
    yield lambda path: torch.save(job.bare(lambda each: each.t().contiguous()), path)
    yield lambda path: torch.save(job.bare(quantised), path)
    yield lambda path: save_file(job.bare(torch.flatten), path)
    yield lambda path: torch.save(job.bare(lambda each: (quantised(each) + 128.0).byte()), path)
    yield lambda path: safetensors.torch.save(job.bare())
    yield lambda path: safetensors.numpy.save_file(job.bare(torch.Tensor.numpy), path)
    yield lambda path: numpy.savez(file=path, kernel=head.weight.detach().numpy().T)
    yield lambda path: numpy.savetxt(fname=path, X=head.weight.detach().numpy())
    yield lambda path: dcp.save(job.model.state_dict(), checkpoint_id=path, no_dist=True)
    yield functools.partial(torch.export.save, torch.export.export(head, example))
    if hasattr(torch.jit, "script"):
        yield torch.jit.script(head).save
        file = io.BytesIO()
        torch.jit.save(torch.jit.script(head), file)
        loaded = torch.jit.load(io.BytesIO(file.getvalue()))
        yield lambda path: torch.jit.save(loaded, io.BytesIO())
        yield lambda path: torch.save(loaded.state_dict(), path)


def any_refusal(advice):
    """dcp wraps errors in one that is no Exception."""
    return pytest.raises((RuntimeError, CheckpointException), match=f"(?s)FCSoftmax.*{advice}")


def save_in_every_way(rank, size, folder):
    job = Job()
    for number, save in enumerate(ways_to_save(job)):
        job.step()
        meeting.PATIENCE = BRIEF
        if rank == number % size:
            with any_refusal(r"saving its share.*te\.full_state_dict"):
                save(folder / f"alone-{number}.pt2")
        job.step()
        meeting.PATIENCE = PATIENT
        save(folder / f"{number}-{rank}.pt2")
    if rank == 0:
        assert torch.load(folder / "alone-0.pt2")["head.weight"].shape == (101, FEATURES)

    job.step()
    with refused("overwriting one another"):
        torch.save(job.bare(), folder / "shared.pt")
    job.step()
    with refused("overwriting one another"):
        numpy.save(folder / "shared", job.bare()["head.weight"].numpy())

    job.step()
    spare_head = copy.deepcopy(job.model.head) if rank == 0 else None
    torch.save([job.bare(), job.shadow, job.model.state_dict()], folder / f"last-{rank}.pt")
    del spare_head
    dist.barrier()
    meeting.PATIENCE = BRIEF
    if rank == 0:
        with refused("saving its share"):  # the others' earlier files do not vouch for this one
            torch.save(job.bare(), folder / "best.pt")
    job.step()
    even = Job(200)
    even.step()
    with any_refusal("saving its share"):  # dcp takes them for replicas, and writes one
        dcp.save(even.bare(), checkpoint_id=folder / "replicas")


def save_other_things(rank, size):
    job = Job(200)
    job.step()
    meeting.PATIENCE = BRIEF
    whole, _ = te.full_state_dict(job.model)
    job.model.head = job.model.head.resized(400)
    if rank == 0:
        alike = [torch.randn(rows, FEATURES) + torch.arange(FEATURES) for rows in [100, 200] * 200]
        halves = {key: value.half() for key, value in whole.items()}
        torch.save([whole, halves, alike, nn.Linear(FEATURES, 100)], io.BytesIO())
    else:
        dist.send_object_list([job.bare()], 0)
    if rank == 0:
        dist.recv_object_list(received := [None], 1)
        assert_close(received[0]["backbone.0.bias"], whole["backbone.0.bias"])


def save_in_the_background(rank, size):
    """Rank 0's thread comes only after the training has gone on."""
    job, files = Job(), []
    meeting.PATIENCE = timedelta(seconds=5)
    state = job.bare(torch.clone)
    thread = threading.Thread(target=lambda: files.append(torch.save(state, io.BytesIO())))
    if rank == 1:
        thread.start()
        while not dist.group.WORLD.get_group_store().check(["torch_ext/saver/1"]):
            thread.join(0.01)
    job.step()
    if rank == 0:
        thread.start()
    thread.join()
    assert files


def save_when_the_job_is_over(rank, size, folder):
    job = Job(301)
    for _ in range(3):
        job.step()
    whole, _ = te.full_state_dict(job.model)
    bare, storage = job.bare(torch.clone), weakref.ref(job.model.head.weight.untyped_storage())
    del job
    gc.collect()
    assert storage() is None

    meeting.PATIENCE = BRIEF
    if rank == 0:
        with refused("not all other ranks saved"):
            torch.save(bare, io.BytesIO())
    dist.barrier()
    meeting.PATIENCE = PATIENT
    torch.save(bare, folder / f"late-{rank}.pt")
    dist.barrier()

    dist.destroy_process_group()
    torch.save([whole, torch.randn_like(bare["head.weight"])], io.BytesIO())
    with refused("before destroy_process_group"):
        torch.save(bare, folder / f"late-{rank}.pt")
    assert_close(torch.load(folder / f"late-{rank}.pt"), bare)


def check_all(rank, size, folder):
    save_in_every_way(rank, size, folder)
    save_other_things(rank, size)
    save_in_the_background(rank, size)


def test_bare_copies_are_saved_by_all_ranks_or_refused(tmp_path):
    run_ranks(2, check_all, tmp_path)


def test_bare_copies_are_known_after_their_head_and_group_are_gone(tmp_path):
    run_ranks(2, save_when_the_job_is_over, tmp_path)
