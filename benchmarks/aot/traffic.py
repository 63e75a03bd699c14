"""The bytes that a device sends in a compiled executable, with each collective run as a ring."""

import math
import re

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:.+\n)+?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)$", re.MULTILINE)


def bytes_sent(hlo: str, devices: int, branch: int = 0) -> float:
    """Every collective is among `devices`. Of a conditional, that branch counts, or its last."""
    others = devices - 1
    for_each_byte = {
        "all-gather": others,
        "all-reduce": 2 * others / devices,
        "reduce-scatter": others / devices,
        "all-to-all": others / devices,
        "collective-permute": 1,
    }
    found = _COMPUTATION.findall(hlo)
    bodies = {name: _INSTRUCTION.findall(body) for _, name, body in found}

    def sent_in(computation: str) -> float:
        total, types = 0.0, {name: result for name, result, *_ in bodies[computation]}
        for _, _, opcode, operands, rest in bodies[computation]:
            if factor := for_each_byte.get(opcode.removesuffix("-start")):
                total += factor * sum(_size(types[name]) for name in _names(operands))
            elif opcode == "conditional":
                names = _names(rest.partition("metadata=")[0])
                total += sent_in(names[min(branch, len(names) - 1)])
            elif opcode == "while":
                if sent_in(re.findall(r"body=%([\w.-]+)", rest)[0]):
                    raise ValueError("a collective in a loop cannot be counted")
            elif not opcode.endswith("-done"):
                total += sum(map(sent_in, re.findall(r"calls=%([\w.-]+)", rest)))
        return total

    return sent_in(next(name for entry, name, _ in found if entry))


def _names(text: str) -> list[str]:
    return re.findall(r"%([\w.-]+)", text)


def _size(types: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", types)
    )
