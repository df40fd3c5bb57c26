// Decides where each operand of a segment lives, and turns sizes into plans.
#include "runtime/segment.h"

#include <algorithm>
#include <unordered_map>

#include "core/log.h"
#include "ir/joined_part.h"
#include "ir/product.h"
#include "runtime/slot.h"

namespace propfan::runtime {
namespace {

/// Enough for a decoder to meet every length again, at some tens of kilobytes each.
constexpr std::size_t plan_limit = 256;

/// Finding the order among more tasks would take long.
constexpr std::size_t most_branching_tasks = 4096;
/// By how much the arena may grow so that branches need not wait for each other's memory.
constexpr std::size_t room_for_branches = 128 << 20;

void collect_symbols(const ir::Node& node, std::vector<int>& symbols) {
  const std::vector<int> used = ir::symbols_used(node);
  symbols.insert(symbols.end(), used.begin(), used.end());
  for (const ir::Expr input : node.inputs) {
    if (input && input.is(ir::Op::View)) collect_symbols(*input.node, symbols);
  }
}

std::uintptr_t view_offset(ir::Expr input, SymbolValues symbols) {
  if (!input || !input.is(ir::Op::View)) return 0;
  return static_cast<std::uintptr_t>(input->attributes.dim("offset").evaluate(symbols)) * size_of(input.element());
}

}  // namespace

bool draws_random_numbers(const ir::Node& node) {
  if (node.op != ir::Op::Fused) return node.op == ir::Op::Random;
  return std::ranges::any_of(node.graphs.at(0)->nodes(),
                             [](const ir::Node* inner) { return inner->op == ir::Op::Random; });
}

Shape result_shape(ir::Expr result, SymbolValues symbols) {
  Shape shape = evaluate(result.shape(), symbols);
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; })) {
    fail(ErrorCode::invalid_input, "the result of {} would have the shape {}", ir::describe(*result.node),
         to_string(shape));
  }
  return shape;
}

std::size_t stored_bytes(ir::Expr result, SymbolValues symbols) {
  Shape shape = result_shape(result, symbols);
  if (const std::optional<ir::JoinedPart> part = ir::JoinedPart::of(*result.node)) shape.back() = part->pitch;
  return Slot::byte_count(result.element(), shape);
}

Segment::Segment(std::vector<Task> tasks, const Liveness& liveness, Target& target)
    : tasks_(std::move(tasks)), operands_(tasks_.size()) {
  const int first_id = tasks_.front().node->id;
  const int last_id = tasks_.back().node->id;
  std::unordered_map<std::size_t, Place> places;
  std::map<std::int64_t, int> shared;
  const auto next_base = [&] {
    return static_cast<std::uint32_t>(first_import_base + imports_.size() + exports_.size());
  };

  for (const Task& task : tasks_) {
    for (const ir::Expr input : task.node->inputs) {
      const ir::Expr stored = input ? storage_of(input) : input;
      if (!stored || stored.is(ir::Op::Constant) || (stored->id >= first_id && !stored.is(ir::Op::Input))) continue;
      if (places.try_emplace(liveness.index(stored), Place{{next_base()}}).second) imports_.push_back(stored);
    }
  }

  for (std::size_t step = 0; step < tasks_.size(); ++step) {
    const ir::Node& node = *tasks_[step].node;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      Place& place = operands_[step].inputs.emplace_back();
      if (!node.inputs[i]) continue;
      const ir::Expr stored = storage_of(node.inputs[i]);
      if (!stored.is(ir::Op::Constant)) {
        place = places.at(liveness.index(stored));
        for (const ir::Expr part : parts_of(node.inputs[i])) {
          const int writer = places.at(liveness.index(part)).writer;
          if (writer >= 0) operands_[step].sources.push_back(static_cast<std::size_t>(writer));
        }
        if (place.temporary >= 0) {
          temporaries_[place.temporary].last = step;
          readers_[place.temporary].push_back(step);
        }
      } else if (tasks_[step].kernel->reads_input(i)) {
        constants_.push_back(target.upload(stored->attributes.tensor("value")));
        place.address.offset = reinterpret_cast<std::uintptr_t>(constants_.back().get());
      }
    }
    for (const ir::Expr result : node.results()) {
      Place place;
      if (liveness.last_reader(result) > last_id) {
        PROPFAN_ASSERT(!ir::JoinedPart::of(node));
        place.address.base = next_base();
        exports_.push_back(result);
      } else {
        place = {{arena_base}, add_temporary(step, shared)};
      }
      place.writer = static_cast<int>(step);
      places[liveness.index(result)] = place;
      operands_[step].outputs.push_back(place);
    }
    collect_symbols(node, operands_[step].symbols);
    symbols_.insert(symbols_.end(), operands_[step].symbols.begin(), operands_[step].symbols.end());
    random_ = random_ || runtime::draws_random_numbers(node);
  }
  std::ranges::sort(symbols_);
  symbols_.erase(std::ranges::unique(symbols_).begin(), symbols_.end());
  if (target.backend().runs_side_by_side()) find_branches();
}

int Segment::add_temporary(std::size_t step, std::map<std::int64_t, int>& shared) {
  const ir::Node& node = *tasks_[step].node;
  const auto index = static_cast<int>(temporaries_.size());
  if (const std::optional<ir::JoinedPart> part = ir::JoinedPart::of(node)) {
    operands_[step].column_bytes = static_cast<std::size_t>(part->column) * size_of(node.type().element);
    if (const auto [known, is_new] = shared.try_emplace(part->buffer, index); !is_new) {
      temporaries_[known->second].last = step;
      readers_[known->second].push_back(step);
      writers_[known->second].push_back(step);
      return known->second;
    }
  }
  temporaries_.push_back({.first = step, .last = step});
  readers_.emplace_back();
  writers_.emplace_back();
  return index;
}

void Segment::find_branches() {
  const auto writes_operands = [](const Task& task) {
    const ir::Node* core = ir::core_of(*task.node);
    return core != nullptr && core->op == ir::Op::CachedAttention;
  };
  if (tasks_.size() > most_branching_tasks || std::ranges::any_of(tasks_, writes_operands)) return;
  Precedence order;
  for (std::size_t step = 0; step < tasks_.size(); ++step) order.add(operands_[step].sources);
  // With so few beside the longest chain, nothing would be gained for the memory.
  if (10 * order.longest_chain() > 9 * tasks_.size()) return;
  branches_ = std::move(order);
  for (std::size_t i = 0; i < temporaries_.size(); ++i) {
    temporaries_[i].readers = readers_[i];
    temporaries_[i].writers = writers_[i];
  }
}

void Segment::place_branches(Plan& plan, std::vector<Lifetime>& buffers) const {
  std::vector<Lifetime> apart = buffers;
  if (const std::size_t bytes = place_in_arena(apart, &*branches_); bytes <= plan.arena_bytes + room_for_branches) {
    plan.arena_bytes = bytes;
    buffers = std::move(apart);
  }
  std::vector<std::vector<std::size_t>> earlier(tasks_.size());
  for (std::size_t step = 0; step < tasks_.size(); ++step) earlier[step] = operands_[step].sources;
  add_reuses(buffers, earlier);
  Precedence order;
  for (std::size_t step = 0; step < tasks_.size(); ++step) {
    if (plan.calls[step] < 0) continue;
    std::vector<std::size_t> calls;
    for (const std::size_t other : earlier[step]) {
      if (plan.calls[other] >= 0) calls.push_back(static_cast<std::size_t>(plan.calls[other]));
    }
    plan.schedule[plan.calls[step]].after = order.add(std::move(calls));
  }
}

void Segment::make_key(SymbolValues symbols, PlanKey& key) const {
  key.resize(symbols_.size());
  for (std::size_t i = 0; i < symbols_.size(); ++i) key[i] = symbols[symbols_[i]];
}

std::shared_ptr<const Plan> Segment::plan(SymbolValues symbols) const {
  PlanKey key;
  make_key(symbols, key);
  std::shared_ptr<const Plan> earlier;
  {
    const std::scoped_lock lock(mutex_);
    if (const auto* known = plans_.find(key)) return *known;
    earlier = newest_;
  }
  // Outside the lock, so that a new shape in one thread does not hold up the others.
  std::shared_ptr<const Plan> plan = make_plan(symbols, earlier.get());
  const std::scoped_lock lock(mutex_);
  if (const auto* known = plans_.find(key)) return *known;
  newest_ = plan;
  plans_.keep_newest(plan_limit - 1);
  return plans_.add(std::move(key), std::move(plan));
}

std::shared_ptr<const Plan> Segment::make_plan(SymbolValues symbols, const Plan* earlier) const {
  const auto plan = std::make_shared<Plan>();
  plan->symbols.assign(symbols.begin(), symbols.end());
  plan->calls.assign(tasks_.size(), -1);
  plan->temporary_bytes.resize(temporaries_.size());
  plan->schedule.reserve(tasks_.size());
  std::vector<Lifetime> buffers = temporaries_;
  std::vector<std::size_t> steps;  // by call
  for (std::size_t step = 0; step < tasks_.size(); ++step) {
    const ir::Node& node = *tasks_[step].node;
    const auto is_same = [&](int symbol) { return symbols[symbol] == earlier->symbols[symbol]; };
    const bool unchanged = earlier != nullptr && std::ranges::all_of(operands_[step].symbols, is_same);
    bool all_empty = true;
    for (std::size_t i = 0; i < node.types.size(); ++i) {
      const ir::Expr result = node.result(static_cast<int>(i));
      const int temporary = operands_[step].outputs[i].temporary;
      std::size_t bytes = 0;
      if (temporary < 0) {
        bytes = Slot::byte_count(result.element(), plan->export_shapes.emplace_back(result_shape(result, symbols)));
      } else {
        bytes = unchanged ? earlier->temporary_bytes[temporary] : stored_bytes(result, symbols);
        buffers[temporary].bytes = plan->temporary_bytes[temporary] = bytes;
      }
      all_empty = all_empty && bytes == 0;
    }
    if (all_empty) continue;
    plan->calls[step] = static_cast<int>(plan->schedule.size());
    Call& call = plan->schedule.emplace_back();
    call.node = &node;
    try {
      call.launch = unchanged ? earlier->schedule[earlier->calls[step]].launch : tasks_[step].kernel->plan(symbols);
    } catch (const Error& error) {
      rethrow_within(error, ir::describe(node));
    }
    buffers.push_back({.bytes = call.launch->workspace_bytes(), .first = step, .last = step});
    steps.push_back(step);
  }
  plan->arena_bytes = place_in_arena(buffers);
  if (branches_) place_branches(*plan, buffers);
  if (log_enabled(Severity::debug)) {
    log_at(Severity::debug, "planned {} launches with {} bytes of scratch, for a peak of {} bytes of live tensors",
           steps.size(), plan->arena_bytes, peak_bytes(std::span(buffers).first(temporaries_.size())));
  }

  const auto address = [&](const Place& place) {
    return place.temporary >= 0 ? Address{arena_base, buffers[place.temporary].offset} : place.address;
  };
  for (std::size_t i = 0; i < steps.size(); ++i) {
    Call& call = plan->schedule[i];
    const Operands& operands = operands_[steps[i]];
    call.inputs.reserve(operands.inputs.size());
    for (std::size_t input = 0; input < operands.inputs.size(); ++input) {
      Address& at = call.inputs.emplace_back(address(operands.inputs[input]));
      if (at.base != 0 || at.offset != 0) at.offset += view_offset(call.node->inputs[input], symbols);
    }
    for (const Place& place : operands.outputs) call.outputs.push_back(address(place));
    call.outputs[0].offset += operands.column_bytes;
    const Lifetime& workspace = buffers[temporaries_.size() + i];
    if (workspace.bytes != 0) call.workspace = {arena_base, workspace.offset};
  }
  return plan;
}

}  // namespace propfan::runtime
