"""What keeps host time low: plans that serve any row count, and calls from Inductor's wrapper."""

import gc
import random
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import cutenorm
from cutenorm.ops import wrapper_calls
from cutenorm.planning import execution
from cutenorm.planning.symbolic import Script, smaller

from ..helpers import FP32, LAYOUTS, ROOT, check, inputs, laid_out, python, randn


def test_a_script_gives_the_planners_results_or_none():
    def planner(rows, stride):
        if stride % 16 or not rows > 1:
            return ()
        blocks = -(-rows // 4)
        return smaller(blocks, 132), (rows * stride, int(blocks // 100)), 1.5 / (rows - 1)

    script = Script()
    arguments = script.variable(10), script.variable(32)
    resize = script.compile(arguments, planner(*arguments))
    for rows in range(600):
        for stride in (0, 8, 48):
            holds = stride != 8 and 1 < rows <= 396
            assert resize((rows, stride)) == (planner(rows, stride) if holds else None)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_plans_that_are_reused_for_other_sizes_and_strides_stay_right(seed):
    pick = random.Random(seed)
    width, spanned = pick.choice([64, 200]), [pick.random() < 0.5 for _ in range(2)]
    layouts = {name: pick.sample(LAYOUTS, 2) for name in ("x", "dy")}
    for _ in range(40):
        leading = tuple(pick.choice([1, 2, 3, 16, 48]) for _ in range(2))
        tensors = inputs(leading, width, "cuda", names=("x", "dy"))
        tensors = {name: laid_out(tensor, pick.choice(layouts[name])) for name, tensor in tensors.items()}
        weight = randn(
            *(size if flag else 1 for size, flag in zip(leading, spanned, strict=True)), width, device="cuda"
        )
        y, wanted = check(seed % 2 == 0, tensors | {"weight": weight})["y"], torch.empty_like(tensors["x"])
        assert all(size == 1 or a == b for size, a, b in zip(y.shape, y.stride(), wanted.stride(), strict=True))


def test_a_guard_cannot_be_added_to_a_compiled_script():
    script = Script()
    rows = script.variable(10)
    script.compile((rows,), (rows + 1,))
    with pytest.raises(AssertionError, match="too late"):
        int(rows)


@pytest.mark.gpu
def test_a_hundred_thousand_row_counts_need_few_plans_and_no_more_memory():
    x, weight = inputs(100_000, 8, "cuda").values()
    whole, blocks = cutenorm.rmsnorm(x, weight), []
    with mock.patch.object(execution, "Plan", wraps=execution.Plan) as plans:
        for rows in range(1, len(x) + 1):
            for _ in range(1 + (rows % 5 == 0)):  # a repeated one gets a shortcut
                y = cutenorm.rmsnorm(x[:rows], weight)
            if rows % 25_000 == 0:
                assert torch.equal(y, whole[:rows])
                gc.collect()
                blocks.append(sys.getallocatedblocks())
    assert plans.call_count <= 8
    assert max(blocks) - blocks[0] < 25_000  # the memo's own swing; a leak of one object a call would be three times it


def test_a_cached_call_still_checks_its_tensors(device):
    x, weight = inputs(6, 64, device).values()
    for rows in (2, 3, 3, 3):
        cutenorm.add_rmsnorm(x[:rows], x[:rows], weight)
    with pytest.raises(ValueError, match="residual has shape"):
        cutenorm.add_rmsnorm(x[:3], x[:4], weight)
    with pytest.raises(ValueError, match="residual has shape"):
        cutenorm.add_rmsnorm(x[:5], x[:4], weight)
    with pytest.raises(ValueError, match="weight has shape"):
        cutenorm.add_rmsnorm(x[:3], x[:3], weight[:32])
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="weight has no memory"):
        cutenorm.add_rmsnorm(x[:3], x[:3], weight)


def layer(x, weight, matrix):
    y, total = cutenorm.add_layernorm(x @ matrix, x, weight, weight)
    return cutenorm.transpose(cutenorm.rmsnorm(y, weight) @ matrix + total)


def layer_inputs(rows, device):
    return [randn(*shape, device=device, dtype=FP32, grad=True) for shape in ((rows, 64), (64,), (64, 64))]


def step(function, tensors):
    y = function(*tensors)
    return y, *torch.autograd.grad(y, tensors, y.detach().sin())


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_calls_the_kernels_on_its_own_buffers(device, dynamic):
    torch.compiler.reset()
    compiled, tensors = torch.compile(layer, fullgraph=True, dynamic=dynamic), layer_inputs(9, device)
    results, wrappers = run_and_get_code(step, compiled, tensors)
    assert len(wrappers) == 2
    for code in wrappers:
        code = re.sub(r"#.*", "", code[code.index("def call(") :] if "def partition" not in code else code)
        assert len(re.findall(r" cutenorm_\w+\(\(.*buf\d+, \)\)", code)) == 3 and "torch.ops.cutenorm" not in code
    torch.testing.assert_close(results, step(layer, tensors), rtol=1e-4, atol=1e-4)
    with torch._dynamo.config.patch(error_on_recompile=True):
        tensors = layer_inputs(21 if dynamic else 9, device)
        torch.testing.assert_close(step(compiled, tensors), step(layer, tensors), rtol=1e-4, atol=1e-4)


def on_views(x, matrix, narrow):
    y = x @ matrix
    views = y[:, :32], y[:, 32:], y[:, 1:33], y[:4, :32], y.view(16, 32), y.t()
    return *map(cutenorm.rmsnorm, views), cutenorm.transpose(x), cutenorm.transpose(narrow)


def test_a_static_graph_launches_on_the_buffers_behind_its_views(device):
    compiled = torch.compile(on_views, fullgraph=True, dynamic=False)

    def check_once():
        tensors = [*(randn(rows, 64, device=device, dtype=FP32) for rows in (8, 64)), randn(8, 64, device=device)]
        torch.testing.assert_close(compiled(*tensors), on_views(*tensors))

    _, (code,) = run_and_get_code(check_once)
    calls = re.findall(r" cutenorm_\w+\(\((.*)", code)
    assert len(calls) == 8 and sum("reinterpret_tensor" in each for each in calls) == 2
    with mock.patch.object(wrapper_calls, "plan_for", wraps=wrapper_calls.plan_for) as planned:
        check_once()
    assert device == "cpu" or not planned.called
    with ThreadPoolExecutor() as pool:
        pool.submit(check_once).result()


def test_inductor_runs_the_in_place_drop_ins_in_place(device):
    def function(x, residual, weight):
        x = x * 2
        cutenorm.flashinfer.fused_add_rmsnorm(x, residual, weight)
        return x + 1

    x, residual, weight = inputs(4, 64, device, FP32, ("x", "residual", "weight")).values()
    result, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), x, ours := residual.clone(), weight)
    torch.testing.assert_close([result, ours], [function(x, residual, weight), residual])
    assert re.search(r" cutenorm_\w+\(\(", code) and not re.search(r"^[^#]*torch.ops.cutenorm", code, re.M)


TRAINING_STEP = """
    import torch, cutenorm
    from torch._dynamo.utils import counters
    x = torch.ones(4, 8, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
    y = torch.compile(lambda x: FORMULA, backend=BACKEND, fullgraph=True)(x)
    gradient = torch.autograd.grad(y, x, torch.ones_like(y))[0].mean()
    print(f"gradient {gradient:.3f}, hits {counters['aot_autograd']['autograd_cache_hit']}")
"""


GATED = {
    "inductor": "torch.ops.cutenorm.rmsnorm(x, gate=x)",
    "cutenorm": "torch.rms_norm(x, (8,), eps=1e-6) * torch.nn.functional.silu(x)",
}


@pytest.mark.parametrize("backend", GATED)
@pytest.mark.slow
@pytest.mark.long
def test_a_warm_disk_cache_serves_a_new_process_until_cutenorm_changes(device, backend, tmp_path):
    shutil.copytree(ROOT / "cutenorm", tmp_path / "cutenorm")
    step = TRAINING_STEP.replace("FORMULA", GATED[backend]).replace("BACKEND", repr(backend))

    def run():
        code = f"    import sys; sys.path.insert(0, {str(tmp_path)!r})" + step
        return python(code, TORCHINDUCTOR_CACHE_DIR=tmp_path / "inductor", TORCHINDUCTOR_COMPILE_THREADS=1)

    assert "gradient 0.928, hits 0" in run()
    assert "gradient 0.928, hits 1" in run()
    table = tmp_path / "cutenorm/formula/steps.py"
    table.write_text(table.read_text().replace("(g * (sigmoid(a) *", "(g * 2.0 * (sigmoid(a) *"))
    assert "gradient 1.855, hits 0" in run()
