"""Runs a command so that Ray stays on this machine and leaves no process behind.

With its usage statistics off, Ray still asks cloud metadata services where it runs, and reports that the statistics
are off. The settings here stop both, and the command gets a network that has nothing but loopback.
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
    "RAY_USAGE_STATS_REPORT_URL": "file:nowhere",  # which its HTTP client refuses
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # use loopback, and look for no route to a public address
    "RAY_ADDRESS": "",
}


def sandbox():
    """The start of such a command line."""
    import pytest

    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode != 0:
        pytest.skip("this system does not allow a private network namespace")
    return [*UNSHARE, sys.executable, "-P", __file__]


def main(command):
    socket.sethostname("localhost")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # so it need not ask
        return subprocess.call(command, env=os.environ | VARIABLES | {"HOME": home, "RAY_TMPDIR": home})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
