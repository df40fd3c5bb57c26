"""Lists the public C++, Python and command-line surface, one promise to a line.

From tests/, `../dev exec python -m support.surface` adds what is new to the lists in tests/data/surface.
"""

import inspect
import re
import subprocess

import propfan
from support.paths import BUILD, ROOT

FOLDER = ROOT / "tests/data/surface"
NOISE = re.compile(r"//.*|^\s*#(?:.*\\\n)*.*|\[\[\w+\]\]", re.MULTILINE)
TOKEN = re.compile(r'"[^"]*"|\b(?:public|protected|private):(?!:)|\w+|\s+|.')
NO_FIELD = re.compile(r"using |class |struct |static |.*\(|$")
SCOPE = re.compile(r"(?:template <.*> )?(namespace|struct|class|enum class) ([\w:]+)")


def until(tokens, opening, closing):
    """The text up to and with the bracket that closes the one just taken."""
    text = ""
    while not text.endswith(closing) or text.count(closing) <= text.count(opening):
        text += next(tokens)
    return text


def declarations(tokens, scope, is_public=True):
    """Up to the end of a scope. Bodies of functions are left out, and fields are numbered, for aggregates."""
    text, fields = "", 0
    for token in tokens:
        head = " ".join(text.split())
        if token == "}":
            return
        if token in ("public:", "protected:", "private:"):
            is_public = token != "private:"
            continue
        if token not in "{;" or (token == "{" and "=" in re.sub(r"\(.*\)|template <.*?>|operator==?", "", head)):
            closing = {"(": ")", "{": "}"}.get(token)
            text += token + (until(tokens, token, closing) if closing else "")
            continue
        text, found = "", []
        if token == ";":
            is_field = not NO_FIELD.match(re.sub(r"std::function<.*>| = .*", "", head))
            fields += is_field
            found = [f"{scope}: {head}" + (f" (field {fields})" if is_field else "")] if head else []
        elif not (opened := SCOPE.match(head)):
            until(tokens, "{", "}")
            found = [f"{scope}: {head.split(' : ')[0]}"]
        elif opened[1] == "enum class":
            names = filter(None, map(str.strip, until(tokens, "{", "}")[:-1].split(",")))
            found = [f"{scope}: {head}: {name} (place {place})" for place, name in enumerate(names)]
        else:
            found = [] if opened[1] == "namespace" else [f"{scope}: {head}"]
            found += declarations(tokens, f"{scope}::{opened[2]}".lstrip(":"), opened[1] != "class")
        yield from (line for line in found if is_public and not line.startswith("propfan::detail"))


def cpp():
    for path in sorted((ROOT / "include/propfan").glob("*.h")):
        yield f"#include <propfan/{path.name}>"
        yield from declarations(iter(TOKEN.findall(NOISE.sub("", path.read_text()))), "")


def python_item(name, item):
    yield name
    if inspect.isclass(item):
        for member in sorted({*vars(item), *inspect.get_annotations(item)}):
            is_special = member in ("__init__", "__call__", "__dlpack__", "__array__", "__reduce__", "__enter__")
            if is_special or not member.startswith("_"):
                yield from python_item(f"{name}.{member}", getattr(item, member, None))
    elif (inspect.isfunction(item) or inspect.ismethod(item)) and "_native" not in str(inspect.signature(item)):
        for place, each in enumerate(inspect.signature(item).parameters.values()):
            if each.name != "self":
                position = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f"{place}: "
                yield f"{name}({position}{each.replace(annotation=each.empty)})"


def python():
    for module in (propfan, propfan.backend, propfan.provider, propfan.ray):
        for name in module.__all__:
            yield from python_item(f"{module.__name__}.{name}", getattr(module, name))


def command(*words):
    text = subprocess.check_output([BUILD / "bin/propfan", *words, "--help"], text=True)
    name = " ".join(["propfan", *words])
    yield name
    for flags in re.findall(r"^ {2,10}(-\S+(?: +-\S+)*)", text, re.MULTILINE):
        yield from (f"{name} {flag}" for flag in re.findall(r"(?<!\S)-[-\w]+", flags))
    for word in re.findall(r"^  (\w+)", text.partition("SUBCOMMANDS:")[2], re.MULTILINE):
        yield from command(*words, word)


SURFACES = {"cpp": cpp, "python": python, "command": command}


def promised(name):
    return set((FOLDER / f"{name}.txt").read_text().splitlines())


if __name__ == "__main__":
    for name, lines in SURFACES.items():
        (FOLDER / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(promised(name) | set(lines()))))
