"""Which modules may import which."""

import ast

import pytest

from .helpers import ROOT, python

LAYERS = [
    {"spec", "tables", "accuracy", "timing"},
    {"tiling"},
    {"kernels", "tuning"},
    {"runtime"},
    {"ops"},
    {"functional"},
    {"nn", "flashinfer", "public_ops"},
    {"integrations"},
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
    assert "cuda" not in others or source.as_posix() == "runtime/driver.py"
    assert "cutlass" not in others or part == "kernels"
    assert "torch" not in others or part not in ("kernels", "tuning", "tiling", "spec")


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
