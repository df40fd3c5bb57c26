"""The example behind ./dev demo."""

import os
import re
import subprocess
import sys

import pytest

from support import ROOT

pytest.importorskip("huggingface_hub", minversion="2")
pytest.importorskip("tokenizers", minversion="1")


def demo(folder, *arguments, **variables):
    """The demo's output, and its sentences from best to worst."""
    command = [sys.executable, ROOT / "examples/search.py", "--engine", folder / "demo.engine", *arguments]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (folder / "demo.engine").exists()
    return result.stdout, re.findall(r"(?m)^ +-?\d\.\d{3}  (.*)$", result.stdout)


def test_without_the_hub_a_small_model_stands_in(tmp_path):
    sentences = ["Trains leave hourly.", "Bake the bread for an hour.", "?"]
    output, ranking = demo(tmp_path, "baking bread", *sentences, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert "out of reach" in output
    assert ranking[0] == sentences[1]
    assert sorted(ranking) == sorted(sentences)


@pytest.mark.slow
def test_minilm_ranks_by_meaning(tmp_path):
    output, ranking = demo(tmp_path)
    if "out of reach" in output:
        pytest.skip("the Hugging Face hub is out of reach")
    assert [sentence.split()[1] for sentence in ranking[:3]] == ["inference", "precision", "trained"]
