// What a context leaves alone in the caller's process: its streams, its captures and the results that it holds.
#include <gmock/gmock.h>

#include "engine_fixture.h"

namespace propfan::testing {
namespace {

using ::testing::HasSubstr;
using Guests = WithMockGpu;

TEST_F(Guests, ResultsAreWrittenInPlaceIntoMemoryThatComesBack) {
  Context context = load_chain().make_context();
  const Tensor x = on_gpu(floats({1, 2}));
  const void* const address = context.run({{"x", x}}).at("y").data();
  gpu.counts = {};
  const Tensor y = context.run({{"x", x}}).at("y");
  EXPECT_EQ(y.data(), address);
  EXPECT_EQ(numbers(y), Numbers({4, 10}));
  EXPECT_EQ(gpu.counts.allocations, 0);
  EXPECT_EQ(gpu.counts.copies, 1);  // of the input
  EXPECT_NE(context.run({{"x", x}}).at("y").data(), address);
}

TEST_F(Guests, AResultThatAnotherStreamUsesIsNeitherFreedAtOnceNorWrittenAgain) {
  Context context = load_chain().make_context();
  const Tensor x = on_gpu(floats({1, 2}));
  int stream = 0;
  const void* address = nullptr;
  std::size_t bytes = 0;
  {
    const Tensor y = context.run({{"x", x}}).at("y");
    y.record_stream({&stream});
    address = y.data();
    bytes = gpu.bytes_in_use();
  }
  EXPECT_EQ(gpu.bytes_in_use(), bytes);
  EXPECT_NE(context.run({{"x", x}}).at("y").data(), address);
}

TEST_F(Guests, IdleResultsDoNotPileUp) {
  Context context = load_chain().make_context();
  const Tensor x = on_gpu(floats(Numbers(1 << 18)));
  gpu.discards_work = true;
  int stream = 0;
  for (int run = 0; run < 200; ++run) context.run({{"x", x}}).at("y").record_stream({&stream});
  EXPECT_LT(gpu.bytes_in_use(), 40 * x.bytes());
  context.release_memory();
  EXPECT_EQ(gpu.bytes_in_use(), x.bytes());
}

TEST_F(Guests, AResultOutlivesItsEngine) {
  const Tensor y = load_chain().make_context().run({{"x", on_gpu(floats({1, 2}))}}).at("y");
  EXPECT_EQ(numbers(y), Numbers({4, 10}));
}

TEST_F(Guests, AChangeOfStreamDoesNotWaitOnTheHost) {
  Context context = load_chain().make_context();
  const Tensor x = on_gpu(floats({1, 2}));
  const Tensor y = on_gpu(floats({0, 0}));
  std::array<int, 2> streams{};
  for (int& stream : streams) context.enqueue({{"x", x}}, {{"y", y}}, {&stream});
  EXPECT_EQ(gpu.counts.synchronisations, 0);
  context.wait();
  EXPECT_EQ(numbers(y), Numbers({4, 10}));
}

TEST_F(Guests, CarriedValuesCannotBeCaptured) {
  graph->add_output("y", add_floats(*graph, "x") + 1);
  Context context = load().make_context();
  context.bind("x", floats({1}));
  context.carry("y", "x");
  const Tensor y = on_gpu(floats({0}));
  int stream = 0;
  gpu.captured_streams = {&stream};
  const auto capture = [&] { context.enqueue({}, {{"y", y}}, {&stream}); };
  EXPECT_THAT(message_of(ErrorCode::invalid_argument, capture), HasSubstr("carries values"));
  EXPECT_EQ(gpu.counts.launches, 0);
  context.enqueue({}, {{"y", y}});
  context.wait();
  EXPECT_EQ(numbers(y), Numbers({2}));
}

TEST_F(Guests, MemoryThatACaptureHasSeenStays) {
  Context context = load_chain().make_context();
  const Tensor x = on_gpu(floats({1, 2}));
  const Tensor y = on_gpu(floats({0, 0}));
  int stream = 0;
  gpu.captured_streams = {&stream};
  context.enqueue({{"x", x}}, {{"y", y}}, {&stream});
  const std::size_t bytes = gpu.bytes_in_use();
  context.release_memory();
  EXPECT_EQ(gpu.bytes_in_use(), bytes);
}

TEST_F(Guests, ABoundValueThatACaptureHasSeenStays) {
  Context context = load_chain().make_context();
  context.bind("x", floats({1, 2}));
  const Tensor y = on_gpu(floats({0, 0}));
  int stream = 0;
  gpu.captured_streams = {&stream};
  context.enqueue({}, {{"y", y}}, {&stream});
  context.bind("x", floats({3, 4}));
  const std::size_t bytes = gpu.bytes_in_use();
  context.release_memory();
  EXPECT_EQ(gpu.bytes_in_use(), bytes);
}

}  // namespace
}  // namespace propfan::testing
