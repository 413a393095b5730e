"""topk with excluded classes, and the target's rank."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torch_ext as te
from tests.conftest import EMULATED
from tests.fc_softmax_helpers import ARCFACE, TOLERANCE
from tests.head_helpers import MODES, UNEVEN_ROWS, own_rows
from tests.layouts import draw_strided
from tests.ranks import run_ranks
from tests.reference import fc_softmax as reference
from tests.test_fc_softmax import sampler
from tests.test_head_ranks import FEATURES, make_head, on_each_backend, use

HEADS = [{"bias": True}, {"bias": False, "temperature": 0.5}, {"softcap": 30.0}, ARCFACE]


def exact_vectors(count, dtype, device):
    """Their norm is 8, so no dtype rounds them or their products, of which many are equal."""
    entries = torch.tensor([4, 3, 3, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0])
    shuffled = entries[torch.rand(count, 20).argsort()] * torch.randn(count, 20).sign()
    return shuffled.to(device, dtype)


def exact_head(classes, dtype, device, **options):
    head = te.DistributedFCSoftmax(20, classes, device=device, dtype=dtype, **options)
    with torch.no_grad():
        head.weight.copy_(exact_vectors(classes, dtype, device) / 4)
        if head.bias is not None:
            head.bias.copy_(torch.randint(-8, 8, (classes,)) / 4)
    return head


def exact_logits(head, input):
    layer = [None if x is None else x.detach().double() for x in (input, head.weight, head.bias)]
    return reference.logits(*layer, head.softcap, head.cosine_scale, head.temperature)


def draw_exclude(logits, count):
    """Mostly classes that would win, with repeats and padding."""
    rows, classes = logits.shape
    places = torch.randint(min(classes, count + 2), (rows, count), device=logits.device)
    exclude = logits.argsort(descending=True).gather(1, places)
    others = torch.randint(-classes, classes, (rows, count), device=logits.device)
    return exclude.where(torch.rand(rows, count, device=logits.device) < 0.7, others)


def assert_best(result, logits, exclude, **tolerances):
    log_probs, ids = result
    excluded = reference.is_excluded(exclude, logits.size(-1))
    left = logits.detach().log_softmax(-1).masked_fill(excluded, -math.inf)
    expected = left.topk(ids.size(-1)).values
    assert_close(log_probs.double(), expected, **tolerances)
    found = ids >= 0
    assert torch.equal(ids == -1, expected.isneginf())
    assert_close(left.gather(-1, ids * found)[found], expected[found], **tolerances)
    ordered = ids.sort().values
    assert (ordered.diff() > 0)[ordered[..., :-1] >= 0].all()


def draw_call(data, device):
    rows = data.draw(st.integers(0, 70))
    classes = data.draw(st.sampled_from([1, 5, 97, 300, 2500]))
    dtype = data.draw(st.sampled_from(list(TOLERANCE)))
    options = data.draw(st.sampled_from(HEADS))
    workspace_mib = data.draw(st.sampled_from([0, None]))
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    head = exact_head(classes, dtype, device, workspace_mib=workspace_mib, **options)
    input = exact_vectors(rows, dtype, device)
    logits = exact_logits(head, input)
    exclude = draw_exclude(logits, data.draw(st.sampled_from([0, 1, 7, 200])))
    exclude = exclude.to(data.draw(st.sampled_from([torch.int64, torch.int16])))
    if exclude.numel() and data.draw(st.booleans()):
        exclude = draw_strided(data, exclude.shape, exclude.dtype, device, sampler(exclude))
    return head, input.requires_grad_(), logits, exclude


@pytest.mark.kernels
@settings(max_examples=15 if EMULATED else 60)
@given(st.data())
def test_topk_skips_the_excluded(device, data):
    head, input, logits, exclude = draw_call(data, device)
    k = min(data.draw(st.sampled_from([1, 2, 5, 150])), head.num_classes)
    before = exclude.clone()
    result = head.topk(input, k, exclude)
    assert_best(result, logits, exclude, rtol=0, atol=16 * TOLERANCE[result[0].dtype])
    assert torch.equal(exclude, before)


@pytest.mark.kernels
@settings(max_examples=15 if EMULATED else 60)
@given(st.data())
def test_target_rank(device, data):
    head, input, logits, exclude = draw_call(data, device)
    target = torch.randint(head.num_classes, (len(input),), device=device)
    target[::3] = logits.argmax(1)[::3]
    target[4::5] = -100
    excluded = reference.is_excluded(exclude, head.num_classes)
    for given_exclude, mask in (exclude, excluded), (None, False):
        actual = head.target_rank(input, target.int(), given_exclude)
        expected = reference.target_rank(logits, target, mask)
        assert actual.dtype == torch.int64
        if head.softcap is None:
            assert torch.equal(actual, expected)
        else:  # the target's tanh may be rounded otherwise than that of an equal logit
            lowered = logits.scatter_add(1, target.clamp_min(0)[:, None], logits[:, :1] * 0 - 1e-6)
            assert (expected <= actual).all()
            assert (actual <= reference.target_rank(lowered, target, mask)).all()


@pytest.mark.kernels
def test_masked_and_nan_targets(device):
    head = exact_head(200, torch.float32, device)
    head.bias.detach()[50:] = -math.inf
    input = exact_vectors(3, torch.float32, device)
    input[1, 0] = math.nan
    target = torch.tensor([150, 0, -100], device=device)
    assert head.target_rank(input, target).tolist() == [50, 200, 200]


@pytest.mark.kernels
def test_an_excluded_class_never_comes_in_place_of_a_masked_one(device):
    head = exact_head(200, torch.float32, device)
    head.bias.detach()[3:] = -math.inf
    exclude = torch.arange(2, 190, device=device).expand(2, -1)
    log_probs, ids = head.topk(exact_vectors(2, torch.float32, device), 5, exclude)
    assert log_probs.isfinite().tolist() == [[True, True, False, False, False]] * 2
    assert not torch.isin(ids, exclude).any()


@pytest.mark.kernels
@pytest.mark.parametrize("options", [{}, {"softcap": 3.0}, ARCFACE], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_target_never_beats_itself(device, dtype, options):
    """Its logit is computed apart from the others, and rounded otherwise."""
    head = te.DistributedFCSoftmax(72, 150, device=device, dtype=dtype, **options)
    target = torch.arange(150, device=device)
    assert not head.target_rank(9 * head.weight.detach(), target).any()


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_leading_dimensions_and_autocast(device, shape):
    head = exact_head(40, torch.float32, device)
    input = exact_vectors(math.prod(shape), torch.float32, device).view(*shape, 20)
    logits = exact_logits(head, input)
    exclude, target = logits.topk(3).indices, torch.randint(40, shape, device=device)
    with torch.autocast(device, torch.bfloat16):
        best, ranks = head.topk(input, 4, exclude), head.target_rank(input, target, exclude)
    assert_best(best, logits, exclude, rtol=0, atol=1e-4)
    excluded = reference.is_excluded(exclude, 40)
    assert torch.equal(ranks, reference.target_rank(logits, target, excluded))


IDS = torch.tensor([[0, 5]] * 3)
BAD_EXCLUDES = [
    (IDS + 4, r"exclude.* but got 9"),
    (IDS[:2], r"exclude of shape .* but got \[2, 2\]"),
    (IDS[:, 0], r"exclude of shape .* but got \[3\]"),
    (IDS.float(), "exclude to hold integer.* but got Float"),
    (IDS.bool(), "exclude to hold integer.* but got Bool"),
]


def make_mistakes(is_culprit, **mode):
    head, input = te.DistributedFCSoftmax(FEATURES, 9, **mode), torch.randn(3, FEATURES)
    errors = RuntimeError, TypeError, IndexError
    for bad, message in BAD_EXCLUDES:
        exclude = bad if is_culprit else IDS
        with pytest.raises(errors, match=f"topk: .*{message}"):
            head.topk(input, 2, exclude)
        with pytest.raises(errors, match=f"target_rank: .*{message}"):
            head.target_rank(input, IDS[:, 0], exclude)
    for bad, message in (IDS[:, 1] + 4, "but got 9"), (IDS[:, 0] - 1, "got -1"), (IDS, "of shape"):
        with pytest.raises(errors, match=f"target_rank: .*{message}"):
            head.target_rank(input, bad if is_culprit else IDS[:, 0])
    head.target_rank(input, IDS[:, 0], IDS)  # and the group is still in step


def test_bad_arguments():
    make_mistakes(is_culprit=True)


def check_head(rank, classes, options, counts, **mode):
    head, linear, _ = make_head(classes, options, **mode)
    rows, own = sum(counts), own_rows(head, counts)
    input, target = torch.randn(rows, FEATURES), torch.randint(classes, (rows,))
    target[0] = -100
    logits = reference.logits(input, linear.weight, linear.bias, head.softcap, head.cosine_scale)
    exclude = draw_exclude(logits, 6)[own]
    input, target, logits = input[own], target[own], logits[own]
    if not mode:  # each rank has as many as it likes
        exclude = exclude[:, : 3 * rank]
    given_exclude = exclude if exclude.size(1) else None
    for k in 1, 4:
        assert_best(head.topk(input, k, given_exclude), logits, exclude)
    expected = reference.target_rank(logits, target, reference.is_excluded(exclude, classes))
    assert torch.equal(head.target_rank(input, target, given_exclude), expected)
    assert torch.equal(head.target_rank(input, target), reference.target_rank(logits, target))


def follow_one_process(rank, size, device):
    use(device)
    heads = itertools.cycle([{"bias": True}, {"softcap": 2.0}, ARCFACE])
    for classes, mode, counts in itertools.product([4, 11, 300], MODES, UNEVEN_ROWS):
        check_head(rank, classes, next(heads), counts, **mode)
    if device == "cpu":
        torch.set_default_dtype(torch.float32)
        make_mistakes(rank == 1)
        make_mistakes(rank == 1, max_rows=3)


@on_each_backend
def test_three_ranks(backend, where):
    run_ranks(3, follow_one_process, where, backend=backend)


@pytest.mark.kernels
@pytest.mark.skipif(EMULATED, reason="a GPU computes the targets' logits apart")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", HEADS, ids=str)
def test_a_class_with_the_targets_vector_does_not_beat_it(options, dtype):
    head = te.DistributedFCSoftmax(300, 500, dtype=dtype, **options).requires_grad_(False)
    for parameter in head.parameters():
        parameter.copy_(parameter[0].clone())
    for rows in 1, 3, 66:
        ranks = head.target_rank(torch.randn(rows, 300, dtype=dtype), 7 * torch.arange(rows))
        assert not ranks.any()
