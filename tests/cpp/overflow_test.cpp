// The guard against overflow on a device that reports it only when it is waited for.
#include <cmath>

#include "engine_fixture.h"

namespace propfan::testing {
namespace {

using ::testing::IsSubstring;

class Overflows : public WithMockGpu {
 protected:
  /// y = x * 256 / 256, as two products in FP16 with "hidden" between them.
  Engine build() {
    Network network;
    const std::string x = network.add_input("x", DataType::float32, {1, 2});
    network.add_node("MatMul", {x, network.add_constant("up", floats({2, 2}, {256, 0, 0, 1}))}, {"hidden"});
    network.add_node("MatMul", {"hidden", network.add_constant("down", floats({2, 2}, {1.0 / 256, 0, 0, 1}))}, {"y"});
    network.mark_output("y");
    BuildOptions half;
    static_cast<LoadOptions&>(half) = options;
    half.precision = Precision::fp16;
    return Engine::build(network.to_onnx(), half);
  }

  static Tensor number(double value) { return on_gpu(floats({1, 2}, {value, 0})); }
};

TEST_F(Overflows, RunRepeats) {
  Context context = build().make_context();
  EXPECT_EQ(numbers(context.run({{"x", number(1024)}}).at("y")), Numbers({1024, 0}));
  ASSERT_FALSE(log.empty());
  EXPECT_PRED_FORMAT2(IsSubstring, "'hidden'", log.back());
}

TEST_F(Overflows, TheWaitAfterAnEnqueueThrowsAndLaterRunsAreRight) {
  const Engine engine = build();
  Context context = engine.make_context();
  Context other = engine.make_context();
  const Tensor x = number(1024);
  const Tensor y = number(0);
  context.enqueue({{"x", x}}, {{"y", y}});
  EXPECT_PRED_FORMAT2(IsSubstring, "'hidden' overflowed",
                      message_of(ErrorCode::invalid_input, [&] { context.wait(); }));
  for (Context* each : {&context, &other}) {
    const Tensor again = number(0);
    each->enqueue({{"x", x}}, {{"y", again}});
    each->wait();
    EXPECT_EQ(numbers(again), Numbers({1024, 0}));
  }
}

TEST_F(Overflows, ARunReportsTheEnqueueBeforeIt) {
  Context context = build().make_context();
  const Tensor x = number(1024);
  const Tensor y = number(0);
  context.enqueue({{"x", x}}, {{"y", y}});
  const auto run = [&] { return numbers(context.run({{"x", number(2)}}).at("y")); };
  EXPECT_PRED_FORMAT2(IsSubstring, "enqueued", message_of(ErrorCode::invalid_input, run));
  EXPECT_EQ(run(), Numbers({2, 0}));
}

TEST_F(Overflows, AnEnqueueWithinRangeNeverWaits) {
  Context context = build().make_context();
  const Tensor x = number(3);
  const Tensor y = number(0);
  context.enqueue({{"x", x}}, {{"y", y}});
  gpu.counts = {};
  context.enqueue({{"x", x}}, {{"y", y}});
  EXPECT_EQ(gpu.counts.synchronisations, 0);
  context.wait();
  EXPECT_EQ(numbers(y), Numbers({3, 0}));
}

}  // namespace
}  // namespace propfan::testing
