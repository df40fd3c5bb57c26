// Decides whether a run is a step, and gives the step's program its buffers, lengths and sizes.
#include "runtime/stepper.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/types.h"

namespace propfan::runtime {
namespace {

/// Inputs on the host up to this size go to the device in one copy.
constexpr std::size_t small_bytes = std::size_t{16} << 10U;

template <class Integer>
std::uint64_t sum_row(const void* data, std::int64_t row, std::int64_t count) {
  const Integer* first = static_cast<const Integer*>(data) + (row * count);
  return std::reduce(first, first + count, std::uint64_t{0},
                     [](auto a, auto b) { return static_cast<std::uint64_t>(a) + static_cast<std::uint64_t>(b); });
}

/// An input that only states a size.
void state_size(Slot& slot, std::int64_t size) { slot.reset(DataType::uint8, {0, size}); }

}  // namespace

void Stepper::set_carries(std::vector<passes::Carry> carries) {
  carries_ = std::move(carries);
  std::ranges::sort(carries_, {}, &passes::Carry::input);
  candidates_ = programs_->candidates(carries_);
  program_ = nullptr;
}

void Stepper::switch_to(std::shared_ptr<StepPrograms> programs) {
  drop_caches();
  program_ = nullptr;
  runners_.clear();
  programs_ = std::move(programs);
}

Stepper::Runners& Stepper::runners(const StepProgram& program) {
  return runners_.try_emplace(&program, program, executor_).first->second;
}

Stepper::Choice Stepper::select(std::span<Slot> inputs, SymbolValues symbols) {
  sizes_.assign(symbols.begin(), symbols.end());
  for (const passes::Control& control : programs_->controls()) {
    Slot& input = inputs[control.input];
    convert(executor_.on_host(input), input.type, &sizes_.emplace_back(), DataType::int64, 1);
    if (sizes_.back() < 0) return Choice::ordinary;
  }
  sizes_.push_back(0);
  if (program_ == nullptr || !program_->accepts(sizes_)) program_ = programs_->find(candidates_, sizes_);
  if (program_ == nullptr || !read_lengths(inputs)) return Choice::ordinary;

  const passes::StepGraph& step = program_->step;
  after_run_.rows = step.growth.present.evaluate(sizes_);
  after_run_.lengths = lengths_;
  for (std::int64_t& length : after_run_.lengths) length += step.growth.added.evaluate(sizes_);
  // A step that goes back would write over rows that must outlast its failure.
  if (!is_committed_ || lengths_ != committed_.lengths || buffers_[0].shape[2] != sizes_.back()) return Choice::enter;
  const bool is_alike =
      program_ == entered_ || (step.caches == entered_->step.caches && step.growth.form == entered_->step.growth.form);
  return is_alike ? Choice::resume : Choice::enter;
}

bool Stepper::read_lengths(std::span<Slot> inputs) {
  const passes::Growth& growth = program_->step.growth;
  const std::int64_t past = growth.past.evaluate(sizes_);
  const std::int64_t last = std::min(past, growth.keys.evaluate(sizes_) - growth.added.evaluate(sizes_));
  lengths_.assign(growth.batch.evaluate(sizes_), past);
  for (const passes::RowSum& sum : growth.lengths) {
    Slot& input = inputs[sum.input];
    const void* data = executor_.on_host(input);
    const std::int64_t count = element_count(input.shape) / std::ssize(lengths_);
    for (std::int64_t row = 0; row < std::ssize(lengths_); ++row) {
      const std::uint64_t total = input.type == DataType::int64 ? sum_row<std::int64_t>(data, row, count)
                                                                : sum_row<std::int32_t>(data, row, count);
      const auto length = static_cast<std::int64_t>(total + static_cast<std::uint64_t>(sum.offset.evaluate(sizes_)));
      if (length < 0 || length > last || (&sum != growth.lengths.data() && length != lengths_[row])) return false;
      lengths_[row] = length;
    }
  }
  return true;
}

void Stepper::enter(std::span<const Slot> inputs) {
  drop_caches();
  const Releasing entry(&runners(*program_).entry);
  const std::vector<passes::Cache>& caches = program_->step.caches;
  for (std::size_t i = 0; i < caches.size(); ++i) entry->inputs[i] = inputs[caches[i].ports.input];
  if (program_->step.growth.form == passes::Growth::Form::overwrite) {
    as_entered_.assign(entry->inputs.begin(), entry->inputs.end() - 1);
  }
  state_size(entry->inputs.back(), sizes_.back());
  entry->bind();
  entry->run();
  buffers_ = entry->outputs;
  for (Slot& buffer : buffers_) {
    executor_.on_device(buffer);
    buffer.host.reset();
  }
  entered_ = program_;
}

void Stepper::narrow(std::span<const Slot> inputs, std::span<Slot> own) {
  const std::vector<passes::Cache>& wanted = program_->step.narrowed;
  // Memory that a slot holds never changes, and is not handed out again.
  const auto is_same = [&](const passes::Cache& cache, const Slot& last) {
    const Slot& input = inputs[cache.ports.input];
    return input.device == last.device && input.shape == last.shape;
  };
  if (narrowed_for_ != program_ || !std::ranges::equal(wanted, wide_, is_same)) {
    narrowed_for_ = nullptr;
    wide_.clear();
    for (const passes::Cache& cache : wanted) wide_.push_back(inputs[cache.ports.input]);
    const Releasing runner(&runners(*program_).narrowing.value());
    std::ranges::copy(wide_, runner->inputs.begin());
    runner->bind();
    runner->run();
    narrowed_ = runner->outputs;
    // The caller may change its memory, and give it again.
    std::erase_if(wide_, [](const Slot& input) { return !input.device || is_borrowed(input.device); });
    narrowed_for_ = program_;
  }
  for (std::size_t i = 0; i < wanted.size(); ++i) own[wanted[i].ports.input] = narrowed_[i];
}

void Stepper::upload(std::span<const Slot> inputs, std::span<Slot> own) {
  const passes::StepGraph& step = program_->step;
  staging_.clear();
  staged_.clear();
  std::size_t end = 0;
  // Reserves the room for an input, and returns that for its first `bytes`.
  const auto stage = [&](std::size_t input, std::size_t bytes) {
    const std::size_t offset = (end + buffer_alignment - 1) / buffer_alignment * buffer_alignment;
    staged_.emplace_back(input, offset);
    end = offset + own[input].bytes();
    if (bytes != 0) staging_.resize(offset + bytes);
    return bytes != 0 ? staging_.data() + offset : nullptr;
  };
  const auto stage_from = [&](std::size_t input, const void* data, std::size_t bytes) {
    if (void* to = stage(input, data != nullptr ? bytes : 0)) std::memcpy(to, data, bytes);
  };
  stage_from(inputs.size(), lengths_.data(), own[inputs.size()].bytes());
  for (std::size_t i = 0, input = inputs.size() + 1; i < step.sizes.size(); ++i, ++input) {
    auto* values = reinterpret_cast<std::int64_t*>(stage(input, own[input].bytes()));
    for (const Dim& size : step.sizes[i]) *values++ = size.evaluate(sizes_);
  }
  for (std::size_t i = 0; i < inputs.size() && !executor_.shares_host_memory(); ++i) {
    const bool is_on_host = own[i].host && !own[i].device && own[i].type != DataType::string;
    if (is_on_host && program_->reads[i] && own[i].bytes() <= small_bytes)
      stage_from(i, own[i].host.get(), own[i].bytes());
  }
  // These come last, so that the copy can end before their padding.
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (step.is_flat[i] && program_->reads[i]) stage_from(i, inputs[i].host.get(), inputs[i].bytes());
  }

  const std::shared_ptr<void> block = executor_.acquire(end);
  executor_.copy(block.get(), staging_.data(), staging_.size(), Direction::to_device);
  for (const auto& [input, offset] : staged_) {
    own[input].device = {block, static_cast<std::byte*>(block.get()) + offset};
    const bool is_left = input < inputs.size() && !inputs[input].host;
    if (is_left) executor_.copy_out(inputs[input], own[input].device.get(), false);
  }
}

void Stepper::run(std::span<const Slot> inputs, std::span<Slot> outputs, std::span<const Destination> destinations) {
  const passes::StepGraph& step = program_->step;
  const Releasing runner(&runners(*program_).step);
  std::vector<Slot>& own = runner->inputs;
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (i < inputs.size() && !step.is_flat[i]) {
      own[i] = inputs[i];
    } else {
      const ir::Type& type = step.graph->inputs()[i].value.type();
      own[i].kind = Value::Kind::tensor;
      own[i].type = type.element;
      evaluate_into(own[i].shape, type.shape, sizes_);
    }
  }
  for (std::size_t i = 0; i < buffers_.size(); ++i) own[step.caches[i].ports.input] = buffers_[i];
  if (!step.narrowed.empty()) narrow(inputs, own);
  upload(inputs, own);
  runner->bind();
  runner->run(destinations);
  std::ranges::swap_ranges(runner->outputs, outputs);
  for (const passes::Cache& cache : step.caches) {
    Slot& output = outputs[cache.ports.output];
    output.release();
    output.type = inputs[cache.ports.input].type;
    output.shape[2] = after_run_.rows;
  }
}

void Stepper::commit() {
  std::swap(committed_, after_run_);
  is_committed_ = true;
}

std::vector<std::pair<passes::Carry, Slot>> Stepper::copy_caches(bool after_run) {
  Extent& extent = after_run ? after_run_ : committed_;
  const Releasing exit(&runners(*entered_).exit);
  const auto next = std::ranges::copy(buffers_, exit->inputs.begin()).out;
  state_size(next[0], extent.rows);
  next[1].assign(make_integers(DataType::int64, {std::ssize(extent.lengths)}, extent.lengths));
  std::ranges::copy(as_entered_, next + 2);
  exit->bind();
  exit->run();
  std::vector<std::pair<passes::Carry, Slot>> caches;
  caches.reserve(buffers_.size());
  for (const Slot& cache : exit->outputs) caches.emplace_back(entered_->step.caches[caches.size()].ports, cache);
  return caches;
}

void Stepper::drop_caches() {
  buffers_.clear();
  as_entered_.clear();
  narrowed_.clear();
  wide_.clear();
  narrowed_for_ = nullptr;
  is_committed_ = false;
}

}  // namespace propfan::runtime
