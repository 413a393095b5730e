"""Differentiable collectives over shared memory: torchrun --nproc-per-node=2 collectives.py"""

import torch
import torch.distributed as dist

import torch_ext as te

dist.init_process_group("shm")
rank, size = dist.get_rank(), dist.get_world_size()


def show(text: str) -> None:
    print(f"rank {rank}: {text}\n", end="", flush=True)


# Each rank gets its own block of the sum, and then everyone's.
x = torch.arange(2.0 * size)
shard = te.distributed.reduce_scatter(x)
show(f"shard {shard.tolist()}, whole {te.distributed.all_gather(shard).tolist()}")

# A list of ranks is a group, in that order.
backwards = te.distributed.AllGather(group=list(reversed(range(size))))
show(f"ranks backwards {backwards(torch.tensor([rank])).tolist()}")

# All ranks' gradients flow to the first rank that holds the largest value.
y = torch.tensor([1.0, float(rank)], requires_grad=True)
largest = te.distributed.all_reduce(y, "max")
largest.sum().backward()
show(f"largest {largest.tolist()}, gradient {y.grad.tolist()}")

dist.destroy_process_group()
