"""Where the repository and the build under test are."""

import importlib.util
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_module = importlib.util.find_spec("propfan")
BUILD = Path(_module.origin).parents[2] if _module and _module.origin else ROOT / "build"
"""The folder whose python/ is on the module path."""
