"""What the headers, the module and the command offer stays, and nothing is added to it by accident."""

import re

import pytest

from support import ROOT
from support.surface import SURFACES, promised


@pytest.mark.parametrize("name", SURFACES)
def test_the_surface_is_the_one_that_is_promised(name):
    offered = set(SURFACES[name]())
    gone, new = sorted(promised(name) - offered), sorted(offered - promised(name))
    assert not gone, "users rely on these; edit tests/data/surface only if their code still works:\n" + "\n".join(gone)
    assert not new, "to promise these, run `../dev exec python -m support.surface` in tests/:\n" + "\n".join(new)


@pytest.mark.parametrize("name", ["python", "command"])
def test_the_manual_shows_every_name_and_flag_that_is_promised(name):
    """The headers are the reference for C++, and a function's parameters are in its docstring."""
    manual = " ".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    shown = {*re.findall(r"\w+", manual), *re.findall(r"-[-\w]+", manual)}
    names = {re.split(r"[. ]", line)[-1] for line in promised(name) if "(" not in line}
    assert sorted(name for name in names - shown if not name.startswith("__")) == []
