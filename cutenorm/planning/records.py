"""Records: text files with a line for each kind of call that a run made. docs/bundles.md gives the format.

A line holds a formula and layouts, and nothing of a kernel, so it serves every architecture and later versions.
"""

import fcntl
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cubins.bundle import BundleError
from ..formula.dtypes import dtype_name
from ..specs.rows import VECTOR_BYTES
from .axes import Strided

RECORD_VERSION = 1
RECORD_AGAIN = "Record the run again, with CUTENORM_RECORD set to a new file"


class Outline(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # The tensor starts this many elements past a vector boundary.

    @staticmethod
    def of(tensor: Tensor) -> "Outline":
        offset = tensor.data_ptr() % VECTOR_BYTES // tensor.element_size()
        return Outline(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), offset)

    def on_meta(self) -> Tensor:
        span = Strided(self.shape, self.strides, itemsize=1).span
        memory = torch.empty(self.offset + span, dtype=getattr(torch, self.dtype), device="meta")
        return memory.as_strided(self.shape, self.strides, self.offset)


class RecordedCall(NamedTuple):
    formula: str | None  # None is the transpose.
    tensors: tuple[Outline, ...]  # the inputs, and any destinations


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=True)


def checksum(formula: Any, tensors: Any) -> str:
    """Returns a checksum of the values, so that spacing, line ends and the order of keys do not count."""
    return f"{zlib.crc32(compact([formula, tensors]).encode()):08x}"


def line_of(call: RecordedCall) -> str:
    formula = call.formula and json.loads(call.formula)
    fields = {"cutenorm_record": RECORD_VERSION, "formula": formula, "tensors": call.tensors}
    return compact(fields | {"crc32": checksum(formula, call.tensors)})


def parsed(line: str) -> RecordedCall:
    fields = json.loads(line)
    if not isinstance(fields, dict) or "cutenorm_record" not in fields:
        raise ValueError("it has no key 'cutenorm_record'")
    if fields["cutenorm_record"] != RECORD_VERSION:
        raise ValueError(f"it has format {fields['cutenorm_record']!r}, and this cutenorm reads {RECORD_VERSION}")
    formula, tensors = fields.get("formula"), fields.get("tensors")
    if fields.get("crc32") != checksum(formula, tensors):
        raise ValueError("its checksum does not match")
    if not tensors:
        raise ValueError("it has no tensor")
    outlines = [Outline(dtype, tuple(shape), tuple(strides), offset) for dtype, shape, strides, offset in tensors]
    return RecordedCall(formula and compact(formula), tuple(outlines))


def bad_record(place: str, cause: object) -> BundleError:
    return BundleError(f"{place} is damaged or is not a cutenorm record: {cause}. {RECORD_AGAIN}.")


def record_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BundleError(f"cannot read the record {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise bad_record(str(path), "it is not UTF-8 text") from error


def calls_in(path: Path) -> dict[RecordedCall, str]:
    """Reads a record's calls, each with its place in the file for errors."""
    calls = {}
    for number, line in enumerate(record_text(path).splitlines(), 1):
        place = f"line {number} of {path}"
        try:
            if text := line.lstrip("\ufeff").strip():  # Each of several joined files may start with a byte order mark.
                calls[parsed(text)] = place
        except json.JSONDecodeError as error:
            raise bad_record(place, f"it is not JSON ({error.msg}, column {error.colno})") from error
        except (ValueError, TypeError, RecursionError) as error:
            raise bad_record(place, error) from error
    return calls


def add_call(path: Path, call: RecordedCall) -> None:
    """Adds a call to a record under a lock, since the processes of one job share the file.

    A file that is no record is left as it is.
    """
    try:
        with path.open("a", encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if parsed(line := line_of(call)) not in calls_in(path):
                is_open_line = record_text(path)[-1:] not in ("", "\n")
                file.write("\n" * is_open_line + line + "\n")
    except OSError as error:
        raise BundleError(f"cannot write {path}, which CUTENORM_RECORD names: {error.strerror}") from error
