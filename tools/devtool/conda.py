"""Makes a folder of conda-forge packages with whatever the machine has, which may be Python alone."""

from __future__ import annotations

import hashlib
import importlib.util
import io
import os
import re
import shutil
import sys
import tempfile
import urllib.parse
import urllib.request
import zipfile
from pathlib import Path

from devtool.common import DevError, run

RATTLER_VERSION = "0.26"


def fetch(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=120) as response:
            return bytes(response.read())
    except OSError as error:
        raise DevError(f"cannot download {url}: {error}") from error


def unpack_rattler_wheel(folder: str) -> None:
    """Does pip's job for one wheel, since a bare Debian has neither pip nor venv."""
    page = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/") + "/py-rattler/"
    wheel = rf"py_rattler-{re.escape(RATTLER_VERSION)}\.\d+-cp3\d+-abi3-manylinux[\w.]*x86_64\.whl"
    links = re.findall(rf'href="([^"#]*{wheel})#sha256=(\w+)"', fetch(page).decode())
    if not links:
        raise DevError(f"found no py-rattler {RATTLER_VERSION} at {page}; install micromamba and try again")
    link, checksum = links[-1]
    content = fetch(urllib.parse.urljoin(page, link))
    if hashlib.sha256(content).hexdigest() != checksum:
        raise DevError("the download of py-rattler is damaged; try again")
    zipfile.ZipFile(io.BytesIO(content)).extractall(folder)


def create_with_rattler(prefix: Path, packages: list[str]) -> None:
    if sys.version_info[:2] < (3, 10):
        raise DevError("installing the environment needs Python 3.10 or later, or micromamba, mamba or conda")
    with tempfile.TemporaryDirectory() as folder:
        if importlib.util.find_spec("pip"):
            requirement = f"py-rattler=={RATTLER_VERSION}.*"
            run([sys.executable, "-m", "pip", "install", "--target", folder, requirement], quiet=True)
        else:
            unpack_rattler_wheel(folder)
        script = Path(__file__).with_name("rattler_install.py")
        run([sys.executable, script, prefix, *packages], {**os.environ, "PYTHONPATH": folder}, quiet=True)


def create(prefix: Path, packages: list[str]) -> None:
    tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if tool is None:
        create_with_rattler(prefix, packages)
    else:
        run([tool, "create", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge", *packages], quiet=True)
