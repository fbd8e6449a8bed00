"""Calls of the public functions, as plain data: the fuzzer draws them, and tests/data/calls_0.1.jsonl stores some."""

import math
import random
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import cutenorm

FLOATS = ["bfloat16", "float16", "float32"]
LAYOUTS = ["dense", "offset", "slice", "padded", "every other", "swapped", "columns"]
GUARD = 64  # elements on each side of a tensor
# Both sides of each limit: of a warp, a block and a cluster, and of what fits on the chip.
WIDE = [8200, 11111, 16384, 18432, 32768, 2**16 + 1, 2**17, 2**18, 2**18 + 8, 2**19 + 128]


def laid_out(tensor: Tensor, layout: str) -> Tensor:
    """The same values in other memory. NaNs lie all around them, so a stray read or write shows."""
    *leading, width = tensor.shape

    def nans(*shape: int) -> Tensor:
        buffer = torch.full((math.prod(shape) + 2 * GUARD,), torch.nan, dtype=tensor.dtype, device=tensor.device)
        return buffer[GUARD:-GUARD].view(shape)

    views = {
        "dense": lambda: nans(*tensor.shape),
        "offset": lambda: nans(tensor.numel() + 1)[1:].view(tensor.shape),
        "slice": lambda: nans(*leading, 3 * width)[..., width : 2 * width],
        "padded": lambda: nans(*leading, width + 8 - width % 8)[..., :width],
        "every other": lambda: nans(*leading, 2 * width)[..., ::2],
        "swapped": lambda: nans(*reversed(leading), width).permute(*reversed(range(len(leading))), -1),
        "columns": lambda: nans(width, *leading).movedim(0, -1),
    }
    return views[layout]().copy_(tensor.detach())


@dataclass
class SeededCall:
    seed: int
    function: str  # its name in cutenorm, such as "flashinfer.rmsnorm"
    tensors: dict[str, Any] = field(default_factory=dict)  # by argument: [shape, dtype, layout]
    options: dict[str, Any] = field(default_factory=dict)  # dtypes by name

    def values(self, shape: list[int], index: int) -> Tensor:
        """From whole numbers, because torch's normal numbers differ between versions and processors."""
        generator = torch.Generator().manual_seed(1000 * self.seed + index)
        first, second = torch.randint(-(2**22), 2**22, (2, *shape), generator=generator)
        return (first + second + 2**19).float() / 2**22

    def inputs(self, device: str) -> dict[str, Tensor]:
        return {
            name: laid_out(self.values(shape, index).to(device, getattr(torch, dtype)), layout)
            for index, (name, (shape, dtype, layout)) in enumerate(self.tensors.items())
        }

    def keywords(self) -> dict[str, Any]:
        dtypes = {name: getattr(torch, value) for name, value in self.options.items() if name.endswith(("type", "_to"))}
        return self.options | dtypes

    def outputs(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        module, _, name = self.function.rpartition(".")
        function = getattr(cutenorm.flashinfer if module else cutenorm, name)
        keywords = self.keywords()
        if keywords.get("scale") == "tensor":
            keywords["scale"] = torch.full((1,), 0.03, device=next(iter(inputs.values())).device)
        results = function(**inputs, **keywords)
        if results is None:  # it works in place
            return list(inputs.values())
        return [results] if isinstance(results, Tensor) else list(results)


def draw_shape(pick: random.Random, multiple: int) -> list[int]:
    widths = [pick.randint(1, 40), pick.randint(41, 700), 8 * pick.randint(1, 160), 128 * pick.randint(1, 64)]
    width = pick.choice([*widths, *widths, pick.randint(700, 9000), pick.choice(WIDE)])
    width = -(-width // multiple) * multiple
    leading = [pick.choice([1, 2, 3, 6, 13, 16] if width < 9000 else [1, 2, 3]) for _ in range(pick.randint(0, 3))]
    if pick.random() < 0.3:  # enough rows for the tilings of a long launch
        leading = [*leading[:1], 2**19 // (width * math.prod(leading[:1])) + pick.randint(1, 40)]
    return [*leading, width]


def draw(seed: int) -> SeededCall:
    pick = random.Random(seed)
    family = pick.choices(["plain", "quant", "flashinfer"], [6, 3, 1])[0]
    scale = pick.choice([0.02, "tensor", "token", "block"]) if family == "quant" else None
    shape, add = draw_shape(pick, 128 if scale == "block" else 1), pick.random() < 0.4
    name = "add_" * add + pick.choice(["rmsnorm", "layernorm"]) + "_quant" * (family == "quant")
    call, usual_dtype, tidy = SeededCall(seed, name), pick.choice(FLOATS), pick.random() < 0.5

    def give(argument: str, shape: list[int]) -> None:
        dtype = pick.choice([usual_dtype, usual_dtype, *FLOATS])
        call.tensors[argument] = [shape, dtype, "dense" if tidy else pick.choice(LAYOUTS)]

    if family == "flashinfer":
        call.function = "flashinfer." + pick.choice(["", "gemma_"]) + "fused_add_" * add + "rmsnorm"
        for argument in ("input", "residual" if add else "out"):
            give(argument, shape)
        give("weight", shape[-1:])
        return call
    for argument, chance in {"x": 1, "residual": add, "gate": 0.3}.items():
        if pick.random() < chance:
            give(argument, shape)
    for argument, chance in {"weight": 0.8, "bias": 0.4}.items():
        if pick.random() < chance:
            spanned = [pick.choice([1, size]) for size in shape[:-1]] if pick.random() < 0.3 else []
            give(argument, [*spanned, shape[-1]])
    choices: dict[str, list[Any]] = {"eps": [1e-5], "round_to": [None, None, "bfloat16", "float16"]}
    if family == "quant":
        choices |= {"scale": [scale], "dtype": ["float8_e4m3fn", "float8_e5m2", "int8"]}
    else:
        choices["out_dtype"] = [None, *FLOATS]
    if add:
        choices["residual_dtype"] = [None, None, *FLOATS]
    if "weight" in call.tensors:
        choices["weight_offset"] = [None, 1.0]
    if "gate" in call.tensors:
        choices |= {"gate_activation": ["silu", "sigmoid"], "gate_first": [False, True]}
    call.options = {name: value for name, values in choices.items() if (value := pick.choice(values)) is not None}
    return call
