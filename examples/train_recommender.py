"""Trains a next-item model over a million items, with a sampled softmax and tied embeddings.

torchrun --nproc-per-node 2 examples/train_recommender.py
"""

import argparse
import time

import torch
from catalogue import Catalogue
from job import RANK, RANKS, from_all_ranks, join_ranks, leave_ranks, say
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import torch_ext as te

FEATURES = 32
HISTORY = 8  # the items that the model sees of each user
GENRES = 50
TOP = 10
IGNORED = -100


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--items", type=int, default=1_000_000)
    add("--steps", type=int, default=2000)
    add("--batch-size", type=int, default=512, help="over all ranks")
    add("--learning-rate", type=float, default=0.1)
    add("--sample-rate", type=float, default=0.01, help="the share of the items in each step")
    add("--test-users", type=int, default=4096)
    add("--report-every", type=int, default=250, help="steps between evaluations")
    arguments = parser.parse_args()
    for name in "steps", "batch_size", "test_users", "report_every":
        if getattr(arguments, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if arguments.items < GENRES * (HISTORY + TOP):
        parser.error(f"--items must be at least {GENRES * (HISTORY + TOP)}")
    return arguments


class Recommender(nn.Module):
    """The head's vectors stand for the items both in a history and as candidates."""

    def __init__(self, items: int, sample_rate: float, device: torch.device) -> None:
        super().__init__()
        tower = nn.Sequential(nn.LayerNorm(FEATURES), nn.Linear(FEATURES, FEATURES)).to(device)
        # Only the tower goes into DDP. Each rank has its own part of the head.
        self.tower = DistributedDataParallel(tower) if RANKS > 1 else tower
        self.head = te.DistributedFCSoftmax(
            FEATURES, items, sample_rate=sample_rate, sparse=True, device=device
        )

    def forward(self, history: Tensor) -> Tensor:
        """A vector for each user."""
        return self.tower(self.head.embed(history).mean(1))


def own_users(catalogue: Catalogue, users: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's share: genres, histories and next items. One that is not new is ignored."""
    genres, picks = (
        each.tensor_split(RANKS)[RANK] for each in catalogue.picks(users, HISTORY + 1, seed)
    )
    history, target = picks[:, :-1], picks[:, -1]
    return genres, history, target.masked_fill((history == target[:, None]).any(1), IGNORED)


def recall(ranks: Tensor, target: Tensor) -> float:
    """The share of all ranks' next items that are among the top ones."""
    hits = torch.cat(from_all_ranks((ranks < TOP)[target != IGNORED].cpu()))
    return hits.float().mean().item()


def best_recall(catalogue: Catalogue, genres: Tensor, history: Tensor, target: Tensor) -> float:
    """That of a model which knows each user's genre, and every item's popularity."""
    favourites = catalogue.by_genre[genres, : HISTORY + TOP]
    is_new = (favourites[:, :, None] != history[:, None]).all(2)
    precedes_target = (favourites == target[:, None]).cumsum(1) == 0
    return recall((is_new & precedes_target).sum(1), target)


@torch.no_grad()
def evaluate(model: Recommender, history: Tensor, target: Tensor) -> float:
    """Ranks the next item among all items but the history's. No logits are built."""
    return recall(model.head.target_rank(model(history), target, exclude=history), target)


def main() -> None:
    arguments = parse_arguments()
    device = join_ranks()
    torch.manual_seed(0)
    catalogue = Catalogue(arguments.items, GENRES)
    model = Recommender(arguments.items, arguments.sample_rate, device)
    optimizer = te.optim.RowwiseAdagrad(model.parameters(), arguments.learning_rate)
    test_users = own_users(catalogue, arguments.test_users, seed=0)
    test_history, test_target = (each.to(device) for each in test_users[1:])
    say(f"{arguments.items:,} items, {RANKS} rank(s) on {device.type}")
    say(f"the best possible recall@{TOP} is {best_recall(catalogue, *test_users):.3f}")

    start = time.monotonic()
    for step in range(1, arguments.steps + 1):
        _, history, target = own_users(catalogue, arguments.batch_size, seed=step)
        loss = model.head(model(history.to(device)), target.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % arguments.report_every == 0 or step == arguments.steps:
            say(
                f"step {step:4}/{arguments.steps}  loss {loss.item():6.3f}  "
                f"recall@{TOP} {evaluate(model, test_history, test_target):.3f}  "
                f"{time.monotonic() - start:4.0f} s"
            )

    with torch.no_grad():
        _, items = model.head.topk(model(test_history[:1]), TOP, exclude=test_history[:1])
    for history, best in zip(test_history[:1], items, strict=True):
        say(f"after {history.tolist()}\nit recommends {best.tolist()}")
    leave_ranks()


if __name__ == "__main__":
    main()
