"""The table of steps, and a formula's text."""

import copy
import json
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import cutenorm
from cutenorm import FormulaError
from cutenorm.api.options import Options, norm_formula
from cutenorm.formula import steps
from cutenorm.formula.definition import Formula, Output
from cutenorm.formula.graph import Broadcast, operand
from cutenorm.formula.steps import STEPS
from cutenorm.formula.text import from_text, to_text

from ..backend.test_backend import fusing_backend
from ..helpers import FP32, ROOT, randn

# Each step in plain torch, which autograd differentiates. A new pointwise step needs one line here.
IN_TORCH = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "negate": torch.neg,
    "fma": lambda a, b, c: a * b + c,
    "if_positive": lambda test, a: torch.where(test > 0, a, 0 * test),
    "unless_positive": lambda test, a: torch.where(test > 0, 0 * test, a),
    "where": lambda test, a, b: torch.where(test > 0, a, b) + 0 * test,
    "deviation": torch.sqrt,
    "at_least": torch.maximum,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "exp": torch.exp,
    "erf": torch.erf,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "relu": F.relu,
    "leaky_relu": lambda a, slope: torch.where(a > 0, a, a * slope),
    "mish": F.mish,
    "gelu": F.gelu,
    "normal_cdf": torch.special.ndtr,
    "normal_density": lambda a: torch.distributions.Normal(0.0, 1.0).log_prob(a).exp(),
    "gelu_tanh": lambda a: F.gelu(a, approximate="tanh"),
    "sum": lambda a: a.sum(-1, keepdim=True),
    "mean": lambda a: a.mean(-1, keepdim=True),
    "centre": lambda a: a.mean(-1, keepdim=True),
    "squares": lambda a: a.square().sum(-1, keepdim=True),
    "deviations": lambda a: a.var(-1, keepdim=True, correction=0) * a.shape[-1],
    "length": lambda a: a.norm(dim=-1, keepdim=True),
}
# These take settings, or have no gradient. The tests of norms, rotations and quantisation cover them.
ELSEWHERE = {
    "round",
    "detach",
    "per_column",
    "rms",
    "layer",
    "rms_rstd",
    "layer_rstd",
    "peak",
    "block_peak",
    "quantise",
    *("block_peak_16", "block_peak_32", "block_peak_64", "power_of_two_scale", "e4m3_scale", "quantise_exactly"),
    "quantise_by_power_of_two",
    "dropout",
    *("rotate", "if_rotated", "angles", "look_up", "pick", "greater", "equal"),
}


def test_every_step_is_tested():
    assert IN_TORCH.keys() | ELSEWHERE == STEPS.keys()


@pytest.mark.parametrize("name", IN_TORCH)
def test_a_steps_value_and_derivative(device, name):
    operands = tuple(operand(f"input {index}", Broadcast.ELEMENT, "float32") for index in range(STEPS[name].arity))
    node = STEPS[name](*operands)
    formula = Formula(operands, (), (Output("y", node, "float32", "element" if node.is_wide else "row"),))
    tensors = [3 * randn(5, 100, device=device, dtype=FP32) for _ in operands]
    tensors = [
        (tensor.abs() if "sqrt" in name or name == "deviation" else tensor).requires_grad_() for tensor in tensors
    ]
    (ours,) = torch.ops.cutenorm._evaluate(tensors, -1, to_text(formula), [])
    exact, dy = IN_TORCH[name](*(tensor.double() for tensor in tensors)), torch.randn_like(ours)
    torch.testing.assert_close(ours, exact.float())
    gradients = [torch.autograd.grad(y, tensors, dy.to(y), materialize_grads=True) for y in (ours, exact)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)


class ActivatedNorm(torch.nn.LayerNorm):
    def forward(self, x):
        return self.activation(super().forward(x))


def check_every_way_in(device, activation, name):
    """The names of the steps that each way has used show that torch did not compute them."""
    torch.compiler.reset()
    norm, formulas = ActivatedNorm(64, device=device), []
    norm.activation = activation
    torch.nn.init.normal_(norm.weight, std=4)
    patched, x = torch.nn.Sequential(copy.deepcopy(norm)), randn(5, 64, device=device, dtype=FP32, grad=True)
    assert name in cutenorm.patch(patched).replaced[0].variant
    ways = [patched, cutenorm.fuse(norm), torch.compile(norm, backend=fusing_backend(formulas), fullgraph=True)]
    if not isinstance(activation, torch.nn.Module):
        ways.append(lambda x: cutenorm.layernorm(x, norm.weight, norm.bias, activation=name))
    for way in ways:
        results = ([y, *torch.autograd.grad(y, x, x)] for y in (way(x), norm(x)))
        torch.testing.assert_close(*results, rtol=1e-5, atol=2e-5)
    assert name in {node.op for node in formulas[0].nodes}


@pytest.mark.parametrize(
    ("activation", "name"),
    [(F.mish, "mish"), (F.leaky_relu, "leaky_relu"), (torch.nn.LeakyReLU(0.2, inplace=True), "leaky_relu")],
    ids=["mish", "leaky_relu", "another slope"],
)
def test_a_table_entry_serves_every_way_in(device, activation, name):
    check_every_way_in(device, activation, name)


def test_one_table_entry_is_all_that_a_new_step_needs(device):
    """The example in docs/kernels.md."""
    entry = re.search(r'Step\("hardsigmoid".*?True\)', (ROOT / "docs/kernels.md").read_text(), re.S)[0]
    with mock.patch.dict(STEPS):
        eval(entry, vars(steps))
        try:
            check_every_way_in(device, F.hardsigmoid, "hardsigmoid")
        finally:
            steps.ACTIVATIONS.remove("hardsigmoid")


def test_mish_far_from_zero(device):
    x = torch.tensor([[-3e38, -1e4, -90, -20, -1e-20, 0, 1e-20, 9, 39, 41, 90, 1e4, 3e38]], device=device)
    results = [cutenorm.fuse(F.mish)(x.requires_grad_()), F.mish(x.double()).float()]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), x)] for y in results), rtol=2e-6, atol=1e-30)


TEXT = (
    '{"version":1,"operands":[["x","element","bfloat16"],["weight","column","float32"]],"numbers":["eps"],'
    '"steps":[["rms","x","eps"],["round","%0","bfloat16"],["add","weight",1.0],["multiply","%1","%2"]],'
    '"outputs":[{"name":"y","node":"%3","dtype":"float32","extent":"element","like":0}],"gradient":false}'
)


def run(text, numbers=(1e-6,)):
    x, weight = torch.full((2, 8), -3.0, dtype=torch.bfloat16), torch.arange(8.0)
    return torch.ops.cutenorm._evaluate([x, weight], -1, text, list(numbers))


def test_the_text_of_version_1_still_runs():
    """Never change it: users' exported programs hold text like this."""
    assert run(TEXT)[0].tolist() == [[-1.0 - column for column in range(8)]] * 2
    assert to_text(from_text(TEXT)) == TEXT


def test_a_formula_survives_its_text():
    options = Options(True, 0.0, 1.0, torch.float16, torch.int8, statistics=True, scaling="block", order=(1, 0))
    formula = norm_formula(options, ["bfloat16"] * 5 + [None])
    assert from_text(to_text(formula)) == formula


DAMAGE = {
    "version 2, and this cutenorm reads up to 1. Upgrade": ('"version":1', '"version":2'),
    "damaged.*Expecting": ("]],", "],"),
    "'rope' is no step that this version knows": ('"rms"', '"rope"'),
    "is no step": ('"rms"', "\"__import__('os').abort()\""),
    "'%7' is used before it is defined": ('"%1","%2"', '"%1","%7"'),
    "rms takes 2 inputs, not 1": ('"x","eps"', '"x"'),
    "'int4' is no output dtype": ('"dtype":"float32"', '"dtype":"int4"'),
    "'swizzle' is no field": ('"like"', '"swizzle"'),
    "like an operand that is not there": ('"like":0', '"like":5'),
    "two of its inputs have one name": ('"weight","column"', '"x","column"'),
    "it lacks 'numbers'": ('"numbers":["eps"],', ""),
    "is too wide": ('"extent":"element"', '"extent":"row"'),
    "y has no blocks to lay out": ('"like":0', '"swizzled":0'),
    "y has blocks of 24": ('"extent":"element"', '"extent":"block","block":24'),
    "y cannot be swizzled": ('"extent":"element"', '"extent":"block","swizzled":0'),
    "y is no block scale": ('"dtype":"float32"', '"dtype":"float8_e8m0fnu"'),
    "more than 2048 steps": ('"steps":[', '"steps":[' + '["negate","x"],' * 3000),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_or_newer_text_is_named(message):
    with pytest.raises(FormulaError, match=message):
        run(TEXT.replace(*DAMAGE[message], 1))


def test_no_cut_or_changed_value_escapes_as_another_error():
    def changed(value):
        children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else []
        yield from (None, 7, "?", [], {}, [[]])
        for key, child in children:
            for other in changed(child):
                copy = value.copy()
                copy[key] = other
                yield copy

    texts = [TEXT[:length] for length in range(len(TEXT))] + [json.dumps(each) for each in changed(json.loads(TEXT))]
    refused = 0
    for text in texts:
        try:
            from_text(text)
        except FormulaError:
            refused += 1
    assert refused > 0.97 * len(texts)


def test_tensors_and_numbers_must_fit_the_formula():
    with pytest.raises(ValueError, match="numbers has 2 values"):
        run(TEXT, (1.0, 2.0))
    with pytest.raises(TypeError, match="weight's dtype"):
        run(TEXT.replace('"column","float32"', '"column","float16"'))


@pytest.mark.parametrize("name", [name for name, step in STEPS.items() if step.costly and step.arity == 1])
def test_the_cpu_gives_an_element_the_same_bits_wherever_it_stands(name):
    """torch computes whole vectors and a tensor's last elements with different code."""
    values, form = torch.randn(3000) * 3, STEPS[name].torch
    assert torch.equal(torch.cat([form(each) for each in values.split(3)]), form(values))
