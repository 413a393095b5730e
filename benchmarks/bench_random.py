"""Cases that nobody tuned for, drawn from a fresh seed and ranked by their distance to the peers.

`python -m benchmarks.bench_random --family F --seed S --count 1` repeats a case, and `--help` lists
the other options. A layer's sizes are rows, features and classes, and "gradients" lists the inputs
that get one. The noise is the spread of a case's rounds, and at least 3%.
"""

import argparse
import pickle
import random
import statistics
import tempfile
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.draw import collectives, layers, tensor_ops
from benchmarks.draw.dice import Dice
from benchmarks.draw.interfaces import INTERFACES
from benchmarks.draw.verdict import Verdict, judge
from benchmarks.timing import print_header, print_row
from tests.ranks import run_ranks

FAMILIES = layers.FAMILIES | tensor_ops.FAMILIES | collectives.FAMILIES
AVAILABLE = [name for name in INTERFACES if name != "torchscript" or hasattr(torch.jit, "trace")]

parser = argparse.ArgumentParser(prog="python -m benchmarks.bench_random", description=__doc__)
parser.add_argument("--family", nargs="+", choices=FAMILIES, default=list(FAMILIES))
parser.add_argument("--interface", nargs="+", choices=AVAILABLE, default=AVAILABLE)
parser.add_argument("--count", type=int, default=24, help="cases of each family")
parser.add_argument("--compiled", type=int, default=1, help="how many of them are also compiled")
parser.add_argument("--seed", type=int, help="the first case's; each next case adds one")
parser.add_argument("--scale", type=float, default=1, help="a factor on the largest cases' size")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class Result:
    family: str
    seed: int
    label: str
    verdict: Verdict


def draw_family(family: str, options: argparse.Namespace) -> list[Result]:
    results, all_threads = [], torch.get_num_threads()
    for number, seed in enumerate(range(options.seed, options.seed + options.count)):
        dice = Dice(family, seed, options.device, options.scale)
        threads = dice.choice([1, all_threads])
        draw = FAMILIES[family][seed % len(FAMILIES[family])](dice)
        wanted = [i for i, t in enumerate(draw.inputs) if t is not None and t.requires_grad]
        label = (
            f"{draw.label}; {str(dice.dtype).removeprefix('torch.')}, {dice.layout}, "
            f"{f'gradients {wanted}' if wanted else 'forward'}, threads {threads}"
        )
        interfaces = [i for i in options.interface if i != "compile" or number < options.compiled]
        torch.set_num_threads(threads)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of deprecated peers, and the tracer's
                verdicts = judge(draw, interfaces, dice.dtype, options.device)
        except Exception as error:
            raise RuntimeError(f"--family {family} --seed {seed} failed: {label}") from error
        finally:
            torch.set_num_threads(all_threads)
        results += [Result(family, seed, label, verdict) for verdict in verdicts]
    return results


def draw_on_rank(rank: int, size: int, options: argparse.Namespace, path: Path) -> None:
    results = draw_family("collectives", options)
    if rank == 0:
        path.write_bytes(pickle.dumps(results))


def draw_results(family: str, options: argparse.Namespace) -> list[Result]:
    if family != "collectives":
        return draw_family(family, options)
    if options.device != "cpu":
        return []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "results"
        run_ranks(collectives.RANKS, draw_on_rank, options, path, backend="shm", timeout=3600)
        return pickle.loads(path.read_bytes())


def print_summary(results: list[Result], seed: int) -> None:
    groups = defaultdict(list)
    for result in results:
        groups[result.family, result.verdict.interface].append(result.verdict)
    print_header(
        f"From seed {seed}. The geometric mean of the speed-ups, and the number of cases behind: "
        "first against the fastest peer that a user of the interface has, then against the fastest "
        "in the same interface. The two differ most where a call into torch.compile or TorchScript "
        "costs more than an eager peer's whole work.",
        ["family", "interface", "cases", "mean", "behind", "like for like", "behind"],
    )
    for names, verdicts in groups.items():
        print_row(
            [
                *names,
                len(verdicts),
                statistics.geometric_mean(verdict.speedup for verdict in verdicts),
                sum(verdict.behind for verdict in verdicts),
                statistics.geometric_mean(verdict.like_for_like for verdict in verdicts),
                sum(verdict.behind_its_like for verdict in verdicts),
            ]
        )


def print_cases(title: str, results: list[Result]) -> None:
    print_header(
        title, ["family", "seed", "case", "interface", "µs", "peer", "speed-up", "like for like"]
    )
    for result in sorted(results, key=lambda result: result.verdict.speedup):
        verdict = result.verdict
        timing = 1e6 * verdict.seconds, verdict.peer, verdict.speedup, verdict.like_for_like
        print_row([result.family, result.seed, result.label, verdict.interface, *timing])


def main(arguments: list[str] | None = None) -> None:
    options = parser.parse_args(arguments)
    if options.seed is None:
        options.seed = random.randrange(10**6)
    results = [result for family in options.family for result in draw_results(family, options)]
    print_summary(results, options.seed)
    print_cases(
        "Behind by more than the noise, also when timed again for longer.",
        [result for result in results if result.verdict.behind],
    )
    print_cases("The other cases.", [result for result in results if not result.verdict.behind])


def run(device: str, quick: bool) -> None:
    main(["--device", device, *(["--count", "4", "--interface", "python"] if quick else [])])


if __name__ == "__main__":
    main()
