"""What releases 0.1 (commit e4c7e3a) and 0.2 (6562e46) saved. The files in tests/data are never made again."""

import json
import pickle
import pickletools

import pytest
import torch
from safetensors.torch import load_file
from torch._export.serde import serialize

from cutenorm.commands.accuracy import Reference
from cutenorm.formula.text import from_text
from scripts import fuzz
from scripts.canaries import require_contract
from scripts.seeded_calls import SeededCall

from ..helpers import ROOT, long_except
from ..patching.test_patch import runs_ours
from ..released_programs import STEP_INPUTS, EveryOp, EveryStep, NewerOps, example_inputs, public_objects

DATA = ROOT / "tests/data"
CALLS = [json.loads(line) for line in (DATA / "calls_0.1.jsonl").read_text().splitlines()]


FUZZED = 425  # The calls before this one are of the functions that the fuzzer checks.


@pytest.mark.parametrize("index", long_except([*range(200, 220), 360], range(FUZZED)))
def test_the_first_releases_calls_meet_the_contract(device, index):
    call = SeededCall(**CALLS[index])
    if "." not in call.function:
        call.options = {"eps": 1e-5 if "layer" in call.function else 1e-6} | call.options
    fuzz.check(call, device, gradients=False)


@pytest.mark.parametrize("index", range(FUZZED, len(CALLS)))
def test_the_first_releases_other_calls_meet_the_contract(device, index):
    call = SeededCall(**CALLS[index])
    inputs, names = call.inputs(device), {"input": "x", "gamma": "weight", "beta": "bias"}
    before = {names.get(name, name): each.clone() for name, each in inputs.items()}
    result = inputs.get("normed_out", call.outputs(inputs)[0])
    if call.function == "transpose":
        assert torch.equal(result, before["x"].mT)
        return
    read = {name: each for name, each in before.items() if name in ("x", "residual", "weight", "bias")}
    y = Reference("layer" in call.function, call.options.get("eps", 1e-6), round_sum=False).expected(read)["y"]
    if "scale" in call.options:
        scale = torch.tensor(0.03 if call.options["scale"] == "tensor" else call.options["scale"], device=device)
        _, result, y = fuzz.quantised_results(call, (result, scale), y)[-1]
    require_contract("y", result, y)


def assert_released_outputs(outputs, name):
    stored = load_file(DATA / f"{name}.safetensors")
    for output, (key, wanted) in zip(outputs, sorted(stored.items()), strict=True):
        output = output.view(torch.uint8) if output.dtype == torch.float8_e8m0fnu else output
        torch.testing.assert_close(output.cpu(), wanted, msg=lambda text, key=key: f"output {key}: {text}")


@pytest.mark.parametrize("kind", ["", "_strict", "_decomposed"])
@pytest.mark.parametrize(("name", "rows"), [("every_op_0.1", 5), ("every_op_0.2", 2)])
def test_exported_programs_that_use_every_op(name, rows, kind):
    if name == "every_op_0.2" and torch.float8_e8m0fnu not in serialize._TORCH_TO_SERIALIZE_DTYPE:
        pytest.skip("this torch can neither save nor load a program with float8_e8m0fnu scales")
    program = torch.export.load(DATA / f"{name}{kind}.pt2")
    assert_released_outputs(program.module()(*example_inputs(rows)), name)
    assert_released_outputs(program.run_decompositions().module()(*example_inputs(rows)), name)


def test_an_exported_program_that_uses_every_step():
    program = torch.export.load(DATA / "every_step_0.2.pt2")
    texts = [node.args[2] for node in program.graph.nodes if "cutenorm" in str(node.target)]
    used = {node.op for text in texts for node in from_text(text).nodes}
    assert used >= {*STEP_INPUTS, "look_up", "power_of_two_scale"}
    assert_released_outputs(program.module()(*example_inputs(2)), "every_step_0.2")


def test_the_released_ops_and_steps_called_by_name(device):
    assert_released_outputs(EveryOp()(*example_inputs(5, device)), "every_op_0.1")
    tensors = example_inputs(2, device)
    assert_released_outputs([*EveryOp()(*tensors), *NewerOps()(*tensors)], "every_op_0.2")
    assert_released_outputs(EveryStep()(*tensors), "every_step_0.2")


def test_every_op_still_takes_what_its_released_schema_did():
    import cutenorm.ops.sharding  # noqa: F401  (It registers the op for DTensors.)

    for old in map(torch._C.parse_schema, (DATA / "schemas_0.2.txt").read_text().splitlines()):
        new = getattr(torch.ops.cutenorm, old.name.removeprefix("cutenorm::")).default._schema
        assert new.is_backward_compatible_with(old), old.name


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_a_pickled_model_with_patched_modules_and_every_public_object(release):
    model, present = torch.load(DATA / f"model_{release}.pt", weights_only=False), public_objects()
    assert len(model.held) > 25 and model.held == {name: present[name] for name in model.held}
    assert [entry.name for entry in model.report.replaced] == ["0", "1"] and "layernorm" in str(model.report)
    assert all(runs_ours(module(model.x)) for module in model)
    torch.testing.assert_close(model(model.x), model.y)


@pytest.mark.parametrize("name", public_objects())
def test_public_objects_pickle_under_their_public_names(name):
    data = pickle.dumps(public_objects()[name], protocol=2)
    assert pickle.loads(data) is public_objects()[name]
    assert [text for code, text, _ in pickletools.genops(data) if code.name == "GLOBAL"] == [
        " ".join(name.rsplit(".", 1))
    ]
