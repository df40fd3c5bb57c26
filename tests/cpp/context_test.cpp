// The caller's side of a run: buffers, streams, allocators, scratch memory, carried state and mistakes.
#include <atomic>
#include <cstdlib>
#include <cstring>

#include "engine_fixture.h"

namespace {
std::atomic<std::size_t> heap_allocations = 0;
}

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++heap_allocations;
  return std::malloc(bytes == 0 ? 1 : bytes);
}
void* operator new(std::size_t bytes) {
  if (void* data = operator new(bytes, std::nothrow)) return data;
  throw std::bad_alloc();
}
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, std::size_t /*bytes*/) noexcept { std::free(data); }

namespace propfan::testing {
namespace {

using ir::Expr;
using Contexts = WithMockGpu;

/// `count` floats of a tensor, from `first` on and `stride` apart.
TensorView part_of(const Tensor& tensor, std::int64_t first, std::int64_t count, std::int64_t stride = 1) {
  return {tensor.data<float>() + first, tensor.type(), {count}, {stride}, tensor.device()};
}

TEST_F(Contexts, ResultsAreWhereTheInputsWere) {
  Context context = load_chain().make_context();
  EXPECT_EQ(context.run({{"x", floats({1})}}).at("y").device(), Device::cpu());
  const Tensor first = context.run({{"x", on_gpu(floats({1}))}}).at("y");
  const Tensor second = context.run({{"x", on_gpu(floats({2}))}}).at("y");
  EXPECT_EQ(first.device(), Device::cuda());
  EXPECT_EQ(numbers(first), Numbers({4}));
  EXPECT_EQ(numbers(second), Numbers({6}));
}

TEST_F(Contexts, ASteadyEnqueueOnlyLaunches) {
  Context context = load_chain().make_context();
  const Tensor x = on_gpu(floats({1, 2}));
  const Tensor y = on_gpu(floats({0, 0}));
  const Bindings inputs = {{"x", x}};
  const Bindings outputs = {{"y", y}};
  context.enqueue(inputs, outputs);
  EXPECT_EQ(numbers(y), Numbers({0, 0}));
  gpu.flush(nullptr);
  EXPECT_EQ(numbers(y), Numbers({4, 10}));

  gpu.discards_work = true;
  gpu.counts = {};
  const std::size_t before = heap_allocations;
  for (int round = 0; round < 10; ++round) context.enqueue(inputs, outputs);
  EXPECT_EQ(heap_allocations - before, 0U);
  EXPECT_EQ(gpu.counts.launches, 30);
  EXPECT_EQ(gpu.counts.copies + gpu.counts.synchronisations + gpu.counts.allocations, 0);
}

TEST_F(Contexts, ASteadyEnqueueOnTheCpuAllocatesNothing) {
  BuildOptions build;
  build.device = Device::cpu();
  build.cache = false;
  build.tuning = Tuning::never;
  for (const std::string name : {"tiny_bert", "tiny_resnet"}) {
    const Engine engine = Engine::build(PROPFAN_TEST_DATA "/" + name + ".dynamo.onnx", build);
    std::vector<Tensor> tensors;
    Bindings inputs;
    for (const Port& port : engine.inputs()) inputs[port.name] = tensors.emplace_back(zeros(port.type, port.range.opt));
    Context context = engine.make_context();
    const Named<Tensor> results = context.run(inputs);
    const Bindings outputs(results.begin(), results.end());
    context.enqueue(inputs, outputs);
    const std::size_t before = heap_allocations;
    context.enqueue(inputs, outputs);
    EXPECT_EQ(heap_allocations - before, 0U) << name;
  }
}

TEST_F(Contexts, StridedAndMisalignedTensorsOnBothSides) {
  const Engine on_mock = load_chain();
  options.device = Device{Device::Kind::reference};
  const Engine on_host = load();
  for (const auto& [engine, device] : {std::pair(on_mock, Device::cuda()), {on_mock, Device::cpu()}, {on_host, {}}}) {
    Context context = engine.make_context();
    const Tensor x = floats({0, 1, 2, 3, 4}).to(device);
    EXPECT_EQ(numbers(context.run({{"x", part_of(x, 1, 2)}}).at("y")), Numbers({4, 10}));
    EXPECT_EQ(numbers(context.run({{"x", part_of(x, 4, 3, -2)}}).at("y")), Numbers({10, 16, 18}));
    EXPECT_EQ(numbers(context.run({{"x", part_of(x, 1, 2, 0)}}).at("y")), Numbers({4, 8}));
    const Tensor y = floats({7, 7, 7, 7}).to(device);
    context.enqueue({{"x", part_of(x, 1, 2)}}, {{"y", part_of(y, 1, 3)}});
    EXPECT_EQ(context.wait().at("y"), Shape{2});
    EXPECT_EQ(numbers(y), Numbers({7, 4, 10, 7}));
  }
}

TEST_F(Contexts, OutputsThatAreInputsConstantsOrEachOther) {
  const Expr x = add_floats(*graph, "x");
  graph->add_output("input", x);
  graph->add_output("constant", ir::constant(*graph, floats({8, 9})));
  graph->add_output("sum", x + 1);
  graph->add_output("again", ir::unsqueeze(x + 1, 0));
  const std::map<std::string, Numbers> expected = {
      {"input", {1, 2}}, {"constant", {8, 9}}, {"sum", {2, 3}}, {"again", {2, 3}}};
  const Device reference = {Device::Kind::reference};
  for (const auto& [runs_on, data_on] :
       {std::pair(Device::cuda(), Device::cuda()), {Device::cuda(), Device::cpu()}, {reference, Device::cpu()}}) {
    options.device = runs_on;
    Context context = load().make_context();
    const Tensor input = floats({1, 2}).to(data_on);
    std::set<void*> addresses = {input.data()};
    const Named<Tensor> first = context.run({{"x", input}});
    const Named<Tensor> results = context.run({{"x", input}});
    for (const auto& item : first) addresses.insert(item.second.data());
    std::map<std::string, Tensor> buffers;
    for (const auto& [name, tensor] : results) {
      EXPECT_EQ(numbers(tensor), expected.at(name)) << name;
      EXPECT_TRUE(addresses.insert(tensor.data()).second) << name;
      buffers[name] = floats({0, 0}).to(data_on);
    }
    context.enqueue({{"x", input}}, {buffers.begin(), buffers.end()});
    EXPECT_EQ(context.wait().at("again"), Shape({1, 2}));
    for (const auto& [name, tensor] : buffers) EXPECT_EQ(numbers(tensor), expected.at(name)) << name;
  }
}

TEST_F(Contexts, OneStreamAfterAnother) {
  Context context = load_chain().make_context();
  int one = 0;
  int other = 0;
  const Tensor x = on_gpu(floats({1, 2}));
  const Tensor y = on_gpu(floats({0, 0}));
  const Tensor z = on_gpu(floats({0, 0}));
  context.enqueue({{"x", x}}, {{"y", y}}, {&one});
  context.enqueue({{"x", y}}, {{"y", z}}, {&other});
  EXPECT_EQ(numbers(context.run({{"x", floats({0})}}).at("y")), Numbers({2}));
  EXPECT_EQ(numbers(z), Numbers({10, 32}));
}

TEST_F(Contexts, AContextWaitsForItsWorkBeforeItGoes) {
  const Tensor y = floats({0});
  load_chain().make_context().enqueue({{"x", floats({1})}}, {{"y", y}});
  EXPECT_EQ(numbers(y), Numbers({4}));
}

TEST_F(Contexts, MistakesAreNamedAndStartNoWork) {
  const Expr x = graph->add_input("x", {DataType::float32, {graph->new_symbol(), 2}}, {"batch", ""});
  graph->add_output("y", x + 1);
  graph->add_output("z", x * 2);
  Context context = load().make_context();
  const Tensor good = floats({1, 2}, {1, 2});
  const Tensor y = floats({0, 0, 0});
  const Tensor z = floats({0, 0});
  const auto refusal = [&](const Bindings& inputs, const Bindings& outputs) {
    return message_of(ErrorCode::invalid_input, [&] { context.enqueue(inputs, outputs); });
  };
  const auto input_refusal = [&](const TensorView& view) { return refusal({{"x", view}}, {{"y", y}, {"z", z}}); };

  EXPECT_EQ(refusal({{"X", good}}, {}), "the model has no input named 'X'; its inputs are: 'x'");
  EXPECT_EQ(refusal({}, {}), "input 'x' is missing; the model's inputs are: 'x'");
  const std::string must = "input 'x' must be float32 of shape [batch, 2], but it is ";
  EXPECT_EQ(input_refusal(good.converted(DataType::int32)), must + "int32 of shape 1x2: convert it to float32");
  EXPECT_EQ(input_refusal(z),
            must + "float32 of shape 2: expected rank 2, got rank 1; the batch axis seems to be missing");
  EXPECT_EQ(input_refusal(good.reshaped({2, 1})), must + "float32 of shape 2x1: expected size 2 on axis 1, got 1");
  EXPECT_EQ(input_refusal({nullptr, good.type(), {1, 2}}), "input 'x' has the shape 1x2 but a null address");
  EXPECT_EQ(input_refusal({good.data(), good.type(), {-1, 2}}), "input 'x' has the impossible shape -1x2");
  EXPECT_EQ(input_refusal({good.data(), good.type(), {1, 2}, {1}}), "input 'x' has the shape 1x2 but 1 strides");
  EXPECT_EQ(input_refusal({good.data(), good.type(), {1, 2}, {}, Device::cuda(1)}),
            "input 'x' is on cuda:1, but the engine runs on cuda:0; move it there or to the host");

  const auto output_refusal = [&](const TensorView& view) { return refusal({{"x", good}}, {{"y", y}, {"z", view}}); };
  EXPECT_EQ(refusal({{"x", good}}, {{"y", y}}), "output 'z' has no buffer; enqueue needs one for every output");
  EXPECT_EQ(refusal({{"x", good}}, {{"y", y}, {"z", z}, {"w", z}}),
            "the model has no output named 'w'; its outputs are: 'y', 'z'");
  EXPECT_EQ(output_refusal(part_of(z, 0, 1)),
            "output 'z' has the shape 1x2, which does not fit in its buffer of shape 1");
  EXPECT_EQ(output_refusal(z.converted(DataType::int32)), "output 'z' is float32, but its buffer is int32");
  EXPECT_EQ(output_refusal(part_of(z, 1, 2, -1)), "the buffer of output 'z' must be dense");
  EXPECT_EQ(output_refusal(good), "the buffer of output 'z' overlaps input 'x'; give it memory of its own");
  EXPECT_EQ(output_refusal(part_of(y, 1, 2)),
            "the buffers of outputs 'y' and 'z' overlap; give each memory of its own");
  EXPECT_EQ(gpu.counts.launches + gpu.counts.copies, 0);
  EXPECT_NE(message_of(ErrorCode::invalid_argument, [&] { context.wait(); }), "no error");

  context.enqueue({{"x", good}}, {{"y", y}, {"z", z}});
  context.wait();
  EXPECT_EQ(numbers(z), Numbers({2, 4}));
}

TEST_F(Contexts, StateIsCarriedWithoutCopies) {
  const Expr history = ir::concat({add_floats(*graph, "past"), add_floats(*graph, "token", {1})}, 0);
  graph->add_output("sum", ir::reduce(history, {0}, "add"));
  graph->add_output("present", history);
  Context context = load().make_context();
  context.carry("present", "past");
  context.bind("past", floats({100}));
  const Tensor token = on_gpu(floats({1}));
  const Tensor sum = on_gpu(floats({0}));
  gpu.counts = {};
  for (int step = 0; step < 50; ++step) context.enqueue({{"token", token}}, {{"sum", sum}});
  EXPECT_EQ(context.wait().at("present"), Shape{51});
  EXPECT_EQ(numbers(sum), Numbers({150}));
  EXPECT_EQ(gpu.counts.copies, 0);

  EXPECT_NE(message_of(ErrorCode::invalid_input, [&] { context.run({{"token", floats({1, 2})}}); }), "no error");
  context.release_memory();
  EXPECT_EQ(numbers(context.run({{"token", floats({2})}}).at("sum")), Numbers({152}));
  context.reset();
  EXPECT_EQ(numbers(context.run({{"token", floats({2})}}).at("sum")), Numbers({102}));
}

TEST_F(Contexts, ScratchMemoryOfTheCaller) {
  const Engine engine = load_chain();
  const auto bytes = static_cast<std::int64_t>(engine.scratch_bytes({{"x", {1000}}}));
  EXPECT_GE(bytes, 8000);
  EXPECT_LE(bytes, 9000);
  Context context = engine.make_context();
  const Tensor x = on_gpu(floats(Numbers(1000, 0)));
  for (int move = 0; move < 2; ++move) {
    const Tensor scratch = on_gpu(zeros(DataType::uint8, {bytes}));
    const Tensor y = on_gpu(floats(Numbers(1000, 0)));
    context.set_scratch(scratch.data(), scratch.bytes());
    gpu.counts = {};
    context.enqueue({{"x", x}}, {{"y", y}});
    context.wait();
    EXPECT_EQ(gpu.counts.allocations, 0);
    EXPECT_EQ(numbers(y).back(), 2000);
    context.set_scratch(scratch.data(), 256);
    EXPECT_EQ(message_of(ErrorCode::invalid_input, [&] { context.run({{"x", x}}); }),
              text("the run needs {} bytes of scratch memory, but the context was given 256 (input shapes: 'x' 1000)",
                   bytes));
  }
  context.set_scratch(nullptr, 0);
  EXPECT_EQ(numbers(context.run({{"x", x}}).at("y")).back(), 2000);
}

TEST_F(Contexts, TheCallersAllocatorServesScratchAndResults) {
  struct Counting final : Allocator {
    void* allocate(Device /*device*/, std::size_t bytes, std::size_t alignment) override {
      if (refuses) return nullptr;
      void* const data = std::aligned_alloc(alignment, (bytes / alignment + 1) * alignment);
      blocks[data] = bytes;
      return data;
    }
    void deallocate(Device /*device*/, void* data, std::size_t bytes) noexcept override {
      EXPECT_EQ(blocks[data], bytes);
      blocks.erase(data);
      std::free(data);
    }
    std::map<void*, std::size_t> blocks;
    bool refuses = false;
  };
  const auto allocator = std::make_shared<Counting>();
  options.allocator = allocator;
  options.device = Device::cpu();
  const Engine on_cpu = load_chain();
  options.device = Device{Device::Kind::reference};
  for (const Engine& engine : {on_cpu, load()}) {
    const std::size_t weights = allocator->blocks.size();
    Tensor y;
    {
      Context context = engine.make_context();
      allocator->refuses = true;
      EXPECT_NE(message_of(ErrorCode::out_of_memory, [&] { context.run({{"x", floats({1, 2})}}); }), "no error");
      allocator->refuses = false;
      y = context.run({{"x", floats({1, 2})}}).at("y");
      EXPECT_GE(allocator->blocks.size(), weights + 2);
    }
    EXPECT_EQ(numbers(y), Numbers({4, 10}));
    EXPECT_TRUE(allocator->blocks.contains(y.data()));
    y = {};
    EXPECT_EQ(allocator->blocks.size(), weights);
  }
}

}  // namespace
}  // namespace propfan::testing
