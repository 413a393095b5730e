import torch
import torch.distributed as dist

import torch_ext as te
from tests.ranks import run_ranks


def sample_uneven_shards(rank, size):
    head = te.DistributedFCSoftmax(4, 101, replicated_input=True, sample_rate=0.5)
    head(torch.ones(2, 4), torch.tensor([0, 100]))
    draws = [None] * size
    dist.all_gather_object(draws, torch.rand(()).item())
    assert draws[0] == draws[1]


def test_sampling_keeps_the_ranks_random_streams_in_step():
    """Replicas rely on that for equal dropout masks."""
    run_ranks(2, sample_uneven_shards)
