// The default behaviour of a Queue: work is done on the host by the time a call returns.
#include "runtime/backend.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "passes/precision/precision.h"

namespace propfan::runtime {
namespace {

class PlainReplay final : public Replay {
 public:
  PlainReplay(Queue& queue, const Schedule& schedule) : queue_(queue), schedule_(schedule) {
    std::size_t most = 0;
    for (const Call& call : schedule) most = std::max(most, call.inputs.size() + call.outputs.size());
    pointers_.resize(most);
  }

  void run(std::span<void* const> bases) override {
    const auto resolve = [&](const Address& address) {
      return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(bases[address.base]) + address.offset);
    };
    for (const Call& call : schedule_) {
      queue_.stopper.check();
      const std::span inputs(pointers_.data(), call.inputs.size());
      const std::span outputs(pointers_.data() + inputs.size(), call.outputs.size());
      std::ranges::transform(call.inputs, inputs.begin(), resolve);
      std::ranges::transform(call.outputs, outputs.begin(), resolve);
      call.launch->run(queue_, {inputs, outputs, resolve(call.workspace)});
    }
  }

 private:
  Queue& queue_;
  const Schedule& schedule_;
  std::vector<void*> pointers_;
};

}  // namespace

std::unique_ptr<Replay> Queue::prepare(const Schedule& schedule) {
  return std::make_unique<PlainReplay>(*this, schedule);
}

void Queue::copy(void* to, const void* from, std::size_t bytes, Direction /*direction*/) {
  if (bytes != 0) std::memcpy(to, from, bytes);
}

double Queue::time(const std::function<void()>& enqueue) {
  synchronize();
  const auto start = std::chrono::steady_clock::now();
  enqueue();
  synchronize();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

void Queue::report_overflow(ir::Site site) {
  if (std::ranges::count(overflows, site) == 0) overflows.push_back(std::move(site));
}

bool BackendOptions::guards(const ir::Node& node) const {
  return passes::has_float16(precision) && node.type().element == DataType::float16 &&
         !ir::stands_only_for(node, model_halves);
}

}  // namespace propfan::runtime
