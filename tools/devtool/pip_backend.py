"""The build back end behind `pip install .`: builds as ./dev does, and hands pip the wheel."""

from __future__ import annotations

from pathlib import Path

from devtool import environment, package


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None) -> str:
    return package.package(environment.ensure(), Path(wheel_directory).resolve(), archive=False)[-1].name
