"""Runs Python code so that it can read nothing unseen, and writes a guard of all that it reads.

The code that runs is a copy of the function, with watched globals, cells, defaults and arguments. A read gives:

- a constant or a pure function as it is, and the guard requires an equal one;
- a blank for a tensor, and the guard fetches the tensor;
- a proxy for any other object, and the guard requires its type. Each use of the proxy is one more read.

A call of a proxied Python function runs a watched copy of that too. Any other call, and any write, is `Unfollowed`.
"""

import builtins
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from types import CellType, FunctionType, GeneratorType, MethodType, ModuleType, UnionType
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_private import PARAMETER_TABLE, global_hook_tables, hook_table_names, is_plain_parameter, without_modes
from .bytecode import check_code, stored_attributes
from .errors import MOST_READS, Unfollowed
from .guards import PARAMETERS, GuardWriter
from .proxies import FrozenList, Proxy, Watched, watched_in
from .purity import is_constant, is_look_up, is_our_function, is_pure, makes_an_activation
from .questions import WatchedSize
from .tensor_meta import TensorMeta
from .trace import Trace, autocast_states

# Gives the TensorMeta of the last of the tensors that have been read so far.
Describe = Callable[[Sequence[Tensor]], TensorMeta]
LIBRARIES = {"torch", *sys.stdlib_module_names}  # Their special methods, such as a ModuleList's, only look things up.
AUTOCAST = (torch.autocast, torch.cuda.amp.autocast, torch.cpu.amp.autocast)
AUTOCAST_QUESTIONS = (torch.is_autocast_enabled, torch.get_autocast_dtype, torch.get_autocast_gpu_dtype)
AUTOCAST_QUESTIONS += (torch.is_autocast_cpu_enabled, torch.get_autocast_cpu_dtype)  # type: ignore[assignment]
ABSENT = object()


class Globals(dict):
    """The watched globals of a function's copy.

    The interpreter calls `__getitem__` for each global and builtin of a function that has these globals.
    """

    def __init__(self, watcher: "Watcher", real: dict[str, Any]) -> None:
        super().__init__(__builtins__={"__import__": watcher.imported})
        self.watcher, self.real = watcher, real

    def __getitem__(self, name: str) -> Any:
        if name.startswith("__") and name not in self.real:  # Debuggers look for such names in a traceback's frames.
            raise KeyError(name)
        return self.watcher.global_value(self.real, name)


class StandsIn:
    """Marks a callable that computes what `function` does, so that a trace follows that in its place."""

    function: Callable[..., Any]


class Watcher:
    def __init__(self, trace: Trace, describe: Describe, call: tuple[Any, Any, Any]) -> None:
        self.trace, self.describe, self.guard = trace, describe, GuardWriter()
        self.values: dict[str, Any] = dict(zip(PARAMETERS, call, strict=True))  # The key is a source.
        self.known: dict[str, Any] = {}  # This is what the code got for each expression.
        self.tensors: list[Tensor] = []
        self.blank_sources: dict[int, str] = {}
        self.stored_attributes: set[str] = set()
        self.expected_errors: list[BaseException | None] = [None, sys.exc_info()[1]]
        # The trace runs in other modes than its caller.
        self.modes = {each: each() for each in (torch.is_grad_enabled, torch.is_inference_mode_enabled)}
        self.autocast = autocast_states()
        trace.questions.ask_real_tensor = self.ask_real_tensor

    def run(self, names: Sequence[str]) -> Any:
        """Runs the watched copy of the call. `names` are those of the positional arguments."""
        arguments, keywords = self.values["arguments"], self.values["keywords"]
        self.guard.require(f"len(arguments) == {len(arguments)} and len(keywords) == {len(keywords)}")
        if len(keywords) > 1:  # Their order shows in **kwargs.
            self.guard.require(f"list(keywords) == {list(keywords)}")
        self.read(f"{self.guard.constant(torch.get_default_dtype)}()")  # Type promotion and finfo() read it.
        given = [self.read(f"arguments[{index}]", name) for index, name in enumerate(names)]
        named = {name: self.read(f"keywords[{name!r}]", name) for name in keywords}
        function = self.read("function")
        with self.trace.recording():
            returned = function(*given, **named)
        if any(name in vars(each) for name in self.stored_attributes for each in self.trace.recogniser.kept):
            raise Unfollowed("it sets an attribute of a tensor")
        return returned

    def evaluate(self, expression: str) -> Any:
        grad_enabled, inference = self.modes.values()
        with without_modes(), torch.inference_mode(inference), torch.set_grad_enabled(grad_enabled):
            return eval(expression, self.guard.namespace, self.values)

    def read(self, expression: str, name: str = "tensor") -> Any:
        """Returns what the code gets for an expression in sources. `name` is for errors about a tensor."""
        if expression not in self.known:
            if len(self.known) >= MOST_READS:
                raise Unfollowed(f"it reads more than {MOST_READS} values")
            value = self.evaluate(expression)
            self.values[source := self.guard.assign(expression)] = value
            self.known[expression] = self.watched(source, value, name)
        return self.known[expression]

    def watched(self, source: str, value: Any, name: str) -> Any:
        guard = self.guard
        if isinstance(value, Tensor):
            return self.blank(source, value, name)
        if is_constant(value) or (type(value) is list and all(map(is_constant, value))):
            guard.require(guard.equality(source, value))
            return FrozenList(value) if type(value) is list else value
        if is_pure(value):
            guard.require(f"{source} is {guard.constant(value)}")
            return value
        if isinstance(value, torch.fx.Proxy):  # Reading from it would add nodes to its graph.
            guard.require(self.has_type(source, value))
            raise Unfollowed("torch.fx is tracing it")
        is_namespace = isinstance(value, ModuleType | type)
        guard.require(f"{source} is {guard.constant(value)}" if is_namespace else self.has_type(source, value))
        return Proxy(Watched(self, source, value))

    def has_type(self, source: str, value: Any) -> str:
        return f"type({source}) is {self.guard.constant(type(value))}"

    def blank(self, source: str, tensor: Tensor, name: str) -> Tensor:
        self.guard.require(f"isinstance({source}, Tensor)")
        self.guard.tensors.append(source)
        self.tensors.append(tensor)
        with without_modes():
            meta = self.describe(self.tensors)
        blank = self.trace.blank(name, meta)
        self.blank_sources[id(blank)] = source
        self.require_autocast("cuda" if meta.device.type == "cuda" else "cpu")
        return blank

    def require_autocast(self, device: str, always_dtype: bool = False) -> None:
        (enabled, dtype), constant = self.autocast[device], self.guard.constant
        argument = "" if device == "cuda" else repr(device)  # Parsing the default would double the call's time.
        self.guard.require(f"{constant(torch.is_autocast_enabled)}({argument}) is {enabled}")
        if enabled or always_dtype:
            self.guard.require(f"{constant(torch.get_autocast_dtype)}({device!r}) is {constant(dtype)}")

    def spelt(self, value: Any) -> str:
        """Returns an expression for a value that the code hands to something which the guard will repeat."""
        if type(value) is Proxy:
            return watched_in(value).source
        if type(value) is slice:
            return f"slice({', '.join(map(self.spelt, (value.start, value.stop, value.step)))})"
        if type(value) is tuple:
            return f"({''.join(f'{self.spelt(each)}, ' for each in value)})"
        if is_constant(value) or is_pure(value):
            return self.guard.literal(value)
        raise Unfollowed(f"it hands a {'tensor' if isinstance(value, Tensor) else type(value).__name__} to hidden code")

    def expected(self, error: Exception) -> Exception:
        """Marks an error that the guard accounts for, and that the code may therefore catch."""
        self.expected_errors.append(error)
        return error

    # What a proxy does.

    def python_method(self, proxy: Proxy, name: str) -> Any:
        """Returns a special method of the user's own, to be followed; or None."""
        _, source, value = watched_in(proxy)
        method = inspect.getattr_static(type(value), name, None)
        if not isinstance(method, FunctionType) or method.__module__.partition(".")[0] in LIBRARIES:
            return None
        return partial(self.read(f"type({source}).{name}"), proxy)

    def attribute(self, proxy: Proxy, name: str) -> Any:
        _, source, value = watched_in(proxy)
        declared = inspect.getattr_static(value, name, ABSENT)
        if type(declared) is property and isinstance(declared.fget, FunctionType) and not isinstance(value, type):
            return self.read(f"type({source}).{name}.fget")(proxy)
        if declared is ABSENT and is_plain_parameter(value, name):  # This saves a quarter of the guard's time.
            self.guard.require(f"{name!r} not in {source}.__dict__ and not hasattr(type({source}), {name!r})")
            return self.read(f"{source}.{PARAMETER_TABLE}[{name!r}]", name)
        try:
            return self.read(f"{source}.{name}" if name.isidentifier() else f"getattr({source}, {name!r})", name)
        except AttributeError as error:
            self.guard.require(f"not hasattr({source}, {name!r})")
            raise self.expected(error) from None

    def special_method(self, proxy: Proxy, name: str, template: str, others: Sequence[Any]) -> Any:
        if method := self.python_method(proxy, name):
            return method(*others)
        return self.read(template.format(*map(self.spelt, (proxy, *others))))

    def iterate(self, proxy: Proxy) -> Iterator[Any]:
        _, source, value = watched_in(proxy)
        if method := self.python_method(proxy, "__iter__"):
            return method()
        if not hasattr(type(value), "__len__"):
            raise Unfollowed(f"it iterates over a {type(value).__name__}")
        items = source if type(value) in (list, tuple) else f"list({source})"
        return (self.read(f"{items}[{index}]") for index in range(len(proxy)))

    def call(self, proxy: Proxy, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        _, source, value = watched_in(proxy)
        if is_look_up(value):
            return self.looked_up(source, value, arguments, keywords)
        if any(value is each for each in (*self.modes, *AUTOCAST, *AUTOCAST_QUESTIONS)):
            return self.asked_torch(source, value, arguments, keywords)
        if isinstance(value, FunctionType) and is_our_function(value):
            self.guard.require(f"{source} is {self.guard.constant(value)}")
            return self.trusted(value, arguments, keywords)
        return self.callee(proxy)(*arguments, **keywords)

    def callee(self, proxy: Proxy) -> Callable[..., Any]:
        _, source, value = watched_in(proxy)
        if isinstance(value, StandsIn):
            return proxy.function
        if isinstance(value, FunctionType):
            # functools.wraps copies a function's attributes to its wrappers, so the mark names the code that it is for.
            is_marked = getattr(value, "stand_in_code", None) is value.__code__
            return proxy.stands_in_for if is_marked else self.copied(source, value)
        if isinstance(value, MethodType):
            return partial(proxy.__func__, proxy.__self__)
        if type(value) is partial:
            # Its items are read one by one, because some versions of Dynamo take `args` for a list.
            bound = [self.read(f"{source}.args[{index}]") for index in range(self.read(f"len({source}.args)"))]
            return partial(proxy.func, *bound, **{name: proxy.keywords[name] for name in proxy.keywords})
        if isinstance(value, nn.Module) and type(value).__call__ is nn.Module.__call__:
            return self.forward_of(proxy)
        if not isinstance(value, type) and (method := self.python_method(proxy, "__call__")):
            return method
        raise Unfollowed(f"it calls {getattr(value, '__qualname__', f'a {type(value).__name__}')}")

    def forward_of(self, module: Proxy) -> Callable[..., Any]:
        _, source, value = watched_in(module)
        tables = [f"{source}.{name}" for name in hook_table_names()] + [*map(self.guard.constant, global_hook_tables())]
        self.guard.require(f"type({source}).__call__ is {self.guard.constant(nn.Module.__call__)}")
        if self.read(" + ".join(f"len({each})" for each in tables) + " > 0"):
            raise Unfollowed(f"it calls a {type(value).__name__} that has hooks, which would not run")
        return module.forward

    def looked_up(self, source: str, value: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        constant, is_method = self.guard.constant, hasattr(value, "__name__") and hasattr(value, "__self__")
        if is_method and not isinstance(value.__self__, ModuleType | None):
            self.guard.require(f"{self.has_type(f'{source}.__self__', value.__self__)}")
            self.guard.require(f"{source}.__name__ == {value.__name__!r}")
        else:
            self.guard.require(f"{source} is {constant(value)}")
        if isinstance(value, type):
            self.guard.require(f"{constant(makes_an_activation)}({source})")
        self.guard.suits_dynamo &= value is torch.compiler.is_compiling or value is torch.get_default_dtype
        spelt = [*map(self.spelt, arguments), *(f"{name}={self.spelt(each)}" for name, each in keywords.items())]
        expression = f"{source}({', '.join(spelt)})"
        if isinstance(self.evaluate(expression), GeneratorType):
            return iter(self.read(f"list({expression})"))
        return self.read(expression)

    def asked_torch(self, source: str, value: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Answers for the caller's modes, as the code's own `with` blocks have changed them."""
        self.guard.require(f"{source} is {(function := self.guard.constant(value))}")
        if value in self.modes:
            self.guard.require(f"{function}() is {self.modes[value]}")
            return self.modes[value] and value()
        for device in self.autocast:
            self.require_autocast(device, always_dtype=True)
        return value(*arguments, **keywords)

    def trusted(self, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        questions = self.trace.questions
        was_strict, questions.is_strict = questions.is_strict, False
        try:
            return function(*arguments, **keywords)
        finally:
            questions.is_strict = was_strict

    # The copy of a function, and the builtins that would see through a proxy or a blank.

    def copied(self, source: str, function: FunctionType) -> FunctionType:
        code, constant = function.__code__, self.guard.constant
        self.guard.require(f"{source}.__code__ is {constant(code)}")
        check_code(code, function.__globals__)
        self.guard.require(f"{source}.__globals__ is {constant(function.__globals__)}")
        self.stored_attributes |= stored_attributes(code)
        cells = [
            self.read(f"{source}.__closure__[{at}].cell_contents", name) for at, name in enumerate(code.co_freevars)
        ]
        defaults = tuple(self.read(f"{source}.__defaults__")) if function.__defaults__ else None
        copy = FunctionType(code, Globals(self, function.__globals__), None, defaults, tuple(map(CellType, cells)))
        keywords = function.__kwdefaults__ or ()
        copy.__kwdefaults__ = {name: self.read(f"{source}.__kwdefaults__[{name!r}]", name) for name in keywords}
        return copy

    def global_value(self, real: dict[str, Any], name: str) -> Any:
        # An `except` clause looks its class up first. So an error that only the trace has met is never handled.
        if not any((error := sys.exc_info()[1]) is each for each in self.expected_errors):
            raise error  # type: ignore[misc]
        home = self.guard.constant(real)
        if name in real:
            return self.read(f"{home}[{name!r}]", name)
        self.guard.require(f"{name!r} not in {home}")
        if name in ("getattr", "hasattr", "isinstance", "type", "super", "callable"):
            return getattr(self, f"builtin_{name}")
        if not is_pure(getattr(builtins, name, None)):
            raise Unfollowed(f"it uses {name}")
        return getattr(builtins, name)

    def imported(self, name: str, _: Any, __: Any, parts: Sequence[str] | None, level: int) -> Any:
        self.guard.suits_dynamo, modules = False, self.guard.constant(sys.modules)
        if not level and self.read(f"{name!r} in {modules}"):
            return self.read(f"{modules}[{name if parts else name.partition('.')[0]!r}]")
        if level or find_spec(name.partition(".")[0]):
            raise Unfollowed(f"it imports {name}")
        raise self.expected(ModuleNotFoundError(f"No module named {name!r}"))

    def ask_real_tensor(self, blank: Tensor, name: str, template: str = "{}.{}") -> Any:
        if id(blank) not in self.blank_sources:
            raise Unfollowed(f"it asks for {name} of a tensor that it has computed")
        return self.read(template.format(self.blank_sources[id(blank)], name))

    def builtin_getattr(self, holder: Any, name: str, *default: Any) -> Any:
        if type(holder) is not Proxy and isinstance(holder, Tensor) and not hasattr(Tensor, name):
            is_there = id(holder) in self.blank_sources and self.ask_real_tensor(holder, name, "hasattr({}, {!r})")
            return self.ask_real_tensor(holder, name, "getattr({}, {!r})") if is_there or not default else default[0]
        return getattr(holder, name, *default)

    def builtin_hasattr(self, holder: Any, name: str) -> bool:
        return self.builtin_getattr(holder, name, ABSENT) is not ABSENT

    def builtin_callable(self, value: Any) -> bool:
        return callable(watched_in(value).value if type(value) is Proxy else value)

    def builtin_type(self, value: Any) -> Any:
        if type(value) is Proxy:
            return self.read(f"type({self.spelt(value)})")
        if isinstance(value, Tensor):
            return self.ask_real_tensor(value, "the type", "type({})")
        originals: dict[type, type] = {FrozenList: list, WatchedSize: torch.Size}
        return self.read(self.guard.constant(originals.get(type(value), type(value))))

    def builtin_isinstance(self, value: Any, kinds: Any) -> bool:
        if type(kinds) in (tuple, UnionType):
            return any(self.builtin_isinstance(value, each) for each in getattr(kinds, "__args__", kinds))
        if type(value) is Proxy:
            return self.read(f"isinstance({self.spelt(value)}, {self.spelt(kinds)})")
        if isinstance(value, Tensor) and kinds is not Tensor:
            if id(value) in self.blank_sources:
                return self.read(f"isinstance({self.blank_sources[id(value)]}, {self.spelt(kinds)})")
            return self.read(f"issubclass(Tensor, {self.spelt(kinds)})")
        if type(kinds) is Proxy:
            return self.read(f"issubclass({self.spelt(self.builtin_type(value))}, {self.spelt(kinds)})")
        return isinstance(value, kinds) or (type(value) is WatchedSize and kinds is torch.Size)

    def builtin_super(self, *given: Any) -> Any:
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        assert caller is not None
        given = given or (caller.f_locals["__class__"], caller.f_locals[caller.f_code.co_varnames[0]])
        return self.read(f"super({', '.join(map(self.spelt, given))})")
