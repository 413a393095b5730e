"""The pairs of backend and device on which the collectives are tested."""

import pytest

from tests.conftest import needs_gpu

on_every_backend = pytest.mark.parametrize(
    ("backend", "where"),
    [
        ("gloo", "cpu"),
        ("shm", "cpu"),
        *(
            pytest.param(backend, "cuda", marks=needs_gpu)
            for backend in ["gloo", "shm", "nccl", "cpu:shm,cuda:nccl"]
        ),
    ],
)
