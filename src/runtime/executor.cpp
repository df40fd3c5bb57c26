// A context's queue and memory, and copies between host and device.
#include "runtime/executor.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>

#include "ir/scalar_math.h"

namespace propfan::runtime {
namespace {

/// A block that this many runs have not used is given back when another has to be allocated.
constexpr std::uint64_t idle_runs = 64;
constexpr std::size_t few_blocks = 256;
/// From this size on, a free block serves any smaller request. A tensor that grows in a Loop would otherwise leave a
/// block of each size behind.
constexpr std::size_t large_block = std::size_t{1} << 20U;

/// The system clears every page of a large host allocation again, so such results are pooled. Huge ones, such as a
/// prompt's logits, are not worth holding.
constexpr std::size_t most_pooled_host_bytes = std::size_t{32} << 20U;

/// Powers of two up to 1 MiB, then four sizes to each doubling.
std::size_t block_size(std::size_t bytes) {
  const std::size_t power = std::bit_ceil(std::max(bytes, memory_alignment));
  const std::size_t step = power <= std::size_t{1} << 20U ? power : power / 8;
  return (bytes + step - 1) / step * step;
}

/// SplitMix64: kernels add stream numbers to a key, so the keys of two runs must be far apart.
std::uint64_t next_key(std::uint64_t& state) { return scalar::mix(state += 0x9e3779b97f4a7c15ULL); }

}  // namespace

Executor::Scope::Scope(Executor& executor, std::optional<Stream> stream) : executor_(executor) {
  executor.queue_->begin(stream);
  executor.is_captured_ = executor.queue_->is_captured();
  executor.started_ = false;
  ++executor.scopes_;
}

Executor::Executor(Backend& backend, std::uint64_t seed, std::shared_ptr<ResultPool> results)
    : generator{.state = {.seeded = seed}},
      backend_(backend),
      shared_(backend.shares_host_memory()),
      memory_device_(shared_ ? Device::cpu() : backend.device()),
      results_(std::move(results)),
      queue_(backend.make_queue()) {}

bool Executor::has_overflowed() const {
  return std::ranges::any_of(queue_->overflows, [&](const ir::Site& site) { return !tolerated.contains(site); });
}

std::vector<ir::Site> Executor::take_overflows() {
  std::vector<ir::Site> sites = std::exchange(queue_->overflows, {});
  std::erase_if(sites, [&](const ir::Site& site) { return tolerated.contains(site); });
  return sites;
}

Queue& Executor::work() {
  busy_ = true;
  started_ = true;
  return *queue_;
}

void Executor::copy(void* to, const void* from, std::size_t bytes, Direction direction) {
  if (bytes != 0) work().copy(to, from, bytes, direction);
}

void Executor::synchronize() {
  if (!busy_) return;
  busy_ = false;
  queue_->synchronize();
}

void Executor::abandon() noexcept {
  try {
    if (started_) synchronize();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the error that made the run stop is the one to report
  }
}

void Executor::refuse_capture(const char* reason) const {
  if (is_captured_) fail(ErrorCode::invalid_argument, "this run {}, so its stream cannot be captured", reason);
}

void Executor::finish() {
  if (!busy_) return;
  const Scope scope(*this, std::nullopt);
  synchronize();
}

void* Executor::arena(std::size_t bytes) {
  if (bytes <= callers_arena_.size()) return callers_arena_.data();
  if (bytes > arena_bytes_) {
    // Sizes that creep up, as a decoder's do, must not cost a new arena for each step.
    const std::size_t size = arena_ ? block_size(bytes) : bytes;
    drop_arena();
    arena_ = allocate(size);
    arena_bytes_ = size;
  }
  return hold_if_captured(arena_).get();
}

std::shared_ptr<void> Executor::hold_if_captured(std::shared_ptr<void> memory) {
  if (is_captured_) captured_.insert(memory);
  return memory;
}

std::shared_ptr<void> Executor::acquire(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const std::size_t size = block_size(bytes);
  Blocks& same = blocks_[size];
  // A sequence holds a block for each item. Among many, the search goes on where it stopped, and starts over seldom
  // enough to cost a few steps for each call, but often enough that at most a quarter of them is free.
  if (same.scope != scopes_ || same.all.size() <= few_blocks || 4 * same.calls >= same.all.size()) {
    same.scope = scopes_;
    same.next = same.calls = 0;
  }
  for (++same.calls; same.next < same.all.size(); ++same.next) {
    Block& block = same.all[same.next];
    if (block.memory.use_count() == 1) {
      block.last_used = scopes_;
      return hold_if_captured(block.memory);
    }
  }
  if (size >= large_block) {
    if (std::shared_ptr<void> larger = take_larger_block(size)) return hold_if_captured(std::move(larger));
    drop_blocks(scopes_, large_block);
  }
  if (scopes_ >= last_sweep_ + idle_runs) {
    last_sweep_ = scopes_;
    drop_blocks(scopes_ - idle_runs);
  }
  // The count of references must be the executor's alone, whatever the back end keeps.
  const auto owner = std::make_shared<std::shared_ptr<void>>(allocate(size));
  return hold_if_captured(same.all.emplace_back(Block{{owner, owner->get()}, scopes_}).memory);
}

std::shared_ptr<void> Executor::allocate_result(std::size_t bytes) {
  const bool is_pooled = shared_ ? bytes >= large_block && bytes <= most_pooled_host_bytes : bytes > 0;
  if (!results_ || !is_pooled) return allocate(bytes);
  const std::size_t size = block_size(bytes);
  std::shared_ptr<void> memory = results_->take(size);
  return memory ? memory : results_->adopt(allocate(size), size);
}

std::shared_ptr<void> Executor::allocate(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  try {
    return backend_.allocate(bytes);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory) throw;
  }
  drop_idle_memory();
  return backend_.allocate(bytes);
}

void Executor::drop_arena() {
  if (arena_) synchronize();
  arena_.reset();
  arena_bytes_ = 0;
}

std::shared_ptr<void> Executor::take_larger_block(std::size_t size) {
  for (auto larger = blocks_.upper_bound(size); larger != blocks_.end(); ++larger) {
    for (Block& block : larger->second.all) {
      if (block.memory.use_count() != 1) continue;
      block.last_used = scopes_;
      return block.memory;
    }
  }
  return nullptr;
}

void Executor::drop_blocks(std::uint64_t unused_since, std::size_t least_bytes) {
  const auto idle = [&](const Block& block) {
    return block.memory.use_count() == 1 && block.last_used <= unused_since;
  };
  for (auto& [size, blocks] : blocks_) {
    if (size < least_bytes || std::ranges::none_of(blocks.all, idle)) continue;
    synchronize();
    std::erase_if(blocks.all, idle);
  }
}

void Executor::release_memory() {
  finish();
  drop_idle_memory();
}

std::size_t Executor::idle_bytes() const {
  std::size_t bytes = arena_bytes_;
  for (const auto& [size, blocks] : blocks_) {
    for (const Block& block : blocks.all) bytes += block.memory.use_count() == 1 ? size : 0;
  }
  return bytes;
}

void Executor::drop_idle_memory() {
  drop_blocks(scopes_);
  drop_arena();
  if (results_) results_->free_idle_memory();
}

void Executor::set_arena(void* data, std::size_t bytes) {
  if (arena_) finish();
  drop_arena();
  callers_arena_ = {static_cast<std::byte*>(data), data != nullptr ? bytes : 0};
}

void* Executor::on_device(Slot& slot) {
  if (shared_ && !slot.device) slot.device = slot.host;
  if (slot.device ? !is_aligned(slot.device.get()) : slot.host != nullptr) stage(slot);
  return hold_if_captured(slot.device).get();
}

void Executor::stage(Slot& slot) {
  std::shared_ptr<void> memory = acquire(slot.bytes());
  copy_out(slot, memory.get(), false);
  slot.device = std::move(memory);
  if (shared_) slot.host.reset();
}

void* Executor::on_host(Slot& slot) {
  if (is_borrowed(slot.host)) refuse_capture("reads an input on the host");
  if (slot.host || !slot.device) return slot.host.get();
  if (shared_) {
    synchronize();
    slot.host = slot.device;
  } else {
    const auto tensor = std::make_shared<Tensor>(slot.type, slot.shape);
    copy(tensor->data(), slot.device.get(), tensor->bytes(), Direction::to_host);
    synchronize();
    slot.host = {tensor, tensor->data()};
  }
  return slot.host.get();
}

Value Executor::to_value(Slot& slot, bool anywhere) {
  if (slot.kind == Value::Kind::none) return {};
  if (slot.kind == Value::Kind::sequence) {
    std::vector<Tensor> items(slot.sequence.begin(), slot.sequence.end());
    for (Tensor& tensor : items) {
      if (anywhere || tensor.device().kind != Device::Kind::cuda) continue;
      Slot item;
      item.assign(tensor);
      tensor = to_value(item, false).tensor();
    }
    return items;
  }
  if (slot.bytes() == 0) return Tensor(slot.type, slot.shape);
  if (anywhere && slot.device) return Tensor(slot.type, slot.shape, slot.device, memory_device_);
  on_host(slot);
  return Tensor(slot.type, slot.shape, slot.host);
}

void Executor::copy_out(const Slot& slot, void* to, bool to_host) {
  const std::size_t bytes = slot.bytes();
  if (bytes == 0) return;
  if (slot.type == DataType::string) {
    std::copy_n(static_cast<const std::string*>(slot.host.get()), element_count(slot.shape),
                static_cast<std::string*>(to));
  } else if (slot.device) {
    copy(to, hold_if_captured(slot.device).get(), bytes, to_host ? Direction::to_host : Direction::within_device);
  } else if (to_host) {
    refuse_capture("has an output that the host writes");
    // An earlier run may still be copying into the same buffer.
    synchronize();
    std::memcpy(to, slot.host.get(), bytes);
  } else {
    copy(to, slot.host.get(), bytes, Direction::to_device);
  }
}

ir::RandomKeys Executor::next_random_keys() {
  refuse_capture("draws random numbers, which a replay would repeat");
  // A forked worker inherits its parent's contexts.
  if (!generator.is_seeded && generator.process != ::getpid()) {
    std::random_device system;
    generator.state.unseeded = std::uniform_int_distribution<std::uint64_t>()(system);
    generator.process = ::getpid();
  }
  return {next_key(generator.state.unseeded), next_key(generator.state.seeded)};
}

void Executor::seed(std::uint64_t seed) { generator = {{seed, seed}, true}; }

}  // namespace propfan::runtime
