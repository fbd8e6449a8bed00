"""Makes Inductor's generated code call our kernels with no dispatcher, on buffers that it has planned itself.

All of this rests on private parts of Inductor. Where one is missing, its graphs call the registered ops.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from functools import cache
from operator import index
from types import SimpleNamespace
from typing import Any
from urllib.parse import quote

from ..cubins.hashes import package_hash
from ..formula.text import from_text
from ..torch_private import inductor
from .inductor_layouts import LAYOUT_PARTS, chosen_layouts
from .inductor_padding import extend_inductors_search
from .inductor_saving import correct_what_is_saved
from .library import in_formula_order, ops
from .wrapper_calls import Layout

PARTS = {
    "ir": ("ExternKernel", "InputsKernel", "MutationOutput", "FixedLayout", "NoneLayout", "TensorBox", *LAYOUT_PARTS),
    "codegen.wrapper": ("MemoryPlanningLine",),
    "lowering": ("register_lowering", "fallback_handler", "empty_strided"),
    "utils": ("convert_shape_to_inductor",),
    "virtualized": ("V",),
}
LARGE_ELEMENTS = 2**22  # From here on, an allocation takes far less time than a kernel.
VIEW_OF_A_START = re.compile(r"^reinterpret_tensor\((\w+), [\d(), ]*, 0\)$")


def add_source_to_cache_keys() -> None:
    """Adds the hash of cutenorm's source to the keys of torch's caches.

    torch's caches see a graph's ops but not the Python behind them, which an upgrade of cutenorm may change.
    """
    config = inductor("config:")
    hashes = getattr(config, "unsafe_marked_cacheable_functions", None)
    if hashes is not None and "cutenorm" not in hashes:  # Each thread has its own.
        config.unsafe_marked_cacheable_functions = hashes | {"cutenorm": package_hash()}


def static_layouts(tensors: Sequence[Any]) -> list[Layout] | None:
    try:
        return [(tuple(map(index, each.get_size())), tuple(map(index, each.get_stride()))) for each in tensors]
    except TypeError:  # A size is symbolic.
        return None


def written_call(wrapper: Any, operation: str, tensors: Sequence[Any], checks_overlap: bool) -> str:
    """Writes a call into Inductor's wrapper. The wrapper is cached on disk, so it defines all that it calls."""
    references, layouts = [each.codegen_reference() for each in tensors], static_layouts(tensors)
    maker = f"for_layouts({operation}, {layouts})" if layouts else f"for_any_layouts({operation})"
    if layouts and not checks_overlap:  # A launch reads nothing but addresses, and each view takes a microsecond.
        references = [VIEW_OF_A_START.sub(r"\1", each) for each in references]
    kind = maker, [(each.get_dtype(), each.get_device()) for each in tensors]
    name = f"cutenorm_{hashlib.sha256(repr(kind).encode()).hexdigest()[:12]}"
    wrapper.add_import_once("import cutenorm.ops.wrapper_calls as cutenorm_calls")
    wrapper.add_import_once(f"{name} = cutenorm_calls.{maker}")
    return f"{name}(({''.join(f'{each}, ' for each in references)}))"


@cache
def register_lowerings() -> None:
    found = {name: inductor(f"{module}:{name}") for module, names in PARTS.items() for name in names}
    if all(part is not None for part in found.values()):
        define_lowerings(SimpleNamespace(**found))
        extend_inductors_search()
        correct_what_is_saved()


def define_lowerings(parts: Any) -> None:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    class Result(parts.InputsKernel):
        """A buffer that Inductor allocates, or reuses, just before the call."""

        def __init__(self, call: Any, example: Any, order: Sequence[int] | None) -> None:
            shape, strides = map(parts.convert_shape_to_inductor, (example.shape, example.stride()))
            strides = parts.FlexibleLayout.stride_ordered(shape, order) if order else strides
            super().__init__(
                name=None, layout=parts.FixedLayout(example.device, example.dtype, shape, strides), inputs=[]
            )
            self.call, self.name = call, parts.V.graph.register_buffer(self)

        def get_defining_op(self) -> Any:
            return self.call

        def get_operation_name(self) -> str:
            return self.call.get_operation_name()

        def should_allocate(self) -> bool:
            return True

    class FreeIdleBuffers(parts.MemoryPlanningLine):
        """Keeps Inductor from holding dead buffers across a call, for a later reuse.

        It does so below its estimate of the peak, which its in-place kernels never reach. Ours need a second buffer.
        """

        def plan(self, state: Any) -> Any:
            getattr(state, "reuse_pool", {}).clear()
            return self

    class KernelCall(parts.ExternKernel):
        def __init__(self, maker: str, tensors: Sequence[Any], results: Sequence[Any], written: int = 0) -> None:
            """`maker` is a call in wrapper_calls.py. Its operation takes `tensors`, then a buffer for each result."""
            inputs = self.unwrap_storage([self.realize_input(tensor) for tensor in tensors])
            nothing = parts.NoneLayout(device=inputs[0].get_device())
            super().__init__(None, nothing, inputs)
            self.maker, self.name = maker, parts.V.graph.register_buffer(self)
            parts.V.graph.register_operation(self)
            self.results = [Result(self, example, order) for example, order in results]
            self.is_large = any(statically_known_true(example.numel() >= LARGE_ELEMENTS) for example, _ in results)
            self.mutation_outputs = [
                parts.MutationOutput(nothing, each, self) for each in inputs[len(inputs) - written :]
            ]

        def get_outputs(self) -> list[Any]:
            return [self, *self.results, *self.mutation_outputs]

        def should_allocate(self) -> bool:
            return False

        def codegen(self, wrapper: Any) -> None:
            unused = [each for each in self.results if each.get_name() in parts.V.graph.removed_buffers]
            for result in unused:  # Inductor plans no buffer that nothing reads, but the kernel writes it.
                wrapper.writeline(wrapper.make_buffer_allocation(result))
            if self.is_large:
                wrapper.writeline(FreeIdleBuffers(wrapper))
            tensors, checks_overlap = [*self.inputs, *self.results], bool(self.mutation_outputs)
            wrapper.writeline(written_call(wrapper, f"cutenorm_calls.{self.maker}", tensors, checks_overlap))
            for result in unused:
                wrapper.writeline(f"del {result.get_name()}")

    def lowering(op: Any) -> Callable[[Callable[..., Any]], None]:
        def register(lower: Callable[..., Any]) -> None:
            def lower_unless_packaged(*arguments: Any, **keywords: Any) -> Any:
                graph = parts.V.graph
                if graph.aot_mode:  # A package is a stored file, so it names only the released ops.
                    return parts.fallback_handler(op, add_to_fallback_set=False)(*arguments, **keywords)
                return lower(graph.current_node.meta.get("val"), *arguments, **keywords)

            parts.register_lowering(op, type_promotion_kind=None)(lower_unless_packaged)

        return register

    def writes_python() -> bool:
        return not (parts.V.graph.cpp_wrapper or getattr(parts.V.graph, "fx_wrapper", False))

    def launch_op(inputs: Any, destinations: Any, sources: Any, dependent_launch: int, text: str, numbers: Any) -> None:
        handler = parts.fallback_handler(ops._launch.default, add_to_fallback_set=False)
        handler(inputs, destinations, sources, dependent_launch, quote(text), numbers)
        # The FX wrapper would look for new symbols in the result, which this op does not have.
        parts.V.graph.operations[-1].codegen_unbacked_symbol_defs = lambda wrapper: None

    def results_of_op(operands: Any, examples: Any, *request: Any) -> list[Any]:
        """Lowers a call to an op, for the wrappers that cannot call Python.

        The results are destinations, because torch 2.13's C++ wrapper crashes on a list of one result.
        """
        results = [
            parts.empty_strided(
                *map(parts.convert_shape_to_inductor, (each.shape, each.stride())), dtype=each.dtype, device=each.device
            )
            for each in examples
        ]
        launch_op(operands, results, list(range(len(operands))), *request)
        return results

    @lowering(ops._evaluate.default)
    def evaluate(examples: Any, operands: Any, dependent_launch: int, formula: str, numbers: Any) -> list[Any]:
        if not writes_python():
            return results_of_op(operands, examples, dependent_launch, formula, numbers)
        maker = f"formula({dependent_launch}, {formula!r}, {tuple(numbers)!r}, False)"
        call = KernelCall(maker, *chosen_layouts(parts, from_text(formula), operands, examples))
        return [parts.TensorBox.create(result) for result in call.results]

    @lowering(ops._evaluate_into.default)
    def evaluate_into(
        _: Any, inputs: Any, destinations: Any, sources: Any, dependent_launch: int, formula: str, numbers: Any
    ) -> None:
        if not writes_python():
            return launch_op(inputs, destinations, sources, dependent_launch, formula, numbers)
        maker = f"formula({dependent_launch}, {formula!r}, {tuple(numbers)!r}, True)"
        KernelCall(maker, in_formula_order(inputs, destinations, sources), [], written=len(destinations))

    @lowering(ops._transpose_forward.default)
    def transpose(example: Any, x: Any) -> Any:
        if not writes_python():
            return results_of_op([x], [example], 0, "", [])[0]
        return parts.TensorBox.create(KernelCall("transpose()", [x], [(example, None)]).results[0])
