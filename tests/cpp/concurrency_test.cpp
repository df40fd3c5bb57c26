// Eight threads on one CPU engine. tests/robustness/test_thread_sanitizer.py runs these under ThreadSanitizer.
#include <gtest/gtest.h>

#include <cstring>
#include <latch>
#include <thread>

#include "core/types.h"
#include "propfan/propfan.h"

namespace propfan::testing {
namespace {

constexpr int thread_count = 8;
constexpr int shape_count = 12;

using Inputs = std::map<std::string, Tensor>;

Tensor pattern(DataType type, const Shape& shape, int period) {
  std::vector<double> numbers(element_count(shape));
  for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = 1 + static_cast<double>(i % period);
  return make_tensor(type, shape, numbers);
}

Inputs sentences(int index) {
  // The last mask has a row to spare, which takes the general program.
  const Shape shape = {1 + index % 3, 1 + 5 * index};
  const Shape mask = {shape[0] + (index == shape_count - 1 ? 1 : 0), shape[1]};
  return {{"input_ids", pattern(DataType::int64, shape, 49)}, {"attention_mask", pattern(DataType::int64, mask, 1)}};
}

Inputs images(int index) { return {{"image", pattern(DataType::float32, {1 + index, 3, 32, 32}, 7)}}; }

Tensor first_output(Context& context, const Inputs& inputs) {
  return context.run({inputs.begin(), inputs.end()}).front().second;
}

bool same_bits(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && std::memcmp(a.data(), b.data(), a.bytes()) == 0;
}

/// Calls `work(thread)` on all threads at once.
void together(const std::function<void(int)>& work) {
  std::latch start(thread_count);
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < thread_count; ++thread) {
    threads.emplace_back([&, thread] {
      start.arrive_and_wait();
      EXPECT_NO_THROW(work(thread));
    });
  }
}

class Concurrency : public ::testing::Test {
 protected:
  Concurrency() {
    set_logger([this](Severity, std::string_view) { ++messages; }, Severity::info);
    options.device = Device::cpu();
    options.threads = 3;
    options.tuning = Tuning::never;  // timing could choose other tactics for each engine
    options.allocator = allocator;
    options.custom_cache = make_memory_cache(64 << 20);
    options.max_batch_size = 2;
  }

  ~Concurrency() override { set_logger({}); }

  [[nodiscard]] Engine build(const std::string& name) const {
    return Engine::build(PROPFAN_TEST_DATA "/" + name + ".dynamo.onnx", options);
  }

  /// Each thread goes through the shapes from another start, and between runs does something else that is allowed.
  void check_threads(const std::string& name, Inputs (*inputs)(int)) const {
    std::vector<Tensor> expected;
    Context alone = build(name).make_context();
    for (int index = 0; index < shape_count; ++index) expected.push_back(first_output(alone, inputs(index)));

    const Engine engine = build(name);
    together([&](int thread) {
      Context context = engine.make_context();
      for (int step = 0; step < shape_count; ++step) {
        const int index = (step + thread / 2 * 3) % shape_count;
        const Inputs given = inputs(index);
        EXPECT_TRUE(same_bits(first_output(context, given), expected[index])) << "shape " << index;
        if (step == thread) context = context.clone();
        if (step == thread + 1) context.release_memory();
        if (step == thread + 2) {
          EXPECT_FALSE(engine.to_bytes().empty() || engine.layers().empty());
        }
        if (step == thread + 3) {
          EXPECT_FALSE(context.profile({given.begin(), given.end()}, 1).empty());
        }
      }
    });
    EXPECT_GT(engine.inputs()[0].range.max[0], 2);
  }

  int messages = 0;  // the logger is called by one thread at a time
  std::shared_ptr<LoggingAllocator> allocator = std::make_shared<LoggingAllocator>();
  BuildOptions options;
};

TEST_F(Concurrency, ATransformerGivesSingleThreadedResults) { check_threads("tiny_bert", sentences); }

TEST_F(Concurrency, AConvolutionalNetworkGivesSingleThreadedResults) { check_threads("tiny_resnet", images); }

TEST_F(Concurrency, ContextsAddNoCopyOfTheWeights) {
  const Engine engine = build("tiny_resnet");
  const std::size_t weights = allocator->usage().bytes;
  EXPECT_GT(weights, 0U);
  std::vector<std::optional<Context>> contexts(thread_count);
  together([&](int thread) {
    first_output(contexts[thread].emplace(engine.make_context()), images(1));
    contexts[thread]->release_memory();
  });
  EXPECT_LT(allocator->usage().bytes, weights + weights / 10);
}

TEST_F(Concurrency, BuildsShareACache) {
  std::vector<Tensor> results(thread_count);
  together([&](int thread) {
    Context context = build("tiny_bert").make_context();
    results[thread] = first_output(context, sentences(1));
  });
  for (const Tensor& result : results) EXPECT_TRUE(same_bits(result, results[0]));
}

}  // namespace
}  // namespace propfan::testing
