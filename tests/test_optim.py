"""The optimizers in one process: against PyTorch's, and against float64 on a gradient's rows."""

import copy
import functools
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import torch_ext as te
from tests.conftest import EMULATED
from tests.layouts import FLOATING, draw_strided


class PlainRowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, params, lr, eps=1e-10, weight_decay=0):
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                grad = parameter.grad + group["weight_decay"] * parameter
                means = torch.atleast_1d(grad)[..., None].square().flatten(1).mean(1)
                state = self.state[parameter]
                state["sum"] = state.get("sum", 0) + means.view(parameter.shape[:1])
                rates = group["lr"] / (state["sum"].sqrt() + group["eps"])
                parameter -= rates.view(rates.shape + (1,) * (grad.dim() - 1)) * grad


def pair(ours, stock, **options):
    return functools.partial(ours, lr=0.1, **options), functools.partial(stock, lr=0.1, **options)


OPTIMIZERS = {
    "sgd": pair(te.optim.SGD, torch.optim.SGD, weight_decay=0.2),
    "momentum": pair(te.optim.SGD, torch.optim.SGD, momentum=0.9),
    "nesterov": pair(te.optim.SGD, torch.optim.SGD, momentum=0.8, weight_decay=0.3, nesterov=True),
    "adamw": pair(te.optim.AdamW, torch.optim.AdamW, betas=(0.8, 0.9), eps=0.1, weight_decay=0.4),
    "adagrad": pair(te.optim.RowwiseAdagrad, PlainRowwiseAdagrad, eps=0.1),
    "decayed adagrad": pair(te.optim.RowwiseAdagrad, PlainRowwiseAdagrad, weight_decay=0.5),
}
each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
one_of_each_kind = pytest.mark.parametrize("name", ["momentum", "adamw", "adagrad"])


def sparse(ids, values, shape):
    ids = torch.as_tensor(ids, dtype=torch.long, device=values.device)
    return torch.sparse_coo_tensor(torch.atleast_2d(ids), values, shape, check_invariants=False)


def arrays_of(optimizer, parameter):
    state = optimizer.state.get(parameter, {})
    arrays = {key: value for key, value in state.items() if key != "step" and value is not None}
    return {"parameter": parameter.detach(), **arrays}


def check_step(name, optimizer, parameter, rows=None):
    """`rows` get the float64 update, rounded once. The others keep their bits."""
    before = copy.deepcopy(arrays_of(optimizer, parameter))
    exact = nn.Parameter(parameter.detach().to(torch.float64, copy=True))
    exact.grad = grad = parameter.grad.double()
    if grad.is_sparse:  # to_dense() writes out of bounds if the values have gaps
        exact.grad = torch.zeros_like(exact).index_put_(
            tuple(grad._indices()), grad._values(), True
        )
    stock = OPTIMIZERS[name][1]([exact])
    for key, value in optimizer.state.get(parameter, {}).items():
        stock.state[exact][key] = value.to(torch.float64, copy=True)
    stock.step()
    optimizer.step()
    actual, expected = arrays_of(optimizer, parameter), arrays_of(stock, exact)
    assert actual.keys() == expected.keys()
    touched = torch.full(parameter.shape[:1], rows is None, device=parameter.device)
    if rows is not None:
        touched[rows] = True
    for key, value in actual.items():
        rounding = torch.finfo(value.dtype).eps
        noise = 20 * torch.finfo(torch.promote_types(value.dtype, torch.float32)).eps
        scale = max(1, expected[key].abs().max().item())
        tolerances = {"rtol": rounding, "atol": noise * scale}
        assert_close(value[touched].double(), expected[key][touched], **tolerances)
        assert torch.equal(value[~touched], before.get(key, torch.zeros_like(value))[~touched])


def draw_parameter(data, shape, dtype, device):
    values = draw_strided(data, shape, dtype, device)
    return nn.Parameter(values.contiguous() if 0 in values.stride() else values)


SHAPES = st.sampled_from([(), (1,), (3,), (8,), (16,), (37,), (64,), (300,), (2, 3), (4, 2, 8)])


@pytest.mark.kernels
@each_optimizer
@given(data=st.data(), dtype=st.sampled_from(FLOATING), rows=st.integers(1, 40), row=SHAPES)
def test_a_sparse_gradient_updates_its_rows_alone(name, device, data, dtype, rows, row):
    parameter = draw_parameter(data, (rows, *row), dtype, device)
    optimizer = OPTIMIZERS[name][0]([parameter])
    for _ in range(2):
        ids = data.draw(st.lists(st.integers(0, rows - 1), max_size=30))
        ids = data.draw(st.sampled_from([ids, sorted(ids), sorted(set(ids))]))
        values = draw_strided(data, (len(ids), *row), dtype, device)
        parameter.grad = sparse(ids, values, parameter.shape)
        check_step(name, optimizer, parameter, ids)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["adagrad", "decayed adagrad"])
@given(data=st.data(), dtype=st.sampled_from(FLOATING), rows=st.integers(0, 9), row=SHAPES)
def test_rowwise_adagrad_on_a_dense_gradient(name, device, data, dtype, rows, row):
    parameter = draw_parameter(data, (rows, *row) if rows else (), dtype, device)
    optimizer = OPTIMIZERS[name][0]([parameter])
    for _ in range(2):
        parameter.grad = draw_strided(data, parameter.shape, dtype, device)
        check_step(name, optimizer, parameter)
    assert optimizer.state[parameter]["sum"].shape == parameter.shape[:1]


@pytest.mark.kernels
@one_of_each_kind
@pytest.mark.parametrize("arrange", [torch.clone, lambda ids: ids.sort().values, torch.unique])
def test_threads_split_no_run_of_equal_ids(name, arrange, device, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    parameter = nn.Parameter(torch.randn(2000, 64, dtype=torch.float64, device=device))
    ids = arrange((torch.rand(300 if EMULATED else 6000, device=device) ** 8 * 2000).long())
    parameter.grad = sparse(ids, parameter.new_empty(len(ids), 64).normal_(), parameter.shape)
    check_step(name, OPTIMIZERS[name][0]([parameter]), parameter, ids)


@pytest.mark.parametrize("name", ["sgd", "momentum", "nesterov", "adamw"])
@given(data=st.data(), dtype=st.sampled_from(FLOATING), row=SHAPES)
def test_a_dense_gradient_gets_the_stock_update(name, device, data, dtype, row):
    parameter = draw_parameter(data, (5, *row), dtype, device)
    stock = nn.Parameter(parameter.detach().double().contiguous().clone())
    optimizers = [
        make([each]) for make, each in zip(OPTIMIZERS[name], (parameter, stock), strict=True)
    ]
    for _ in range(3):
        parameter.grad = draw_strided(data, parameter.shape, dtype, device)
        stock.grad = parameter.grad.double()
        for optimizer in optimizers:
            optimizer.step()
    tolerance = 8 * torch.finfo(dtype).eps
    assert_close(parameter.double(), stock, rtol=tolerance, atol=tolerance)


@pytest.mark.kernels
@one_of_each_kind
def test_a_gradient_of_single_elements_updates_their_rows(name, device):
    parameter = nn.Parameter(torch.randn(6, 4, 3, device=device))
    values = torch.randn(4, 3, device=device)
    parameter.grad = sparse([[4, 1, 4, 4], [0, 2, 3, 0]], values, parameter.shape)
    check_step(name, OPTIMIZERS[name][0]([parameter]), parameter, [1, 4])


@pytest.mark.kernels
@one_of_each_kind
@pytest.mark.parametrize("ids", [[0, 5], [-1, 2], [3, 2**40, 1], [[0, 1], [2, -1]]], ids=str)
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_bad_id_leaves_everything_unwritten(name, ids, steps_before):
    dense, good, bad = (nn.Parameter(torch.randn(5, 3)) for _ in range(3))
    optimizer = OPTIMIZERS[name][0]([{"params": [dense, good]}, {"params": [bad]}])
    dense.grad = torch.ones(5, 3)
    good.grad, bad.grad = (sparse([1], torch.ones(1, 3), (5, 3)) for _ in range(2))
    for _ in range(steps_before):
        optimizer.step()
    ids = torch.atleast_2d(torch.tensor(ids))
    bad.grad = sparse(ids, torch.ones(ids.size(1), *bad.shape[len(ids) :]), (5, 3))

    def everything():
        return [each.detach() for each in (dense, good, bad)], optimizer.state_dict()["state"]

    before = copy.deepcopy(everything())
    message = rf"{type(optimizer).__name__}: expected ids in \[0, {bad.size(len(ids) - 1)}\)"
    with pytest.raises(RuntimeError if EMULATED else IndexError, match=message):
        optimizer.step()
    assert_close(everything(), before, rtol=0, atol=0)


@one_of_each_kind
def test_an_infinite_bias_stays_infinite(name):
    bias = nn.Parameter(torch.full((2, 20), -torch.inf))
    bias.grad = sparse([1], torch.zeros(1, 20), bias.shape)
    OPTIMIZERS[name][0]([bias]).step()
    assert bias.isneginf().all()


@one_of_each_kind
@pytest.mark.parametrize("ids", [[3, 70_000, 99_999], [99_999, 3, 3]], ids=["sorted", "repeated"])
def test_a_step_allocates_nothing_of_the_size_of_the_weight_or_the_gradient(name, ids):
    parameter = nn.Parameter(torch.zeros(100_000, 64))
    optimizer = OPTIMIZERS[name][0]([parameter])
    parameter.grad = sparse(ids, torch.ones(3, 64), parameter.shape)

    def largest_allocation():
        with torch.profiler.profile(profile_memory=True) as profile:
            optimizer.step()
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert largest_allocation() <= (4 * len(parameter) if name == "adagrad" else parameter.nbytes)
    assert largest_allocation() < 3 * 64 * 4


def make_model(sparse_gradient):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(6, 20, sparse=sparse_gradient), nn.Linear(20, 3))


def loss_of(model, step):
    """Every row is in each batch, so that sparse and dense gradients give the same steps."""
    ids = torch.cat([torch.tensor([step % 6] * 2), torch.arange(6).flip(0)])
    return model(ids).square().mean()


def train(model, optimizer, steps, after_step=lambda: None):
    for step in steps:
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        for part in step, step + 1:
            loss_of(model, part).backward()
        optimizer.step()
        after_step()


@one_of_each_kind
@pytest.mark.parametrize("lr", [float, torch.tensor])
def test_groups_and_schedulers(name, lr):
    models = make_model(True), make_model(False)
    for make, model in zip(OPTIMIZERS[name], models, strict=True):
        optimizer = make([{"params": model[0].parameters(), "weight_decay": 0.05}], lr=lr(0.1))
        optimizer.add_param_group({"params": model[1].parameters(), "lr": lr(0.1)})
        cycle = lr_scheduler.OneCycleLR(optimizer, [0.3, 0.1], 8, cycle_momentum=name != "adagrad")
        train(model, optimizer, range(6), cycle.step)
    assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("name", ["momentum", "adamw"])
def test_state_dicts_pass_to_and_from_the_stock_optimizers(name):
    ours, stock = OPTIMIZERS[name]
    expected = make_model(False)
    train(expected, stock(expected.parameters()), range(8))
    model, state = make_model(False), None
    for turn, make in enumerate([ours, stock, ours, stock]):
        model[0].sparse = make is ours
        model.zero_grad()
        optimizer = make(model.parameters(), lr=7 if turn else 0.1)
        if state:
            optimizer.load_state_dict(state)
        train(model, optimizer, range(2 * turn, 2 * turn + 2))
        state = optimizer.state_dict()
    assert_close(model.state_dict(), expected.state_dict())


def test_the_sparse_momentum_of_stock_sgd_loads():
    ours, stock = OPTIMIZERS["momentum"]
    model = make_model(True)
    first, second = stock(model.parameters()), ours(model.parameters())
    train(model, first, range(2))
    expected = copy.deepcopy((model, first))
    second.load_state_dict(first.state_dict())
    for each in (model, second), expected:
        train(*each, range(2, 4))
    assert_close(model.state_dict(), expected[0].state_dict())


@one_of_each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_run_resumes_exactly(name, dtype, tmp_path):
    model = make_model(True).to(dtype)
    optimizer = OPTIMIZERS[name][0](model.parameters())
    train(model, optimizer, range(2))
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "run.pt")
    copied = copy.deepcopy((model, optimizer))
    loaded_model = make_model(True).to(dtype)
    loaded = loaded_model, OPTIMIZERS[name][0](loaded_model.parameters())
    for owner, state in zip(loaded, torch.load(tmp_path / "run.pt"), strict=True):
        owner.load_state_dict(state)
    for run in (model, optimizer), copied, loaded:
        train(*run, range(2, 4))
        assert_close(run[0].state_dict(), model.state_dict(), rtol=0, atol=0)
        assert_close(run[1].state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


@one_of_each_kind
def test_grad_scaler_skips_a_step_that_overflowed(name):
    ours, stock = OPTIMIZERS[name]
    model, expected = make_model(True), make_model(False)
    optimizer, stock_optimizer = ours(model.parameters()), stock(expected.parameters())
    scaler = torch.amp.GradScaler("cpu")
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step)).backward()
        if step == 1:
            model[0].weight.grad.mul_(torch.inf)
        else:
            stock_optimizer.zero_grad()
            loss_of(expected, step).backward()
            stock_optimizer.step()
        scaler.step(optimizer)
        scaler.update()
    assert_close(model.state_dict(), expected.state_dict())


@one_of_each_kind
def test_a_closure_and_a_compiled_step(name):
    model, expected = make_model(True), make_model(True)
    optimizer = OPTIMIZERS[name][0](model.parameters())

    def closure():
        (loss := loss_of(model, 0)).backward()
        return loss

    with torch.no_grad():
        loss = torch.compile(optimizer.step, backend="eager")(closure)
    expected_loss = loss_of(expected, 0)
    assert loss == expected_loss
    expected_loss.backward()
    OPTIMIZERS[name][0](expected.parameters()).step()
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@one_of_each_kind
@pytest.mark.parametrize("layout", ["to_dense", "to_sparse"])
def test_autograd_notices_a_step_between_forward_and_backward(name, layout):
    parameter = nn.Parameter(torch.randn(4))
    loss = parameter.square().sum()
    parameter.grad = getattr(torch.ones(4), layout)()
    OPTIMIZERS[name][0]([parameter]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (te.optim.SGD, {"lr": -1}, "SGD: expected lr >= 0, but got -1"),
        (te.optim.SGD, {"momentum": float("nan")}, "expected momentum >= 0"),
        (te.optim.SGD, {"nesterov": True}, "expected a momentum with nesterov"),
        (te.optim.AdamW, {"betas": (0.9, 1.0)}, "expected two betas in"),
        (te.optim.AdamW, {"weight_decay": -1}, "expected weight_decay >= 0"),
        (te.optim.RowwiseAdagrad, {"eps": -1}, "expected eps >= 0"),
    ],
)
def test_bad_options_are_refused(kind, options, message):
    parameters = [nn.Parameter(torch.ones(2))]
    with pytest.raises(ValueError, match=message):
        kind(parameters, **{"lr": 0.1, **options})
    with pytest.raises(ValueError, match=message):
        kind([{"params": parameters, **options}], lr=0.1)


@pytest.mark.parametrize(
    ("name", "option"), [("momentum", "dampening"), ("sgd", "maximize"), ("adamw", "amsgrad")]
)
def test_a_loaded_option_that_only_pytorch_has_is_refused(name, option):
    ours, stock = OPTIMIZERS[name]
    model = make_model(False)
    optimizer = ours(model.parameters())
    optimizer.load_state_dict(stock(model.parameters(), **{option: True}).state_dict())
    with pytest.raises(ValueError, match=f"{option}=True is not supported"):
        train(model, optimizer, [0])


@one_of_each_kind
def test_the_state_of_another_shape_is_refused(name):
    small, large = (nn.Parameter(torch.ones(rows, 3)) for rows in (2, 5))
    first, second = (OPTIMIZERS[name][0]([each]) for each in (small, large))
    small.grad, large.grad = torch.ones(2, 3), torch.ones(5, 3)
    first.step()
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match=r"of shape \[5.*but got \[2"):
        second.step()


def test_complex_parameters_take_only_the_stock_updates():
    parameter = nn.Parameter(torch.ones(2, dtype=torch.complex64))
    parameter.grad = torch.full_like(parameter, 1j)
    te.optim.SGD([parameter], 0.5).step()
    assert parameter.tolist() == [1 - 0.5j] * 2
    with pytest.raises(TypeError, match="expected a dense, real floating-point parameter"):
        te.optim.RowwiseAdagrad([parameter], 0.5).step()


def test_a_large_state_asks_for_huge_pages():
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("needs transparent huge pages")
    parameter = nn.Parameter(torch.zeros(1 << 17, 64))
    parameter.grad = sparse([5], torch.ones(1, 64), parameter.shape)
    optimizer = te.optim.SGD([parameter], 0.1, momentum=0.9)
    optimizer.step()
    middle = optimizer.state[parameter]["momentum_buffer"][1 << 16].data_ptr()
    maps = Path("/proc/self/smaps").read_text()
    (flags,) = (
        flags
        for start, end, flags in re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", maps, re.M | re.S)
        if int(start, 16) <= middle < int(end, 16)
    )
    assert "hg" in flags.split()


@pytest.mark.kernels
@pytest.mark.parametrize("columns", [0, 3, 8, 200])
def test_clipping_on_a_gpu_counts_a_repeated_row_once(device, columns):
    if device == "cpu" and not EMULATED:
        pytest.skip("the CPU has no such kernel")
    ids = torch.randint(30, (45,), device=device)
    values = torch.randn(45, columns, device=device)
    sums = values.new_zeros(30, columns).double().index_add_(0, ids, values.double())
    norms = torch.ops.torch_ext._row_norms(ids, values)
    expected = sums[ids.unique()].norm(dim=1)
    assert_close(norms[norms > 0].double(), expected[expected > 0], rtol=1e-6, atol=0)

    layer = nn.Embedding(30, columns, device=device)
    layer.weight.grad = torch.sparse_coo_tensor(ids[None], values.clone(), (30, columns))
    assert_close(te.clip_grad_norm_(layer, 1.0).double(), sums.norm(), rtol=1e-6, atol=0)
    clipped = sums / sums.norm().clamp_min(1)
    assert_close(layer.weight.grad.to_dense().double(), clipped, rtol=0, atol=1e-6)
