"""Generated users, each of whom picks items of one genre, the popular ones most often."""

import torch
from torch import Tensor


class Catalogue:
    """Within a genre, the item of rank r is picked in proportion to 1 / r (Zipf's law)."""

    def __init__(self, items: int, genres: int) -> None:
        ids = torch.randperm(items, generator=torch.Generator().manual_seed(0))
        self.by_genre = ids[: items // genres * genres].view(genres, -1)  # the most popular first
        weights = 1 / torch.arange(1, self.by_genre.size(1) + 1, dtype=torch.float64)
        self._cumulative = weights.cumsum(0)

    def picks(self, users: int, count: int, seed: int) -> tuple[Tensor, Tensor]:
        """Each user's genre, and `count` items that they pick, perhaps more than once."""
        generator = torch.Generator().manual_seed(seed)
        genres = torch.randint(len(self.by_genre), (users,), generator=generator)
        shares = torch.rand(users, count, dtype=torch.float64, generator=generator)
        ranks = torch.searchsorted(self._cumulative, shares * self._cumulative[-1])
        return genres, self.by_genre[genres[:, None], ranks]
