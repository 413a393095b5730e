"""Starts the examples as a user would."""

import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def launch(script, ranks, *arguments):
    torchrun = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [*(torchrun if ranks > 1 else [sys.executable]), script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)
