"""Runs clang-tidy on one file at a time, and remembers which have passed, so that a second lint is quick."""

from __future__ import annotations

import functools
import hashlib
import json
import re
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from devtool import build, environment
from devtool.common import ROOT, cache_root, job_count, locked, run

INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)

# Parsing these and the standard headers would take two thirds of clang-tidy's time, so they are precompiled.
LARGE_HEADERS = ("nanobind/nanobind.h", "gtest/gtest.h", "nlohmann/json.hpp", "onnx/onnx_pb.h")

# The main build leaves these out. They are checked with the flags of the ONNX reader, which has the most libraries.
BUILT_APART = ("examples/", "tests/fuzz/")


@functools.cache
def included_names(file: Path) -> list[str]:
    return [name.decode() for name in INCLUDE.findall(file.read_bytes())]


@functools.cache
def direct_includes(file: Path) -> list[Path]:
    folders = (file.parent, ROOT / "src", ROOT / "include")
    candidates = (folder / name for name in included_names(file) for folder in folders)
    return [path.resolve() for path in candidates if path.is_file()]


def with_includes(file: Path) -> list[Path]:
    """The file, and every header of the project that it could include."""
    found = [file]
    for current in found:
        found += [header for header in direct_includes(current) if header not in found]
    return found


def pass_record(file: Path, settings: str) -> Path:
    """A file that exists if this text has passed with these settings, in any checkout."""
    key = hashlib.sha256(settings.replace(str(ROOT), "").encode())
    for path in (ROOT / ".clang-tidy", *with_includes(file)):
        key.update(hashlib.sha256(path.read_bytes()).digest())
    return cache_root() / "tidy" / key.hexdigest()


def clang_flags(prefix: Path, gcc_command: str) -> list[str]:
    """What decides how a file is parsed. The compiler's warnings come from the build."""
    words = shlex.split(gcc_command.replace("-isystem ", "-isystem"))
    return [
        f"--target={environment.TARGET}",
        f"--sysroot={prefix}/{environment.TARGET}/sysroot",
        f"--gcc-toolchain={prefix}",
        "-w",
        *(word for word in words if word.startswith(("-D", "-I", "-isystem", "-idirafter", "-std="))),
    ]


def header_recipe(file: Path, flags: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """The text and the flags of the precompiled header for `file`. Nothing of the project's own is in either."""
    used = {name for path in with_includes(file) for name in included_names(path)}
    standard = included_names(environment.build_folder() / "CMakeFiles/propfan_precompiled_1.dir/cmake_pch.hxx")
    text = "".join(f"#include <{name}>\n" for name in (*filter(used.__contains__, LARGE_HEADERS), *standard))
    return text, tuple(flag for flag in flags if not flag.lower().startswith((f"-i{ROOT}".lower(), "-dpropfan_")))


def precompile(clang: Path, text: str, flags: Sequence[str]) -> Path:
    source = cache_root() / "tidy-headers" / f"{environment.digest([str(clang), text, *flags])}.h"
    result = source.with_suffix(".pch")
    with locked(source.with_suffix(".lock")):
        if not result.exists():
            source.write_text(text)
            # With no time stamps it stays valid when an environment is installed again.
            options = ["-xc++-header", "-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp"]
            run([clang, "--no-default-config", *flags, *options, source, "-o", result], quiet=True)
    return result


def pending_checks(prefix: Path, clang_tidy: str, files: Sequence[str]) -> list[tuple[list[str], Path]]:
    """A command and its pass record, for each of `files` that is compiled here and has not passed yet.

    Headers are checked through the files that include them.
    """
    folder = environment.build_folder()
    with locked(folder / "dev.lock"):
        build.configure(prefix)
        run([prefix / "bin/ninja", "-C", folder, "build.ninja"], environment.variables(prefix), quiet=True)
    entries = json.loads((folder / "compile_commands.json").read_text())
    compiled = {Path(entry["file"]): entry["command"] for entry in reversed(entries)}
    for name in files:
        if name.endswith(".cpp") and name.startswith(BUILT_APART):
            model = "src/provider/factory.cpp" if "onnxruntime" in name else "src/onnx/reader.cpp"
            compiled[ROOT / name] = compiled[ROOT / model]
    (clang,) = Path(clang_tidy).parent.glob("clang++-*")
    header_filter = f"--header-filter=^{re.escape(str(ROOT))}/(include|src|python|tests)/"

    def check(name: str) -> tuple[list[str], Path] | None:
        flags = clang_flags(prefix, compiled[ROOT / name])
        record = pass_record(ROOT / name, repr([clang_tidy, flags, name]))
        if record.exists():
            return None
        header = precompile(clang, *header_recipe(ROOT / name, flags))
        return [clang_tidy, "--quiet", header_filter, name, "--", *flags, "-include-pch", str(header)], record

    with ThreadPoolExecutor(job_count()) as pool:
        return list(filter(None, pool.map(check, [name for name in files if ROOT / name in compiled])))
