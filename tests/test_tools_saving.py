"""Stock tools that save, load or copy keep every class, or name the fix."""

import copy
import io
import itertools
import pickle
import time
from datetime import timedelta

import huggingface_hub
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.testing import assert_close

import torch_ext as te
from tests.conftest import needs_torchscript
from tests.jobs import (
    CLASSES,
    FEATURES,
    adamw,
    assert_follows,
    assert_same,
    batch,
    from_rank_zero,
    in_ddp,
    make_models,
    one_process_model,
    own_batch,
    refused,
    sgd,
    train,
)
from tests.ranks import run_ranks
from torch_ext._shards import gather, meeting


def save_by_dcp(path, model, optimizer):
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=path)


def save_by_dcp_in_a_thread(path, model, optimizer):
    state = dict(enumerate(get_state_dict(model, optimizer)))
    dcp.async_save(state, checkpoint_id=path, process_group=dist.new_group()).result()


def load_by_dcp(path, model, optimizer):
    state = dict(enumerate(get_state_dict(model, optimizer)))
    dcp.load(state, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])


def save_by_dcp_whole(path, model, optimizer):
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = get_state_dict(model, optimizer, options=options)
    if dist.get_rank() == 0:
        torch.save(state, path)


def load_by_broadcast(path, model, optimizer):
    weights, moments = torch.load(path) if dist.get_rank() == 0 else ({}, {})
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, weights, options=options)
    set_optimizer_state_dict(model, optimizer, moments, options=options)


def save_whole(path, model, optimizer):
    weights, moments = te.full_state_dict(model, optimizer)
    if dist.get_rank() == 0:
        safetensors.torch.save_file(weights, path)
        torch.save(moments, path.with_suffix(".pt"))
    else:
        assert (weights, moments) == ({}, {})


def load_whole(path, model, optimizer):
    safetensors.torch.load_model(model, path)
    optimizer.load_state_dict(torch.load(path.with_suffix(".pt")))
    for value in optimizer.state[getattr(model, "module", model).head.weight].values():
        assert not torch.is_tensor(value) or value.untyped_storage().nbytes() == value.nbytes


ROUTES = [
    (save_by_dcp, load_by_dcp),
    (save_by_dcp_in_a_thread, load_by_dcp),
    (save_by_dcp_whole, load_by_broadcast),
    (save_whole, load_whole),
    (te.save_checkpoint, te.load_checkpoint),
]
# With 4 classes, the last of three shards is empty.
RUNS = list(itertools.product(ROUTES, [4, 11]))


def stop(rank, size, folder):
    gather._PIECE_BYTES = 150  # two rows from each rank at a time
    for number, ((save, _), classes) in enumerate(RUNS):
        model, alone = make_models(classes)
        save(folder / str(number), model, assert_follows(in_ddp(model), alone)[0])


def resume(rank, size, folder):
    for number, ((_, load), classes) in enumerate(RUNS):
        model, alone = make_models(classes)
        optimizers = adamw(model), adamw(alone)
        load(folder / str(number), model, optimizers[0])
        train(in_ddp(model), optimizers[0], range(3, 6))
        train(alone, optimizers[1], range(6))
        assert_same(model, alone, *optimizers)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2)])
def test_every_route_resumes_on_another_number_of_ranks(tmp_path, before, after):
    run_ranks(before, stop, tmp_path)
    run_ranks(after, resume, tmp_path)


def through_a_file(value, path):
    torch.save(value, path)
    return torch.load(path)


def keep_a_file_for_each_rank(rank, size, folder):
    def bare(optimizer):
        """As version 0.2.0 wrote it."""
        state = dict(enumerate(optimizer.state.values()))
        return {"state": state, "param_groups": optimizer.state_dict()["param_groups"]}

    for classes, pack in itertools.product([11, 12], [lambda each: each.state_dict(), bare]):
        model, alone = make_models(classes)
        optimizer, alone_optimizer = assert_follows(in_ddp(model), alone, sgd)
        states = through_a_file([model.state_dict(), pack(optimizer)], folder / f"{rank}.pt")
        dist.barrier()
        rank_zeros = torch.load(folder / "0.pt")[1]

        model, _ = make_models(classes)
        optimizer = sgd(model)
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
        train(in_ddp(model), optimizer, [3, 4])
        train(alone, alone_optimizer, [3, 4])
        assert_same(model, alone, optimizer, alone_optimizer)

        if pack is bare and classes == 12:
            optimizer.load_state_dict(rank_zeros)
            with refused("optimizer state.*each rank's own file"):
                model(*own_batch(0))
        elif rank == 1:
            with refused(r"te\.full_state_dict"):
                optimizer.load_state_dict(rank_zeros)

    with refused("overwriting one another.*a file of its own"):
        torch.save(model.state_dict(), folder / "shared.pt")


def test_a_file_for_each_rank(tmp_path):
    run_ranks(2, keep_a_file_for_each_rank, tmp_path)


def save_alone(rank, size, folder):
    model, alone = make_models()
    optimizer, _ = assert_follows(in_ddp(model), alone)
    patience, meeting.PATIENCE = meeting.PATIENCE, timedelta(milliseconds=100)
    for saver in 0, 1:
        for value in [] if rank != saver else [
            model.state_dict(),
            {key: value.detach().half().cpu() for key, value in model.state_dict().items()},
            copy.deepcopy(model.state_dict()),
            optimizer.state_dict(),
            model,
            copy.deepcopy(model),
            optimizer,
            dict(model.named_parameters()),
        ]:  # fmt: skip
            with refused(r"saving its share.*te\.full_state_dict"):
                torch.save(value, io.BytesIO())
        dist.barrier()
    if rank == 0:
        with refused(r"te\.full_state_dict"):
            pickle.dumps(model.state_dict())
        for gather_alone in (
            lambda: te.full_state_dict(model),
            model.head.state_dict()["bias"].full_tensor,
        ):
            with refused("on all ranks"):
                gather_alone()
        with refused("saving its share"):
            torch.save(model.state_dict(), folder / "kept.pt")
        model.load_state_dict(torch.load(folder / "kept.pt"))
        with refused(r"cannot be written as one tensor.*te\.full_state_dict"):
            safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
        with refused(r"cannot be written as one tensor"):
            huggingface_hub.save_torch_model(model, folder)
    dist.barrier()

    meeting.PATIENCE = patience
    model.load_state_dict(through_a_file(model.state_dict(), folder / f"{rank}.pt"))
    assert_same(model, alone)
    state = model.state_dict()
    dist.barrier()
    dist.destroy_process_group()
    for call in model.state_dict, lambda: torch.save(state, io.BytesIO()):
        with refused("before destroy_process_group"):
            call()


def test_a_save_on_one_rank_alone_is_refused(tmp_path):
    assert timedelta(seconds=60) > meeting.PATIENCE
    run_ranks(2, save_alone, tmp_path)


def come_late(rank, size):
    meeting.PATIENCE = timedelta(milliseconds=500)
    model, alone = make_models()
    dist.barrier()
    time.sleep(2 * (rank == 0))
    assert_same(model, alone)


def test_the_others_wait_for_a_busy_rank_zero():
    run_ranks(2, come_late)


def restore_rank_zeros_shadow(rank, size):
    model, _ = make_models(12)
    shadow = from_rank_zero([parameter.detach() for parameter in model.parameters()])
    for parameter, value in zip(model.parameters(), shadow, strict=True):
        parameter.data.copy_(value)
    model.load_state_dict(model.state_dict())  # which vouches for nothing
    for call in lambda: model(*own_batch(0)), model.head.to_linear:
        with refused("loaded from one rank"):
            call()


def test_bare_tensors_from_one_rank_are_noticed():
    run_ranks(2, restore_rank_zeros_shadow)


def gather_odd_models(rank, size):
    model, alone = make_models(group=[2, 0, 1])
    model.backbone.append(nn.BatchNorm1d(FEATURES))
    model.tied = nn.ParameterList([model.head.weight])
    state, nothing = te.full_state_dict(model)
    assert nothing == {}
    if rank == 0:
        assert {type(value) for value in state.values()} == {torch.Tensor}
        assert state._metadata["backbone.3"]["version"] == 2
        assert_close([state["head.weight"], state["tied.0"]], [alone.head.weight] * 2)
        assert state["backbone.0.weight"].data_ptr() != model.backbone[0].weight.data_ptr()
    model.register_buffer("shadow", model.head.weight.detach().clone())
    with refused("shadow is a bare copy.*AveragedModel"):
        te.full_state_dict(model)
    elsewhere = te.DistributedFCSoftmax(2, 5, group=[1, 2]) if rank else nn.Identity()
    with refused(r"te\.save_checkpoint"):
        te.full_state_dict(elsewhere)


def test_full_state_dict_of_odd_models():
    run_ranks(3, gather_odd_models)


def script_and_save(rank, size, folder):
    model, alone = make_models()
    model.head = torch.jit.script(model.head)
    optimizer, alone_optimizer = assert_follows(in_ddp(model), alone)
    save_by_dcp(folder, model, optimizer)
    other, _ = make_models()
    other.head = torch.jit.script(other.head)
    load_by_dcp(folder, other, adamw(other))
    assert_same(other, alone)

    # What version 0.2.0's scripted head put into a state dict.
    bare = {name: shard.detach() for name, shard in model.head.named_parameters()}
    record = torch.tensor([model.head.class_start, model.head.class_end, CLASSES])
    other.head.load_state_dict({**bare, "shard": record})
    assert_same(other, alone)
    with refused("A bare shard"):
        other.head.load_state_dict({**bare, "shard": record + 1})

    torch.jit.save(model.head, folder / f"head-{rank}.pt")
    moments = through_a_file(optimizer.state_dict(), folder / f"moments-{rank}.pt")
    model.head = torch.jit.load(folder / f"head-{rank}.pt")
    (optimizer := adamw(model)).load_state_dict(moments)
    train(in_ddp(model), optimizer, [3])
    train(alone, alone_optimizer, [3])
    assert_same(model, alone, optimizer, alone_optimizer)


@needs_torchscript
def test_a_scripted_head_saves_all_shards(tmp_path):
    run_ranks(2, script_and_save, tmp_path)


def test_activation_checkpointing_wrappers_may_come_and_go(tmp_path):
    def make(wraps):
        model, _ = make_models()
        if wraps:
            model.backbone = checkpoint_wrapper(model.backbone)
        return model, adamw(model)

    alone = one_process_model()
    train(alone, alone_optimizer := adamw(alone), range(4))
    for before, after in itertools.product([True, False], repeat=2):
        train(*(saved := make(before)), range(2), place=(0, 1))
        te.save_checkpoint(tmp_path, *saved)
        model, optimizer = make(after)
        te.load_checkpoint(tmp_path, model, optimizer)
        train(model, optimizer, range(2, 4), place=(0, 1))
        assert_same(model, alone, optimizer, alone_optimizer)


def test_class_weights_survive_the_meta_device():
    class_weight, (input, target) = torch.rand(CLASSES), batch(0)
    model, alone = make_models(class_weight=class_weight)
    logits = alone.head(alone.backbone(input))
    expected = nn.functional.cross_entropy(logits, target, class_weight)
    for device in "meta", "cpu":
        model.head = te.DistributedFCSoftmax(
            FEATURES, CLASSES, class_weight=class_weight, device=device
        ).to_empty(device="cpu")
        for name, parameter in model.head.named_parameters():
            parameter.data.copy_(getattr(alone.head, name))
        assert_close(model(input, target), expected)

    with torch.device("meta"):
        model.head = te.DistributedFCSoftmax(FEATURES, CLASSES, class_weight=torch.rand(CLASSES))
    model.load_state_dict(alone.state_dict(), assign=True)
    with refused("assign head.class_weight"):
        model(input, target)
    model.head.class_weight = class_weight
    assert_close(model(input, target), expected)
