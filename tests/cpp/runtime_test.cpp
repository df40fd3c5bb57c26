// Programs on a device whose memory the host cannot touch: segments, control flow, plans and memory.
#include <random>
#include <thread>

#include "engine_fixture.h"
#include "runtime/memory_planner.h"

namespace propfan::testing {
namespace {

using ir::Expr;
using ir::Op;
using Runtime = WithMockGpu;

/// A graph of one float vector.
ir::GraphPtr branch(const std::function<Expr(Expr)>& compute) {
  const auto graph = std::make_shared<ir::Graph>();
  graph->add_output("y", compute(add_floats(*graph, "x")));
  return graph;
}

/// The positions of the positive elements, built as the importer builds NonZero.
Expr positive_positions(Expr x) {
  ir::Graph& graph = x.graph();
  const Expr flags = ir::cast(x > 0, DataType::int64);
  const Dim count = ir::read_dims(ir::reduce(flags, {0}, "add"), false).at(0);
  const Expr rows = ir::select(x > 0, ir::prefix_scan(flags, 0, "add") - 1, ir::dim_scalar(graph, count));
  const Expr empty = ir::broadcast_to(ir::scalar(graph, DataType::int64, 0), {count + 1, 1});
  const Expr placed = ir::scatter(empty, rows, ir::unsqueeze(ir::iota(graph, x.dim(0)), 1));
  return ir::reshape(ir::slice_axis(placed, 0, 0, count), {count});
}

TEST(MemoryPlanner, BuffersThatLiveTogetherDoNotOverlap) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  for (int round = 0; round < 50; ++round) {
    std::vector<runtime::Lifetime> buffers(40);
    for (runtime::Lifetime& buffer : buffers) {
      buffer = {.bytes = random() % 5000, .first = random() % 30};
      buffer.last = buffer.first + random() % 6;
    }
    const std::size_t total = runtime::place_in_arena(buffers);
    for (const runtime::Lifetime& a : buffers) {
      ASSERT_EQ(a.offset % runtime::memory_alignment, 0U);
      ASSERT_LE(a.offset + a.bytes, total);
      for (const runtime::Lifetime& b : buffers) {
        const bool together = &a != &b && a.first <= b.last && b.first <= a.last && a.bytes != 0 && b.bytes != 0;
        ASSERT_FALSE(together && a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes);
      }
    }
  }
}

TEST(MemoryPlanner, AChainNeedsTwoBuffers) {
  std::vector<runtime::Lifetime> buffers;
  for (std::size_t step = 0; step < 20; ++step) buffers.push_back({1024, step, step + 1});
  EXPECT_EQ(runtime::place_in_arena(buffers), 2048U);
}

TEST(Precedence, KeepsOnlyTheDirectSteps) {
  using Steps = std::vector<std::size_t>;
  runtime::Precedence order;
  order.add({});
  for (std::size_t step = 1; step < 100; ++step) EXPECT_EQ(order.add({0, step - 1, 0}), Steps{step - 1});
  EXPECT_EQ(order.add({70}), Steps{70});
  EXPECT_EQ(order.add({3, 99, 100}), Steps({100, 99}));
  EXPECT_TRUE(order.precedes(65, 100));
  EXPECT_FALSE(order.precedes(71, 100));
  EXPECT_EQ(order.longest_chain(), 101U);
}

TEST(MemoryPlanner, StepsThatShareMemoryNeverRunSideBySide) {
  constexpr std::size_t count = 80;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  for (int round = 0; round < 40; ++round) {
    std::vector<std::vector<std::size_t>> earlier(count);
    std::vector<std::vector<std::size_t>> readers(count);
    runtime::Precedence flow;
    for (std::size_t step = 0; step < count; ++step) {
      for (auto left = random() % 3; left > 0 && step > 0; --left) {
        earlier[step].push_back(step - 1 - (random() % std::min<std::size_t>(step, 6)));
        readers[earlier[step].back()].push_back(step);
      }
      flow.add(earlier[step]);
    }
    std::vector<runtime::Lifetime> buffers;
    for (std::size_t step = 0; step < count; ++step) {
      buffers.push_back(
          {1 + (random() % 5000), step, readers[step].empty() ? step : readers[step].back(), readers[step]});
    }
    const bool is_apart = round % 2 == 0;
    runtime::place_in_arena(buffers, is_apart ? &flow : nullptr);
    runtime::add_reuses(buffers, earlier);
    runtime::Precedence order;
    for (const std::vector<std::size_t>& steps : earlier) order.add(steps);
    for (const runtime::Lifetime& b : buffers) {
      for (const runtime::Lifetime& a : std::span(buffers).first(b.first)) {
        ASSERT_TRUE(!is_apart || order.precedes(a.first, b.first) == flow.precedes(a.first, b.first));
        if (a.offset >= b.offset + b.bytes || b.offset >= a.offset + a.bytes) continue;
        ASSERT_TRUE(order.precedes(a.first, b.first));
        for (const std::size_t reader : a.readers) ASSERT_TRUE(reader < b.first && order.precedes(reader, b.first));
      }
    }
  }
}

TEST_F(Runtime, RunsEveryShapeOnOneContext) {
  Context context = load_chain().make_context();
  EXPECT_EQ(numbers(context.run({{"x", floats({1, 2})}}).at("y")), Numbers({4, 10}));
  EXPECT_EQ(numbers(context.run({{"x", floats(Numbers(5000, 0))}}).at("y")).back(), 10000);
  EXPECT_EQ(context.run({{"x", floats(Numbers())}}).at("y").shape(), Shape{0});
  EXPECT_EQ(numbers(context.run({{"x", floats({3})}}).at("y")), Numbers({8}));
}

TEST_F(Runtime, AKernelReadsAViewAtItsOffset) {
  const Expr x = add_floats(*graph, "x", {-1, 4});
  const Expr right = ir::slice_axis(x, 1, 2, 2);
  graph->add_output("y", ir::matmul(right, ir::transpose(right, {1, 0})));
  for (const bool on_host : {false, true}) {
    if (on_host) gpu.left_to_host = {Op::MatMul};
    const Engine engine = load();
    EXPECT_EQ(engine.layers().size(), 1U);
    const Tensor y = engine.make_context().run({{"x", floats({2, 4}, {9, 9, 1, 2, 9, 9, 3, 4})}}).at("y");
    EXPECT_EQ(numbers(y), Numbers({5, 11, 11, 25}));
  }
}

TEST_F(Runtime, ANodeThatTheBackEndLeavesRunsOnTheHost) {
  gpu.left_to_host = {Op::PrefixScan};
  const Engine engine = load_chain();
  EXPECT_EQ(numbers(engine.make_context().run({{"x", on_gpu(floats({1, 2, 3}))}}).at("y")), Numbers({4, 10, 18}));
  ASSERT_EQ(engine.layers().size(), 3U);
  for (const Layer& layer : engine.layers()) EXPECT_EQ(layer.on_host, layer.kind == "PrefixScan");
}

TEST_F(Runtime, SizesThatDependOnData) {
  const Expr x = add_floats(*graph, "x");
  const Expr doubled = ir::prefix_scan(x, 0, "add");
  graph->add_output("y", ir::gather(doubled, positive_positions(x), 0));
  const Engine engine = load();
  EXPECT_EQ(engine.output_shapes({{"x", {4}}}).at("y"), Shape{4});
  Context context = engine.make_context();
  EXPECT_EQ(numbers(context.run({{"x", floats({1, -2, 3, 4})}}).at("y")), Numbers({1, 2, 6}));
  EXPECT_EQ(numbers(context.run({{"x", floats({-1, -2})}}).at("y")), Numbers());

  const Tensor y = on_gpu(floats({7, 7}));
  context.enqueue({{"x", floats({-1, 5, -1})}}, {{"y", y}});
  EXPECT_EQ(context.wait().at("y"), Shape{1});
  EXPECT_EQ(numbers(y), Numbers({4, 7}));
  EXPECT_EQ(message_of(ErrorCode::invalid_input, [&] { context.enqueue({{"x", floats({1, 1, 1})}}, {{"y", y}}); }),
            "output 'y' has the shape 3, which does not fit in its buffer of shape 2");
}

TEST_F(Runtime, IfTakesTheBranchThatTheDeviceDecides) {
  const Expr x = add_floats(*graph, "x");
  const Expr condition = ir::reduce(x, {0}, "add") > 0;
  const auto twice = branch([](Expr v) { return ir::concat({v, v * 2}, 0); });
  const auto same = branch([](Expr v) { return v; });
  const ir::Type type = {DataType::float32, {graph->new_symbol()}};
  graph->add_output("y", graph->add_typed(Op::If, {condition, x + 1}, {}, {type}, {twice, same}).result() + 10);
  Context context = load().make_context();
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(numbers(context.run({{"x", floats({1, 2})}}).at("y")), Numbers({12, 13, 14, 16}));
    EXPECT_EQ(numbers(context.run({{"x", on_gpu(floats({-5}))}}).at("y")), Numbers({6}));
  }
}

TEST_F(Runtime, LoopCarriesStacksAndStops) {
  // While the sum is below 100: append the iteration to a vector, swap two others, and stack the sum.
  const auto body = std::make_shared<ir::Graph>();
  const Expr iteration = body->add_input("i", {DataType::int64});
  const Expr growing = add_floats(*body, "growing");
  const Expr a = add_floats(*body, "a", {1});
  const Expr b = add_floats(*body, "b", {1});
  const Expr longer = ir::concat({growing, ir::reshape(ir::cast(iteration, DataType::float32), {1})}, 0);
  const Expr sum = ir::reduce(longer, {0}, "add");
  for (const Expr output : {sum < 100, longer, b, a, sum, iteration}) body->add_output("", output);

  const Expr trips = graph->add_input("trips", {DataType::int64});
  const Expr x = add_floats(*graph, "x");
  const Expr one = ir::constant(*graph, floats({1}));
  const Expr two = ir::constant(*graph, floats({2}));
  const std::vector<ir::Type> types = {{DataType::float32, {graph->new_symbol()}},
                                       one.type(),
                                       one.type(),
                                       {DataType::float32, {graph->new_symbol(), 1}},
                                       {DataType::int64, {graph->new_symbol()}}};
  const ir::Node& loop =
      graph->add_typed(Op::Loop, {trips, {}, x, one, two}, ir::Attributes().set_int("carried", 3), types, {body});
  for (const Expr result : loop.results()) graph->add_output(text("y{}", result.index), result);

  Context context = load().make_context();
  Named<Tensor> y = context.run({{"trips", integer(3)}, {"x", floats({5})}});
  EXPECT_EQ(numbers(y.at("y0")), Numbers({5, 0, 1, 2}));
  EXPECT_EQ(numbers(y.at("y1")), Numbers({2}));
  EXPECT_EQ(numbers(y.at("y3")), Numbers({5, 6, 8}));
  EXPECT_EQ(numbers(y.at("y4")), Numbers({0, 1, 2}));

  y = context.run({{"trips", on_gpu(integer(1000))}, {"x", on_gpu(floats({0}))}});
  EXPECT_EQ(numbers(y.at("y3")), Numbers({0, 1, 3, 6, 10, 15, 21, 28, 36, 45, 55, 66, 78, 91, 105}));

  y = context.run({{"trips", integer(0)}, {"x", floats({5, 6})}});
  EXPECT_EQ(numbers(y.at("y0")), Numbers({5, 6}));
  EXPECT_EQ(y.at("y3").shape(), Shape({0, 1}));
}

TEST_F(Runtime, ConstantsAreUploadedOnceForAllContextsAndPrograms) {
  const Expr weights = ir::constant(*graph, floats({8, 8}, Numbers(64, 1)));
  graph->add_output("y", ir::matmul(add_floats(*graph, "a", {-1, 8}) + add_floats(*graph, "b", {-1, 8}), weights));
  const Engine engine = load();
  const Tensor two = floats({2, 8}, Numbers(16, 1));
  EXPECT_EQ(numbers(engine.make_context().run({{"a", two}, {"b", two}}).at("y")), Numbers(16, 16));
  // A broadcast that the first program assumed away.
  const Tensor one = floats({1, 8}, Numbers(8, 2));
  EXPECT_EQ(numbers(engine.make_context().run({{"a", two}, {"b", one}}).at("y")), Numbers(16, 24));
  EXPECT_EQ(gpu.counts.uploads, 1);
}

TEST_F(Runtime, AMistakeInTheShapesCostsNoCompilation) {
  graph->current_sources = {"sum"};
  graph->add_output("y", add_floats(*graph, "a") + add_floats(*graph, "b"));
  Context context = load().make_context();
  const int before = gpu.counts.compilations;
  const std::string message =
      message_of(ErrorCode::invalid_input, [&] { context.run({{"a", floats({1, 2})}, {"b", floats({1, 2, 3})}}); });
  for (const char* part : {"node 'sum'", "'a' 2", "'b' 3"}) EXPECT_NE(message.find(part), std::string::npos) << message;
  EXPECT_EQ(gpu.counts.compilations, before);
  EXPECT_EQ(numbers(context.run({{"a", floats({1, 2})}, {"b", floats({3, 4})}}).at("y")), Numbers({4, 6}));
}

TEST_F(Runtime, AnErrorOnTheDeviceIsReportedOnce) {
  const Expr index = graph->add_input("index", {DataType::int64});
  graph->add_output("y", ir::gather(ir::constant(*graph, floats({5, 6})), index, 0));
  Context context = load().make_context();
  EXPECT_NE(message_of(ErrorCode::invalid_input, [&] { context.run({{"index", integer(2)}}); }), "no error");
  const Tensor y = on_gpu(floats({0}));
  context.enqueue({{"index", integer(-3)}}, {{"y", y}});
  EXPECT_NE(message_of(ErrorCode::invalid_input, [&] { context.wait(); }), "no error");
  EXPECT_EQ(numbers(context.run({{"index", integer(1)}}).at("y")), Numbers({6}));
}

TEST_F(Runtime, PlansAreSharedAndRepeatRunsKeepTheirAddresses) {
  const Engine engine = load_chain();
  Context first = engine.make_context();
  Context second = engine.make_context();
  for (int round = 0; round < 3; ++round) {
    first.run({{"x", floats({1, 2})}});
    second.run({{"x", on_gpu(floats({1, 2}))}});
  }
  EXPECT_EQ(gpu.counts.plans, 3);
  EXPECT_EQ(gpu.counts.base_changes, 0);
}

TEST_F(Runtime, MemoryStopsGrowingAndCanBeReleased) {
  Context context = load_chain().make_context();
  const Tensor x = on_gpu(floats(Numbers(600, 0)));
  const Tensor y = on_gpu(floats(Numbers(600, 0)));
  const std::size_t at_start = gpu.bytes_in_use();
  const auto sweep = [&] {
    for (std::int64_t size = 1; size <= 600; ++size) {
      context.enqueue({{"x", {x.data(), x.type(), {size}, {}, x.device()}}}, {{"y", y}});
    }
    context.wait();
  };
  sweep();
  EXPECT_LT(gpu.counts.synchronisations, 20);
  const int allocations = gpu.counts.allocations;
  sweep();
  EXPECT_EQ(gpu.counts.allocations, allocations);
  EXPECT_EQ(numbers(y).back(), 1200);
  context.release_memory();
  EXPECT_EQ(gpu.bytes_in_use(), at_start);
}

TEST_F(Runtime, TheContextSurvivesRunningOutOfMemory) {
  Context context = load_chain().make_context();
  gpu.capacity = 100'000;
  EXPECT_NE(message_of(ErrorCode::out_of_memory, [&] { context.run({{"x", floats(Numbers(9000, 0))}}); }), "no error");
  for (const std::size_t size : {4000, 2000, 1000, 4000}) {
    EXPECT_EQ(numbers(context.run({{"x", floats(Numbers(size, 0))}}).at("y")).back(), 2 * size);
  }
}

TEST_F(Runtime, RandomNumbersAdvanceOnAStreamThatIsNotWaitedFor) {
  graph->add_output("y", ir::random(*graph, {4}, false, 0));
  Context context = load().make_context();
  const Tensor first = on_gpu(floats(Numbers(4)));
  const Tensor second = on_gpu(floats(Numbers(4)));
  context.seed(5);
  context.enqueue({}, {{"y", first}});
  context.enqueue({}, {{"y", second}});
  context.wait();
  EXPECT_NE(numbers(first), numbers(second));
  context.seed(5);
  EXPECT_EQ(numbers(context.run({}).at("y")), numbers(first));
}

TEST_F(Runtime, ThreadsWithTheirOwnContextsAndShapes) {
  const Engine engine = load_chain();
  std::vector<std::jthread> threads;
  for (std::size_t thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      Context context = engine.make_context();
      for (std::size_t size = 1; size < 100; ++size) {
        const Tensor x = floats(Numbers(size, static_cast<double>(thread)));
        EXPECT_EQ(numbers(context.run({{"x", x}}).at("y")).back(), 2 * size * (thread + 1));
      }
    });
  }
}

TEST_F(Runtime, TheProfileHasEveryLayer) {
  gpu.left_to_host = {Op::PrefixScan};
  const Engine engine = load_chain();
  Context context = engine.make_context();
  const std::vector<LayerTime> times = context.profile({{"x", floats({1, 2})}}, 3);
  ASSERT_EQ(times.size(), 3U);
  for (std::size_t i = 0; i < times.size(); ++i) {
    EXPECT_EQ(times[i].layer.detail, engine.layers()[i].detail);
    EXPECT_EQ(times[i].calls, 1);
    EXPECT_GT(times[i].milliseconds, 0);
  }
  EXPECT_EQ(context.time({{"x", floats({1, 2})}}, 4, 1).size(), 4U);
}

}  // namespace
}  // namespace propfan::testing
