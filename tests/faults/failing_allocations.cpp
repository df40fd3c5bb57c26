// Makes each allocation of a build, a save, a load, a run and the calls that need no engine fail in turn.
// test_faults.py runs it as
// `propfan_failing_allocations MODEL DEVICE BUILD_STRIDE STRIDE`, for a model with static float32 inputs.
// The second stride is for the others, and a stride of 1 skips none.
#include <propfan/propfan.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

std::atomic<long> countdown = -1;  // the allocation that finds it at 0 fails
std::atomic<long> live = 0;

bool is_granted() { return countdown-- != 0; }

}  // namespace

extern "C" void* __libc_memalign(std::size_t alignment, std::size_t bytes);  // NOLINT(bugprone-reserved-identifier)

extern "C" void* aligned_alloc(std::size_t alignment, std::size_t bytes) noexcept {
  return is_granted() ? __libc_memalign(alignment, bytes) : nullptr;
}
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  if (!is_granted()) return nullptr;
  ++live;
  return std::malloc(bytes);
}
void* operator new(std::size_t bytes) {
  if (void* data = operator new(bytes, std::nothrow)) return data;
  throw std::bad_alloc();
}
void operator delete(void* data) noexcept {
  if (data != nullptr) --live;
  std::free(data);
}
void operator delete(void* data, std::size_t /*bytes*/) noexcept { operator delete(data); }

namespace {

using namespace propfan;

class DeviceMemory final : public Allocator {
 public:
  void* allocate(Device /*device*/, std::size_t bytes, std::size_t alignment) override {
    void* const data = aligned_alloc(alignment, bytes);
    if (data != nullptr) ++live;
    return data;
  }
  void deallocate(Device /*device*/, void* data, std::size_t /*bytes*/) noexcept override { operator delete(data); }
};

bool are_equal(const Named<Tensor>& a, const Named<Tensor>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const auto& x, const auto& y) {
    return x.second.shape() == y.second.shape() && std::memcmp(x.second.data(), y.second.data(), x.second.bytes()) == 0;
  });
}

/// Calls `attempt` with a function that does some work under the countdown, and says whether that succeeded. `attempt`
/// says whether all is well afterwards. Returns the number of faults.
template <class Attempt>
int fail_each(const char* stage, long stride, const Attempt& attempt) {
  int faults = 0;
  long failures = 0;
  bool is_past_the_end = false;
  // The first round fails nothing, and fills what the process keeps for good.
  for (long index = -stride; !is_past_the_end; index += stride) {
    const auto complain = [&](const char* what) {
      std::printf("%s, allocation %ld: %s\n", stage, index, what);
      ++faults;
    };
    const long before = live;
    const bool is_well = attempt([&](const auto& work) {
      countdown = index;
      try {
        work();
        is_past_the_end = countdown.exchange(-1) >= 0;
        return true;
      } catch (const Error& error) {
        countdown = -1;
        if (error.code() != ErrorCode::out_of_memory) complain(error.what());
      }
      ++failures;
      return false;
    });
    if (!is_well) complain("the result is wrong");
    if (index >= 0 && live > before) complain("memory leaks");
  }
  std::printf("%s: %ld failed allocations\n", stage, failures);
  return faults;
}

int fail_calls_without_an_engine(const std::string& model, long stride, const Engine& engine,
                                 const Named<Tensor>& outputs) {
  int faults = fail_each("capability", stride, [&](const auto& tried) {
    std::size_t inputs = 0;
    const bool ran = tried([&] {
      static_cast<void>(capability(model));
      inputs = read_signature(model).inputs.size();
    });
    return !ran || inputs == engine.inputs().size();
  });

  const Shape shape = {2};
  const std::vector<std::string> x = {"x"};
  const std::vector<std::string> y = {"y"};
  faults += fail_each("network", 1, [&](const auto& tried) {
    std::vector<std::byte> bytes;
    const bool ran = tried([&] {
      Network network;
      network.add_input(x[0], DataType::float32, shape);
      network.add_node("Relu", x, y);
      network.mark_output(y[0]);
      bytes = network.to_onnx();
    });
    return !ran || !bytes.empty();
  });

  faults += fail_each("descriptions", 1, [&](const auto& tried) {
    std::size_t ports = 0;
    const bool ran = tried([&] {
      ports = engine.inputs().size() + engine.outputs().size() + engine.info().profiles;
      static_cast<void>(engine.weight_bytes());
      static_cast<void>(Tensor(DataType::float32, parse_shape("2x3")).converted(DataType::float16));
      static_cast<void>(to_string(IoFormat::parse("uint8,layout:nhwc,mean:0.485:0.456:0.406")));
      static_cast<void>(make_memory_cache(1024));
      const LoggingAllocator allocator;
    });
    return !ran || ports > 2;
  });

  Named<Value> values;
  for (const auto& [name, tensor] : outputs) values.emplace_back(name, tensor);
  const Signature signature = {.inputs = {}, .outputs = engine.outputs()};
  const std::string path = model + ".npz";
  return faults + fail_each("files", 1, [&](const auto& tried) {
           Sample sample;
           const bool ran = tried([&] {
             write_outputs(path, values, signature.outputs);
             sample = read_sample(path, signature);
           });
           return !ran || sample.outputs.size() == values.size();
         });
}

}  // namespace

int main(int count, char** words) {
  if (count != 5) return 2;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const std::string model = words[1];
  const long build_stride = std::strtol(words[3], nullptr, 10);
  const long stride = std::strtol(words[4], nullptr, 10);
  BuildOptions options;
  options.device = Device::parse(words[2]);
  options.cache = false;
  options.tuning = Tuning::never;
  options.allocator = std::make_shared<DeviceMemory>();

  const Engine engine = Engine::build(model, options);
  const std::vector<std::byte> saved = engine.to_bytes();
  std::vector<Tensor> tensors;
  Bindings inputs;
  for (const Port& port : engine.inputs()) {
    const Tensor& tensor = tensors.emplace_back(DataType::float32, port.shape.value());
    for (std::int64_t i = 0; i < tensor.size(); ++i) tensor.data<float>()[i] = static_cast<float>(i % 7) - 3;
    inputs[port.name] = tensor;
  }
  const Named<Tensor> expected = engine.make_context().run(inputs);
  const auto making = [&](const auto& make) {
    return [&, make](const auto& tried) {
      std::optional<Engine> made;
      return !tried([&] { made = make(); }) || are_equal(made->make_context().run(inputs), expected);
    };
  };

  int faults = fail_each("build", build_stride, making([&] { return Engine::build(model, options); }));
  faults += fail_each("load", stride, making([&] { return Engine::load(saved, options); }));
  faults += fail_each("save", stride, [&](const auto& tried) {
    std::vector<std::byte> bytes;
    return !tried([&] { bytes = engine.to_bytes(); }) || bytes == saved;
  });
  faults += fail_each("run", std::min(stride, 7L), [&](const auto& tried) {
    // A new engine, so that making the plans is part of the run.
    const Engine fresh = Engine::load(saved, options);
    std::optional<Context> context;
    Named<Tensor> outputs;
    const bool ran = tried([&] { outputs = context.emplace(fresh.make_context()).run(inputs); });
    if (!context) context = fresh.make_context();
    return are_equal(ran ? outputs : context->run(inputs), expected);
  });
  faults += fail_calls_without_an_engine(model, stride, engine, expected);
  return faults == 0 && are_equal(Engine::build(model, options).make_context().run(inputs), expected) ? 0 : 1;
}
