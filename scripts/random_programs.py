"""Small seeded programs round norms, with views, writes, aliases, modes, hooks, and state that changes."""

import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIDE = 8  # Every tensor is (batch, SIDE, SIDE, SIDE), so any permutation of the last three axes fits anywhere.
# In each of these, {a} and {b} are earlier values, and {y} is the new one.
NORMS = [
    "{y} = self.norm({a})",
    "{y} = self.inner({a})",
    "{y} = self.groups({a})",
    "{y} = F.rms_norm({a}, {a}.shape[-1:], self.weight, self.eps)",
    "{y} = {a} * torch.rsqrt({a}.pow(2).mean(-1, keepdim=True) + self.eps)",
    "{y} = ({a} - {a}.mean(-1, keepdim=True)) / ({a}.std(-1, keepdim=True) + self.eps)",
    "{y} = F.normalize({a}, dim=1) * self.weight[:, None, None]",
    "s = torch.rsqrt({a}.pow(2).mean(-1, keepdim=True) + self.eps)\n{effect}\n{y} = {a} * s",
]
STEPS = [
    "{y} = {a} + {b}",
    "{y} = {a} * self.weight + self.other",
    "{y} = F.silu({a}) * self.scales['branch']",
    "{y} = torch.mul(FACTOR, {a})",
    "{y} = {a} * torch.tensor(0.3)",
    "{y} = {a} * self.number",
    "{y} = {a} * getattr(self, 'scale' + str(self.index))",
    "{y} = {a} * self.gain",
    "{y} = {a} * 2 if self.training else {a} - 1",
    "{y} = {a} * 2 if torch.is_grad_enabled() else {a} - 1",
    "{y} = {a} * 2 if x.requires_grad else {a} - 1",
    "{y} = {a} * 2 if len({a}) > 2 else {a} - 1",
    "{y} = {a} * 2 if 3 in {a}.shape else {a} - 1",
    "{y} = {a} * 2 if x.is_contiguous() else {a} - 1",
    "{y} = self.activations['first']({a})",
    "{y} = {a}.transpose(1, 2)",
    "{y} = {a}.mT",
    "{y} = {a}.permute(0, 3, 1, 2)",
    "{y} = {a}.contiguous()",
    "{y} = {a}.flatten(1, 2).unflatten(1, (8, 8))",
    "{y} = {a}.clone()",
    "{y} = {a}.detach()",
    "{y} = {a}.float()",
    "{y} = {a} * 1.5\n{y} += {b}",
    "{y} = F.relu({a} + 0.1, inplace=True)",
]
# A fused function cannot hold these, or cannot follow them.
HAZARDS = [
    "{y} = {a}.sin()",
    "{y} = self.linear({a})",
    "{y} = self.convolution({a})",
    "{y} = {a}[:, :1].expand_as({a})",
    "{y} = {a} * 2 if x is r else {a} - 1",
    "{y} = torch.sigmoid({a}.detach(), out=self.scratch[: len({a})])",
    "with torch.no_grad():\n    {y} = {a} * 2",
    "with torch.autocast(x.device.type, torch.bfloat16):\n    {y} = self.linear({a}).to({a}.dtype)",
    "{y} = {a}\n{effect}",
    "{y} = {a}\n{effect}",
    "{y} = {a}\n{effect}",
]
EFFECTS = [
    "F.leaky_relu({a}, 0.3, True)",
    "{a}.mul_(0.5)",
    "{a}[:, 0].add_(1)",
    "{a}[:, 1] = 0.5",
    "{a}.view(-1).add_(1)",
    "{a}.detach().mul_(0.5)",
    "with torch.no_grad():\n    {a} += 0.25",
    "self.steps.data.add_(1)",
    "self.calls += 1",
    "self.log.append(1)",
]
LAYOUTS: list[Callable[[Tensor], Tensor]] = [
    lambda x: x,
    lambda x: x,
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: torch.cat([x, x], -1)[..., :SIDE],
    lambda x: x[:1, :1].expand_as(x),
]


class Inner(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(SIDE)), nn.Parameter(torch.randn(SIDE))
        self.eps, self.activations = 0.1, nn.ModuleDict({"only": nn.Identity()})

    def forward(self, x: Tensor) -> Tensor:
        h = x.float()
        y = self.weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype) + self.bias
        return self.activations["only"](y)


class State(nn.Module):
    """All that a program can read or change."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.inner, self.groups = nn.LayerNorm(SIDE, 0.1), Inner(), nn.GroupNorm(2, SIDE, 0.1)
        self.linear, self.convolution = nn.Linear(SIDE, SIDE), nn.Conv2d(SIDE, SIDE, 1)
        self.weight, self.other = nn.Parameter(torch.randn(SIDE)), nn.Parameter(torch.randn(SIDE))
        self.activations = nn.ModuleDict({"first": nn.Tanh()})
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("scratch", torch.zeros(3, SIDE, SIDE, SIDE))
        self.eps, self.scales, self.number = 0.1, {"branch": 0.7}, torch.tensor(0.6)
        self.index, self.scale0, self.scale1, self.calls, self.log = 0, 0.8, 1.3, 0, list[int]()

    @property
    def gain(self) -> float:
        return 1 + self.eps


def double_eps(model: Any) -> None:
    for each in (model, model.norm, model.inner, model.groups):
        each.eps *= 2


def tie_parameters(model: Any) -> None:
    model.other, model.inner.bias = model.weight, model.inner.weight


def add_hook(model: Any) -> None:
    model.inner.activations["only"].register_forward_hook(lambda module, given, y: model.log.append(2) or 2 * y)


CHANGES: list[Callable[[Any], Any]] = [
    lambda model: None,
    lambda model: model.train(not model.training),
    double_eps,
    lambda model: model.scales.update(branch=-1.1),
    lambda model: setattr(model, "index", 1 - model.index),
    lambda model: model.number.add_(0.2),
    lambda model: model.forward.__globals__.update(FACTOR=0.4),
    lambda model: [
        each.activations.update({key: nn.SiLU()}) for each, key in ((model, "first"), (model.inner, "only"))
    ],
    tie_parameters,
    lambda model: setattr(model, "other", nn.Parameter(2 * model.weight.detach())),
    lambda model: model.norm.requires_grad_(False),
    add_hook,
]


def source_of(seed: int) -> str:
    pick, names, lines = random.Random(seed), ["x", "r"], list[str]()
    others = STEPS + 2 * HAZARDS if pick.random() < 0.6 else STEPS
    templates = [*pick.choices(NORMS, k=pick.choice([1, 1, 2])), *pick.choices(others, k=pick.randint(1, 5))]
    pick.shuffle(templates)
    for template in templates:
        operands = {"a": pick.choice([names[-1]] * 8 + names), "b": pick.choice(names), "y": f"v{len(names)}"}
        effect = pick.choice(EFFECTS).format(**operands) if others is not STEPS else "pass"
        lines += template.format(**operands, effect=effect).splitlines()
        names.append(operands["y"])
    lines.append(f"return {', '.join([names[-1], *pick.sample(names, pick.choice([0, 0, 1, 2]))])},")
    return "def forward(self, x, r):\n    " + "\n    ".join(lines)


def new_model(seed: int, device: str, dtype: torch.dtype) -> Any:
    """Each has a class and globals of its own, and the same weights as the others of its seed."""
    namespace = {"torch": torch, "F": F, "FACTOR": 1.7, "__name__": __name__}
    exec(compile(source_of(seed), f"<program {seed}>", "exec"), namespace)
    torch.manual_seed(seed)
    return type("Program", (State,), {"forward": namespace["forward"]})().to(device, dtype)
