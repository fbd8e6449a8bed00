"""The fuzzer's calls of group_norm."""

import math
import random
from typing import Any

import torch

import cutenorm
from cutenorm.commands.accuracy import Reference, expected_in_groups

from .canaries import guarded_allocations, memory_of, require, require_contract
from .seeded_calls import FLOATS, LAYOUTS, SeededCall, laid_out


def draw_groups(seed: int) -> SeededCall:
    pick = random.Random(seed)
    groups, size = pick.choice([1, 2, 3, 8, 32]), pick.choice([1, 2, 4, 10, 16, 30, pick.randint(1, 200)])
    spatial = [pick.choice([1, 3, 8, 16, pick.randint(1, 40)]) for _ in range(pick.randint(0, 3))]
    if spatial and pick.random() < 0.4:  # a sample that takes a cluster, or more
        spatial[0] = max(1, pick.choice([2**17, 2**20]) // (groups * size * math.prod(spatial[1:])))
    samples = pick.randint(1, 3) * (50 if groups * size * math.prod(spatial) < 2**10 and seed % 2 else 1)
    shape, usual_dtype = [samples, groups * size, *spatial], pick.choice(FLOATS)
    call = SeededCall(seed, "group_norm", options={"num_groups": groups, "channels_last": pick.random() < 0.5})
    layout = pick.choice(["dense", "dense", pick.choice(LAYOUTS)])
    call.tensors["x"] = [shape, usual_dtype, layout]
    for name, chance in {"weight": 0.8, "bias": 0.7, "pre_bias": 0.3}.items():
        if pick.random() < chance:
            dtype = pick.choice([usual_dtype, *FLOATS])
            call.tensors[name] = [shape[pick.random() < 0.7 : 2], dtype, pick.choice(["dense", *LAYOUTS])]
    choices: dict[str, list[Any]] = {"activation": [None, "silu", "silu", "gelu"], "out_dtype": [None, None, *FLOATS]}
    choices["weight_offset"] = [None, 1.0] if "weight" in call.tensors else [None]
    call.options |= {name: value for name, values in choices.items() if (value := pick.choice(values)) is not None}
    return call


def check_groups(call: SeededCall, device: str) -> None:
    inputs, keywords, (shape, _, layout) = call.inputs(device), call.keywords(), call.tensors["x"]
    axis = -1 if keywords.pop("channels_last") else 1
    dy = call.values(shape, 100).to(device, keywords.get("out_dtype", inputs["x"].dtype))
    inputs["x"], dy = (laid_out(each.movedim(1, axis), layout).movedim(axis, 1) for each in (inputs["x"], dy))
    before = {name: memory_of(tensor).clone() for name, tensor in inputs.items()}
    options = {name: keywords[name] for name in ("activation", "weight_offset") if name in keywords}
    copies = {name: each.contiguous() for name, each in (inputs | {"dy": dy}).items()}
    expected = expected_in_groups(copies, keywords["num_groups"], Reference(True, 1e-5, **options))
    pick = random.Random(call.seed)
    trained = pick.sample(list(inputs), pick.choice([len(inputs), pick.randint(1, len(inputs))]))
    with guarded_allocations():
        keywords |= {name: each.requires_grad_(name in trained) for name, each in inputs.items()}
        y = cutenorm.group_norm(**keywords)
        gradients = torch.autograd.grad(y, [inputs[name] for name in trained], dy)
    for name, result in zip(["y", *(f"d{name}" for name in trained)], [y, *gradients], strict=True):
        require_contract(name, result, expected[name])
    for name, tensor in inputs.items():
        require(torch.equal(memory_of(tensor), before[name]), f"memory in or round {name} was changed")
