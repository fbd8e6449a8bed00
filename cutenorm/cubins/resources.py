"""What a compiled kernel uses, read from its cubin and PTX. This needs the compiler, but no GPU and no CUDA toolkit."""

import re
import struct
from dataclasses import dataclass

from ..specs.tiling import Variant
from .compiler import compile_variant

# Records of an ELF's .nv.info section, and the length of every instruction since Volta.
REGISTER_COUNT, FRAME_SIZE, SIZED_RECORD = 0x2F, 0x11, 4
INSTRUCTION_BYTES = 16
HEADERS = ["Registers", "Spilled bytes", "Shared bytes", "Load bits", "Instructions"]


@dataclass(frozen=True)
class Resources:
    registers: int
    spill_bytes: int
    shared_bytes: int
    load_bits: list[int]  # These are the widths of its global loads, widest first.
    instructions: int


def sections(image: bytes) -> dict[str, bytes]:
    table, entry_size, count, names_index = struct.unpack_from("<Q10xHHH", image, 0x28)
    headers = [struct.unpack_from("<I20xQQ", image, table + index * entry_size) for index in range(count)]
    names = image[headers[names_index][1] :]
    return {names[name : names.index(0, name)].decode(): image[start : start + size] for name, start, size in headers}


def attributes(info: bytes) -> dict[int, int]:
    found, position = {}, 0
    while position < len(info):
        kind, attribute, size = struct.unpack_from("<BBH", info, position)
        position += 4 + (size if kind == SIZED_RECORD else 0)
        found[attribute] = int.from_bytes(info[position - 4 : position], "little")
    return found


def registers_and_spills(image: bytes) -> tuple[int, int]:
    found = attributes(sections(image)[".nv.info"])
    return found[REGISTER_COUNT], found[FRAME_SIZE]


def load_widths(ptx: str) -> list[int]:
    loads = {
        int(count or 1) * int(bits) for count, bits in re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[busf](\d+)\s", ptx)
    }
    copies = {8 * int(size) for size in re.findall(r"cp\.async\.c[ag]\.shared\S* \[[^]]*\], \[[^]]*\], (\d+)", ptx)}
    return sorted(loads | copies, reverse=True)


def resources(variant: Variant) -> Resources:
    result = compile_variant(variant)
    instructions = len(sections(result.cubin)[f".text.{result.symbol}"]) // INSTRUCTION_BYTES
    return Resources(*registers_and_spills(result.cubin), result.shared_memory, load_widths(result.ptx), instructions)
