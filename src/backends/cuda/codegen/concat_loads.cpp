// One load for all the parts of a Concat that are in memory: the thread chooses an address, not a value.
#include <algorithm>
#include <bit>

#include "backends/cuda/codegen/value_writer.h"

namespace propfan::cuda {

bool ValueWriter::is_dense_input(ir::Expr value) const {
  if (!has_region() || !value.is(ir::Op::Input)) return false;
  return !node_.inputs[static_cast<std::size_t>(value->attributes.integer("index"))].is(ir::Op::View);
}

Names ValueWriter::load_concat(const ir::Node& node, const Lanes& lanes) {
  const auto count = static_cast<std::int64_t>(lanes.size());
  const auto is_in_memory = [&](ir::Expr part) { return is_dense_input(part); };
  if (!std::has_single_bit(lanes.size()) || !std::ranges::all_of(node.inputs, is_in_memory)) return {};

  const auto axis = static_cast<std::size_t>(node.attributes.integer("axis"));
  Indices offsets;
  std::vector<Condition> is_before_end;
  Dim start;
  for (const ir::Expr part : node.inputs) {
    for (std::int64_t i = 0; i < count; ++i) {
      const Lane& lane = lanes[static_cast<std::size_t>(i)];
      Indices position = lane.position;
      position[axis] = position[axis] - start;
      const Index offset = join_position(position, part.shape());
      const Condition inside = is_below(position[axis], part.shape()[axis]);
      if (i == 0) {
        offsets.push_back(offset);
        is_before_end.push_back(inside);
      }
      const bool follows = offset == offsets.back() + i && offsets.back().known_divisor() % count == 0;
      if (!follows || inside != is_before_end.back() || lane.guard != lanes[0].guard) return {};
    }
    start = start + part.shape()[axis];
  }

  const std::string type = type_name(node.type().element);
  std::string base;
  std::string offset;
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    const auto input = static_cast<std::size_t>(node.inputs[i]->attributes.integer("index"));
    const bool is_last = i + 1 == offsets.size();
    const std::string test = is_last ? "" : code_.holds(is_before_end[i]) + " ? ";
    base += test + code_.request_input(node_, input, type + "::Stored") + (is_last ? "" : " : ");
    offset += test + code_.index(offsets[i]) + (is_last ? "" : " : ");
  }
  const std::string wanted = code_.holds(lanes[0].guard);
  const std::string loaded =
      code_.define("auto", text("Elements<{}, {}>::load(({}) + ({}), {})", type, count, base, offset, wanted));
  Names names;
  for (std::int64_t i = 0; i < count; ++i) names.push_back(text("{}[{}]", loaded, i));
  return names;
}

}  // namespace propfan::cuda
