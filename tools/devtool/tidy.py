"""Runs clang-tidy on one file at a time, and remembers which have passed, so that a second lint is quick."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from devtool import build, environment
from devtool.common import ROOT, cache_root, locked, run

INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


@functools.cache
def direct_includes(file: Path) -> list[Path]:
    names = [name.decode() for name in INCLUDE.findall(file.read_bytes())]
    candidates = (folder / name for name in names for folder in (file.parent, ROOT / "src", ROOT / "include"))
    return [path.resolve() for path in candidates if path.is_file()]


def with_includes(file: Path) -> list[Path]:
    """The file, and every header of the project that it could include."""
    found = [file]
    for current in found:
        found += [header for header in direct_includes(current) if header not in found]
    return found


def pass_record(file: Path, settings: str) -> Path:
    """A file that exists if this text has passed with these settings, in any checkout."""
    key = hashlib.sha256(settings.encode())
    for path in (ROOT / ".clang-tidy", *with_includes(file)):
        key.update(hashlib.sha256(path.read_bytes()).digest())
    return cache_root() / "tidy" / key.hexdigest()


def pending_checks(prefix: Path, clang_tidy: str, files: Sequence[str]) -> list[tuple[list[str], Path]]:
    """A command and its pass record, for each of `files` that the build compiles and that has not passed yet.

    Headers are checked through the files that include them.
    """
    folder = environment.build_folder()
    with locked(folder / "dev.lock"):
        build.configure(prefix)
        run([prefix / "bin/ninja", "-C", folder, "build.ninja"], environment.variables(prefix), quiet=True)
    entries = json.loads((folder / "compile_commands.json").read_text())
    compiled = {Path(entry["file"]): entry["command"] for entry in reversed(entries)}
    command = [
        clang_tidy,
        "--quiet",
        f"-p={folder}",
        f"--header-filter=^{re.escape(str(ROOT))}/(include|src|python|tests)/",
        f"--extra-arg=--sysroot={prefix}/{environment.TARGET}/sysroot",
        "--extra-arg=-w",  # the compiler's warnings come from the build
    ]
    checks = []
    for name in files:
        if ROOT / name in compiled:
            definitions = re.findall(r" -D\S+", compiled[ROOT / name])
            record = pass_record(ROOT / name, repr([clang_tidy, prefix.name, definitions, name]))
            if not record.exists():
                checks.append(([*command, name], record))
    return checks
