// A host that keeps control: its own allocator, stream, scratch memory and buffers, and a network described in code.
// With WITH_CUDA defined it uses a GPU where there is one.
#include <propfan/propfan.h>

#include <cstring>
#include <iostream>
#include <new>
#include <stdexcept>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

using propfan::DataType;
using propfan::Device;

constexpr std::size_t scratch_alignment = 256;

/// The host's own hold on a device. Calls to `allocate` and `deallocate` can come from any thread.
class Platform final : public propfan::Allocator {
 public:
  Platform(const Platform&) = delete;
  Platform& operator=(const Platform&) = delete;

#ifdef WITH_CUDA
  Platform() {
    if (cudaStreamCreate(&stream_) == cudaSuccess) device_ = Device::cuda();
  }
  ~Platform() override {
    if (on_gpu()) cudaStreamDestroy(stream_);
  }
  [[nodiscard]] propfan::Stream stream() const { return {stream_}; }
#else
  Platform() = default;
  [[nodiscard]] propfan::Stream stream() const { return {}; }
#endif

  [[nodiscard]] Device device() const { return device_; }

  void* allocate(Device /*device*/, std::size_t bytes, std::size_t /*alignment*/) override {
#ifdef WITH_CUDA
    if (void* data = nullptr; on_gpu()) return cudaMalloc(&data, bytes) == cudaSuccess ? data : nullptr;
#endif
    return ::operator new(bytes, std::align_val_t{scratch_alignment}, std::nothrow);
  }

  void deallocate(Device /*device*/, void* data, std::size_t /*bytes*/) noexcept override {
#ifdef WITH_CUDA
    if (on_gpu()) return static_cast<void>(cudaFree(data));
#endif
    ::operator delete(data, std::align_val_t{scratch_alignment});
  }

  /// Ordered with the work on the stream.
  void copy(void* to, const void* from, std::size_t bytes) const {
#ifdef WITH_CUDA
    if (on_gpu()) {
      if (cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_) == cudaSuccess &&
          cudaStreamSynchronize(stream_) == cudaSuccess) {
        return;
      }
      throw std::runtime_error(cudaGetErrorString(cudaGetLastError()));
    }
#endif
    std::memcpy(to, from, bytes);
  }

 private:
  Device device_ = Device::cpu();
#ifdef WITH_CUDA
  [[nodiscard]] bool on_gpu() const { return device_.kind == Device::Kind::cuda; }
  cudaStream_t stream_ = nullptr;
#endif
};

/// y = softmax(relu(x * w) * w), for any number of rows.
std::vector<std::byte> describe_network() {
  std::vector<float> weights = {1, 2, 0, 1};
  propfan::Network network;
  network.add_input("x", DataType::float32, {-1, 2}, {"batch"});
  network.add_constant("w", {weights.data(), DataType::float32, {2, 2}});
  network.add_node("MatMul", {"x", "w"}, {"product"});
  network.add_node("Relu", {"product"}, {"hidden"});
  network.add_node("MatMul", {"hidden", "w"}, {"scores"});
  network.add_node("Softmax", {"scores"}, {"y"}, {{"axis", std::int64_t{1}}});
  network.mark_output("y");
  return network.to_onnx();
}

void serve(const Platform& platform, const std::shared_ptr<propfan::Allocator>& allocator) {
  const Device device = platform.device();
  const auto allocate = [&](std::size_t bytes) {
    void* const data = allocator->allocate(device, bytes, scratch_alignment);
    if (data == nullptr) throw std::bad_alloc();
    return std::shared_ptr<void>(data, [=](void* memory) { allocator->deallocate(device, memory, bytes); });
  };

  propfan::BuildOptions options;
  options.device = device;
  options.allocator = allocator;
  options.custom_cache = propfan::make_memory_cache(64 << 20);
  options.dims["batch"] = {.min = 1, .opt = 2, .max = 8};
  const auto engine = propfan::Engine::build(describe_network(), options);

  // Sizes are known before anything runs.
  const propfan::Shape shape = {2, 2};
  const propfan::Shape result_shape = engine.output_shapes({{"x", shape}}).at("y").value();
  const std::size_t scratch_bytes = engine.scratch_bytes({{"x", shape}});
  std::vector<float> x = {1, -1, 0, 0};
  std::vector<float> y(propfan::element_count(result_shape));
  const auto scratch = allocate(scratch_bytes);
  const auto input = allocate(x.size() * sizeof(float));
  const auto output = allocate(y.size() * sizeof(float));

  auto context = engine.make_context();
  context.set_scratch(scratch.get(), scratch_bytes);
  platform.copy(input.get(), x.data(), x.size() * sizeof(float));
  context.enqueue({{"x", {input.get(), DataType::float32, shape, {}, device}}},
                  {{"y", {output.get(), DataType::float32, result_shape, {}, device}}}, platform.stream());
  platform.copy(y.data(), output.get(), y.size() * sizeof(float));
  context.wait();

  std::cout.precision(3);
  std::cout << "on " << to_string(device) << ':';
  for (const float probability : y) std::cout << ' ' << probability;
  std::cout << '\n';
}

}  // namespace

int main() {
  try {
    const auto platform = std::make_shared<Platform>();
    const auto allocator = std::make_shared<propfan::LoggingAllocator>(platform);
    serve(*platform, allocator);
    const propfan::LoggingAllocator::Usage usage = allocator->usage();
    std::cout << usage.allocations << " allocations, " << usage.blocks << " not released\n";
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 2;
  }
}
