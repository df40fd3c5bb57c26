"""Propfan outside its environment: moved elsewhere, beside other libraries, and installed from its packages."""

import itertools
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from devtool import build, environment, package
from support import BUILD, ROOT
from support.packages import python_with, run

MODEL = ROOT / "tests/data/tiny_resnet.dynamo.onnx"
BARE = {"PATH": "/usr/bin:/bin", "ORT_DISABLE_TELEMETRY": "1"}

RUN_MODEL = f"""
import numpy, propfan
data = "{ROOT}/tests/data/tiny_resnet.3"
outputs = propfan.build("{MODEL}", device="cpu", cache=False).run(numpy.load(data + ".inputs.npz"))
assert numpy.allclose(outputs["logits"], numpy.load(data + ".outputs.npz")["logits"], rtol=1e-3, atol=1e-4)
"""

# Each uses its own protobuf, ONNX schemas or streams, which are what two copies of a library would get wrong.
NEIGHBOURS = {
    "propfan": RUN_MODEL,
    "onnx": f"import onnx; onnx.checker.check_model('{MODEL}', full_check=True)",
    "onnxruntime": f"import onnxruntime; onnxruntime.InferenceSession('{MODEL}', providers=['CPUExecutionProvider'])",
    "torch": "import torch; assert torch.nn.Conv2d(8, 8, 3)(torch.ones(2, 8, 32, 32)).isfinite().all()",
}


def system_tool(name):
    return shutil.which(name, path=BARE["PATH"]) or pytest.skip(f"the system has no {name}")


def test_the_build_folder_runs_from_anywhere(tmp_path):
    for folder in ("bin", "lib", "python"):
        shutil.copytree(BUILD / folder, tmp_path / folder)
    run(tmp_path / "bin/propfan", "build", MODEL, "-o", tmp_path / "engine", "--device", "cpu", "--no-cache", env=BARE)
    run(sys.executable, "-c", RUN_MODEL, env=BARE | {"PYTHONPATH": str(tmp_path / "python")})

    for binary in (tmp_path / "bin/propfan", *tmp_path.glob("lib/*.so"), *tmp_path.glob("python/propfan/*.so")):
        libraries = [line.split()[2] for line in run(system_tool("ldd"), binary, env=BARE).splitlines() if "=>" in line]
        assert libraries
        assert [path for path in libraries if not path.startswith((str(tmp_path), "/lib", "/usr/lib"))] == []


def test_the_library_exports_its_own_namespace_alone():
    symbols = run(system_tool("nm"), "--dynamic", "--defined-only", BUILD / "lib/libpropfan.so").splitlines()
    assert symbols
    assert [symbol for symbol in symbols if "7propfan" not in symbol] == []


@pytest.mark.parametrize("order", list(itertools.permutations(["propfan", "onnx", "onnxruntime"])), ids=" ".join)
def test_any_import_order(order):
    run(sys.executable, "-c", "\n".join(NEIGHBOURS[name] for name in order * 2))


@pytest.mark.parametrize("order", [("propfan", "torch", "onnx"), ("torch", "onnxruntime", "propfan")], ids=" ".join)
def test_beside_torch(order):
    pytest.importorskip("torch")
    run(sys.executable, "-c", "\n".join(NEIGHBOURS[name] for name in order * 2))


def compile_example(name, folder, *more):
    program, library = folder / name, BUILD / "lib"
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include", f"-L{library}", f"-Wl,-rpath,{library}"]
    run(system_tool("g++"), ROOT / f"examples/cpp/{name}.cpp", *flags, *more, "-lpropfan", "-o", program, env=BARE)
    return program


def check_host(output, device):
    assert f"on {device}" in output and "0.119 0.881 0.5 0.5" in output and " 0 not released" in output


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_host_with_its_own_memory_and_stream(tmp_path, device):
    flags = []
    if device == "cuda":
        headers = sorted(Path("/usr/local").glob("cuda*/include/cuda_runtime_api.h"))
        if not headers:
            pytest.skip("needs a CUDA toolkit in /usr/local")
        toolkit = headers[0].parents[1]
        flags = ["-DWITH_CUDA", "-isystem", toolkit / "include", "-lcudart"]
        flags += [flag for folder in toolkit.glob("lib*") for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")]
    check_host(run(compile_example("host", tmp_path, *flags)), device)


def test_a_program_built_by_the_systems_compiler(tmp_path):
    program = compile_example("classify", tmp_path)
    assert run(program, MODEL, env=BARE).count("class") == 2

    refused = subprocess.run([program, "missing.onnx"], capture_output=True, text=True, env=BARE)
    assert refused.returncode == 2
    assert "missing.onnx" in refused.stderr


def check_onnxruntime_host(library, folder):
    """The example runs on the Python package's ONNX Runtime."""
    headers = environment.conda_folder(*build.ONNXRUNTIME_PACKAGES) / "include/onnxruntime/core/session"
    (runtime,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (folder / "libonnxruntime.so.1").symlink_to(runtime)
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Werror", "-isystem", headers, runtime, f"-Wl,-rpath,{folder}"]
    run(system_tool("g++"), ROOT / "examples/cpp/onnxruntime_host.cpp", *flags, "-o", folder / "host", env=BARE)
    (scores,) = onnxruntime.InferenceSession(MODEL).run(None, {"image": np.full((1, 3, 32, 32), 0.5, np.float32)})
    output = run(folder / "host", library, MODEL, env=BARE | {"PROPFAN_DUMP": str(folder / "dump")})
    assert re.fullmatch(rf"Propfan on \S+\nclass {scores.argmax()}\n", output)
    assert list((folder / "dump").iterdir())


def test_a_program_of_onnxruntimes_registers_the_provider(tmp_path):
    check_onnxruntime_host(BUILD / "lib/libpropfan_provider.so", tmp_path)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(ROOT / "dev", "package", folder)
    return folder


def install(python, folder, *requirements, **variables):
    """Into a new virtual environment, in which the module and the command must then work outside the checkout."""
    run(python, "-m", "venv", folder, env=BARE)
    run(folder / "bin/pip", "install", "--no-compile", *requirements, env=os.environ | {"PYTHONPATH": ""} | variables)
    run(folder / "bin/python", "-c", RUN_MODEL, env=BARE, cwd=folder)
    data = [ROOT / f"tests/data/tiny_resnet.3.{side}.npz" for side in ("inputs", "outputs")]
    np.savez(folder / "case.npz", **np.load(data[0]), **np.load(data[1]))
    run(folder / "bin/propfan", "verify", MODEL, "case.npz", "--device", "cpu", "--no-cache", env=BARE, cwd=folder)
    return folder / "bin/python"


TYPED_PROGRAM = """
import propfan, propfan.ray
engine = propfan.build("model.onnx", dims={"batch": (1, 8, 64)})
names: list[str] = [port.name for port in propfan.ray.Predictor(engine).engine.inputs]
engine.save(3)
"""


@pytest.mark.slow
def test_the_wheel(packages, tmp_path):
    python = install(sys.executable, tmp_path, *packages.glob("*.whl"))
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "-c", TYPED_PROGRAM]
    report = subprocess.run(mypy, capture_output=True, text=True, env=BARE, cwd=tmp_path).stdout
    assert re.findall(r":(\d+): error", report) == ["5"], report
    for module, extra in [("provider", "onnxruntime"), ("pytorch", "torch")]:
        result = subprocess.run([python, "-c", f"import propfan.{module}"], capture_output=True, text=True, env=BARE)
        assert f"pip install 'propfan[{extra}]'" in result.stderr


BOTH_LINES = f"""
import torch, onnxruntime, warnings
warnings.filterwarnings("error", "Propfan")
assert torch.compile(lambda x: x.relu() + 1, backend="propfan")(torch.tensor([-1.0, 2.0])).tolist() == [1, 3]
import propfan
propfan.provider.enable("cpu")
assert onnxruntime.InferenceSession("{MODEL}").get_providers()[0] == propfan.provider.CPU_NAME
print(propfan.provider.library_path())
"""


@pytest.mark.slow
def test_the_wheel_beside_onnxruntime_and_torch(packages, tmp_path):
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        tmp_path,
        *packages.glob("*.whl"),
        env=variables,
    )
    assert run(python_with("torch"), "-c", BOTH_LINES, env=variables).startswith(str(tmp_path / "propfan/lib"))


@pytest.mark.slow
def test_the_wheel_on_python_3_11(packages, tmp_path):
    """It has a native module of its own, so it gets the module's tests."""
    root = environment.conda_folder(*build.PYTHON311_PACKAGES)
    python = install(root / "bin/python", tmp_path, *packages.glob("*.whl"), "pytest", "onnx", "onnxruntime")
    tests = [f"tests/python/test_python_{name}.py" for name in ("engine", "session", "tensors")]
    tests += ["-k", "not (wherever_it_comes_from and (npz or pb))"]  # these run the build folder's command
    run(python, "-m", "pytest", "-p", "no:cacheprovider", "--device", "cpu", *tests, env=BARE, cwd=ROOT)


COMPILE_FOR_A_GPU = f"""
import propfan
propfan.build("{MODEL}", device="cuda", tuning="never", cache=False)
print(open("/proc/self/maps").read())
"""


@pytest.mark.slow
def test_the_cuda_extra_needs_no_library_path(packages, tmp_path):
    (wheel,) = packages.glob("*.whl")
    python = install(sys.executable, tmp_path, f"{wheel}[cuda]")
    (nvidia,) = tmp_path.glob("lib/*/site-packages/nvidia")
    memory = run(python, "-c", COMPILE_FOR_A_GPU, env=BARE | {"PROPFAN_CUDA_DRY_RUN": "sm_80"})
    assert {Path(path).parent for path in re.findall(r"/\S*libnvrtc\S*", memory)} == {nvidia / "cu13/lib"}

    # Only a GPU makes the module open the others, so ask the loader where it would find them for it.
    module = nvidia.with_name("propfan") / "lib/libpropfan_cuda.so"
    opened = set(re.findall(r"lib(?:cublas|cudnn)\w*\.so\.\d+", module.read_text("latin-1")))
    assert len(opened) == 2
    for name in opened:
        run(shutil.which("patchelf"), "--add-needed", name, module)
        found = re.findall(rf"{name} => (\S+)", run(system_tool("ldd"), module, env=BARE))
        assert Path(*found).resolve().is_relative_to(nvidia)
    shutil.rmtree(nvidia)  # over a gigabyte, which pytest would keep


@pytest.mark.slow
def test_pip_installs_from_git(packages, tmp_path):
    """pip builds in a clone of its own, with the objects that making `packages` left in the compiler's cache."""
    log = tmp_path / "ccache.log"
    install(sys.executable, tmp_path, f"git+{ROOT.as_uri()}", CCACHE_STATSLOG=str(log))
    results = log.read_text().split()
    assert results.count("direct_cache_hit") > results.count("cache_miss")


@pytest.mark.parametrize("extra", ["paddle", "paddle-int8"])
def test_the_extras_are_the_packages_that_are_tested(extra):
    assert package.EXTRAS[extra] == environment.read_packages(f"tests/packages/{extra.replace('-', '_')}.txt")


@pytest.mark.slow
def test_cmake_finds_the_archive(packages, tmp_path):
    with tarfile.open(*packages.glob("*.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    (root,) = tmp_path.iterdir()
    cmake, folder = shutil.which("cmake"), tmp_path / "build"
    run(cmake, "-S", ROOT / "examples/cpp", "-B", folder, f"-DCMAKE_PREFIX_PATH={root}", env=BARE)
    run(cmake, "--build", folder, env=BARE)
    assert run(folder / "classify", MODEL, env=BARE).count("class") == 2
    check_host(run(folder / "host", env=BARE), "")
    assert "cpu" in run(root / "bin/propfan", "devices", env=BARE)
    check_onnxruntime_host(root / "lib/libpropfan_provider.so", tmp_path)
