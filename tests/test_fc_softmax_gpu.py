"""What only a real GPU shows: streams, graphs, peak memory and sizes past 2^31."""

import pytest
import torch

import torch_ext as te
from tests import test_log_probs
from tests.conftest import needs_gpu
from tests.fc_softmax_helpers import (
    ARCFACE,
    TOLERANCE,
    assert_near,
    evaluate,
    evaluate_exactly,
    make_problem,
    relative_error,
)

pytestmark = needs_gpu


def capture(step):
    """A graph of step(), which therefore must not wait for the device, and its results."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        return graph, step()


@pytest.mark.parametrize("features", [64, 256, 640])
def test_side_stream_and_graph_replay(features):
    problem = make_problem(70, features, 3000, ARCFACE, torch.bfloat16, "cuda")
    graph, captured = capture(lambda: evaluate(te.fc_softmax_loss, problem))
    for name, value in make_problem(70, features, 3000, (), torch.bfloat16, "cuda").items():
        problem[name].copy_(value)
    graph.replay()
    assert_near(captured, evaluate_exactly(problem), TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("wanted", [["input"], ["input", "weight", "cosine_scale", "arc_margin"]])
def test_graph_replay_of_blocks_with_new_margins(wanted):
    problem = make_problem(2000, 256, 3000, {"workspace_mib": 10}, torch.bfloat16, "cuda")
    problem["cosine_scale"] = torch.tensor(8.0, device="cuda")
    problem["arc_margin"] = torch.zeros(2000, device="cuda")
    graph, captured = capture(lambda: evaluate(te.fc_softmax_loss, problem, wanted))
    problem["cosine_scale"].fill_(16)
    problem["arc_margin"].uniform_(-0.2, 0.5)
    graph.replay()
    assert_near(captured, evaluate_exactly(problem, wanted=wanted), TOLERANCE[torch.bfloat16])


def test_graph_replay_of_log_probs_with_new_ids():
    problem = test_log_probs.make_problem(70, 64, 3000, 2000, device="cuda")
    graph, captured = capture(lambda: test_log_probs.evaluate(te.fc_log_probs, problem))
    problem["ids"].random_(3000)
    graph.replay()
    assert_near(captured, test_log_probs.evaluate_exactly(problem), TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    ("rows", "features", "classes", "options"),
    [
        (2304, 256, 1_000_000, {}),
        (2304, 64, 1_000_000, {"label_smoothing": 0.1}),
        (16, 128, 17_000_000, ARCFACE),
        (16, 512, 4_300_000, ARCFACE),
    ],
)
@pytest.mark.huge(gib=30)
def test_offsets_past_32_bits(rows, features, classes, options):
    # Repeating a small layer only adds a constant to the loss and divides its softmax evenly.
    small = make_problem(rows, features, 1000, options, torch.bfloat16, "cuda")
    small["target"] = torch.arange(rows, device="cuda") % 500
    weight = small["weight"].repeat(classes // 1000, 1)
    problem = {**small, "weight": weight, "workspace_mib": 8192, "reduction": "sum"}
    at_start = evaluate(te.fc_softmax_loss, problem)
    at_end = evaluate(te.fc_softmax_loss, {**problem, "target": small["target"] + classes - 1000})
    assert relative_error(at_end["loss"], at_start["loss"].double()) < 1e-5
    assert relative_error(at_end["input"], at_start["input"].double()) < 5e-3
    for end, start in (slice(-1000, None), slice(1000)), (slice(-2000, -1000), slice(1000, 2000)):
        assert at_start["weight"][start].any()
        assert relative_error(at_end["weight"][end], at_start["weight"][start].double()) < 5e-3


@pytest.mark.parametrize("features", [128, 512, 1024])
def test_workspace_cap(features):
    problem = make_problem(1024, features, 400_000, ARCFACE, torch.float32, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.autocast("cuda", torch.bfloat16):
        result = evaluate(te.fc_softmax_loss, {**problem, "workspace_mib": 128})
    extra = torch.cuda.max_memory_allocated() - before - result["weight"].nbytes
    assert extra < (128 + 96) << 20  # cuBLAS takes 32 MiB per thread


@pytest.mark.huge(gib=48)
def test_ten_million_classes_train_within_the_workspace():
    head = te.DistributedFCSoftmax(512, 10_000_000, device="cuda", **ARCFACE)
    optimizer = torch.optim.SGD(head.parameters(), lr=4.0)
    input = torch.randn(4096, 512, device="cuda", requires_grad=True)
    target = torch.randint(10_000_000, (4096,), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = head(input, target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[0] > losses[1] + 5 > losses[2] + 10
    # Beside the logits there are 40 MB of norms, copies of the input, and cuBLAS's own memory.
    assert torch.cuda.max_memory_allocated() - before - head.weight.nbytes < (2048 + 160) << 20
