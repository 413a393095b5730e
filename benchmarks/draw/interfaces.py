"""The ways to call a drawn case. Each gives loops by name: "ours", and the peers'."""

import functools
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import torch_ext as te
from benchmarks.draw.dice import Draw
from benchmarks.timing import Loop, repeat


def as_list(outputs: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def loop_of(function: Callable, inputs: list[Tensor | None], draw: Draw) -> Loop:
    """Its result is the outputs, then the wanted gradients."""
    leaves, incoming = draw.leaves(), draw.incoming

    def training_step() -> list[Tensor]:
        outputs = as_list(function(*inputs))
        return [*outputs, *torch.autograd.grad(outputs[: len(incoming)], leaves, incoming)]

    step = training_step if leaves else functools.partial(function, *inputs)
    return functools.partial(repeat, step)


def python(draw: Draw) -> dict[str, Loop]:
    functions = {"ours": draw.ours, **draw.peers, **draw.python_peers}
    return {name: loop_of(function, draw.inputs, draw) for name, function in functions.items()}


def compiled(draw: Draw) -> dict[str, Loop]:
    if not draw.peers:
        return {}
    torch.compiler.reset()

    def compile(name: str, function: Callable) -> Loop:
        # With Inductor's own random numbers, ours could not be compared with the reference.
        options = {"fallback_random": name == "ours" and draw.reference is not None}
        function = torch.compile(function, fullgraph=True, dynamic=False, options=options)
        return loop_of(function, draw.inputs, draw)

    peer = draw.peers[draw.compiled_peer or next(iter(draw.peers))]
    return {name: compile(name, f) for name, f in {"ours": draw.ours, "compiled": peer}.items()}


def torchscript(draw: Draw) -> dict[str, Loop]:
    present = [tensor for tensor in draw.inputs if tensor is not None]

    def trace(function: Callable) -> Loop:
        def without_nones(*tensors: Tensor) -> object:
            given = iter(tensors)
            return function(*(None if tensor is None else next(given) for tensor in draw.inputs))

        loop = loop_of(torch.jit.trace(without_nones, present, check_trace=False), present, draw)
        loop(2)  # the executor optimises a graph after it has profiled it
        return loop

    if not draw.peers_trace:
        return {"ours": trace(draw.ours)}
    peers = {f"traced {name}": trace(function) for name, function in draw.peers.items()}
    return {"ours": trace(draw.ours), **peers} if peers else {}


@functools.cache
def load_cpp_steps() -> None:
    source = Path(__file__).parent / "cpp"
    build = source.parents[2] / "build" / f"benchmarks-{torch.__version__}"
    for command in (
        ["cmake", "-S", source, "-B", build, f"-DTorchExt_ROOT={te.cmake_prefix_path}"],
        ["cmake", "--build", build],
    ):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    torch.ops.load_library(build / "libsteps.so")


def cpp(draw: Draw) -> dict[str, Loop]:
    if draw.cpp is None:
        return {}
    load_cpp_steps()
    (case, options), steps = draw.cpp, torch.ops.torch_ext_benchmarks
    return {
        name if name == "ours" else f"C++ {name}": functools.partial(
            steps.repeat, case, name, draw.inputs, options, draw.incoming
        )
        for name in ("ours", *draw.peers)
    }


INTERFACES = {"python": python, "torchscript": torchscript, "compile": compiled, "cpp": cpp}
