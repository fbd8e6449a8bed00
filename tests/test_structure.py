"""Which modules may import which."""

import ast
import re
from collections import Counter

import pytest

from .helpers import ROOT, python

LAYERS = [
    {"tables", "torch_private"},
    {"formula"},
    {"specs"},
    {"kernels", "tuning", "launch"},
    {"cubins"},
    {"planning"},
    {"ops"},
    {"api", "tracing"},
    {"nn", "flashinfer"},
    {"patching", "backend"},
    {"__init__"},
    {"commands"},
    {"__main__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}
SOURCES = sorted(path.relative_to(ROOT / "cutenorm") for path in (ROOT / "cutenorm").rglob("*.py"))


def imports(source):
    """The parts of cutenorm that a file imports, and the other packages."""
    own, others = set(), set()
    for node in ast.walk(ast.parse((ROOT / "cutenorm" / source).read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == len(source.parts):
            names = [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]
            own |= {name if name in HEIGHT else "__init__" for name in names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            others.add(node.module.split(".")[0])
        elif isinstance(node, ast.Import):
            others |= {alias.name.split(".")[0] for alias in node.names}
    return own, others


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_imports_point_down(source):
    part, (own, others) = source.parts[0].removesuffix(".py"), imports(source)
    assert all(HEIGHT[name] < HEIGHT[part] for name in own)
    assert "cuda" not in others or source.as_posix() == "launch/driver.py"
    assert "cutlass" not in others or part == "kernels"
    assert "torch" not in others or part not in ("kernels", "tuning", "specs", "formula")


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"torch(\.\w+)*\._[a-zA-Z]|from torch\S* import _|\._dynamo", "torch_private.py"),
        (r"cutlass\._|cutlass_dsl", "kernels/common/low_level.py"),
    ],
    ids=["torch", "DSL"],
)
def test_private_names_are_reached_through_one_file(pattern, home):
    assert [
        source.as_posix() for source in SOURCES if re.search(pattern, (ROOT / "cutenorm" / source).read_text())
    ] == [home]


def test_no_two_classes_share_a_name():
    trees = [ast.parse((ROOT / "cutenorm" / source).read_text()) for source in SOURCES]
    classes = [node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert [name for name, count in Counter(name.removesuffix("s") for name in classes).items() if count > 1] == []


@pytest.mark.slow
@pytest.mark.long
def test_it_works_where_torchs_private_names_are_missing(device):
    code = """
        import pkgutil, sys, torch

        def refuse(name):
            raise AttributeError(name)

        real, pkgutil.resolve_name = pkgutil.resolve_name, refuse
        import cutenorm
        pkgutil.resolve_name = real
        from torch._inductor.utils import run_and_get_code
        from tests.helpers import check, inputs

        device = sys.argv[1]
        assert not cutenorm.torch_private.CAN_SKIP_DISPATCHER
        for rows in (3, 5, 5):
            check(True, inputs(rows, 64, device, names=("x", "residual", "weight", "bias", "dy", "dsum")))
        x, weight = inputs(4, 64, device).values()
        assert torch.equal(cutenorm.flashinfer.rmsnorm(x, weight, out=torch.empty_like(x)), cutenorm.rmsnorm(x, weight))
        assert torch.equal(cutenorm.transpose(x), x.t())
        y, (wrapper,) = run_and_get_code(torch.compile(cutenorm.rmsnorm, fullgraph=True), x, weight)
        assert torch.equal(y, cutenorm.rmsnorm(x, weight)) and "= torch.ops.cutenorm._evaluate" in wrapper
        with torch.autocast(device, torch.bfloat16):
            ours, theirs = (module.layer_norm(x, (64,)) for module in (cutenorm.nn.functional, torch.nn.functional))
        torch.testing.assert_close(ours, theirs)
        print("works")
    """
    assert "works" in python(code, device)


def test_importing_starts_nothing_heavy_and_a_forked_child_works():
    code = """
        import os, sys, torch, cutenorm
        heavy = [name for name in ("cutlass", "torch._dynamo", "tabulate") if name in sys.modules]
        print("heavy:", heavy, torch.cuda.is_initialized())
        if os.fork() == 0:
            x = torch.ones(2, 8, device="cuda" if torch.cuda.is_available() else "cpu")
            print("child:", cutenorm.rmsnorm(x).sum().round().item(), flush=True)
            os._exit(0)
        os.wait()
    """
    output = python(code)
    assert "heavy: [] False" in output and "child: 16.0" in output
