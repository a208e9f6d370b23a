"""LLVM's assembler and disassembler. The emulator reads their text, and so knows nothing of encodings."""

import functools
import re
import shutil
import subprocess
import tempfile
from typing import NamedTuple

OLDEST = 22  # the release that the emulator's reading of the text is tested with
MISSING = f"needs llvm-objdump and llvm-mc of LLVM {OLDEST} or newer: apt-get install llvm-{OLDEST}"

# As in "\ts_load_dword s0, s[0:1], 0x0   // 000000001600: C0020000 00000000".
_LINE = re.compile(r"^\t(.*?)\s*// ([0-9A-F]+):((?: [0-9A-F]{8})+)", re.MULTILINE)
_SYMBOL = re.compile(r"^([0-9a-f]{16}) [^<\n]*\t.* (\S+)$", re.MULTILINE)


class Line(NamedTuple):
    text: str
    next_address: int


class Listing(NamedTuple):
    lines: dict[int, Line]  # by address
    symbols: dict[str, int]


@functools.cache
def find(tool):
    """The path of a recent enough `tool`, or None."""
    for name in (f"{tool}-{OLDEST}", tool):
        if path := shutil.which(name):
            version = re.search(r"LLVM version (\d+)", subprocess.check_output([path, "--version"], text=True))
            if version and int(version[1]) >= OLDEST:
                return path
    return None


def installed():
    return bool(find("llvm-objdump") and find("llvm-mc"))


def _run(tool, *words, given=None):
    if not find(tool):
        raise FileNotFoundError(MISSING)
    result = subprocess.run([find(tool), *words], input=given, capture_output=True)
    if result.returncode:
        raise RuntimeError(f"{tool} failed: {result.stderr.decode()}")
    return result.stdout


def assemble(source, arch):
    """An ELF object file."""
    return _run("llvm-mc", "--triple=amdgcn-amd-amdhsa", f"--mcpu={arch}", "--filetype=obj", given=source.encode())


def disassemble(binary, arch):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        output = _run("llvm-objdump", "--disassemble", "--syms", f"--mcpu={arch}", file.name).decode()
    lines = {}
    for text, digits, words in _LINE.findall(output):
        address = int(digits, 16)
        lines[address] = Line(text, address + 4 * len(words.split()))
    symbols = {name: int(digits, 16) for digits, name in _SYMBOL.findall(output.partition("Disassembly")[0])}
    return Listing(lines, symbols)
