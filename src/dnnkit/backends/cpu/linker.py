"""An ELF object to one block of code that runs from any page.

Kernels refer to nothing but their own constants and functions, so linking is a matter of placing the sections and
filling in relative offsets. Done before caching, it spares later processes the loading of LLVM.
"""

import struct
from typing import NamedTuple

from dnnkit.core.integers import round_up

_SYMBOLS, _RELOCATIONS = 2, 4  # kinds of section
_IN_MEMORY = 2  # a flag of a section
_FUNCTION = 2  # a kind of symbol

_RELATIVE_WORD = (2, 4, 261)  # R_X86_64_PC32, R_X86_64_PLT32, R_AARCH64_PREL32
_ARM_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
_ARM_BRANCH = (282, 283)  # R_AARCH64_JUMP26, R_AARCH64_CALL26
_ARM_WITHIN_PAGE = {277: 1, 278: 1, 284: 2, 285: 4, 286: 8, 299: 16}  # R_AARCH64_*_ABS_LO12_NC, with their units


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def link(elf: bytes) -> tuple[bytes, dict[str, int]]:
    """The code, and where each function starts in it."""
    table, count = struct.unpack_from("<40xQ12xH", elf)
    sections = [_Section(*fields) for fields in struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])]

    def contents(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    code, placed = bytearray(), {}
    for index, section in enumerate(sections):
        if section.flags & _IN_MEMORY:
            placed[index] = round_up(len(code), max(section.alignment, 1))
            code += bytes(placed[index] - len(code)) + contents(section)

    symbols = next(section for section in sections if section.kind == _SYMBOLS)
    names, positions, functions = contents(sections[symbols.link]), [], {}
    for start, info, home, value in struct.iter_unpack("<IBxHQ8x", contents(symbols)):
        name = names[start : names.index(0, start)].decode()
        if name and home == 0:
            raise RuntimeError(f"a generated kernel refers to the undefined symbol {name}")
        positions.append(placed.get(home, 0) + value)
        if info & 15 == _FUNCTION:
            functions[name] = positions[-1]

    for section in sections:
        if section.kind == _RELOCATIONS and section.info in placed:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", contents(section)):
                at = placed[section.info] + offset
                (word,) = struct.unpack_from("<I", code, at)
                struct.pack_into("<I", code, at, word | _field(kind, at, positions[symbol] + addend))
    return bytes(code), functions


def _field(kind: int, at: int, to: int) -> int:
    """The bits that make the instruction at `at` refer to `to`."""
    if kind in _RELATIVE_WORD:
        return (to - at) & 0xFFFFFFFF
    if kind == _ARM_PAGE:
        pages = (to >> 12) - (at >> 12)
        return (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    if kind in _ARM_BRANCH:
        return (to - at) >> 2 & 0x3FFFFFF
    if kind in _ARM_WITHIN_PAGE:
        return (to & 0xFFF) // _ARM_WITHIN_PAGE[kind] << 10
    raise RuntimeError(f"a generated kernel has a relocation of the unknown kind {kind}")
