// A result that a kernel stores as some columns of a wider matrix, which is how a Concat needs no copy.
//
//   buffer 0, pitch 96    | column 0: a | column 64: b |      Join(a, b) is the whole, and dense
//                         | a           | b            |      View(Join(b)) reads b
#pragma once

#include <optional>

#include "ir/graph.h"

namespace propfan::ir {

/// Of a node with one result, whose columns are its last axis. Only Joins read such a node.
struct JoinedPart {
  std::int64_t buffer = 0;  // a number that is unique in the graph
  std::int64_t column = 0;
  std::int64_t pitch = 0;

  static constexpr const char* attribute = "joined";

  static std::optional<JoinedPart> of(const Node& node) {
    if (!node.attributes.has(attribute)) return std::nullopt;
    const Ints& all = node.attributes.ints(attribute);
    return JoinedPart{all.at(0), all.at(1), all.at(2)};
  }

  void set_in(Attributes& attributes) const { attributes.set_ints(attribute, {buffer, column, pitch}); }
};

/// The shape of the memory that a node's result lies in.
inline Dims stored_shape(const Node& node, std::size_t result = 0) {
  Dims shape = node.types[result].shape;
  if (const std::optional<JoinedPart> part = JoinedPart::of(node)) shape.back() = part->pitch;
  return shape;
}

}  // namespace propfan::ir
