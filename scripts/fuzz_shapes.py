"""Compares `fuse` and the compile pass with eager torch on random programs of views, joins, pads, sums and indexing.

`python -m scripts.fuzz_shapes --seeds 1000` fails on a wrong value, stride or gradient. A refusal is no failure.
"""

import argparse
import random
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import cutenorm
from cutenorm.backend.fusing import ALL_DEVICES, fuse_module

# Each program runs on these three inputs, so that a trace which wrongly holds for other sizes shows.
SHAPES = [(3, 4, 10, 8), (5, 4, 10, 8), (5, 4, 12, 8)]
NORMS = [
    "F.rms_norm({a}, {a}.shape[-1:], eps=0.1)",
    "F.layer_norm({a}, {a}.shape[-1:], eps=0.1) * {new_columns}",
    "{a} * torch.rsqrt({a}.pow(2).mean(-1, keepdim=True) + 0.1)",
    "{a} * torch.rsqrt({a}.pow(2).mean(1, keepdim=True) + 0.1)",
    "F.group_norm({a}, 2, eps=0.1)",
]
STEPS = [
    *["{a} + {new}", "{a} * {new_broadcast}", "F.silu({a})", "{a} + {b}", "{a}.clone()"] * 2,
    *["torch.cat([{new_longer}, {a}], {axis})", "torch.cat([{a}, {b}], {axis})", "torch.stack([{a}, {b}], {axis})"] * 2,
    "torch.cat([{a}.narrow({axis}, 0, 1)] * 2 + [{a}], {axis})",
    "torch.cat([{a}, {a}.narrow({axis}, {entry}, 1)], {axis})",
    "F.pad({a}, (0, 0, {entry}, 1))",
    "F.pad({a}, (1, {entry}, 0, 2))",
    "F.pad({a}, ({entry}, 0, 2, 1), mode='replicate')",
    "{a}.sum({axis})",
    "({a} * {new_broadcast}).mean({axis})",
    "{a}.sum({axis}, keepdim=True)",
    "{a}.transpose({axis}, {other_axis})",
    "{a}.transpose(0, 1)",
    "{a}.flatten({axis}, {axis} + 1)",
    "{a}.unflatten({axis}, (2, -1))",
    "{a}.unsqueeze({axis})",
    "{a}.select({axis}, {entry})",
    "{a}.narrow({axis}, {entry}, 2)",
    "{a}.chunk(2, {axis})[1]",
    "{a}.chunk(2, {axis})[0] * F.silu({a}.chunk(2, {axis})[1])",
    "{a}[:, 1:]",
    "{a}[:, :, ::2]",
    "{a} * {new_table}[{new_index}]",
    "torch.where({new_mask}, {a}, {new_broadcast})",
    "{a} * {new_angles} + torch.cat([-{a}.chunk(2, -1)[1], {a}.chunk(2, -1)[0]], -1) * {new_angles}",
]


def new_argument(kind: str, like: Tensor, axis: int, broadcast: Sequence[bool]) -> Tensor:
    shape = list(like.shape)
    partial_shape = [1 if flag else size for size, flag in zip(shape, broadcast, strict=False)]
    makers: dict[str, Callable[[], Tensor]] = {
        "new": lambda: torch.randn(shape, requires_grad=True),
        "new_broadcast": lambda: torch.randn(partial_shape, requires_grad=True),
        "new_columns": lambda: torch.randn(shape[-1], requires_grad=True),
        "new_longer": lambda: torch.randn(*shape[:axis], 3, *shape[axis + 1 :], requires_grad=True),
        "new_table": lambda: torch.randn(5, shape[-1], requires_grad=True),
        "new_index": lambda: torch.randint(-5, 5, partial_shape[:-1]),
        "new_mask": lambda: torch.rand(partial_shape) < 0.5,
        "new_angles": lambda: torch.randn(*partial_shape[:-1], shape[-1]),
    }
    return makers[kind]()


class Program:
    """A function that is written a line at a time, while it runs on each of its inputs."""

    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.pick, self.lines = random.Random(seed), list[str]()
        self.arguments, self.values = ["x"], ["x"]
        self.runs = [{"x": torch.randn(shape, requires_grad=True)} for shape in SHAPES]
        kinds = [NORMS] * self.pick.choice([1, 1, 2]) + [STEPS] * self.pick.randint(1, 4)
        self.pick.shuffle(kinds)
        for templates in kinds:
            any(self.add_line(self.pick.choice(templates)) for _ in range(10))
        self.results = [
            self.values[-1],
            *self.pick.sample(self.values[1:-1], self.pick.choice([0, 0, 1]) * (len(self.values) > 2)),
        ]
        body = "\n    ".join([*self.lines, f"return {', '.join(self.results)},"])
        self.source = f"def program({', '.join(self.arguments)}):\n    {body}"

    def add_line(self, template: str) -> bool:
        """Adds the line if it runs on every input."""
        pick, a = self.pick, self.pick.choice([self.values[-1]] * 6 + self.values)
        rank, runs, arguments = self.runs[0][a].dim(), [dict(each) for each in self.runs], list(self.arguments)
        axis, broadcast = pick.randrange(rank), [pick.random() < 0.5 for _ in range(rank)]
        try:
            while "{new" in template:
                kind, name = template[template.index("{new") + 1 :].partition("}")[0], f"t{len(arguments)}"
                template, arguments = template.replace(f"{{{kind}}}", name, 1), [*arguments, name]
                for run in runs:
                    run[name] = new_argument(kind, run[a], axis, broadcast)
            text = template.format(
                a=a, b=pick.choice(self.values), axis=axis, other_axis=pick.randrange(rank), entry=pick.randrange(2)
            )
            for run in runs:
                run[name := f"v{len(self.values)}"] = value = eval(text, {"torch": torch, "F": F}, run)
                if value.dim() < 2 or value.shape[-1] < 2 or not value.numel():
                    return False
        except (RuntimeError, IndexError, ValueError):
            return False
        self.runs, self.arguments = runs, arguments
        self.lines.append(f"{name} = {text}")
        self.values.append(name)
        return True

    def function(self) -> Callable[..., Any]:
        exec(compile(self.source, "<random shapes>", "exec"), names := {"torch": torch, "F": F, "__name__": __name__})
        return names["program"]  # type: ignore[return-value]


def with_gradients(function: Callable[..., Any], tensors: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
    results, leaves = list(function(*tensors)), [each for each in tensors if each.requires_grad]
    losses = [(each * torch.arange(each.numel()).view(each.shape).cos().to(each)).sum() for each in results]
    return results, torch.autograd.grad(losses, leaves, materialize_grads=True)


def check(ours: Callable[..., Any], original: Callable[..., Any], tensors: Sequence[Tensor], strides: bool) -> None:
    (results, gradients), (wanted, wanted_gradients) = (with_gradients(each, tensors) for each in (ours, original))
    torch.testing.assert_close([*results, *gradients], [*wanted, *wanted_gradients], rtol=1e-3, atol=1e-3)
    for own, other in zip(results, wanted, strict=True) if strides else ():
        pairs = zip(own.shape, own.stride(), other.stride(), strict=True)
        assert all(size == 1 or a == b for size, a, b in pairs), f"strides {own.stride()}, not {other.stride()}"


def run_seed(seed: int, way: str, device: str) -> str:
    """Returns what became of one program, and raises if it was wrong."""
    program, taken = Program(seed), list[bool]()

    def backend(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Any:
        taken.extend(bool(each.ops) for each in fuse_module(graph, ALL_DEVICES))
        return torch._dynamo.lookup_backend("inductor" if way == "inductor" else "eager")(graph, examples)

    torch.compiler.reset()
    ours = cutenorm.fuse(program.function()) if way == "fuse" else torch.compile(program.function(), backend=backend)
    for run in program.runs:
        tensors = [run[name].detach().to(device).requires_grad_(run[name].requires_grad) for name in program.arguments]
        try:
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                # A GroupNorm keeps a channels-last layout where torch's may not.
                check(ours, program.function(), tensors, strides="group_norm" not in program.source)
        except cutenorm.FusionError:
            return "refused"
        except Exception as error:
            raise AssertionError(
                f"seed {seed}, x of {tuple(tensors[0].shape)}:\n{program.source}\n{error!r}"
            ) from error
        if any("unfused" in str(each.message) for each in warned):
            return "unfused"
    return "taken" if way == "fuse" or any(taken) else "left"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=300)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--way", choices=("fuse", "pass", "inductor"), default="fuse")
    arguments, counts = parser.parse_args(), Counter[str]()
    for seed in tqdm(range(arguments.first, arguments.first + arguments.seeds), unit="program", disable=None):
        try:
            counts[run_seed(seed, arguments.way, "cuda" if torch.cuda.is_available() else "cpu")] += 1
        except AssertionError as error:
            counts["wrong"] += 1
            print(str(error)[:1000], end="\n\n", flush=True)
    print(dict(counts))
    raise SystemExit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
