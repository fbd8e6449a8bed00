"""Works a plan out once for all sizes, by running the planner on numbers that write down what is done to them.

Arithmetic on a `Symbol` becomes a line of a Python function, and each branch on one becomes a guard in it. For other
sizes, that function gives the same results as the planner would, or None where a guard fails, in a few microseconds.
Its source holds only operators and numbered variables: nothing that came from a formula's text.
"""

import operator
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Script:
    def __init__(self) -> None:
        self.expressions: dict[str, Symbol] = {}  # by their source, in order
        self.guards: dict[str, tuple[Symbol, bool]] = {}
        self.constants: dict[str, object] = {}
        self.variables, self.is_compiled = 0, False

    def variable(self, value: Any, inputs: tuple["Symbol", ...] = ()) -> Any:
        """Returns a symbol, which stands wherever its value could."""
        self.variables += 1
        return Symbol(self, f"v{self.variables}", value, inputs)

    def source(self, value: Any) -> str:
        if isinstance(value, Symbol):
            return value.name
        if type(value) is tuple:
            return f"({''.join(f'{self.source(each)}, ' for each in value)})"
        if type(value) in (int, bool):
            return f"({value})"
        self.constants[name := f"constant{id(value)}"] = value
        return name

    def record(self, template: str, value: Any, *inputs: Any) -> "Symbol":
        source = template.format(*map(self.source, inputs))
        if source not in self.expressions:
            self.expressions[source] = self.variable(value, symbols_in(inputs))
        return self.expressions[source]

    def compile(self, arguments: tuple[Any, ...], result: tuple[Any, ...]) -> Callable[[Any], Any]:
        """Returns a function from nested tuples like `arguments` to nested tuples like `result`."""
        self.is_compiled = True
        needed, pending = set(), [*symbols_in(result), *(symbol for symbol, _ in self.guards.values())]
        while pending:
            if (symbol := pending.pop()).name not in needed:
                needed.add(symbol.name)
                pending += symbol.inputs
        lines = [f"{self.source(arguments)} = arguments"]
        for source, symbol in [*((None, each) for each in symbols_in(arguments)), *self.expressions.items()]:
            if source and symbol.name in needed:
                lines.append(f"{symbol.name} = {source}")
            if symbol.name in self.guards:  # The guard comes at once, since later lines may divide by the symbol.
                lines.append(f"if {'not ' * self.guards[symbol.name][1]}{symbol.name}: return None")
        lines.append(f"return {self.source(result)}")
        namespace = dict(self.constants)
        exec(compile("def resize(arguments):\n " + "\n ".join(lines), "<cutenorm plan>", "exec"), namespace)
        return namespace["resize"]  # type: ignore[return-value]


def symbols_in(value: Any) -> tuple["Symbol", ...]:
    if type(value) is tuple:
        return tuple(symbol for each in value for symbol in symbols_in(each))
    return (value,) if isinstance(value, Symbol) else ()


def example(value: Any) -> Any:
    """Returns a symbol's value in the call that is being planned. Using it adds no guard."""
    return value.value if isinstance(value, Symbol) else value


def binary(sign: str, function: Callable[[Any, Any], Any], identity: int | None = None, swap: bool = False) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, Symbol | int | float):
            return NotImplemented
        if type(other) is int and other == identity:
            return self
        left, right = (other, self) if swap else (self, other)
        return self.script.record(f"{{}} {sign} {{}}", function(example(left), example(right)), left, right)

    return method


class Symbol:
    def __init__(self, script: Script, name: str, value: Any, inputs: tuple["Symbol", ...]) -> None:
        self.script, self.name, self.value, self.inputs = script, name, value, inputs

    __add__ = __radd__ = binary("+", operator.add, identity=0)
    __mul__ = __rmul__ = binary("*", operator.mul, identity=1)
    __sub__, __rsub__ = binary("-", operator.sub, identity=0), binary("-", operator.sub, swap=True)
    __floordiv__, __rfloordiv__ = (
        binary("//", operator.floordiv, identity=1),
        binary("//", operator.floordiv, swap=True),
    )
    __truediv__, __rtruediv__ = binary("/", operator.truediv), binary("/", operator.truediv, swap=True)
    __mod__ = binary("%", operator.mod)
    __eq__, __ne__ = binary("==", operator.eq), binary("!=", operator.ne)
    __lt__, __le__ = binary("<", operator.lt), binary("<=", operator.le)
    __gt__, __ge__ = binary(">", operator.gt), binary(">=", operator.ge)

    def __neg__(self) -> "Symbol":
        return self.script.record("-{}", -self.value, self)

    def __bool__(self) -> bool:
        assert not self.script.is_compiled, "this guard comes too late to be checked"
        self.script.guards[self.name] = self, bool(self.value)
        return bool(self.value)

    def __index__(self) -> int:
        """Ties the plan to this value."""
        bool(self == self.value)
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


def unguarded(function: Function) -> Function:
    """Wraps a function of sizes, so that a plan calls it again for each new size.

    Calls on symbols are written down whole, so the branches inside `function` do not narrow the plan.
    """

    @wraps(function)
    def recorded(*arguments: Any) -> Any:
        value, symbols = function(*map(example, arguments)), symbols_in(arguments)
        if not symbols:
            return value
        return symbols[0].script.record(f"{{}}({', '.join(['{}'] * len(arguments))})", value, function, *arguments)

    return recorded  # type: ignore[return-value]


smaller, larger = unguarded(min), unguarded(max)
