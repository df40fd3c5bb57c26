"""Installs conda-forge packages with py-rattler, on machines that have no conda tool.

Runs as a script, with py-rattler on its module path: rattler_install.py PREFIX [--no-deps] PACKAGE...
"""

import asyncio
import os
import sys

import rattler


async def main(prefix: str, packages: list[str]) -> None:
    specs = [package for package in packages if package != "--no-deps"]
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    if specs != packages:
        names = {spec.split()[0] for spec in specs}
        records = [record for record in records if record.name.normalized in names]
    await rattler.install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2:]))
    # The library's threads can crash an interpreter that is shutting down, and all work is done by now.
    os._exit(0)
