// Decides whether a run is a step, and gives the step's program its buffers, lengths and sizes.
#include "runtime/stepper.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <ranges>

#include "core/types.h"

namespace propfan::runtime {
namespace {

/// Inputs on the host up to this size go to the device in one copy.
constexpr std::size_t small_bytes = std::size_t{16} << 10U;
/// Formulas of lengths take it that no int32 wraps.
constexpr std::int64_t largest_sum = std::int64_t{1} << 30U;

/// Of `count` elements from `first` on.
template <class Integer>
std::int64_t sum_of(const void* data, std::int64_t first, std::int64_t count) {
  const Integer* start = static_cast<const Integer*>(data) + first;
  const auto add = [](auto a, auto b) { return static_cast<std::uint64_t>(a) + static_cast<std::uint64_t>(b); };
  return static_cast<std::int64_t>(std::reduce(start, start + count, std::uint64_t{0}, add));
}

/// An input that only states a size.
void state_size(Slot& slot, std::int64_t size) { slot.reset(DataType::uint8, {0, size}); }

}  // namespace

void Stepper::Extent::write(std::int64_t* to) const {
  for (std::size_t row = 0; row < lengths.size(); ++row) {
    *to++ = lengths[row];
    if (!firsts.empty()) *to++ = firsts[row];
  }
}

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
  if (program_ == nullptr) return Choice::ordinary;

  const std::size_t count = program_->step.growths.size();
  before_run_.resize(count);
  after_run_.resize(count);
  with_sum_ = sizes_;
  with_sum_.push_back(0);
  for (std::size_t i = 0; i < count; ++i) {
    if (!read_lengths(inputs, i)) return Choice::ordinary;
  }
  if (!can_resume()) return Choice::enter;
  for (std::size_t i = 0; i < count; ++i) {
    std::vector<std::int64_t>& firsts = after_run_[i].firsts;
    before_run_[i].firsts = committed_[i].firsts;
    std::ranges::transform(firsts, committed_[i].firsts, firsts.begin(), std::plus());
  }
  return Choice::resume;
}

bool Stepper::can_resume() const {
  const passes::StepGraph& step = program_->step;
  if (!is_committed_ || buffers_[0].shape[2] != sizes_.back()) return false;
  const auto are_alike = [](const passes::Growth& a, const passes::Growth& b) {
    return a.form == b.form && a.slides() == b.slides();
  };
  const passes::StepGraph& last = entered_->step;
  if (&step != &last && (step.caches != last.caches || !std::ranges::equal(step.growths, last.growths, are_alike))) {
    return false;
  }
  const std::int64_t room = sizes_.back() - step.added().evaluate(sizes_);
  return std::ranges::equal(before_run_, committed_, [&](const Extent& wanted, const Extent& own) {
    // A step that goes back would write over rows that must outlast its failure.
    if (wanted.lengths != own.lengths) return false;
    const auto fits = [&](std::int64_t first, std::int64_t length) { return first + length <= room; };
    return own.firsts.empty() || std::ranges::equal(own.firsts, own.lengths, fits);
  });
}

bool Stepper::read_lengths(std::span<Slot> inputs, std::size_t index) {
  const passes::Growth& growth = program_->step.growths[index];
  const std::int64_t batch = growth.batch.evaluate(sizes_);
  const std::int64_t past = growth.past.evaluate(sizes_);
  const std::int64_t added = growth.added.evaluate(sizes_);
  const std::int64_t last = std::min(past, growth.keys.evaluate(sizes_) - added);
  Extent& before = before_run_[index];
  Extent& after = after_run_[index];
  before.lengths.assign(batch, past);
  before.firsts.assign(growth.slides() ? batch : 0, 0);
  after = before;
  after.rows = growth.present.evaluate(sizes_);
  const auto add_up = [&](int input, std::int64_t first, std::int64_t count) {
    const auto sum = inputs[input].type == DataType::int64 ? sum_of<std::int64_t> : sum_of<std::int32_t>;
    return sum(executor_.on_host(inputs[input]), first, count);
  };
  for (std::int64_t row = 0; row < batch; ++row) {
    std::int64_t& length = before.lengths[row];
    // Backwards, so that the sum which says how many rows are dropped is left.
    for (const passes::RowSum& sum : std::views::reverse(growth.lengths)) {
      const std::int64_t count = element_count(inputs[sum.input].shape);
      with_sum_.back() = count == 1 ? add_up(sum.input, 0, 1) : add_up(sum.input, row * (count / batch), count / batch);
      if (with_sum_.back() < -largest_sum || with_sum_.back() > largest_sum) return false;
      const std::int64_t own = sum.length.evaluate(with_sum_);
      if (own < 0 || own > last || (&sum != &growth.lengths.back() && own != length)) return false;
      length = own;
    }
    for (const int input : growth.shown) {
      for (std::int64_t key = length; key < length + added; ++key) {
        if (add_up(input, (row * inputs[input].shape[1]) + key, 1) != 1) return false;
      }
    }
    const std::int64_t dropped = growth.dropped.evaluate(with_sum_);
    after.lengths[row] = length + added - dropped;
    if (dropped < 0 || after.lengths[row] < 0 || after.lengths[row] > after.rows) return false;
    if (growth.slides()) after.firsts[row] = dropped;
  }
  return true;
}

void Stepper::enter(std::span<const Slot> inputs) {
  drop_caches();
  const Releasing entry(&runners(*program_).entry);
  const std::vector<passes::Cache>& caches = program_->step.caches;
  for (std::size_t i = 0; i < caches.size(); ++i) entry->inputs[i] = inputs[caches[i].ports.input];
  if (program_->step.is_fixed()) {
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
  std::size_t extra = inputs.size();
  const auto stage_integers = [&] {
    const std::size_t input = extra++;
    return reinterpret_cast<std::int64_t*>(stage(input, own[input].bytes()));
  };
  for (const Extent& extent : before_run_) extent.write(stage_integers());
  for (const Dims& sizes : step.sizes) {
    std::int64_t* values = stage_integers();
    for (const Dim& size : sizes) *values++ = size.evaluate(sizes_);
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
    output.shape[2] = after_run_[cache.growth].rows;
  }
}

void Stepper::commit() {
  std::swap(committed_, after_run_);
  is_committed_ = true;
}

std::vector<std::pair<passes::Carry, Slot>> Stepper::copy_caches(bool after_run) {
  const Releasing exit(&runners(*entered_).exit);
  auto next = std::ranges::copy(buffers_, exit->inputs.begin()).out;
  for (const Extent& extent : after_run ? after_run_ : committed_) {
    const Shape shape = {std::ssize(extent.lengths), extent.firsts.empty() ? 1 : 2};
    std::vector<std::int64_t> lengths(element_count(shape));
    extent.write(lengths.data());
    state_size(*next++, extent.rows);
    next++->assign(make_integers(DataType::int64, shape, lengths));
  }
  std::ranges::copy(as_entered_, next);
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
