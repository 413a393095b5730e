"""Stock tools that clip, average, sync or wrap give one process's result, or name the fix."""

import copy
import functools
import io
import itertools
import math
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import swa_utils
from torch.testing import assert_close

import torch_ext as te
from tests.conftest import needs_gpu, needs_torchscript
from tests.jobs import (
    CLASSES,
    FEATURES,
    MAX_NORM,
    Classifier,
    adamw,
    assert_follows,
    assert_same,
    batch,
    clip,
    in_ddp,
    make_models,
    own_batch,
    refused,
    sgd,
    train,
)
from tests.ranks import run_ranks


def divide_by_the_norm_and_log_it(model):
    grads = [parameter.grad for parameter in model.parameters()]
    norm = sum(torch.linalg.vector_norm(grad) ** 2 for grad in grads) ** 0.5
    for grad in grads:
        grad /= norm
    assert repr(norm).startswith("tensor(")
    assert type(copy.deepcopy(norm)) is torch.Tensor
    assert torch.stack(type("Norms", (list,), {})([norm, norm])).shape == (2,)
    dist.all_reduce(norm.square().zero_())
    dist.all_reduce(norm)
    return torch.compile(lambda total: total / 3, backend="aot_eager")(norm)


def clip_gradients_added_into_new_ones(model):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter).add_(parameter.grad)
    return clip(model)


def clip_with_stock_functions(rank, size):
    kinds = [adamw, sgd, *(functools.partial(adamw, **{key: True}) for key in ["foreach", "fused"])]
    norms = itertools.cycle([2, math.inf, 1])
    # With 4 classes, the last of three shards is empty.
    for classes, make_optimizer, foreach in itertools.product([4, 11], kinds, [None, False]):
        model, alone = make_models(classes, max_rows=None if foreach is None else 4)
        options = {"norm_type": next(norms), "foreach": foreach, "error_if_nonfinite": True}
        assert_follows(
            in_ddp(model),
            alone,
            make_optimizer,
            lambda each, o=options: nn.utils.clip_grad_norm_(each.parameters(), MAX_NORM / 5, **o),
        )
    model, alone = make_models(4)
    assert_follows(in_ddp(model), alone, sgd, lambda each: te.clip_grad_norm_(each, MAX_NORM))
    for before_step in [
        lambda each: nn.utils.clip_grad_value_(each.parameters(), 0.01),
        functools.partial(clip_adaptively, dims=[2]),
        divide_by_the_norm_and_log_it,
        clip_gradients_added_into_new_ones,
        lambda each: nn.utils.clip_grad_norm_(list(each.parameters())[-2:], 0.01),
        lambda each: nn.utils.get_total_norm(
            [p.grad.detach().flatten() for p in each.parameters()]
        ),
    ]:
        model, alone = make_models()
        assert_follows(in_ddp(model), alone, sgd, before_step)


def test_stock_clipping():
    run_ranks(3, clip_with_stock_functions)


def clip_gradients_of_every_origin(rank, size):
    def keep_gradients(model):
        optimizer = sgd(model)
        optimizer.zero_grad = functools.partial(optimizer.zero_grad, set_to_none=False)
        return optimizer

    def assign_gradients(model):
        is_alone = isinstance(model.head, nn.Linear)
        parameters = list(model.head.parameters())
        losses = [model(*(batch(step) if is_alone else own_batch(step))) for step in (7, 8)]
        grads = [torch.autograd.grad(loss, parameters) for loss in losses]
        for parameter, first, second in zip(parameters, *grads, strict=True):
            parameter.grad = first + second
        return clip(model)

    def thawed(model):
        return copy.deepcopy(model.requires_grad_(False)).requires_grad_()

    def converted(model):
        torch.__future__.set_swap_module_params_on_conversion(True)
        model.double().float()
        torch.__future__.set_swap_module_params_on_conversion(False)
        return model

    for change, make_optimizer, before_step in [
        (thawed, sgd, clip),
        (converted, sgd, clip),
        (lambda model: model, keep_gradients, clip),
        (lambda model: model, sgd, assign_gradients),
    ]:
        model, alone = make_models()
        model = change(model)
        model.backbone.requires_grad_(False)
        alone.backbone.requires_grad_(False)
        assert_follows(model, alone, make_optimizer, before_step)

    if rank == 0:  # what one rank logs needs no other
        grad = model.head.weight.grad
        assert_close((grad * 3).norm() / 3, grad.square().sum().sqrt())
        file = io.BytesIO()
        torch.save(grad, file)
        assert type(torch.load(io.BytesIO(file.getvalue()))) is torch.Tensor
    train(model, sgd(model), [0])


def test_gradients_of_every_origin():
    run_ranks(2, clip_gradients_of_every_origin)


def scale_and_accumulate(rank, size, group=None):
    model, alone = make_models(group=group)
    for each in in_ddp(model), alone:
        optimizer, scaler = adamw(each, fused=group is None), torch.amp.GradScaler("cpu")
        for step in range(6):
            loss = each(*(batch(step) if each is alone else own_batch(step)))
            scaler.scale(loss * (math.inf if step == 2 else 1)).backward()
            if step % 2:
                scaler.unscale_(optimizer)
                clip(each)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        assert scaler.get_scale() == 2**15
    assert_same(model, alone)


def test_stock_clipping_with_accumulation_and_a_scaler():
    run_ranks(2, scale_and_accumulate)


def use_a_mesh_beside_ddp(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    for before_step in [
        clip,
        lambda each: nn.utils.clip_grad_norm_(each.parameters(), MAX_NORM, 1, foreach=False),
        lambda each: nn.utils.clip_grad_value_(each.parameters(), 0.01),
        lambda each: te.clip_grad_norm_(each, MAX_NORM),
    ]:
        model, alone = make_models(group=mesh)
        assert_follows(in_ddp(model), alone, sgd, before_step)
    scale_and_accumulate(rank, size, mesh)
    with refused("a parameter group of its own"):
        train(model, adamw(model, foreach=True), [0], lambda _: None)


def test_a_head_on_a_mesh_beside_ddp():
    run_ranks(2, use_a_mesh_beside_ddp)


def clip_in_two_groups(rank, size, folder):
    own_group, same_classes = [rank // 2 * 2, rank // 2 * 2 + 1], [rank % 2, rank % 2 + 2]
    replica, replicas = (rank // 2, 2), te.distributed.group(same_classes)
    for views in False, True:
        model, alone = make_models(group=own_group, replicated_input=True)
        wrapped = DistributedDataParallel(
            model, process_group=replicas, gradient_as_bucket_view=views
        )
        assert_follows(wrapped, alone, place=replica)

    def average_by_hand(model):
        for parameter in [] if isinstance(model.head, nn.Linear) else model.head.parameters():
            dist.all_reduce(parameter.grad, group=replicas)
            parameter.grad /= 2
        return clip(model)

    for before_step in average_by_hand, None:
        model, alone = make_models(group=own_group, replicated_input=True)
        model.backbone = DistributedDataParallel(model.backbone, process_group=replicas)
        if before_step:
            assert_follows(model, alone, before_step=before_step, place=replica)
        else:
            with refused("nothing averages the heads' gradients"):
                train(model, sgd(model.backbone), [0], place=replica)

    torch.manual_seed(rank // 2)
    with refused("a name of its own"):
        te.save_checkpoint(folder, te.DistributedFCSoftmax(FEATURES, CLASSES, group=own_group))

    # Each group has a task of its own.
    model, _ = make_models(20 + rank // 2, group=own_group)
    model.backbone = DistributedDataParallel(model.backbone)
    train(model, sgd(model), range(2), lambda _: None)


def test_heads_in_several_groups(tmp_path):
    run_ranks(4, clip_in_two_groups, tmp_path)


def convert_and_clip(rank, size, convert):
    model, alone = make_models(max_rows=6)
    model.head = convert(model.head)
    model.backbone = DistributedDataParallel(model.backbone)
    assert_follows(model, alone)


def scripted_and_reloaded(head):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(head), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported_and_reloaded(head):
    file = io.BytesIO()
    example = torch.ones(6, FEATURES), torch.zeros(6, dtype=torch.int64)
    torch.export.save(torch.export.export(head, example), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    loaded.num_classes = head.num_classes
    return loaded


@pytest.mark.parametrize(
    "convert", [pytest.param(scripted_and_reloaded, marks=needs_torchscript), exported_and_reloaded]
)
def test_a_loaded_program_trains_with_stock_clipping(convert):
    run_ranks(2, convert_and_clip, convert)


def train_master_weights(rank, size):
    def copy_each(targets, grads):
        for target, grad in zip(targets, grads, strict=True):
            target.copy_(grad)

    def accumulate(targets, grads):
        for target, grad in zip(targets, grads, strict=True):
            target.zero_().add_(grad)

    def steps(model, rows_of, transfer):
        masters = [each.detach().double().requires_grad_() for each in model.parameters()]
        optimizer = torch.optim.SGD(masters, lr=0.5, momentum=0.9)
        for master in masters:
            master.grad = torch.zeros_like(master)
        for step in range(3):
            model.zero_grad()
            model(*rows_of(step)).backward()
            transfer([each.grad for each in masters], [each.grad for each in model.parameters()])
            nn.utils.clip_grad_norm_(masters, MAX_NORM)
            optimizer.step()
            copy_each([each.data for each in model.parameters()], [each.data for each in masters])

    for transfer in copy_each, accumulate, torch._foreach_copy_:
        model, alone = make_models()
        steps(in_ddp(model), own_batch, transfer)
        steps(alone, batch, transfer)
        assert_same(model, alone)

    # Weights that are plain tensors, as TorchScript's are too, do not turn into gradients.
    grad = model.head.weight.grad
    weights = [torch.zeros(grad.shape, requires_grad=True) for _ in range(3)]
    with torch.no_grad():
        weights[0].sub_(grad)
        weights[1].view(-1).sub_(grad.view(-1))
        torch._foreach_add_(weights[2:], [grad])
    assert {type(weight) for weight in weights} == {torch.Tensor}


def test_stock_clipping_of_master_weights():
    run_ranks(2, train_master_weights)


def compile_the_step(rank, size):
    def compiled_adamw(model):
        optimizer = adamw(model)
        optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
        return optimizer

    for clipper in clip, lambda each: te.clip_grad_norm_(each, MAX_NORM):
        torch.compiler.reset()
        model, alone = make_models(max_rows=6)
        model.backbone = DistributedDataParallel(model.backbone)
        model.head.compile(fullgraph=True, backend="aot_eager")
        assert_follows(model, alone, compiled_adamw, torch.compile(clipper, backend="aot_eager"))

    # Inductor checks the shapes that it was promised. Without max_rows, the agreement has a result.
    model, alone = make_models()
    assert_follows(in_ddp(model), alone, sgd, torch.compile(clip))
    ids, head = torch.arange(rank + 1), model.head
    assert_close(torch.compile(lambda: head.embed(ids))(), head.embed(ids))


def test_compiled_head_clipping_and_optimizer():
    run_ranks(2, compile_the_step)


def step_on_a_gpu(rank, size):
    model, alone = make_models(max_rows=6)
    wrapped, batches = in_ddp(model.cuda()), [own_batch(step) for step in range(4)]
    optimizer = adamw(model, fused=True)
    for step, rows in enumerate([[each.cuda() for each in rows] for rows in batches]):
        torch.cuda.set_sync_debug_mode("error" if step >= 2 else "default")  # DDP settles first
        optimizer.zero_grad()
        wrapped(*rows).backward()
        clip(model)
        optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
    train(alone, adamw(alone), range(4))
    assert_same(model, alone, rtol=1e-4, atol=1e-5)


@needs_gpu
def test_under_max_rows_no_guard_waits_for_the_gpu():
    run_ranks(2, step_on_a_gpu, backend="nccl")


def average_models(rank, size):
    from timm.utils import ModelEmaV2, ModelEmaV3

    def swa(**options):
        def make(model):
            average = swa_utils.AveragedModel(model, **options)
            return average.module, lambda: average.update_parameters(model)

        return make

    def timm(kind):
        def make(model):
            average = kind(model, decay=0.7)
            return average.module, lambda: average.update(model)

        return make

    def by_hand(model):
        average, state = copy.deepcopy(model), copy.deepcopy(model.state_dict())

        def update():
            for name, parameter in model.named_parameters():
                state[name] = 0.7 * state[name] + 0.3 * parameter.data
            average.load_state_dict(state)

        return average, update

    slow_ema = swa_utils.get_ema_multi_avg_fn(0.9999)
    for make, classes in [
        (swa(use_buffers=True, multi_avg_fn=slow_ema), 85_742),
        (swa(), 11),
        (timm(ModelEmaV2), 11),
        (timm(ModelEmaV3), 11),
        (by_hand, 11),
    ]:
        model, alone = make_models(classes)
        averages = []
        for each, wrapped in (model, in_ddp(model)), (alone, alone):
            average, update = make(each)
            train(wrapped, sgd(each), range(10), lambda _, update=update: update())
            averages.append(average.type(torch.float32))
        assert_same(*averages)
        assert_close(averages[0](*own_batch(0)), averages[1](*batch(0)))


def test_moving_averages():
    run_ranks(2, average_models)


def clip_by_hand(model):
    norm = sum(parameter.grad.norm().item() ** 2 for parameter in model.parameters()) ** 0.5
    for parameter in model.parameters():
        parameter.grad.data.mul_(MAX_NORM / norm)


def clip_by_hand_into_new_gradients(model):
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    for parameter in model.parameters():
        parameter.grad = parameter.grad / norm


def step_towards_sharpness(model):
    norm = torch.stack([parameter.grad.norm() for parameter in model.parameters()]).norm()
    for parameter in model.parameters():
        parameter.data.add_(parameter.grad * (0.05 / norm))
    model.zero_grad()


def clip_replaced_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.from_numpy(parameter.grad.numpy().copy())
    clip(model)


def step_by_a_local_norm(model):
    for parameter in model.parameters():
        parameter.data.add_(parameter.grad, alpha=-0.1 / parameter.grad.norm().item())
    model.zero_grad()


def clip_adaptively(model, dims=(1, 2)):
    from timm.utils import adaptive_clip_grad

    adaptive_clip_grad([each for each in model.parameters() if each.dim() in dims])


def sum_the_total_norm_over_ranks(model):
    norm = nn.utils.get_total_norm([each.grad for each in model.module.head.parameters()])
    norm **= 2.0
    dist.all_reduce(norm)


def sum_squared_norms_over_ranks(model):
    total = torch.zeros(1)
    for parameter in model.module.head.parameters():
        total += torch.linalg.vector_norm(parameter.grad.double()).square()
    dist.all_reduce(total)


def sum_products_of_norms_over_ranks(model):
    norms = [torch.linalg.vector_norm(each.grad) for each in model.module.head.parameters()]
    dist.all_reduce(sum(norm * norm for norm in norms))


def sum_a_stored_square_with_our_collective(model):
    squares = torch.zeros(2)
    squares[1] = torch.linalg.vector_norm(model.module.head.weight.grad) ** 2
    te.distributed.all_reduce(squares)


def clip_flat_master_weights(model):
    grads = [parameter.grad for parameter in model.parameters()]
    sizes = [grad.numel() for grad in grads]
    master = torch.zeros(sum(sizes), requires_grad=True)
    master.grad = torch.zeros(sum(sizes))
    for part, grad in zip(master.grad.split(sizes), grads, strict=True):
        part.copy_(grad.view(-1))
    nn.utils.clip_grad_norm_(master, MAX_NORM)
    torch.optim.SGD([master]).step()


def clip_by_hand_into_a_momentum(model):
    grad = model.module.head.weight.grad
    momentum = torch.zeros(grad.shape).add_(grad)
    momentum.add_(grad / grad.norm())


def average_gradients(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad.data)


def average_a_joined_bucket(model):
    dist.all_reduce(torch.cat([parameter.grad.view(-1) for parameter in model.parameters()]))


def average_a_filled_bucket(model):
    for parameter in model.parameters():
        dist.all_reduce(torch.empty(parameter.shape).copy_(parameter.grad))


def average_copies_of_gradients(model):
    for parameter in model.parameters():
        bucket = torch.from_numpy(parameter.grad.numpy().copy())
        dist.all_reduce(bucket)
        parameter.grad.copy_(bucket / 2)


def average_into_new_gradients(model):
    for parameter in model.parameters():
        parameter.grad = te.distributed.all_reduce(parameter.grad, "mean")


def broadcast_parameters(model):
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    model.zero_grad()


def broadcast_the_state_dict(model):
    for value in model.state_dict().values():
        dist.all_reduce(value)


def average_parameters(model):
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

    PeriodicModelAverager(period=2).average_parameters(model.parameters())
    model.zero_grad()


def draw_from_one_seed(model):
    torch.manual_seed(1)
    nn.init.normal_(model.module.head.weight)
    model.zero_grad()


HABITS = {
    clip_by_hand: "different factors.*clip_grad_norm_",
    clip_by_hand_into_new_gradients: "different factors",
    step_towards_sharpness: "different factors",
    clip_replaced_gradients: "different factors.*replaced",
    step_by_a_local_norm: "different factors",
    clip_adaptively: "different factors",
    sum_the_total_norm_over_ranks: "already covers all ranks",
    sum_squared_norms_over_ranks: "already covers all ranks",
    sum_products_of_norms_over_ranks: "already covers all ranks",
    sum_a_stored_square_with_our_collective: "already covers all ranks",
    clip_flat_master_weights: "different factors",
    clip_by_hand_into_a_momentum: "different factors",
    average_gradients: "leave head.weight and head.bias out",
    average_a_joined_bucket: "leave head.weight and head.bias out",
    average_a_filled_bucket: "leave head.weight and head.bias out",
    average_copies_of_gradients: "had the same gradient",
    average_into_new_gradients: "had the same gradient",
    broadcast_parameters: "the same weights.*broadcast",
    broadcast_the_state_dict: "Leave it out",
    average_parameters: "the same weights.*averaged",
    draw_from_one_seed: "one seed.*reset_parameters",
}


def follow_bad_habits(rank, size):
    for (habit, advice), max_rows in itertools.product(HABITS.items(), [None, 6]):
        model, _ = make_models(12, max_rows=max_rows)
        wrapped = in_ddp(model)

        def step_and_call(habit=habit, wrapped=wrapped):
            train(wrapped, sgd(wrapped), [0], habit)
            wrapped(*own_batch(1))

        with refused(advice):
            step_and_call()


@pytest.mark.kernels  # under the emulation, max_rows takes the checks that never wait for a GPU
def test_habits_that_mix_shards_are_refused():
    run_ranks(2, follow_bad_habits)


def start_with_equal_shards(rank, size):
    for max_rows in None, 6:
        for classes in 12, 5000:
            model, _ = make_models(classes, sample_rate=0.3, max_rows=max_rows)
            for parameter in model.head.parameters():
                nn.init.zeros_(parameter)
            train(in_ddp(model), sgd(model), range(4))

        model, alone = make_models(12, max_rows=max_rows)
        alone.head.weight.data = alone.head.weight[:6].repeat(2, 1)
        model.load_state_dict(alone.state_dict())
        assert_follows(in_ddp(model), alone)


@pytest.mark.kernels
def test_shards_that_are_rightly_equal_train():
    run_ranks(2, start_with_equal_shards)


class WithoutDoubles(torch.optim.Adafactor):
    def step(self, closure=None):
        assert self.param_groups[0]["params"][0].dtype == torch.float32
        return torch.optim.Adafactor.step(self, closure)


class NormalisedAdagrad(torch.optim.Optimizer):
    """Its constructor makes its state."""

    def __init__(self, parameters, dim):
        super().__init__(parameters, {"dim": dim})
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["sum"] = torch.full_like(parameter, 0.1)

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            squares = self.state[parameter]["sum"].add_(parameter.grad.square())
            if parameter.dim() == 2:
                squares = squares.mean(self.defaults["dim"], keepdim=True)
            parameter.addcdiv_(parameter.grad, squares.sqrt(), value=-0.1)


def try_optimizers(rank, size):
    import timm.optim
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optim = torch.optim
    for kind in optim.Adagrad, optim.NAdam, optim.RMSprop, timm.optim.Adan, timm.optim.AdaBelief:
        model, alone = make_models()
        assert_follows(in_ddp(model), alone, lambda each, k=kind: k(each.parameters(), eps=1e-3))
    model, alone = make_models()
    assert_follows(in_ddp(model), alone, lambda each: NormalisedAdagrad(each.parameters(), dim=1))

    for classes, (kind, advice) in itertools.product(
        [11, 12],
        [
            (optim.Adafactor, "Adafactor updates a class by statistics of other classes"),
            (WithoutDoubles, "SGD or AdamW"),
            (functools.partial(NormalisedAdagrad, dim=0), "SGD or AdamW"),
            (optim.LBFGS, "SGD or AdamW"),
            (lambda parameters: optim.Muon(p for p in parameters if p.dim() == 2), "Muon"),
            (functools.partial(timm.optim.Lamb, lr=1e-10), "SGD or AdamW"),
            (functools.partial(timm.optim.Lion, caution=True), "SGD or AdamW"),
            (timm.optim.AdamP, "SGD or AdamW"),
            (timm.optim.Adafactor, "SGD or AdamW"),
            (functools.partial(timm.optim.Lars, weight_decay=0.1), "SGD or AdamW"),
            (functools.partial(ZeroRedundancyOptimizer, optimizer_class=optim.Adam), "of its own"),
        ],
    ):
        model, alone = make_models(classes)
        optimizer = kind(model.parameters())
        with refused(advice):
            train(in_ddp(model), optimizer, [0])
        assert_same(model, alone)


def test_optimizers():
    run_ranks(2, try_optimizers)


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.eye(FEATURES))

    def forward(self, weight):
        return weight @ self.factor


def wrap_and_rebuild(rank, size):
    from torch.distributed._composable import replicate
    from torch.distributed.fsdp import FullyShardedDataParallel

    fsdp = functools.partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
    for classes, (change, advice) in itertools.product(
        [11, 12],
        [
            (lambda model: replicate(model)(*own_batch(0)), r"ignored_modules=\[head\]"),
            (fsdp, r"ignored_modules=\[head\]"),
            (functools.partial(fsdp, use_orig_params=True), ""),
            (lambda model: parametrizations.weight_norm(model.head), "cosine_scale"),
            (lambda model: nn.utils.spectral_norm(model.head), "cosine_scale"),
            (lambda model: prune.l1_unstructured(model.head, "weight", 0.5), "pruning"),
            (lambda m: parametrize.register_parametrization(m.head, "weight", LowRank()), "rank"),
            (lambda model: setattr(nn.Embedding(1, 1), "weight", model.head.weight), "embed"),
            (lambda m: setattr(m.head, "weight", nn.Embedding(11, 8).weight), "load_state_dict"),
        ],
    ):
        with refused(advice):
            change(make_models(classes)[0])

    model, alone = make_models()
    assert_follows(replicate(model, ignored_modules=[model.head]), alone)


def test_wrappers_and_parametrizations():
    run_ranks(2, wrap_and_rebuild)


def train_an_early_head(rank, size, early, alone):
    from torch.distributed._composable import replicate

    model = copy.deepcopy(early)
    model.backbone = DistributedDataParallel(model.backbone)
    with refused("made before init_process_group.*Make it afterwards"):
        model(*own_batch(0))
    with torch.no_grad():
        assert_close(model(*batch(0)), alone(*batch(0)))
    for wrap in DistributedDataParallel, replicate:
        assert_follows(wrap(copy.deepcopy(early)), copy.deepcopy(alone))


def test_a_head_made_before_the_group():
    run_ranks(2, train_an_early_head, *make_models())


def leave_a_rank_alone(rank, size, backend):
    model, _ = make_models()
    with refused("k is 1 and 2. Pass the same k"):
        model.head.topk(torch.ones(1, FEATURES), 1 + rank)
    with refused(r"in validation too.*to_linear\(\)"), torch.set_grad_enabled(rank == 1):
        model.train(rank == 1)(*own_batch(0))
    model.train()(*own_batch(0)).backward()
    with refused("differ in their calls"):
        clip(model) if rank == 0 else model(*own_batch(1))
    with refused(r"torch\.func"):
        torch.func.grad(model)(*own_batch(0))
    wrapped = in_ddp(model)
    with refused(r"ddp\.join\(\).*empty batches"), wrapped.join():
        wrapped(*own_batch(0))
    model(*own_batch(0))  # once the context has ended

    impatient = dist.new_group(timeout=timedelta(seconds=3), backend=backend)
    head = te.DistributedFCSoftmax(FEATURES, CLASSES, group=impatient)
    if rank == 0:
        with refused("did not join this call of topk.*in validation too"):
            head.topk(torch.ones(1, FEATURES), 1)


@pytest.mark.parametrize("backend", ["gloo", "shm"])
def test_calls_that_ranks_do_not_share_say_why(backend):
    run_ranks(2, leave_a_rank_alone, backend, backend=backend)


def test_one_process_refuses_what_it_would_get_wrong():
    head = te.DistributedFCSoftmax(FEATURES, 20, bias=False)
    cap = nn.Parameter(torch.tensor(8.0))
    with refused("requires a gradient"):
        te.DistributedFCSoftmax(FEATURES, 20, softcap=cap)
    with refused("requires a gradient"):
        head.softcap = cap
    rows, target = torch.ones(1, FEATURES), torch.tensor([0])
    with pytest.raises(TypeError, match=r"fc_softmax_loss: .*requires a gradient"):
        te.fc_softmax_loss(rows, head.weight, target, softcap=cap)

    with refused("20 of the 20 classes, but got 24"):
        head.weight = nn.Parameter(torch.ones(24, FEATURES))
    head.weight.data = torch.ones(24, FEATURES)
    for call in head.to_linear, lambda: head(rows, target), lambda: head.logits(rows):
        with refused("20 of the 20 classes, but got 24"):
            call()


def test_one_process_takes_a_parametrization():
    model, alone = make_models()
    for each in model, alone:
        parametrizations.weight_norm(each.head)
    assert_follows(model, alone, place=(0, 1))
    assert_close(model.head.to_linear().weight, alone.head.weight)
    other = Classifier(parametrizations.weight_norm(te.DistributedFCSoftmax(FEATURES, CLASSES)))
    other.load_state_dict(model.state_dict())
    assert_same(other, alone)
