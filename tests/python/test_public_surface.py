"""What the headers, the module and the command offer stays, and nothing is added to it by accident."""

import pytest

from support.surface import SURFACES, promised


@pytest.mark.parametrize("name", SURFACES)
def test_the_surface_is_the_one_that_is_promised(name):
    offered = set(SURFACES[name]())
    gone, new = sorted(promised(name) - offered), sorted(offered - promised(name))
    assert not gone, "users rely on these; edit tests/data/surface only if their code still works:\n" + "\n".join(gone)
    assert not new, "to promise these, run `../dev exec python -m support.surface` in tests/:\n" + "\n".join(new)
