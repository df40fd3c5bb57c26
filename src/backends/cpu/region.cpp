// Runs a fused region: all its steps on one block of elements, then on the next, so that only the result is written.
#include "backends/cpu/region.h"

#include "core/types.h"

namespace propfan::cpu {
namespace {

/// Whether a load would give this block what it gave the one before.
bool still_holds(const Step& step, Index first, Index count) {
  return step.holds &&
         (first - block_elements) % step.axes.back().size + block_elements + count <= step.axes.back().size;
}

}  // namespace

/// The addresses that one task works on.
struct Region::Memory {
  const Arguments& arguments;
  std::byte* scratch;

  /// Of element `first`, which in the scratch memory is the start of the block.
  [[nodiscard]] std::byte* at(const Place& place, Index first) const {
    const void* base = place.base == Place::Base::scratch     ? scratch
                       : place.base == Place::Base::input     ? arguments.inputs[place.input]
                       : place.base == Place::Base::output    ? arguments.outputs[0]
                       : place.base == Place::Base::workspace ? arguments.workspace
                                                              : nullptr;
    const Index shift = place.period > 0 ? (first / place.period * place.leap) +
                                               (first % place.period * static_cast<Index>(size_of(place.type)))
                                         : first * place.advance;
    return reinterpret_cast<std::byte*>(reinterpret_cast<std::intptr_t>(base) + place.offset + shift);
  }
};

Region::Region(const Resources& resources, const ir::Node& node, const ir::Graph& body, SymbolValues symbols)
    : resources_(resources), node_(node), program_(translate_region(resources.simd, body, symbols)) {}

Index Region::workspace_bytes() const {
  Index scratch = 0;
  for (const Pass& pass : program_.passes) scratch = std::max(scratch, split(pass).threads() * pass.scratch_bytes);
  return program_.workspace_bytes + scratch;
}

void Region::run(const Arguments& arguments) const {
  for (const Pass& pass : program_.passes) run_pass(pass, arguments);
}

void Region::run_earlier_passes(const Arguments& arguments) const {
  for (const Pass& pass : std::span(program_.passes).first(program_.passes.size() - 1)) run_pass(pass, arguments);
}

void Region::set_up(const Pass& pass, const Arguments& arguments, std::byte* scratch) const {
  const Memory memory{.arguments = arguments, .scratch = scratch};
  for (const Step& step : pass.setup) {
    run_step(step, memory, 0, std::min(block_elements + step.result.period, pass.count));
  }
}

void Region::sweep(const Pass& pass, const Arguments& arguments, std::byte* scratch, Index begin, Index end) const {
  const Memory memory{.arguments = arguments, .scratch = scratch};
  for (Index first = begin, count = 0; first < end; first += count) {
    const bool follows_whole_block = count == block_elements;
    count = std::min(block_elements, end - first);
    if (pass.row > 0) count = std::min(count, pass.row - (first % pass.row));
    for (const Step& step : pass.steps) {
      if (!follows_whole_block || !still_holds(step, first, count)) run_step(step, memory, first, count);
    }
  }
}

Split Region::split(const Pass& pass) const {
  return {resources_, divide_up(pass.count, block_elements), 30 * static_cast<double>(pass.steps.size() + 1)};
}

void Region::run_pass(const Pass& pass, const Arguments& arguments) const {
  if (const Step& last = pass.steps.back(); last.kind == Step::Kind::load && pass.steps.size() == 1) {
    const Memory memory{.arguments = arguments, .scratch = nullptr};
    copy_all(resources_, memory.at(last.operands[0], 0), last.axes, last.result.advance, memory.at(last.result, 0));
    return;
  }
  std::byte* slots = static_cast<std::byte*>(arguments.workspace) + program_.workspace_bytes;
  split(pass).run([&](Index begin, Index end, int slot) {
    std::byte* scratch = slots + (slot * pass.scratch_bytes);
    set_up(pass, arguments, scratch);
    sweep(pass, arguments, scratch, begin * block_elements, std::min(end * block_elements, pass.count));
  });
}

void Region::run_step(const Step& step, const Memory& memory, Index first, Index count) const {
  std::byte* result = memory.at(step.result, first);
  const Place& source = step.operands[0];
  if (step.kind == Step::Kind::load) {
    if (source.type == DataType::float32 && step.axes.back().stride == 0 && step.axes.back().size >= line_floats) {
      const auto* numbers = reinterpret_cast<const float*>(memory.at(source, 0));
      auto* to = reinterpret_cast<float*>(result);
      return for_each_stretch(step.axes, first, count, [&](Index offset, Index length) {
        resources_.simd.fill(std::exchange(to, to + length), length, numbers[offset]);
      });
    }
    return copy_stretch(memory.at(source, 0), step.axes, source.advance, first, count, result);
  }
  std::array<const void*, 3> operands = {nullptr, step.numbers.data(), step.numbers.data()};
  for (std::size_t i = 0; i < operands.size() && step.operands[i].type != DataType::undefined; ++i) {
    operands[i] = memory.at(step.operands[i], first);
  }
  if (step.kind == Step::Kind::map) return step.function(operands.data(), result, count);
  if (step.kind == Step::Kind::convert) {
    return convert(operands[0], source.type, result, step.result.type, count, step.saturate);
  }
  const auto* indices = static_cast<const Index*>(operands[0]);
  const auto* sizes = static_cast<const Index*>(operands[1]);
  if (resources_.simd.wrap_indices(indices, sizes, reinterpret_cast<Index*>(result), count)) return;
  for (Index i = 0; i < count; ++i) checked_index(node_, indices[i], sizes[i]);
}

KernelPtr make_region(const Resources& resources, const ir::Node& node) {
  return make_kernel("blocks", [&](SymbolValues symbols) {
    Region region(resources, node, *node.graphs[0], symbols);
    const Index bytes = region.workspace_bytes();
    return make_launch([region = std::move(region)](const Arguments& arguments) { region.run(arguments); }, bytes);
  });
}

}  // namespace propfan::cpu
