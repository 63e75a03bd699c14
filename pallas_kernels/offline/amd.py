"""Reading the machine code of AMD's CDNA 3 and 4, for which no wheel has a disassembler.

Counting needs only each instruction's length, and which are branches, loads or matrix instructions.
"""

import io
from collections.abc import Iterator, Sequence

import msgpack
import numpy as np
from elftools.elf.elffile import ELFFile

from pallas_kernels.offline.machine_code import Instruction, MachineCode

# An instruction's encoding is named by the top 9 bits of its first word, or by the top 6.
_SOP1, _SOPC, _SOPP, _VOP3P = 0x17D, 0x17E, 0x17F, 0x1A7
_FLAT, _MUBUF = 0x37, 0x38
_LITERAL, _SDWA, _DPP = 255, 249, 250  # Operands that put a second word after the first.
_VOP2_WITH_CONSTANT, _SETREG_WITH_CONSTANT = {0x17, 0x18, 0x24, 0x25}, 0x174
_END, _BRANCH, _CONDITIONAL_BRANCHES = 1, 2, range(4, 10)
_LOAD_SCALE = 0x2C  # The first half of a block-scaled matrix instruction.
_MATRIX = {0x2D, 0x2E, *range(0x35, 0x38), *range(0x39, 0x80)} - {0x58, 0x59}
_LOAD_BYTES = {16: 1, 17: 1, 18: 2, 19: 2, 20: 4, 21: 8, 22: 12, 23: 16, 42: 4, 125: 16}


def read(hsaco: bytes) -> MachineCode:
    elf = ELFFile(io.BytesIO(hsaco))
    (note,) = elf.get_section_by_name(".note").iter_notes()
    (kernel,) = msgpack.unpackb(note.n_descdata)["amdhsa.kernels"]
    words = np.frombuffer(elf.get_section_by_name(".text").data(), "<u4").tolist()
    return MachineCode(parse(words), kernel[".vgpr_count"], kernel[".private_segment_fixed_size"])


def parse(words: Sequence[int]) -> list[Instruction]:
    indices = {start: index for index, start in enumerate(_starts(words))}
    return [_instruction(words[start], start, indices) for start in indices]


def _starts(words: Sequence[int]) -> Iterator[int]:
    start = 0
    while start < len(words):
        yield start
        start += _length(words[start])


def _length(word: int) -> int:
    """In 32-bit words."""
    encoding, first, second = word >> 23, word & 0xFF, word >> 8 & 0xFF
    if word >> 30 == 0b11:
        return 4 if (encoding, word >> 16 & 0x7F) == (_VOP3P, _LOAD_SCALE) else 2
    if word >> 31 == 0:
        return 1 + (word & 0x1FF in (_LITERAL, _SDWA, _DPP) or word >> 25 in _VOP2_WITH_CONSTANT)
    if encoding == _SOP1:
        return 1 + (first == _LITERAL)
    if encoding == _SOPC or word >> 28 != 0b1011:
        return 1 + (_LITERAL in (first, second))
    return 1 + (encoding == _SETREG_WITH_CONSTANT)


def _instruction(word: int, start: int, indices: dict[int, int]) -> Instruction:
    encoding, opcode = word >> 23, word >> 16 & 0x7F
    if encoding == _VOP3P and opcode in (*_MATRIX, _LOAD_SCALE):
        return Instruction(matrix="v_mfma_scale" if opcode == _LOAD_SCALE else "v_mfma")
    if word >> 26 in (_FLAT, _MUBUF):
        return Instruction(load_bytes=_LOAD_BYTES.get(word >> 18 & 0x7F, 0))
    if encoding == _SOPP and opcode in (_BRANCH, *_CONDITIONAL_BRANCHES):
        offset = (word & 0x7FFF) - (word & 0x8000)
        return Instruction(target=indices[start + 1 + offset], falls_through=opcode != _BRANCH)
    return Instruction(falls_through=(encoding, opcode) != (_SOPP, _END))
