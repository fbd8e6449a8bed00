"""The cache of traces that `fuse` and `patch` share. A trace is reused only where its guard holds."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.calls import call
from ..ops.direct_path import PLAIN_TYPES
from ..ops.evaluation import WHERE_IT_PAYS, Request
from ..planning.execution import Memo
from ..torch_private import TRACING_TENSORS, matcher
from .assembly import Program
from .errors import FusionError, Unfollowed, UnknownOp
from .guards import GuardWriter
from .programs import dtensor_type, needs_a_gather, packed, run_program
from .tensor_meta import ATTEMPTS, DynamicAxes, TensorMeta, all_described, described
from .trace import Trace
from .watcher import Describe, Watcher

MOST_TRACES, MOST_SCENARIOS = 256, 8
Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]  # a function, its arguments and its keywords


class Refusal(NamedTuple):
    reason: str
    kind: type[Exception] = (
        Unfollowed  # A FusionError means that the code was followed, and that no kernel computes it.
    )


class Scenario:
    """All traces that have one guard. They differ only in the dtypes, shapes and layouts of their tensors."""

    def __init__(self, writer: GuardWriter) -> None:
        self.guard, self.key, self.suits_dynamo = writer.compile(), writer.key, writer.suits_dynamo
        self.outcomes: dict[Hashable, Program | Refusal] = {}
        self.by_shape: Memo[tuple[Callable[..., bool], Program | Refusal]] = Memo()  # It spares describing tensors.
        # Its plain programs return their results in this, once it has such a program.
        self.container: str | None = None

    def add(self, metas: Sequence[TensorMeta], dynamic: DynamicAxes, outcome: Program | Refusal) -> None:
        if len(self.outcomes) >= MOST_TRACES:
            self.outcomes, self.by_shape = {}, Memo()
        self.outcomes[tuple(metas), dynamic] = outcome
        if isinstance(outcome, Program) and self.container is None and outcome.is_plain(len(metas)):
            self.container = outcome.container

    def outcome_for(self, tensors: Sequence[Tensor]) -> Program | Refusal | None:
        is_plain = bool(tensors) and PLAIN_TYPES.issuperset(map(type, tensors))
        for matches, outcome in self.by_shape.get(tensors[0].shape, ()) if is_plain else ():
            if matches(*tensors):
                return outcome
        for dynamic in ATTEMPTS:
            if found := self.outcomes.get((all_described(tensors, dynamic), dynamic)):
                if is_plain:
                    self.by_shape.add(tensors[0].shape, (matcher(tensors), found))
                return found
        return None


scenarios: Memo[Scenario] = Memo()  # The key is the kind of call.


def kind_of(function: Any, arguments: Sequence[Any]) -> Hashable:
    """Returns a key under which calls may share a scenario, as a model's layers do.

    It holds no object of the user's but code.
    """
    return getattr(function, "__code__", type(function)), *map(type, arguments[:1])


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(
            function.forward if isinstance(function, torch.nn.Module) else function
        ).parameters
    except (ValueError, TypeError):  # It is written in C.
        parameters = {}  # type: ignore[assignment]
    named = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [named[index] if index < len(named) else f"argument {index}" for index in range(count)]


class Attempt(NamedTuple):
    scenario: Scenario
    metas: list[TensorMeta]
    outcome: Program | Refusal


def attempt(given: Call, describe: Describe, dynamic: DynamicAxes) -> Attempt:
    """Traces a call once. Its scenario is the cached one with the same guard, if there is one."""
    (function, arguments, _), trace, metas = given, Trace(dynamic), list[TensorMeta]()
    watcher = Watcher(trace, lambda tensors: metas.append(describe(tensors)) or metas[-1], given)  # type: ignore[func-returns-value]
    outcome: Program | Refusal
    try:
        outcome = trace.program(watcher.run(argument_names(function, len(arguments))))
    except (FusionError, Unfollowed) as error:
        outcome = Refusal(str(error), type(error))
    except Exception as error:  # The input is bad, or only the trace fails. Running the code will tell.
        outcome = Refusal(f"its trace raised {type(error).__name__}: {error}", Exception)
    alike = scenarios.get(kind_of(function, arguments), ())
    return Attempt(
        next((each for each in alike if each.key == watcher.guard.key), None) or Scenario(watcher.guard), metas, outcome
    )


def describe_real(dynamic: DynamicAxes, tensors: Sequence[Tensor]) -> TensorMeta:
    if reason := unfit_type(tensors[-1:]):
        raise Unfollowed(reason)
    return TensorMeta(*described(tensors[-1], tensors[:-1], dynamic))


def is_final(outcome: Program | Refusal) -> bool:
    """Tests whether truer sizes would change nothing. Running the code is right whatever they are."""
    return isinstance(outcome, Program) or issubclass(outcome.kind, UnknownOp | Unfollowed)


def traced(given: Call) -> Attempt:
    for dynamic in ATTEMPTS:
        found = attempt(given, partial(describe_real, dynamic), dynamic)
        if is_final(found.outcome):
            break
    found.scenario.add(found.metas, dynamic, found.outcome)
    if found.scenario not in scenarios.get(kind := kind_of(*given[:2]), ()):
        scenarios.add(kind, found.scenario)
    return found


def unfit_type(tensors: Sequence[Tensor]) -> str | None:
    """Says why a formula cannot take these kinds of tensor, if it cannot.

    Another subclass may give any op a meaning of its own.
    """
    for tensor in tensors:
        if type(tensor) not in (*PLAIN_TYPES, *TRACING_TENSORS, dtensor_type()):
            return f"it is given a {type(tensor).__name__}"
        if tensor.is_nested or tensor.layout is not torch.strided:
            return "it is given a nested or sparse tensor"
    return None


# Says why a program should not run on these tensors, if there is a reason. It is asked once for each kind of call.
Objection = Callable[[Program, Sequence[Tensor]], str | None]


class NotPlain(Exception):
    """A call is not known to be one launch on its own tensors."""


def describe_plain(options: tuple[Scenario, Objection], tensors: Sequence[Tensor]) -> Request:
    scenario, objection = options
    program = None if unfit_type(tensors) else scenario.outcome_for(tensors)
    if (
        not isinstance(program, Program)
        or not program.is_plain(len(tensors))
        or program.container != scenario.container
    ):
        raise NotPlain
    if needs_a_gather(program, tensors) or objection(program, tensors):
        raise NotPlain
    return Request(WHERE_IT_PAYS, program.formula, program.numbers)


class Caller:
    """Runs one function's calls as formulas. It remembers its last few scenarios, such as training and evaluation."""

    def __init__(self, objection: Objection) -> None:
        self.objection, self.recent = objection, list[Scenario]()

    def run(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Returns the function's result; or a Refusal, with nothing done."""
        tensors = None
        if self.recent:
            scenario = self.recent[0]
            if (tensors := scenario.guard(function, arguments, keywords)) and scenario.container is not None:
                try:
                    return packed(call(describe_plain, (scenario, self.objection), tensors), scenario.container)
                except NotPlain:
                    pass
        outcome, tensors = self.find((function, arguments, keywords), tensors)
        if isinstance(outcome, Refusal):
            return outcome
        reason = needs_a_gather(outcome, tensors) or self.objection(outcome, tensors)
        return Refusal(reason) if reason else run_program(outcome, tensors)

    def find(self, given: Call, tensors: list[Tensor] | None) -> tuple[Program | Refusal, list[Tensor]]:
        """Finds or traces the outcome of a call, and returns it with the call's tensors.

        `tensors` is what the guard of the most recent scenario has given.
        """
        recent = self.recent
        for scenario in dict.fromkeys([*recent, *scenarios.get(kind_of(*given[:2]), ())]):
            found = tensors if recent and scenario is recent[0] else scenario.guard(*given)
            if found is not None and (reason := unfit_type(found)):
                return Refusal(reason), []
            if found is not None and (outcome := scenario.outcome_for(found)):
                break
        else:
            scenario, _, outcome = traced(given)
            if (found := scenario.guard(*given)) is None:
                return outcome if isinstance(outcome, Refusal) else Refusal("what it reads keeps changing"), []
        if recent[:1] != [scenario]:
            self.recent = [scenario, *(each for each in recent if each is not scenario)][:MOST_SCENARIOS]
        return outcome, found
