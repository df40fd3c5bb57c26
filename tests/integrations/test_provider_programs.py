"""Other people's libraries, run unchanged under `python -m propfan.provider`, give ONNX Runtime's results."""

import numpy as np
import pytest

from propfan import provider
from support import BUILD, ROOT, relative_error
from support.packages import python_with, run

PROGRAMS = ["rapidocr", "fastembed", "optimum_encoder", "optimum_t5", "piper", "silero", "magika"]
PROGRAMS += ["kokoro", "steady_kokoro"]


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_the_same_results(name, tmp_path):
    """`-s` shows the times."""
    python, program = python_with("applications"), [ROOT / "tests/packages/programs.py", name, BUILD / "programs"]
    run(python, *program, tmp_path / "theirs.npz")
    run(python, "-m", "propfan.provider", "--device=cpu", *program, tmp_path / "ours.npz")
    theirs, ours = (dict(np.load(tmp_path / f"{side}.npz")) for side in ("theirs", "ours"))
    for key, label in [("first", "the first call"), ("seconds", "a later call")]:
        print(f"\n{name}, {label}: {theirs.pop(key):.4f} s alone, {ours.pop(key):.4f} s with Propfan", end="")

    assert set(theirs.pop("providers")) == {"CPUExecutionProvider"} and set(ours.pop("providers")) == {
        provider.CPU_NAME
    }
    assert ours.pop("nodes_left") == 0 < theirs.pop("nodes_left")
    assert theirs and list(ours) == list(theirs)
    for key, expected in theirs.items():
        assert expected.size > 0 and ours[key].shape == expected.shape
        if name == "kokoro":
            # Its waveform follows rounding noise: ONNX Runtime's own optimisation levels differ by 20 to 70%.
            assert np.isfinite(ours[key]).all()
        elif expected.dtype.kind == "f":
            assert relative_error(ours[key], expected) < 1e-3, key
        else:
            np.testing.assert_array_equal(ours[key], expected, key)
