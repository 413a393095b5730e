"""PyTorch's private names stay in one module, and the import depends on none of them."""

import ast
from pathlib import Path

import pytest
import torch

from tests.test_package import python

PACKAGE = Path(__file__).parents[1] / "torch_ext"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_paths(source):
    """The dotted names from PyTorch's modules that have a private part, but for our own ops."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        else:
            paths = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        for path in paths:
            root, *parts = path.split(".")
            overrides = path.startswith(("torch.ops.", "nn.Module."))
            if root in ("torch", "dist", "nn") and not overrides and any(map(is_private, parts)):
                yield path


def test_only_one_module_has_them():
    users = {path.name for path in PACKAGE.rglob("*.py") if any(private_paths(path.read_text()))}
    assert users == {"_compat.py"}


COMPARE_AROUND_IMPORT = """
import sys, torch, torch.distributed

def snapshot():
    owners = [module for name, module in sys.modules.items() if name.split(".")[0] == "torch"]
    owners += [each for module in owners for each in vars(module).values() if type(each) is type]
    return {(id(owner), name): value for owner in owners for name, value in vars(owner).items()}

before = snapshot()
import torch_ext
after = snapshot()
print(*(name for (owner, name), value in before.items() if after.get((owner, name)) is not value))
"""


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older releases need workarounds")
def test_the_import_replaces_nothing():
    run = python("-c", COMPARE_AROUND_IMPORT)
    assert run.returncode == 0, run.stderr
    assert set(run.stdout.split()) <= {"next_id"}  # the count of hooks' handles


WITHOUT_THEM = """
import pytest, torch

del torch.library.Library._register_effectful_op
del torch.distributed.distributed_c10d._new_process_group_helper
with pytest.MonkeyPatch.context() as patch:  # PyTorch itself will need these again
    patch.delattr(torch._jit_internal, "FunctionModifiers")
    patch.delattr(torch._subclasses.functional_tensor, "FunctionalTensorMode")
    import torch_ext as te

head = te.DistributedFCSoftmax(4, 6)
head(torch.ones(2, 4), torch.tensor([0, 5])).backward()
assert head.weight.grad.any()
with torch._subclasses.FakeTensorMode(), pytest.raises(RuntimeError, match="collectives in order"):
    torch.ops.torch_ext.all_gather(torch.ones(2), "")
"""


def test_a_name_that_has_gone_breaks_only_its_own_feature():
    run = python("-c", WITHOUT_THEM)
    assert run.returncode == 0, run.stderr
