// What the tests of engines share: the mock GPU, engines from graphs, and short ways to write tensors.
#pragma once

#include <gtest/gtest.h>

#include "core/types.h"
#include "engine/devices.h"
#include "formats/engine_file.h"
#include "ir/build.h"
#include "mock_gpu.h"
#include "propfan/propfan.h"

namespace propfan::testing {

using Numbers = std::vector<double>;

inline Tensor floats(Shape shape, const Numbers& numbers) {
  return make_tensor(DataType::float32, std::move(shape), numbers);
}
inline Tensor floats(const Numbers& numbers) { return floats({std::ssize(numbers)}, numbers); }
inline Tensor integer(std::int64_t number) { return make_integers(DataType::int64, {}, {number}); }
inline Tensor on_gpu(const Tensor& tensor) { return tensor.to(Device::cuda()); }
inline Numbers numbers(const Tensor& tensor) { return to_doubles(tensor.to(Device::cpu())); }

/// A float32 input whose sizes are dynamic where `shape` has -1.
inline ir::Expr add_floats(ir::Graph& graph, const std::string& name, const Shape& shape = {-1}) {
  Dims dims;
  for (const std::int64_t size : shape) dims.push_back(size < 0 ? graph.new_symbol() : size);
  return graph.add_input(name, {DataType::float32, dims});
}

/// The message of the Error that `call` throws, which must have that code.
inline std::string message_of(ErrorCode code, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    EXPECT_STREQ(to_string(error.code()), to_string(code)) << error.what();
    return error.what();
  }
  return "no error";
}

class WithMockGpu : public ::testing::Test {
 protected:
  WithMockGpu() {
    engine::replace_device_module(&gpu);
    set_logger([this](Severity, std::string_view message) { log.emplace_back(message); });
    options.device = Device::cuda();
    options.cache = false;
  }

  ~WithMockGpu() override {
    set_logger({});
    engine::replace_device_module(nullptr);
    EXPECT_EQ(gpu.breaches, std::vector<std::string>());
    EXPECT_EQ(gpu.bytes_in_use(), 0U);
  }

  /// An engine for `graph`, with 2 as the typical value of every dynamic size.
  Engine load() {
    formats::EngineFile file = {{graph}};
    std::vector<ShapeRange>& ranges = file.durable.profiles.emplace_back();
    const std::vector<std::int64_t> symbols(graph->symbol_count(), 2);
    for (const ir::Port& port : graph->inputs()) {
      const Shape shape = evaluate(port.value.shape(), symbols);
      ranges.push_back({shape, shape, shape});
    }
    std::vector<std::byte> bytes;
    formats::write_engine_file(file, [&](auto part) { bytes.insert(bytes.end(), part.begin(), part.end()); });
    return Engine::load(bytes, options);
  }

  /// y = the running sum of (x + 1), doubled: three kernels with two temporaries between them.
  Engine load_chain() {
    graph->add_output("y", ir::prefix_scan(add_floats(*graph, "x") + 1, 0, "add") * 2);
    return load();
  }

  MockGpu gpu;
  ir::GraphPtr graph = std::make_shared<ir::Graph>();
  LoadOptions options;
  std::vector<std::string> log;
};

}  // namespace propfan::testing
