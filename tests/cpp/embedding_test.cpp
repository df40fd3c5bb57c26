// What a host program can supply or choose: its network, allocator and cache, profiles, and clones.
#include <gmock/gmock.h>

#include "engine_fixture.h"

namespace propfan::testing {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;

class Embedding : public WithMockGpu {
 protected:
  Embedding() {
    static_cast<LoadOptions&>(build) = options;
    build.dims["n"] = {1, 2, 4};
  }

  /// y = the running sum of leaky_relu(x * [1, -1]).
  static std::vector<std::byte> model() {
    Network network;
    const std::string x = network.add_input("x", DataType::float32, {-1, 2}, {"n"});
    network.add_node("Mul", {x, network.add_constant("signs", floats({1, -1}))}, {"signed"});
    network.add_node("LeakyRelu", {"signed"}, {"leaky"}, {{"alpha", 0.5}});
    network.add_node("CumSum", {"leaky", network.add_constant("axis", integer(0))}, {"y"});
    network.mark_output("y");
    return network.to_onnx();
  }

  static Numbers run(const Engine& engine) {
    return numbers(engine.make_context().run({{"x", floats({2, 2}, {1, 2, 3, 4})}}).at("y"));
  }

  const Numbers expected = {1, -1, 4, -3};
  BuildOptions build;
};

TEST_F(Embedding, ANetworkBuildsAndRuns) {
  const Engine engine = Engine::build(model(), build);
  EXPECT_EQ(engine.inputs()[0].range.max, Shape({4, 2}));
  EXPECT_EQ(run(engine), expected);
}

TEST_F(Embedding, ANetworkRefusesMistakesAndStaysUsable) {
  constexpr ErrorCode code = ErrorCode::invalid_argument;
  Network network;
  network.add_input("x", DataType::float32, {1});
  EXPECT_THAT(message_of(code, [&] { network.add_node("Relu", {"z"}, {"y"}); }), HasSubstr("no tensor named 'z'"));
  EXPECT_THAT(message_of(code, [&] { network.add_node("Split", {"x"}, {"y", "x"}); }), HasSubstr("'x' already"));
  EXPECT_THAT(message_of(code, [&] { static_cast<void>(network.to_onnx()); }), HasSubstr("mark_output"));
  network.add_node("my.domain::Unknown", {"x"}, {"y"});
  network.mark_output("y");
  build.dims.clear();
  EXPECT_THAT(message_of(ErrorCode::unsupported, [&] { Engine::build(network.to_onnx(), build); }),
              HasSubstr("Unknown"));
}

TEST_F(Embedding, ATensorOfANetworkTakesARange) {
  Network network;
  network.add_input("x", DataType::float32, {1, 32});
  network.add_node("MatMul", {"x", network.add_constant("w", floats({32, 32}, Numbers(1024, 1)))}, {"y"});
  network.mark_output("y");
  build.dims.clear();
  build.device = Device{Device::Kind::reference};
  build.precision = Precision::int8;
  build.calibration["x"] = {-1, 1};
  const Tensor beyond_the_range = floats({1, 32}, Numbers(32, 5));
  const Engine engine = Engine::build(network.to_onnx(), build);
  EXPECT_NEAR(numbers(engine.make_context().run({{"x", beyond_the_range}}).at("y"))[0], 32, 0.1);
}

TEST_F(Embedding, TheLoggingAllocatorCountsAndReportsLeaks) {
  auto allocator = std::make_shared<LoggingAllocator>();
  build.device = Device::cpu();
  build.allocator = allocator;
  EXPECT_EQ(run(Engine::build(model(), build)), expected);
  EXPECT_GT(allocator->usage().allocations, 0U);
  EXPECT_GT(allocator->usage().peak_bytes, 0U);
  EXPECT_EQ(allocator->usage().bytes, 0U);

  EXPECT_NE(allocator->allocate(Device::cuda(), 100, 256), nullptr);
  EXPECT_GE(gpu.bytes_in_use(), 100U);
  build.allocator.reset();
  allocator.reset();
  ASSERT_EQ(log.size(), 1U);
  EXPECT_THAT(log[0], HasSubstr("of 100 bytes"));
}

TEST_F(Embedding, AMemoryCacheServesLaterBuilds) {
  build.cache = true;
  build.custom_cache = make_memory_cache(1 << 20);
  Engine::build(model(), build);
  EXPECT_GT(gpu.counts.compilations, 0);
  gpu.counts = {};
  EXPECT_EQ(run(Engine::build(model(), build)), expected);
  EXPECT_EQ(gpu.counts.compilations, 0);
}

TEST(MemoryCache, DropsWhatWasUsedLongestAgo) {
  const std::shared_ptr<Cache> cache = make_memory_cache(4);
  cache->put("a", "11");
  cache->put("b", "22");
  EXPECT_EQ(cache->find("a"), "11");
  cache->put("c", "3");
  cache->put("d", "too long");
  EXPECT_FALSE(cache->find("b") || cache->find("d"));
  EXPECT_TRUE(cache->find("a") && cache->find("c"));
}

TEST_F(Embedding, AShapeRunsTheProgramOfTheProfileThatHoldsIt) {
  build.profiles = {{.dims = {{"n", {1, 1, 32}}}}, {.dims = {{"n", {33, 40, 64}}}}};
  const Engine engine = Engine::build(model(), build);
  Context context = engine.make_context();
  const auto tuned_for = [&](std::int64_t rows) {
    context.run({{"x", zeros(DataType::float32, {rows, 2})}});
    return gpu.planned_with_typical;
  };
  EXPECT_EQ(tuned_for(30), 1);
  EXPECT_EQ(tuned_for(33), 40);
  EXPECT_EQ(tuned_for(500), 40);
}

TEST_F(Embedding, ANewShapePlansOnlyTheKernelsThatItChanges) {
  graph->add_output("y", ir::prefix_scan(add_floats(*graph, "x") + 1, 0, "add"));
  graph->add_output("z", add_floats(*graph, "past") * 2);
  Context context = load().make_context();
  context.run({{"x", floats({1, 2})}, {"past", floats({1})}});
  gpu.counts = {};
  const auto outputs = context.run({{"x", floats({3, 4})}, {"past", floats({1, 2, 3})}});
  EXPECT_EQ(gpu.counts.plans, 1);
  EXPECT_EQ(numbers(outputs.at("y")), Numbers({4, 9}));
  EXPECT_EQ(numbers(outputs.at("z")), Numbers({2, 4, 6}));
}

TEST_F(Embedding, AStridedInputStaysOnTheGpu) {
  graph->add_output("y", add_floats(*graph, "x", {-1, -1}) + 1);
  Context context = load().make_context();
  const Tensor memory = on_gpu(floats({0, 1, 2, 3, 4, 5, 6, 7}));
  const Tensor y = on_gpu(floats({0, 0, 0, 0, 0, 0}));
  const TensorView view = {memory.data<float>() + 4, DataType::float32, {3, 2}, {1, -4}, Device::cuda()};
  for (int i = 0; i < 2; ++i) {
    gpu.counts = {};
    context.enqueue({{"x", view}}, {{"y", y}});
  }
  EXPECT_EQ(gpu.counts.synchronisations + gpu.counts.copies + gpu.counts.allocations, 0);
  context.wait();
  EXPECT_EQ(numbers(y), Numbers({5, 1, 6, 2, 7, 3}));
}

TEST_F(Embedding, ClonesTakeTheCarriedValuesToAnyDevice) {
  const ir::Expr sum = add_floats(*graph, "x", {1}) + add_floats(*graph, "total", {1});
  graph->add_output("next", sum);
  graph->add_output("y", sum * 2);
  const Engine engine = load();
  Context context = engine.make_context();
  context.bind("total", floats({10}));
  context.carry("next", "total");
  const Tensor x = floats({1});
  const Tensor y = on_gpu(floats({0}));
  context.enqueue({{"x", x}}, {{"y", y}});

  gpu.counts = {};
  Context same = context.clone();
  EXPECT_EQ(gpu.counts.uploads, 0);
  Context on_cpu = context.clone(Device::cpu());
  Context back = on_cpu.clone(Device::cuda());
  EXPECT_EQ(gpu.counts.compilations, 0);
  for (Context* each : {&context, &same, &on_cpu, &back})
    EXPECT_EQ(numbers(each->run({{"x", x}}).at("y")), Numbers{24});
  EXPECT_THAT(engine.clone(Device::cpu()).info().tuned_for, Contains("Mock GPU"));
}

}  // namespace
}  // namespace propfan::testing
