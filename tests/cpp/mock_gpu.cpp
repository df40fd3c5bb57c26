// The mock GPU's addresses are pages with no access, and its kernels are the evaluator on a shadow copy.
#include "mock_gpu.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/hash.h"
#include "passes/passes.h"
#include "runtime/host_kernel.h"

namespace propfan::testing {

using runtime::Direction;

class MockGpu::Queue final : public runtime::Queue {
 public:
  explicit Queue(MockGpu& gpu) : gpu_(gpu) {}

  ~Queue() override {
    if (has_pending()) breach("a queue was destroyed with work pending");
  }

  void begin(std::optional<Stream> stream) override {
    if (active_) breach("begin was called twice");
    active_ = true;
    stream_ = stream ? stream->handle : this;
  }
  void end() noexcept override { active_ = false; }
  [[nodiscard]] bool is_captured() const noexcept override { return gpu_.captured_streams.contains(stream_); }

  std::unique_ptr<runtime::Replay> prepare(const runtime::Schedule& schedule) override {
    return std::make_unique<Watched>(*this, runtime::Queue::prepare(schedule));
  }

  void copy(void* to, const void* from, std::size_t bytes, Direction direction) override {
    const std::scoped_lock lock(gpu_.mutex_);
    ++gpu_.counts.copies;
    if (gpu_.discards_work) return;
    MockGpu& gpu = gpu_;
    if (direction == Direction::to_device) {
      const std::string staged(static_cast<const char*>(from), bytes);
      push({to}, [&gpu, to, staged] { std::memcpy(gpu.content(to, staged.size()), staged.data(), staged.size()); });
    } else if (direction == Direction::to_host) {
      push({from}, [=, &gpu] { std::memcpy(to, gpu.content(from, bytes), bytes); });
    } else {
      push({to, from}, [=, &gpu] { std::memcpy(gpu.content(to, bytes), gpu.content(from, bytes), bytes); });
    }
  }

  void synchronize() override {
    const std::scoped_lock lock(gpu_.mutex_);
    if (!active_) breach("synchronize was called outside begin and end");
    ++gpu_.counts.synchronisations;
    gpu_.flush(working_stream_);
    for (ir::Site& site : std::exchange(found, {})) report_overflow(std::move(site));
    if (error) std::rethrow_exception(std::exchange(error, nullptr));
  }

  void push(std::vector<const void*> addresses, std::function<void()> run) {
    if (!active_) breach("work was started outside begin and end");
    if (working_stream_ != stream_) gpu_.flush(std::exchange(working_stream_, stream_));
    gpu_.pending_[stream_].push_back({this, std::move(addresses), std::move(run)});
  }

  std::exception_ptr error;
  std::vector<ir::Site> found;  // overflows that no wait has seen

 private:
  class Watched final : public runtime::Replay {
   public:
    Watched(Queue& queue, std::unique_ptr<Replay> plain) : queue_(queue), plain_(std::move(plain)) {}

    ~Watched() override {
      if (queue_.has_pending()) queue_.breach("a Replay was destroyed with work pending");
    }

    void run(std::span<void* const> bases) override {
      const std::scoped_lock lock(queue_.gpu_.mutex_);
      if (!last_.empty() && !std::ranges::equal(last_, bases)) ++queue_.gpu_.counts.base_changes;
      last_.assign(bases.begin(), bases.end());
      plain_->run(bases);
    }

   private:
    Queue& queue_;
    std::unique_ptr<Replay> plain_;
    std::vector<void*> last_;
  };

  [[nodiscard]] bool has_pending() const {
    const std::scoped_lock lock(gpu_.mutex_);
    return std::ranges::any_of(
        gpu_.pending_, [&](const auto& stream) { return std::ranges::count(stream.second, this, &Work::queue); });
  }

  void breach(const char* what) {
    const std::scoped_lock lock(gpu_.mutex_);
    gpu_.breaches.emplace_back(what);
  }

  MockGpu& gpu_;
  void* stream_ = nullptr;
  void* working_stream_ = this;  // that had the last work
  bool active_ = false;
};

class MockGpu::Launch final : public runtime::Launch {
 public:
  Launch(MockGpu& gpu, const ir::Node& node, SymbolValues symbols, bool is_guarded)
      : gpu_(gpu), node_(node), symbols_(symbols.begin(), symbols.end()), is_guarded_(is_guarded) {}

  [[nodiscard]] std::size_t workspace_bytes() const override { return 100; }

  void run(runtime::Queue& base, const runtime::Arguments& arguments) const override {
    ++gpu_.counts.launches;
    if (gpu_.discards_work) return;
    auto& queue = dynamic_cast<Queue&>(base);
    std::vector<const void*> all(arguments.inputs.begin(), arguments.inputs.end());
    all.insert(all.end(), arguments.outputs.begin(), arguments.outputs.end());
    all.push_back(arguments.workspace);
    queue.push(all, [this, &queue, all, key = queue.random_keys()] {
      try {
        compute(all, key);
        if (is_guarded_ && has_infinity(all[node_.inputs.size()])) queue.found.push_back(ir::Site::of(node_));
      } catch (const Error&) {
        if (!queue.error) queue.error = std::current_exception();
      }
    });
  }

 private:
  [[nodiscard]] bool has_infinity(const void* result) const {
    const auto count = static_cast<std::size_t>(element_count(evaluate(node_.type().shape, symbols_)));
    const std::span bits(static_cast<const std::uint16_t*>(gpu_.content(result, count * 2)), count);
    return std::ranges::any_of(bits, [](unsigned half) { return (half & 0x7fffU) == 0x7c00U; });
  }

  void compute(const std::vector<const void*>& addresses, ir::RandomKeys key) const {
    ir::Exprs operands = node_.inputs;
    for (const ir::Expr result : node_.results()) operands.push_back(result);
    // First, as a real kernel may: whatever shares memory with the workspace or a result is lost.
    std::memset(gpu_.content(addresses.back(), workspace_bytes()), 0xee, workspace_bytes());
    std::vector<void*> places;
    for (const ir::Expr operand : operands) {
      const void* const address = addresses[places.size()];
      const bool dense = operand && !operand.is(ir::Op::View);
      const std::size_t count = operand ? element_count(evaluate(operand.shape(), symbols_)) : 0;
      const std::size_t bytes = count == 0 ? 0 : (dense ? count : 1) * size_of(operand.element());
      if (dense && reinterpret_cast<std::uintptr_t>(address) % runtime::buffer_alignment != 0) {
        gpu_.breaches.emplace_back("an operand is misaligned");
      }
      places.push_back(gpu_.content(address, bytes));
      if (places.size() > node_.inputs.size() && bytes != 0) std::memset(places.back(), 0xdd, bytes);
    }
    const std::span all(places);
    runtime::evaluate_on_host(node_, symbols_, {all.first(node_.inputs.size()), all.subspan(node_.inputs.size())}, key);
  }

  MockGpu& gpu_;
  const ir::Node& node_;
  std::vector<std::int64_t> symbols_;
  bool is_guarded_;
};

class MockGpu::Kernel final : public runtime::Kernel {
 public:
  Kernel(MockGpu& gpu, const ir::Node& node, std::string tactic, SymbolValues typical, bool is_guarded)
      : gpu_(gpu),
        node_(node),
        tactic_(std::move(tactic)),
        typical_(typical.empty() ? 0 : typical[0]),
        is_guarded_(is_guarded) {}

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    const std::scoped_lock lock(gpu_.mutex_);
    ++gpu_.counts.plans;
    gpu_.planned_with_typical = typical_;
    return std::make_unique<Launch>(gpu_, node_, symbols, is_guarded_);
  }
  [[nodiscard]] std::string tactic() const override { return tactic_; }

 private:
  MockGpu& gpu_;
  const ir::Node& node_;
  std::string tactic_;
  std::int64_t typical_;
  bool is_guarded_;
};

class MockGpu::Backend final : public runtime::Backend {
 public:
  Backend(MockGpu& gpu, const runtime::BackendOptions& options)
      : gpu_(gpu), options_(options), store_(*options.store), name_(gpu.name) {}

  [[nodiscard]] Device device() const override { return Device::cuda(); }
  [[nodiscard]] bool shares_host_memory() const override { return false; }

  [[nodiscard]] ir::GraphPtr lower(const ir::Graph& graph) const override {
    const ir::GraphPtr viewed = passes::make_views(graph, [](const ir::Node& reader, std::size_t, const Dims&,
                                                             const Dim&) { return reader.op == ir::Op::MatMul; });
    return passes::fuse_regions(*viewed, {[&](const ir::Node& node) { return !gpu_.left_to_host.contains(node.op); }});
  }

  std::vector<std::unique_ptr<runtime::Kernel>> compile(std::span<const ir::Node* const> nodes,
                                                        SymbolValues typical) override {
    const std::scoped_lock lock(gpu_.mutex_);
    std::vector<std::unique_ptr<runtime::Kernel>> kernels;
    for (const ir::Node* node : nodes) {
      const std::string key = name_ + digest(to_string(*node));
      if (!store_.find(key)) store_.put(key, text("mock {}", ++gpu_.counts.compilations));
      const bool left = gpu_.left_to_host.contains(node->op);
      kernels.push_back(
          left ? nullptr
               : std::make_unique<Kernel>(gpu_, *node, store_.find(key).value(), typical, options_.guards(*node)));
    }
    return kernels;
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override { return gpu_.allocate(bytes); }

  std::shared_ptr<void> upload(const Tensor& tensor) override {
    const std::scoped_lock lock(gpu_.mutex_);
    ++gpu_.counts.uploads;
    const auto copy = std::make_shared<Tensor>(gpu_.transfer(tensor, device()));
    return {copy, copy->data()};
  }

  std::unique_ptr<runtime::Queue> make_queue() override { return std::make_unique<Queue>(gpu_); }

 private:
  MockGpu& gpu_;
  const runtime::BackendOptions& options_;
  runtime::Store& store_;
  std::string name_;
};

std::vector<DeviceInfo> MockGpu::devices() { return {{Device::cuda(), name, "", 0, problem}}; }

std::unique_ptr<runtime::Backend> MockGpu::make_backend(const runtime::BackendOptions& options) {
  if (!problem.empty()) throw Error(ErrorCode::device, problem);
  return std::make_unique<Backend>(*this, options);
}

Tensor MockGpu::transfer(const Tensor& tensor, Device device) {
  const std::scoped_lock lock(mutex_);
  const std::size_t bytes = tensor.bytes();
  const Tensor copy = device.kind == Device::Kind::cuda ? Tensor(tensor.type(), tensor.shape(), allocate(bytes), device)
                                                        : Tensor(tensor.type(), tensor.shape());
  const auto place = [&](const Tensor& of) {
    return of.device().kind == Device::Kind::cuda ? content(of.data(), bytes) : of.data();
  };
  if (bytes != 0) std::memcpy(place(copy), place(tensor), bytes);
  return copy;
}

void MockGpu::flush(void* stream) {
  const std::scoped_lock lock(mutex_);
  const auto found = pending_.find(stream);
  if (found == pending_.end()) return;
  for (const Work& work : std::exchange(found->second, {})) work.run();
}

std::size_t MockGpu::bytes_in_use() {
  const std::scoped_lock lock(mutex_);
  std::size_t bytes = 0;
  for (const auto& block : memory_) bytes += block.second.size();
  return bytes;
}

std::shared_ptr<void> MockGpu::allocate(std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes == 0) return nullptr;
  if (capacity != std::numeric_limits<std::size_t>::max() && bytes_in_use() + bytes > capacity) {
    fail(ErrorCode::out_of_memory, "the mock GPU has no {} bytes left", bytes);
  }
  ++counts.allocations;
  auto* const pages = static_cast<std::byte*>(::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  PROPFAN_ASSERT(pages != MAP_FAILED);
  memory_[pages].assign(bytes, std::byte{0xcd});
  return {pages, [this, bytes](std::byte* first) {
            const std::scoped_lock freeing(mutex_);
            const auto inside = [&](const void* address) { return address >= first && address < first + bytes; };
            for (const auto& stream : pending_) {
              for (const Work& work : stream.second) {
                if (std::ranges::any_of(work.addresses, inside)) breaches.emplace_back("memory in use was freed");
              }
            }
            memory_.erase(first);
            ::munmap(first, bytes);
          }};
}

void* MockGpu::content(const void* address, std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const auto* const first = static_cast<const std::byte*>(address);
  auto block = memory_.upper_bound(first);
  const bool after_first = block != memory_.begin();
  if (after_first) --block;
  if (!after_first || first + bytes > block->first + block->second.size()) {
    breaches.emplace_back("an address is not in device memory");
    throw std::logic_error(breaches.back());
  }
  return block->second.data() + (first - block->first);
}

}  // namespace propfan::testing
