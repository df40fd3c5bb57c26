"""Fixtures and options that all tests share."""

import functools
import os
import subprocess

import pytest

from support import BUILD

DEVICES = ("reference", "cpu", "cuda")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that take minutes")
    parser.addoption(
        "--device",
        action="append",
        choices=(*DEVICES, "emulator"),
        help="run on this device only (may be repeated); a GPU that is asked for must be there",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes minutes; runs only with --all")
    config.addinivalue_line("markers", "gpu: needs a usable NVIDIA GPU")


def pytest_generate_tests(metafunc):
    """Runs each test that takes `device` on every device, unless the test has its own list."""
    own = any("device" in marker.args[0] for marker in metafunc.definition.iter_markers("parametrize") if marker.args)
    if "device" in metafunc.fixturenames and not own:
        metafunc.parametrize("device", DEVICES)


def device_of(item):
    if item.get_closest_marker("gpu"):
        return "cuda"
    return item.callspec.params.get("device") if hasattr(item, "callspec") else None


@functools.cache
def gpu_problem():
    """Why the GPU tests cannot run; empty if they can."""
    import propfan

    problems = [info.problem for info in propfan.devices() if info.device.startswith("cuda")]
    return problems[0] if problems else "no GPU"


def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("--device")

    def wanted(item):
        if item.get_closest_marker("slow") and not config.getoption("--all"):
            return False
        return not chosen or device_of(item) not in (*DEVICES, "emulator") or device_of(item) in chosen

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_runtest_setup(item):
    if device_of(item) == "emulator":
        from support import emulator

        if problem := emulator.problem():
            pytest.skip(problem)
    if device_of(item) == "cuda" and gpu_problem():
        if item.config.getoption("--device"):
            pytest.exit(f"--device cuda: {gpu_problem()}", returncode=1)
        pytest.skip(gpu_problem())


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Keeps the user's cache and default device away from the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROPFAN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("PROPFAN_DEVICE", raising=False)
        yield


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache that this test has to itself."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("PROPFAN_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(params=["baseline", "avx2", "avxvnni", "avx512"])
def instruction_set(request, monkeypatch):
    """Limits the CPU's kernels to each in turn."""
    import propfan

    monkeypatch.setenv("PROPFAN_CPU_ISA", request.param)
    if request.param not in propfan.devices()[0].details:
        pytest.skip(f"this processor has no {request.param}")


@pytest.fixture
def cli(tmp_path):
    """Runs `propfan` in the test's folder and checks its exit status; None accepts any but death by a signal."""

    def run(*arguments, status=0, env=None):
        command = [BUILD / "bin/propfan", *map(str, arguments)]
        variables = os.environ | (env or {})
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=600)
        as_expected = result.returncode >= 0 if status is None else result.returncode == status
        assert as_expected, f"exit status {result.returncode}\n{result.stdout}{result.stderr}"
        return result

    return run


@pytest.fixture
def messages():
    """What the library logs in this process, from `info` up."""
    import propfan

    logged = []
    propfan.set_logger(lambda _, message: logged.append(message), "info")
    yield logged
    propfan.set_logger(None)
