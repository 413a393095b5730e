"""On skewed classes, sampled training learns as well as the full softmax, under its defaults."""

import pytest
import torch

import torch_ext as te
from examples.catalogue import Catalogue
from tests.ranks import run_ranks

ITEMS, GENRES, FEATURES, ROWS, STEPS = 50_000, 20, 32, 256, 400
CATALOGUE = Catalogue(ITEMS, GENRES)


def recall_after_training(rank=0, size=1, **options):
    """A head with tied embeddings predicts a user's next item from the last."""
    torch.manual_seed(0)
    head = te.DistributedFCSoftmax(FEATURES, ITEMS, **options)
    optimizer = te.optim.RowwiseAdagrad(head.parameters(), 0.2)
    for step in range(1, STEPS + 1):
        last, target = CATALOGUE.picks(ROWS, 2, step)[1].tensor_split(size)[rank].T
        optimizer.zero_grad()
        head(head.embed(last), target).backward()
        optimizer.step()
    # Many next items for each query make the estimate steady.
    picks = CATALOGUE.picks(2000, 101, seed=0)[1]
    with torch.no_grad():
        _, best = head.topk(head.embed(picks[:, 0]), 10)
    return (picks[:, 1:, None] == best[:, None]).any(2).float().mean().item()


@pytest.fixture(scope="module")
def full_recall():
    recall = recall_after_training()
    assert recall > 0.25  # the best possible is 0.349
    return recall


def check_sampled(rank, size, full_recall):
    for rate in 0.01, 0.1:
        recall = recall_after_training(rank, size, sample_rate=rate, sparse=True)
        assert recall >= 0.95 * full_recall, rate


def test_on_one_rank(full_recall):
    check_sampled(0, 1, full_recall)


def test_on_three_ranks(full_recall):
    run_ranks(3, check_sampled, full_recall, backend="shm")


def test_the_correction_is_what_does_it(full_recall):
    options = {"sample_rate": 0.01, "sparse": True, "sampling_correction": False}
    assert recall_after_training(**options) < 0.8 * full_recall
