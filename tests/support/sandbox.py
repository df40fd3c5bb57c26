"""Runs a command so that its servers and browsers stay on this machine and leave no process behind.

The variables here and ray_site/sitecustomize.py switch off Ray's statistics, its dashboard and its probes for clouds
and accelerators. The command gets a network with nothing but loopback, and fails if it tried to reach anything else.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

UNSHARE = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1

VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # use loopback, and look for no route to a public address
    "RAY_ADDRESS": "",
    "AWS_EC2_METADATA_DISABLED": "true",  # for Arrow
}


def sandbox():
    """The start of such a command line."""
    import pytest

    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode != 0:
        pytest.skip("this system does not allow a private network namespace")
    return [*UNSHARE, sys.executable, "-P", __file__]


def attempts_to_leave():
    """How often this network was asked for an address to which it has no route."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    counters = dict(zip(names, values, strict=True))
    if (version_6 := Path("/proc/net/snmp6")).exists():
        counters |= dict(map(str.split, version_6.read_text().splitlines()))
    return int(counters["OutNoRoutes"]) + int(counters.get("Ip6OutNoRoutes", 0))


def main(command):
    socket.sethostname("localhost")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    modules = os.pathsep.join(filter(None, [str(Path(__file__).with_name("ray_site")), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        variables = os.environ | VARIABLES | {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": modules}
        status = subprocess.call(command, env=variables)
    attempts = attempts_to_leave()
    return f"the command tried {attempts} times to reach another machine" if attempts else status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
