"""Takes models through the whole CUDA compile path with no GPU, for each generation, and checks what fused."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import propfan
from support import BUILD, ROOT, parse_model, random_array
from support.generations import dry_run_for
from support.quantised import dynamic_projections
from support.recurrent import recurrent_layer

ARCHITECTURES = ["sm_80", "sm_90", "sm_120"]


@pytest.fixture
def compile_for(monkeypatch):
    """Gives the layers of a model, with each layer's first tactic compiled."""

    def build(architecture, model, **options):
        dry_run_for(architecture, monkeypatch)
        return propfan.build(model, device="cuda", tuning="never", **options)

    return build


def families(engine, kind):
    return {layer.tactic.split()[0] for layer in engine.layers if layer.kind == kind}


def test_tiles_of_one_size_that_hold_their_weights_have_different_names(compile_for, monkeypatch):
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", "hopper 128x128 blocks=1 holding lean")
    graph = "g (float[12288, 256] x) => (float[12288, 512] y) { y = MatMul(x, w) }"
    engine = compile_for("sm_90", parse_model(graph, {"w": random_array(256, 512)}), precision="fp16")
    assert [layer.tactic for layer in engine.layers if layer.kind == "MatMul"] == [
        "hopper 128x128 blocks=1 holding lean"
    ]


@pytest.mark.parametrize("by_column", [False, True])
def test_dynamic_quantisation_is_a_range_codes_and_one_product_on_tensor_cores(compile_for, by_column):
    extremes, codes, product, *copies = compile_for("sm_90", dynamic_projections(by_column)).layers
    assert "Reduce" in extremes.detail and "round" in codes.detail
    assert product.tactic.startswith("hopper") and "[64, 144]" in product.detail
    assert not any("mul" in layer.detail for layer in copies)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("exporter", "precision"), [("dynamo", "fp16"), ("torchscript", "fp32")])
def test_a_bert_layer_is_few_kernels(compile_for, architecture, exporter, precision):
    engine = compile_for(architecture, ROOT / f"tests/data/tiny_bert.{exporter}.onnx", precision=precision)
    kinds = [layer.kind for layer in engine.layers]
    inner_norm = [] if precision == "fp16" else ["Fused"]
    assert kinds[4:] == ["Attention", "MatMul", *inner_norm, "MatMul", "MatMul", "Fused"]
    # Embeddings with their norm, the mask, its spans, and Q, K and V.
    assert sorted(kinds[:4]) == ["Fused"] * 3 + ["MatMul"]
    on_hopper = architecture == "sm_90" and precision == "fp16"
    assert families(engine, "MatMul") == {"hopper" if on_hopper else "mma" if precision == "fp16" else "cublaslt"}
    assert families(engine, "Attention") == {"hopper" if on_hopper else "flash" if precision == "fp16" else "exact"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_resnet_is_its_convolutions(compile_for, architecture):
    model = ROOT / "tests/data/tiny_resnet.dynamo.onnx"
    engine = compile_for(architecture, model, precision="fp16", shapes={"image": (2, 3, 32, 32)})
    assert families(engine, "Conv") == {"hopper" if architecture == "sm_90" else "mma"}
    # Only the input's layout, the pooling and the output's type are not part of a product.
    assert [layer.kind for layer in engine.layers].count("Fused") <= 4


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_other_kernel_compiles_and_stays_on_the_gpu(compile_for, architecture):
    model = parse_model(
        """g (float[n, 8, h, w] x, int64[n, 8, h, 2] at)
           => (float[n, 8, h, w] y, int64[n, 8, h, 1] most, float[n, 8, a, b] mean) {
          filtered = Conv<group = 8, pads = [1, 1, 1, 1]>(x, weights)
          top, places = TopK(filtered, two)
          sums = CumSum(x, three)
          y = ScatterElements<axis = 3, reduction = "add">(sums, at, top)
          most = ArgMax<axis = 3>(y)
          pooled = AveragePool<kernel_shape = [2, 2]>(y)
          mean = GlobalAveragePool(pooled)
        }""",
        {"weights": random_array(8, 1, 3, 3), "two": np.array([2]), "three": np.int64(3)},
    )
    layers = compile_for(architecture, model).layers
    assert {"Conv", "Sort", "PrefixScan", "Scatter", "ArgReduce", "Fused"} == {layer.kind for layer in layers}
    assert not any(layer.on_host for layer in layers)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("op_type", "hidden", "precision"), [("LSTM", 20, "fp32"), ("GRU", 260, "fp16")])
def test_a_recurrent_layer_is_one_kernel(compile_for, architecture, op_type, hidden, precision):
    model, _ = recurrent_layer(op_type, hidden, direction="bidirectional")
    layers = compile_for(architecture, model, precision=precision).layers
    team = "block" if hidden == 20 else "grid" if architecture == "sm_80" else "cluster"
    assert [layer.tactic.split()[1] for layer in layers if layer.kind == "Recurrence"] == [team]
    assert not any(layer.on_host for layer in layers)


@pytest.mark.parametrize(
    ("architecture", "precision", "is_8_bit"),
    [("sm_75", "int8", True), ("sm_86", "fp8", False), ("sm_89", "fp8", True)],
)
def test_a_quantised_model_runs_in_8_bits_where_the_tensor_cores_do(compile_for, architecture, precision, is_8_bit):
    code = {"int8": "int8", "fp8": "float8e4m3fn"}[precision]
    body = f"""zero = Constant<value = {code} {{0}}>()
        q = QuantizeLinear(x, scale, zero)  a = DequantizeLinear(q, scale, zero)
        r = QuantizeLinear(w, scale, zero)  b = DequantizeLinear(r, scale, zero)  y = MatMul(a, b)"""
    constants = {"w": random_array(64, 48), "scale": np.float32(0.03)}
    engine = compile_for(architecture, parse_model(f"g (float[n, 64] x) => (float[n, 48] y) {{ {body} }}", constants))
    assert (families(engine, "MatMul") == {"mma"}) == is_8_bit


@pytest.mark.parametrize(("architecture", "family"), [("sm_90", "hopper"), ("sm_86", "mma")])
def test_a_conv_whose_channels_are_a_formula_has_our_kernel(compile_for, architecture, family):
    graph = """g (float[n, c, h, w] a, float[n, d, h, w] b) => (float[n, 64, i, j] y) {
      x = Concat<axis = 1>(a, b)  y = Conv(x, k)
    }"""
    model = parse_model(graph, {"k": random_array(64, 32, 3, 3)})
    engine = compile_for(architecture, model, precision="fp16", shapes={"a": (2, 8, 40, 40), "b": (2, 24, 40, 40)})
    assert families(engine, "Conv") == {family}


def test_large_weights_that_are_mostly_padding_are_packed_too(compile_for):
    graph = "g (float[n, 1, 40, 40] x) => (float[n, 4104, 39, 32] y) { y = Conv(x, w) }"
    engine = compile_for("sm_90", parse_model(graph, {"w": random_array(4104, 1, 2, 9)}), precision="fp16")
    assert families(engine, "Conv") == {"hopper"}


def test_attention_that_does_not_fit_in_shared_memory_is_decomposed(compile_for):
    model = parse_model("g (float[1, 2, s, 128] x) => (float[1, 2, s, 128] y) { y = Attention(x, x, x) }", opset=23)
    assert families(compile_for("sm_86", model), "Attention") == {"exact"}
    assert not families(compile_for("sm_75", model), "Attention")


def test_weights_beyond_the_registers_go_step_by_step(compile_for):
    layers = compile_for("sm_90", recurrent_layer("LSTM", 1500)[0]).layers
    assert [layer.tactic for layer in layers if layer.kind == "Recurrence"] == ["recurrence stepwise"]


def test_a_dry_run_cannot_run(compile_for):
    engine = compile_for("sm_90", parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }"))
    with pytest.raises(propfan.Error, match="dry run"):
        engine.run({"x": random_array(2)})


def test_a_gpu_that_is_too_old_is_named(compile_for):
    model = parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    compile_for("sm_75", model)
    with pytest.raises(propfan.Error, match=r"compute capability 7\.0, but Propfan needs 7\.5"):
        compile_for("sm_70", model)


@pytest.mark.parametrize(("generation", "target"), [("sm_86", b"sm_86"), ("sm_120", b"sm_90\n")])
def test_a_stand_in_gets_ptx_and_shares_nothing_with_the_card(compile_for, monkeypatch, generation, target):
    model = parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    own, other = {}, {}
    compile_for("sm_90", model, cache=own)
    monkeypatch.setenv("PROPFAN_CUDA_AS", generation)
    compile_for("sm_90", model, cache=other)
    assert propfan.devices()[1].name.endswith(f" as {generation}")
    kernels = {key for key, value in other.items() if b".entry" in value}
    assert kernels and kernels.isdisjoint(own) and all(b".target " + target in other[key] for key in kernels)


@pytest.mark.parametrize(("generation", "message"), [("sm_89", "cannot stand in"), ("ampere", "such as sm_86")])
def test_a_stand_in_that_cannot_be_is_refused(compile_for, monkeypatch, generation, message):
    model = parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    compile_for("sm_86", model)
    monkeypatch.setenv("PROPFAN_CUDA_AS", generation)
    with pytest.raises(propfan.Error, match=message):
        compile_for("sm_86", model)


def test_a_gpu_that_nvrtc_does_not_know_gets_ptx(compile_for):
    cache = {}
    engine = compile_for("sm_139", ROOT / "tests/data/tiny_bert.dynamo.onnx", precision="fp16", cache=cache)
    assert engine.device == "cuda:0"
    assert any(b".entry rows" in value for value in cache.values())
    assert not any(b"\x7fELF" in value for value in cache.values())


def test_nvrtc_finds_its_builtins_in_its_own_folder(compile_for, tmp_path):
    """As in NVIDIA's wheel, where the loader does not look."""
    compile_for("sm_90", parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }"), cache=False)
    loaded = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines() if "libnvrtc" in line}
    builtins = next(path for path in loaded if "builtins" in path.name)
    (tmp_path / "libnvrtc.so.13").symlink_to(next(path for path in loaded if "builtins" not in path.name))
    shutil.copy(builtins, tmp_path / ".".join(builtins.name.split(".")[:4]))
    script = f"""import ctypes, propfan
ctypes.CDLL("{tmp_path}/libnvrtc.so.13")
propfan.build("{ROOT}/tests/data/tiny_bert.dynamo.onnx", device="cuda", tuning="never", cache=False)
print(*(line for line in open("/proc/self/maps") if "builtins" in line))"""
    maps = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert str(tmp_path) in maps and str(builtins) not in maps


@pytest.mark.parametrize(("rows", "warns"), [(8, False), (1024, True)])
def test_plain_loops_on_a_large_product_are_announced(compile_for, messages, rows, warns):
    graph = f"g (int32[{rows}, 512] x, int32[512, 512] w) => (int32[{rows}, 512] y) {{ y = MatMul(x, w) }}"
    compile_for("sm_90", parse_model(graph))
    assert any("MatMul" in message and "plain loops" in message for message in messages) == warns


def test_the_program_that_lists_gpus_answers_for_the_library(compile_for):
    compile_for("sm_90", parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }"))
    gpu = propfan.devices()[1]
    listing = subprocess.check_output([BUILD / "lib/propfan-list-gpus"], text=True)
    assert listing.split("\0") == [gpu.name, gpu.details.partition(", NVRTC")[0], str(gpu.memory_bytes), "", "\n"]


@pytest.mark.parametrize("is_constant", [True, False])
def test_only_a_constant_bias_may_be_read_before_the_wait(compile_for, cli, tmp_path, is_constant):
    compile_for("sm_90", parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }"))
    ports = "float16[64, 64] x" + ("" if is_constant else ", float16[64] b")
    constants = {"w": random_array(64, 64, dtype=np.float16)}
    constants |= {"b": random_array(64, dtype=np.float16)} if is_constant else {}
    model = parse_model(f"g ({ports}) => (float16[64, 64] y) {{ p = MatMul(x, w)  y = Add(p, b) }}", constants)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    cli("build", "model.onnx", "-o", "engine", "--device", "cuda", env={"PROPFAN_DUMP": str(tmp_path / "dump")})
    sources = [path.read_text() for path in (tmp_path / "dump").glob("*product.cu")]
    computed_inputs = 0b001 if is_constant else 0b101
    assert sources and all(f"InputOf<({computed_inputs} >> Number & 1) == 0, T>" in source for source in sources)
