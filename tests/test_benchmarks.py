"""The benchmarks' own logic. No test here depends on a measured time."""

import functools
import xml.etree.ElementTree as ElementTree

import pytest
import torch

import torch_ext as te
from benchmarks import (
    bench_channel_shuffle,
    bench_head,
    bench_log_probs,
    bench_minmax,
    bench_random,
    bench_sampled_step,
    bench_scaling,
    bench_scatter,
    bench_training_step,
    by_hand,
    chart,
    pages,
    stock,
    timing,
)
from benchmarks.draw import verdict
from benchmarks.draw.dice import Draw
from benchmarks.draw.interfaces import as_list
from tests.fc_softmax_helpers import OPTIONS, assert_near, evaluate, evaluate_exactly, make_problem
from tests.ranks import run_ranks


@pytest.mark.parametrize("family", bench_random.FAMILIES)
def test_drawn_cases_agree_with_their_peers(family, monkeypatch, capsys):
    monkeypatch.setattr(verdict, "FIRST_LOOK", (2, 0))
    monkeypatch.setattr(verdict, "LONGER_LOOK", (2, 0))
    count = 3 if family == "collectives" else 12  # its ranks do not see the patches
    options = f"--family {family} --count {count} --seed 1 --scale 1e-3 --interface python"
    bench_random.main([*options.split(), "--device", "cpu"])
    assert f"| {family} | python | {count} |" in capsys.readouterr().out


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", ["cosine", "arcface", "all_cosine"])
def test_the_loss_that_is_compiled_is_the_same_loss(name, reduction, monkeypatch):
    problem = make_problem(20, 4, 30, {**OPTIONS[name], "reduction": reduction}, torch.float64)
    tensors = {key: value for key, value in problem.items() if torch.is_tensor(value)}
    expected = evaluate_exactly(problem)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    loss = stock.loss(**{key: value for key, value in problem.items() if key not in tensors})
    assert_near(evaluate(loss, tensors), expected, 1e-11)


@pytest.mark.parametrize("classes", [20, 128, 129])
@pytest.mark.parametrize("options", [{}, stock.ARCFACE], ids=["plain", "arcface"])
def test_the_loss_by_hand_is_the_same_loss(options, classes, monkeypatch):
    monkeypatch.setattr(by_hand, "tile_width", lambda rows: 64)
    problem = make_problem(20, 4, classes, options)
    problem["target"][4::5] = classes - 1
    assert_near(evaluate(by_hand.loss, problem), evaluate_exactly(problem), 1e-5)


@pytest.mark.parametrize(("classes", "k"), [(20, 20), (1000, 1), (1000, 7), (129, 100)])
def test_topk_by_hand_is_the_same_topk(classes, k, monkeypatch):
    monkeypatch.setattr(by_hand, "tile_width", lambda rows: 64)
    arguments = torch.randn(5, 4), torch.randn(classes, 4), torch.randn(classes), k
    torch.testing.assert_close(by_hand.topk(*arguments), tuple(bench_head.linear_topk(*arguments)))


@pytest.mark.parametrize("keeps", [False, True])
def test_the_log_probs_peers_give_the_same_results(keeps, monkeypatch):
    monkeypatch.setattr(by_hand, "tile_width", lambda rows: 64)
    layer, ids = bench_log_probs.make_layer(20, 4, 129, "cpu"), torch.randint(129, (20,))
    incoming = torch.randn(2, 20).unbind()

    def results(function, *options):
        outputs = function(*layer, ids, *options)
        return *outputs, *torch.autograd.grad(outputs, layer, incoming)

    expected = results(bench_log_probs.stock_log_probs)
    torch.testing.assert_close(results(bench_log_probs.ChunkedLogProbs.apply, keeps), expected)
    torch.testing.assert_close(results(bench_log_probs.log_probs_to_compile), expected)


def compare_heads(rank, size):
    head = te.DistributedFCSoftmax(4, 31, **stock.ARCFACE)
    torch.manual_seed(rank)
    input, target = torch.randn(6, 4, requires_grad=True), torch.randint(31, (6,))

    def results(module):
        loss = module(input, target)
        return loss, *torch.autograd.grad(loss, (input, module.weight))

    peer = bench_training_step.StockHead(head, None)
    torch.testing.assert_close(results(peer), results(head), rtol=1e-4, atol=1e-4)


def test_the_stock_head_is_the_same_head():
    run_ranks(bench_training_step.RANKS, compare_heads)


def test_partial_fc_takes_the_same_step():
    head = te.DistributedFCSoftmax(4, 31, sparse=True, **stock.ARCFACE)
    optimizer = te.optim.SGD(head.parameters(), **bench_sampled_step.SGD_OPTIONS)
    state = head.weight.detach().clone(), torch.zeros(31, 4)
    peer = bench_sampled_step.PartialFC(*state, 1.0, stock.loss(**stock.ARCFACE))
    for _ in range(2):
        batch = bench_sampled_step.make_batch(6, 4, 31, "cpu")
        bench_sampled_step.head_step(head, optimizer, *batch)
        peer.step(*batch)
    torch.testing.assert_close(
        state, (head.weight, optimizer.state[head.weight]["momentum_buffer"])
    )


MEMORY_BOUND_CASES = [
    *(
        functools.partial(bench_channel_shuffle.make_case, 2, 6, 3, torch.float32, channels_last)
        for channels_last in (False, True)
    ),
    *(
        functools.partial(bench_minmax.make_case, name, broadcast, (2, 3, 4, 5), torch.float32)
        for name in ("minimum", "maximum")
        for broadcast in bench_minmax.BROADCASTS
    ),
    *(
        functools.partial(bench_scatter.make_case, layout, 1024, reduce, torch.float32)
        for layout in bench_scatter.LAYOUTS
        for reduce in ("sum", "mean", "max")
    ),
]


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_memory_bound_peers_compute_what_we_do():
    def results(function, inputs):
        outputs = as_list(function(*inputs))
        torch.manual_seed(0)
        grads = [torch.randn(output.shape) for output in outputs]
        return *outputs, *torch.autograd.grad(outputs, inputs, grads)

    for make_case in MEMORY_BOUND_CASES:
        case = make_case("cpu")
        inputs = [tensor.requires_grad_() for tensor in case.inputs]
        expected = results(case.ours, inputs)
        for peer in *case.eager, case.to_compile:
            torch.testing.assert_close(results(peer, inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "wrong",
    [lambda x: 2.01 * x, lambda x: x + x.detach(), lambda x: 2 * x * torch.nan],
    ids=["value", "gradient", "NaN"],
)
def test_a_disagreement_stops_the_draw(wrong):
    draw = Draw("double", [torch.randn(9, requires_grad=True)], wrong, {"eager": lambda x: 2 * x})
    with pytest.raises(AssertionError, match="ours from python and the first peer differ"):
        verdict.judge(draw, ["python"], torch.float32, "cpu")


@pytest.mark.parametrize(
    ("looks", "behind"),
    [
        ([[2, 2, 2], [2, 2, 2]], True),
        ([[2, 2, 2], [1, 1, 1]], False),
        ([[2, 2, 2], [0.5, 1.2, 2]], False),
        ([[0.5, 0.5, 0.5]], False),
    ],
    ids=["twice", "once", "within the noise", "ahead"],
)
def test_what_counts_as_behind(looks, behind, monkeypatch):
    ours = iter(looks)

    def samples(loops, *_):
        return {name: next(ours) if name == "python" else [1, 1, 1] for name in loops}

    monkeypatch.setattr(verdict, "samples", samples)
    draw = Draw("negate", [torch.randn(9)], torch.neg, {"eager": torch.neg})
    [found] = verdict.judge(draw, ["python"], torch.float32, "cpu")
    assert found.behind == behind


def test_samples_leave_out_the_warm_up_and_spare_slow_steps(monkeypatch):
    costs, clock = {"fast": 1e-6, "slow": 1.0}, [0.0]

    def loop_of(name):
        setups = iter([30])

        def loop(calls):
            clock[0] += next(setups, 0) + calls * costs[name]

        return loop

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    seconds = timing.samples({name: loop_of(name) for name in costs}, "cpu", rounds=5)
    assert seconds == {"fast": pytest.approx([1e-6] * 5), "slow": pytest.approx([1] * 3)}


@pytest.mark.parametrize("case", bench_scaling.CASES, ids=lambda case: case[0])
def test_scaling_jobs_run(case):
    _, job, sizes, others = case
    step, _ = job(**dict.fromkeys(sizes, 6), **others)
    assert step() is not None


def test_pages_and_chart_keep_both_settings_and_the_losses(tmp_path, monkeypatch):
    def output_of(suite, device, huge_pages):
        return [
            "A machine.",
            "",
            "| case | torch_ext | eager | speed-up |",
            "| --- | --- | --- | --- |",
            f"| small | 2 | 1 | {0.25 if huge_pages else 0.5} |",
            "| large | 1 | 8 | 8 |",
            "",
            f"Mean: {1.41 if huge_pages else 2}",
        ]

    monkeypatch.setattr(pages, "output_of", output_of)
    page = pages.measure("minmax", "What it times.", "cpu")
    assert "| small | 2 | 1 | 0.5 | 2 | 0.25 |" in page
    assert "Mean: 2\n\nWith huge pages. Mean: 1.41\n" in page
    assert page.endswith("all cases is 1.41x.\n")
    (tmp_path / "minmax.md").write_text(page)
    speedups = pages.speedups(tmp_path)
    assert speedups == {"minmax": [0.5, 8], "minmax, huge pages": [0.25, 8]}
    elements = list(ElementTree.fromstring(chart.draw(speedups)))
    assert "2.0x, 1 of 2 below 1" in [element.text for element in elements]
    assert [e.get("d").count("M") for e in elements if e.get("stroke") == chart.BEHIND] == [1, 1]
