"""Compiles tiny models with the pass, compares them with eager torch, and counts the norms that the pass takes.

`python -m scripts.sweep_models` fails if a model raises or is wrong. It uses the GPU if there is one.
"""

import argparse
import copy
import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from tqdm import tqdm

from cutenorm.backend.fusing import ALL_DEVICES, fuse_module
from cutenorm.backend.report import Outcome
from cutenorm.tables import table

from .tiny_models import TINY_MODELS, Inputs

MODES = ("inference", "training", "autocast", "checkpointing", "lora")
# A result's error against float32 may be this many times eager's own, plus this share of its size.
ERROR_FACTOR, ERROR_FLOOR = 3.0, 2e-4


class Trial(NamedTuple):
    model: str
    mode: str
    outcomes: Sequence[Outcome] = ()
    problem: str = ""

    @property
    def counted(self) -> list[Outcome]:
        """Returns the norms that do not follow an embedding."""
        return [each for each in self.outcomes if each.ops or each.stopped_by != "embedding"]


class WithAdapter(nn.Module):
    """A frozen linear layer with a trained update of low rank, as in LoRA."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias
        self.down, self.up = nn.Linear(base.in_features, 4, bias=False), nn.Linear(4, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x)) * 0.5


def add_adapters(model: nn.Module) -> None:
    model.requires_grad_(False)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, WithAdapter(child))
    if not any(each.requires_grad for each in model.parameters()):  # It has no nn.Linear, so only its matrices train.
        for each in model.parameters():
            each.requires_grad_(each.squeeze().dim() > 1)


def prepared(name: str, mode: str, device: str) -> tuple[nn.Module, Inputs]:
    torch.manual_seed(0)
    model, inputs = TINY_MODELS[name].build(), TINY_MODELS[name].inputs()
    with torch.no_grad():
        for parameter in model.parameters():  # A norm's weight starts at 0 or 1, which would hide a mistake.
            parameter.add_(torch.randn_like(parameter), alpha=0.3 if parameter.dim() == 1 else 0.02)
    if mode == "lora":
        add_adapters(model)
    for module in model.modules() if mode == "checkpointing" else ():
        if getattr(module, "supports_gradient_checkpointing", False):
            module.gradient_checkpointing_enable()  # type: ignore[operator]
        elif getattr(module, "_supports_gradient_checkpointing", False):
            module.enable_gradient_checkpointing()  # type: ignore[operator]
    return model.to(device).train(mode != "inference"), tree_map_only(Tensor, lambda each: each.to(device), inputs)


def results_of(run: Callable[..., Any], model: nn.Module, inputs: Inputs, autocast: bool) -> list[Tensor]:
    """Returns the model's first output, and in training all of its parameters' gradients as one tensor."""
    device = next(model.parameters()).device.type
    torch.manual_seed(1)
    with torch.set_grad_enabled(model.training), torch.autocast(device, torch.bfloat16, enabled=autocast):
        y = tree_leaves(run(**inputs))[0]
    if not model.training:
        return [y]
    (y * torch.arange(y.numel(), device=device).sin().view(y.shape)).sum().backward()
    # A parameter that the first output does not need gets no gradient in eager torch, and zeros once compiled.
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    return [y.detach(), torch.cat([each.flatten() for each in gradients])]


def run_trial(name: str, mode: str, device: str, compiler: str, dynamic: bool | None = None) -> Trial:
    outcomes: list[Outcome] = []

    def backend(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Any:
        outcomes.extend(fuse_module(graph, ALL_DEVICES))
        return torch._dynamo.lookup_backend(compiler)(graph, examples)

    torch.compiler.reset()
    torch.backends.cudnn.allow_tf32 = False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, inputs = prepared(name, mode, device)
        exact, eager, ours = (copy.deepcopy(model) for _ in range(3))
        wanted = results_of(exact, exact, inputs, autocast=False)
        theirs = results_of(eager, eager, inputs, autocast=True) if mode == "autocast" else wanted
        try:
            actual = results_of(torch.compile(ours, backend=backend, dynamic=dynamic), ours, inputs, mode == "autocast")
        except Exception as error:
            return Trial(name, mode, outcomes, f"{type(error).__name__}: {error}"[:600])
    for what, own, other, right in zip(("output", "gradient"), actual, theirs, wanted, strict=False):
        if (own.shape, own.dtype) != (other.shape, other.dtype):
            return Trial(name, mode, outcomes, f"its {what} has another shape or dtype")
        if not (own - right).norm() <= ERROR_FACTOR * (other - right).norm() + ERROR_FLOOR * right.norm():
            return Trial(name, mode, outcomes, f"its {what} is off by {(own - right).norm() / right.norm():.2g}")
    return Trial(name, mode, outcomes)


def share_taken(trials: Sequence[Trial]) -> str:
    counted = [each for trial in trials for each in trial.counted]
    return f"{sum(bool(each.ops) for each in counted)} of {len(counted)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="a regular expression that picks models")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--compiler", choices=("inductor", "aot_eager", "eager"), default="aot_eager")
    parser.add_argument("--dynamic", action="store_true", default=None, help="compile with dynamic shapes")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--verbose", action="store_true", help="list every norm")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    jobs = [(name, mode) for name in TINY_MODELS if re.search(arguments.match, name) for mode in arguments.modes]
    with ProcessPoolExecutor(arguments.workers, get_context("spawn")) as pool:
        futures = [pool.submit(run_trial, *job, device, arguments.compiler, arguments.dynamic) for job in jobs]
        trials = [
            Trial(*job, problem=f"eager torch raised {future.exception()!r}") if future.exception() else future.result()
            for job, future in zip(jobs, tqdm(futures, unit="trial", disable=None), strict=True)
        ]
    for trial in trials if arguments.verbose else ():
        print(f"{trial.model}, {trial.mode}:", *(" | ".join(each.cells) for each in trial.outcomes), sep="\n  ")
    rows = []
    for name in dict.fromkeys(trial.model for trial in trials):
        own = [trial for trial in trials if trial.model == name]
        stops = Counter(each.stopped_by for trial in own for each in trial.counted if not each.ops)
        rows.append([name, *(share_taken([trial]) for trial in own), ", ".join(stops)])
    rows.append(["all", *(share_taken([each for each in trials if each.mode == mode]) for mode in arguments.modes), ""])
    print(table(["Norms taken", *arguments.modes, "The others stop at"], rows))
    problems = [f"{trial.model}, {trial.mode}: {trial.problem}" for trial in trials if trial.problem]
    raise SystemExit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
