// The libFuzzer targets, of which $PROPFAN_FUZZ names one. Any input may be refused, but not with an internal error.
#include <propfan/calibration.h>
#include <propfan/propfan.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include "backends/cpu/backend.h"
#include "core/hash.h"
#include "core/types.h"
#include "findings.h"
#include "formats/engine_schema.h"
#include "mutators.h"
#include "onnx/import.h"
#include "onnx/tensor_proto.h"

namespace propfan {

// The CPU back end reads no files, and takes as long to compile as all the rest.
std::unique_ptr<runtime::Backend> cpu::make_backend(const runtime::BackendOptions& /*options*/) { std::abort(); }
DeviceInfo cpu::device_info() { std::abort(); }

namespace fuzz {
namespace {

using Bytes = std::span<const std::byte>;

template <class Work>
void attempt(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::internal) report(error.what());
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): running out of memory is a clean refusal
  }
}

BuildOptions options_for(Device::Kind kind) {
  BuildOptions options;
  options.device = Device{kind};
  options.cache = false;
  return options;
}

/// Runs on small numbers, if the inputs are small tensors.
void run(const Engine& engine) {
  std::map<std::string, Value> inputs;
  for (const Port& port : engine.inputs()) {
    if (port.kind != Value::Kind::tensor || !port.shape) continue;
    Shape shape = *port.shape;
    std::ranges::replace(shape, -1, 2);
    if (element_count(shape) > 4096) return;
    std::vector<std::int64_t> numbers(element_count(shape));
    for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = static_cast<std::int64_t>((i + 1) % 3);
    inputs[port.name] =
        port.type == DataType::string ? Tensor(port.type, shape) : make_integers(port.type, shape, numbers);
  }
  Context context = engine.make_context();
  context.set_timeout(0.2);
  context.run_values(inputs);
}

void built_model(Bytes bytes) {
  BuildOptions options = options_for(Device::Kind::none);
  if (bytes.size() % 2 == 0) options.precision = Precision::fp16;
  const std::vector<std::byte> saved = Engine::build(bytes, options).to_bytes();
  try {
    formats::read_engine_file(saved, "the engine");
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory) report(text("a saved engine does not load: {}", error.what()));
  }
  run(Engine::load(saved, options_for(Device::Kind::reference)));
}

/// What follows the import costs several times as much for each node, so a few large graphs would take all the time.
/// Those go on with a chance that keeps their mean cost to a small one's.
void onnx_model(Bytes bytes) {
  constexpr std::size_t small = 32;
  const std::size_t nodes = onnx::import_model({nullptr, bytes}, "", "the model", {}).graph->nodes().size();
  if (nodes <= small || hash_bytes(bytes) % nodes < small) built_model(bytes);
}

/// A whole file, or else a description, which no checksum then shields from the fuzzer.
void engine_file(Bytes bytes) {
  std::vector<std::byte> file(bytes.begin(), bytes.end());
  if (!formats::is_engine_file(bytes)) {
    attempt([&] { formats::decode_disposable(bytes); });
    const auto weights = std::make_shared<Tensor>(zeros(DataType::uint8, {1 << 14}));
    formats::Durable durable;
    try {
      durable = formats::decode_durable(bytes, {weights, {weights->data<std::byte>(), weights->bytes()}});
    } catch (const Error&) {
      return;  // as `read_engine_file` does, whatever the code
    }
    file.clear();
    formats::write_engine_file({durable}, [&](Bytes part) { file.insert(file.end(), part.begin(), part.end()); });
  }
  const Engine engine = Engine::load(file, options_for(Device::Kind::reference));
  static_cast<void>(engine.layers());
  run(engine);
}

std::string as_file(Bytes bytes) {
  static const std::string path = text("/proc/self/fd/{}", ::memfd_create("input", 0));
  std::ofstream(path, std::ios::binary).write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  return path;
}

void tensor_file(Bytes bytes) {
  const std::string path = as_file(bytes);
  const Port x = {.name = "x", .type = DataType::float32, .shape = Shape{-1, 3}};
  const Port y = {.name = "y", .type = DataType::int4};
  attempt([&] { read_value(path, x); });
  attempt([&] { read_value(path, y); });
  attempt([&] { read_sample(path, {{x}, {y}}); });
  attempt([&] { onnx::parse_value(bytes, Value::Kind::tensor, false); });
  attempt([&] { onnx::parse_value(bytes, Value::Kind::sequence, false); });
  onnx::parse_value(bytes, Value::Kind::tensor, true);
}

void calibration_table(Bytes bytes) { read_calibration(as_file(bytes)); }

/// What is read must be read in the same way once it has been written.
void shape_syntax(Bytes bytes) {
  const std::string_view written(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  const auto round_trip = [&](auto parse) {
    std::string first;
    attempt([&] { first = to_string(parse(written)); });
    if (!first.empty() && to_string(parse(first)) != first) report(text("'{}' changes when it is read again", first));
  };
  round_trip(parse_shape);
  round_trip(IoFormat::parse);
  round_trip(Device::parse);
  static_cast<void>(to_string(Dim::parse(written)));
}

struct Target {
  std::string_view name;
  void (*test)(Bytes);
  std::optional<std::string> (*mutate)(const std::string&, unsigned) = nullptr;
};

constexpr Target targets[] = {{"onnx", onnx_model, mutate_model},          {"build", built_model, mutate_model},
                              {"engine", engine_file, mutate_description}, {"tensor", tensor_file},
                              {"calibration", calibration_table},          {"shape", shape_syntax}};

const Target& target() {
  static const Target* const chosen = std::ranges::find(targets, environment("PROPFAN_FUZZ"), &Target::name);
  if (chosen == std::end(targets)) fail(ErrorCode::invalid_argument, "$PROPFAN_FUZZ names no target");
  return *chosen;
}

}  // namespace

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t capacity);

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t capacity,
                                               unsigned seed) {
  const bool by_fields = target().mutate != nullptr && seed % 8 != 0;
  const auto mutated = by_fields ? target().mutate({data, data + size}, seed) : std::nullopt;
  if (!mutated || mutated->size() > capacity) return LLVMFuzzerMutate(data, size, capacity);
  std::ranges::copy(*mutated, data);
  return mutated->size();
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  set_logger([](Severity, std::string_view) {});
  const auto test = target().test;
  const Bytes input = std::as_bytes(std::span(data, size));
  watch(input, [&] { attempt([&] { test(input); }); });
  return 0;
}

}  // namespace fuzz
}  // namespace propfan
