"""The shm backend against Gloo and Open MPI, and te.distributed against a backend's own calls.

Open MPI takes part, on its shared-memory transport, where the `openmpi` and `mpi4py` packages are
installed. Sizes are those of the whole tensor: the input of a reduce-scatter, the output of an
all-gather. te.distributed allocates its result. Gloo's own calls write to an existing tensor,
except that its all_reduce works on a copy.
"""

import importlib.util
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist

import torch_ext as te
from benchmarks.timing import Step, median_seconds, print_header, print_row

KIB, MIB = 1 << 10, 1 << 20
SIZES = [16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB]
QUICK_SIZES = [16 * KIB, 4 * MIB]
COLLECTIVES = ["reduce_scatter", "all_gather", "all_reduce", "broadcast"]
HAS_MPI = importlib.util.find_spec("mpi4py") is not None


def run(device: str, quick: bool) -> None:
    if device != "cpu":
        print("\nThe collectives are timed on the CPU only: pass --device cpu")
        return
    sizes = QUICK_SIZES if quick else SIZES
    launch("backends", 2, sizes)
    launch("backends", 2 * len(os.sched_getaffinity(0)), sizes[::2])
    launch("functions", 2, sizes)


def launch(table: str, ranks: int, sizes: list[int]) -> None:
    """Starts the ranks, under mpirun if it is to take part, so that all peers share processes."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        program = [sys.executable, "-m", __name__, table, folder, str(ranks), *map(str, sizes)]
        if HAS_MPI and table == "backends" and ranks == 2:
            mpirun = [Path(sysconfig.get_path("scripts")) / "mpirun", "--allow-run-as-root"]
            # Binding would confine Gloo's threads to one core.
            options = ["-n", "2", "--bind-to", "none", "--mca", "btl", "self,sm"]
            subprocess.run([*mpirun, *options, *program], env=environment, check=True)
            return
        processes = [
            subprocess.Popen(program, env={**environment, "RANK": str(rank)})
            for rank in range(ranks)
        ]
        if any([process.wait() for process in processes]):  # noqa: C419 (waits for all)
            raise RuntimeError("a rank failed")


def median_microseconds(steps: dict[str, Step]) -> dict[str, float]:
    return {name: 1e6 * time for name, time in median_seconds(steps, "cpu", rounds=9).items()}


def torch_step(collective: str, whole: torch.Tensor, part: torch.Tensor, group) -> Step:
    return {
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole, group=group),
        "all_gather": lambda: dist.all_gather_into_tensor(whole, part, group=group),
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "broadcast": lambda: dist.broadcast(whole, 0, group=group),
    }[collective]


def mpi_step(collective: str, whole: torch.Tensor, part: torch.Tensor) -> Step:
    from mpi4py import MPI

    world, whole, part = MPI.COMM_WORLD, whole.numpy(), part.numpy()
    return {
        "reduce_scatter": lambda: world.Reduce_scatter_block(whole, part),
        "all_gather": lambda: world.Allgather(part, whole),
        "all_reduce": lambda: world.Allreduce(MPI.IN_PLACE, whole),
        "broadcast": lambda: world.Bcast(whole),
    }[collective]


def cases(collectives: list[str], sizes: list[int]):
    ranks = dist.get_world_size()
    for collective in collectives:
        for size in sizes:
            part = torch.zeros(size // 4 // ranks)
            label = f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"
            yield collective, size, label, part.repeat(ranks), part


def compare_backends(sizes: list[int], gloo) -> None:
    peers = ["Gloo", "Open MPI"] if "OMPI_COMM_WORLD_RANK" in os.environ else ["Gloo"]
    print_header(
        f"torch.distributed's calls on {dist.get_world_size()} ranks, float32 (µs)",
        ["collective", "size", "shm", *peers, "speed-up"],
    )
    ratios = defaultdict(list)
    for collective, size, label, whole, part in cases(COLLECTIVES, sizes):
        steps = {
            "shm": torch_step(collective, whole, part, None),
            "Gloo": torch_step(collective, whole, part, gloo),
        }
        if "Open MPI" in peers:
            steps["Open MPI"] = mpi_step(collective, whole, part)
        times = median_microseconds(steps)
        print_row([collective, label, *times.values(), min(times[p] for p in peers) / times["shm"]])
        ratios["Gloo"].append(times["Gloo"] / times["shm"])
        if "Open MPI" in peers and size >= 4 * MIB:
            ratios["Open MPI from 4 MiB up"].append(times["Open MPI"] / times["shm"])
    for peer, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"\nAgainst {peer}: geometric mean {mean:.2f}x, least {min(values):.2f}x")


def function_steps(collective: str, whole: torch.Tensor, part: torch.Tensor, gloo):
    function = getattr(te.distributed, collective)
    input = part if collective == "all_gather" else whole
    # te.all_reduce returns a new tensor, which costs torch.distributed a copy too.
    own = torch_step(collective, whole, part, gloo)
    return {
        "Gloo's own": (lambda: dist.all_reduce(whole.clone(), group=gloo))
        if collective == "all_reduce"
        else own,
        "ours on Gloo": lambda: function(input, group=gloo),
        "ours on shm": lambda: function(input),
    }


def compare_functions(sizes: list[int], gloo) -> None:
    print_header(
        f"te.distributed on {dist.get_world_size()} ranks, float32 (µs)",
        ["collective", "size", "Gloo's own", "ours on Gloo", "ours on shm", "speed-up on Gloo"],
    )
    for collective, _, label, whole, part in cases(COLLECTIVES[:3], sizes):
        times = median_microseconds(function_steps(collective, whole, part, gloo))
        print_row([collective, label, *times.values(), times["Gloo's own"] / times["ours on Gloo"]])


def rank_main(table: str, folder: str, ranks: str, *sizes: str) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["RANK"])
    if rank != 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    dist.init_process_group("shm", f"file://{folder}/store", rank=rank, world_size=int(ranks))
    compare = compare_backends if table == "backends" else compare_functions
    compare([int(size) for size in sizes], dist.new_group(backend="gloo"))
    dist.destroy_process_group()


if __name__ == "__main__":
    rank_main(*sys.argv[1:])
