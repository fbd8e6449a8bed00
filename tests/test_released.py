"""What release 0.1 (commit e4c7e3a) computed and saved. The files in tests/data are never made again."""

import json

import pytest
import torch
from safetensors.torch import load_file

from scripts.seeded_calls import SeededCall

from .helpers import ROOT
from .released_programs import EveryOp, example_inputs

DATA = ROOT / "tests/data"
STORED = [json.loads(line) for line in (DATA / "outputs_0.1.jsonl").read_text().splitlines()]


@pytest.mark.gpu
@pytest.mark.parametrize("stored", STORED, ids=lambda stored: f"{stored['seed']} {stored['function']}")
def test_forward_outputs_have_the_released_bits(stored):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the hashes are those of sm_90")
    call = SeededCall(stored["seed"], stored["function"], stored["tensors"], stored["options"])
    assert call.digest("cuda") == stored["digest"]


def assert_released_outputs(outputs):
    stored = load_file(DATA / "every_op_0.1.safetensors")
    for output, (name, wanted) in zip(outputs, sorted(stored.items()), strict=True):
        torch.testing.assert_close(output.cpu(), wanted, msg=lambda text, name=name: f"output {name}: {text}")


@pytest.mark.parametrize("kind", ["", "_strict", "_decomposed"])
def test_exported_programs_that_use_every_op(kind):
    program = torch.export.load(DATA / f"every_op_0.1{kind}.pt2")
    assert_released_outputs(program.module()(*example_inputs(5)))
    assert_released_outputs(program.run_decompositions().module()(*example_inputs(5)))


def test_the_released_ops_called_by_name(device):
    assert_released_outputs(EveryOp()(*example_inputs(5, device)))
