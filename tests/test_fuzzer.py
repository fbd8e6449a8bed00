"""A quick run of the fuzzer, and proof that it notices faults."""

import pytest
import torch

from cutenorm.launch import unrolled
from cutenorm.ops import cpu
from scripts import fuzz, fuzz_shapes
from scripts.seeded_calls import SeededCall, draw

from .helpers import long_except

PLAIN = SeededCall(3, "rmsnorm", {"x": [[3, 40], "bfloat16", "slice"]}, {"eps": 1e-5})


@pytest.mark.parametrize("seed", long_except(range(60), range(200)))
def test_random_calls(device, seed):
    fuzz.check(draw(seed), device)


@pytest.mark.parametrize("seed", long_except(range(15), range(40)))
def test_random_group_norms(device, seed):
    fuzz.check_groups(fuzz.draw_groups(seed), device)


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ("y is off", lambda inputs, outputs: outputs[0].neg_()),
        ("round x was changed", lambda inputs, outputs: fuzz.memory_of(inputs[0])[:1].zero_()),
    ],
)
def test_it_notices_a_wrong_value_and_a_stray_write(monkeypatch, message, fault):
    def faulty(formula, inputs, numbers, shape, outputs, real=cpu.evaluate):
        real(formula, inputs, numbers, shape, outputs)
        fault(inputs, outputs)

    monkeypatch.setattr(cpu, "evaluate", faulty)
    with pytest.raises(AssertionError, match=message):
        fuzz.check(PLAIN, "cpu")


@pytest.mark.gpu
def test_it_notices_a_write_past_an_output():
    with pytest.raises(AssertionError, match="a stray write"), fuzz.guarded_allocations():
        unrolled.empty_strided_cuda((4,), (1,), torch.float32).as_strided((5,), (1,)).zero_()


@pytest.mark.parametrize("way", ["fuse", "pass"])
@pytest.mark.parametrize("first", long_except([0], range(0, 18, 6)))
def test_random_programs_that_join_slice_and_pad(device, way, first):
    verdicts = [fuzz_shapes.run_seed(seed, way, device) for seed in range(first, first + 6)]
    assert "taken" in verdicts
