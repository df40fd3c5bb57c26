"""Installs conda-forge packages with py-rattler, on machines that have no conda tool.

Runs as a script, with py-rattler on its module path: rattler_install.py PREFIX PACKAGE...
"""

import asyncio
import os
import sys

import rattler


async def main(prefix: str, packages: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2:]))
    # The library's threads can crash an interpreter that is shutting down, and all work is done by now.
    os._exit(0)
