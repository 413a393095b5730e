"""What the training examples need from torchrun. They also run without it, in one process."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import torch_ext  # noqa: F401 (registers the shm backend)

RANK = int(os.environ.get("RANK", 0))
RANKS = int(os.environ.get("WORLD_SIZE", 1))


def join_ranks(timeout_seconds: float = 600) -> torch.device:
    """Starts the process group, and returns this rank's device."""
    device, backend = torch.device("cpu"), "shm"
    if gpus := torch.cuda.device_count():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
        # NCCL wants a GPU for each rank.
        backend = "nccl" if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= gpus else "gloo"
    if RANKS > 1:
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout_seconds))
    return device


def leave_ranks() -> None:
    if RANKS > 1:
        dist.destroy_process_group()


def from_all_ranks(value: Any) -> list[Any]:
    values = [value] * RANKS
    if RANKS > 1:
        dist.all_gather_object(values, value)
    return values


def say(text: str) -> None:
    if RANK == 0:
        print(text, flush=True)
