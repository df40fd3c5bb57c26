"""Makes the build self-contained: private copies of the shared libraries it needs, and binaries that use them.

Propfan lives in other people's processes, beside their protobuf, oneDNN and libstdc++. The copies get sonames of their
own, so the loader never takes one for the other, and where two versions would clash, symbol names of their own too.

    bundle.py collect FOLDER LIBRARY...      copies the libraries, and those they need, into FOLDER
    bundle.py attach FOLDER BINARY RPATH     makes a freshly linked binary use the copies
"""

from __future__ import annotations

import json
import re
import shutil
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# A process must have one unwinder, and every system has this library.
FROM_THE_SYSTEM = {"libgcc_s.so.1"}
# These keep their symbol names from one incompatible version to the next.
CLASHING = re.compile(r"lib(protobuf|utf8_\w+|onnx|dnnl|hwy)\.so")

SHT_DYNSYM = 11
STB_WEAK = 2
STB_GNU_UNIQUE = 10


def patchelf(*arguments: str | Path) -> str:
    return subprocess.check_output(["patchelf", *map(str, arguments)], text=True).strip()


def needed(binary: Path) -> list[str]:
    return patchelf("--print-needed", binary).split()


def private_name(soname: str) -> str:
    return soname.replace(".so", "-propfan.so", 1)


def closure(libraries: list[Path]) -> dict[str, Path]:
    """By soname: the libraries, and all that they need from their own folders. That leaves out the C library."""
    found = {patchelf("--print-soname", library): library for library in libraries}
    pending = list(libraries)
    while pending:
        library = pending.pop()
        for soname in needed(library):
            beside = library.parent / soname
            if soname not in found and soname not in FROM_THE_SYSTEM and beside.exists():
                found[soname] = beside
                pending.append(beside)
    return found


def defined_symbols(image: bytes | bytearray) -> Iterator[tuple[str, int]]:
    """The name of each symbol that a 64-bit ELF library exports, and the offset of its binding-and-type byte."""
    (table,) = struct.unpack_from("<Q", image, 0x28)
    header_size, count = struct.unpack_from("<HH", image, 0x3A)
    sections = [struct.unpack_from("<4xI16xQQI", image, table + index * header_size) for index in range(count)]
    _, start, size, strings_index = next(section for section in sections if section[0] == SHT_DYNSYM)
    strings = sections[strings_index][1]
    for entry in range(start, start + size, 24):
        name, section_index = struct.unpack_from("<I2xH", image, entry)
        if section_index != 0:
            yield image[strings + name : image.index(0, strings + name)].decode(), entry + 4


def weaken_unique_symbols(library: Path) -> None:
    """The loader merges "unique" symbols across all libraries, even those loaded privately. Two copies of libstdc++
    would then share some of their locale tables' indices and not others, and crash in the first stream."""
    image = bytearray(library.read_bytes())
    for _, offset in defined_symbols(image):
        if image[offset] >> 4 == STB_GNU_UNIQUE:
            image[offset] = STB_WEAK << 4 | image[offset] & 0xF
    library.write_bytes(image)


def attach(folder: Path, binary: Path, rpath: str) -> None:
    sonames = json.loads((folder / "sonames.json").read_text())
    replaced = [soname for soname in needed(binary) if soname in sonames]
    if any(CLASHING.match(name) for name in [binary.name.replace("-propfan", ""), *replaced]):
        patchelf("--rename-dynamic-symbols", folder / "symbols.txt", binary)
    replacements = [word for soname in replaced for word in ("--replace-needed", soname, sonames[soname])]
    if replacements:
        patchelf(*replacements, binary)
    patchelf("--set-rpath", rpath, binary)


def collect(folder: Path, libraries: list[Path]) -> None:
    sources = closure(libraries)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    clashing: set[str] = set()
    shared: set[str] = set()
    for soname, source in sources.items():
        copy = folder / private_name(soname)
        subprocess.check_call(["x86_64-conda-linux-gnu-strip", "--strip-unneeded", "-o", copy, source])
        weaken_unique_symbols(copy)
        (clashing if CLASHING.match(soname) else shared).update(name for name, _ in defined_symbols(copy.read_bytes()))
    renamed = sorted(name for name in clashing - shared if name not in ("_init", "_fini"))
    (folder / "symbols.txt").write_text("".join(f"{name} {name}.propfan\n" for name in renamed))
    (folder / "sonames.json").write_text(json.dumps({soname: private_name(soname) for soname in sources}))
    for soname in sources:
        patchelf("--set-soname", private_name(soname), folder / private_name(soname))
        attach(folder, folder / private_name(soname), "$ORIGIN")


if __name__ == "__main__":
    if sys.argv[1] == "collect":
        collect(Path(sys.argv[2]), [Path(argument) for argument in sys.argv[3:]])
    else:
        attach(Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
