// The functions behind Host nodes. Each comment gives (inputs) {attributes} -> results; engine files store the names.
#pragma once

#include <span>

#include "ir/graph.h"
#include "propfan/value.h"

namespace propfan::eval::host {

/// A missing input is an empty Value.
struct Arguments {
  const ir::Node& node;
  std::span<const Value> values;

  [[nodiscard]] bool has(std::size_t index) const {
    return index < values.size() && values[index].kind() != Value::Kind::none;
  }
  /// These throw if there is none. An engine file can give a function any operands.
  [[nodiscard]] const Value& value(std::size_t index) const;
  [[nodiscard]] const Tensor& tensor(std::size_t index, std::size_t least_rank = 0) const;
  [[nodiscard]] const ir::Attributes& attributes() const { return node.attributes; }
};

using Results = std::vector<Value>;

// containers.cpp
Results sequence(const Arguments& arguments);              // (items…) -> sequence
Results sequence_at(const Arguments& arguments);           // (sequence, position) -> item
Results sequence_insert(const Arguments& arguments);       // (sequence, item, position?) -> sequence
Results sequence_erase(const Arguments& arguments);        // (sequence, position?) -> sequence
Results sequence_length(const Arguments& arguments);       // (sequence) -> int64
Results sequence_concat(const Arguments& arguments);       // (sequence) {axis, new_axis} -> tensor
Results sequence_split(const Arguments& arguments);        // (x, length or lengths?) {axis, keep_axis} -> sequence
Results optional(const Arguments& arguments);              // (value?) -> optional
Results optional_has_element(const Arguments& arguments);  // (optional) -> boolean
Results optional_get_element(const Arguments& arguments);  // (optional) -> value

// strings.cpp
Results string_concat(const Arguments& arguments);     // (a, b of one shape) -> strings
Results string_split(const Arguments& arguments);      // (x) {delimiter, most: splits or -1} -> parts, counts
Results string_normalize(const Arguments& arguments);  // (x) {case, case_sensitive, stop_words} -> strings
/// (tokens [rows?, N], pool) {lengths, columns: of each n-gram in the pool; shortest, longest, most_skipped} -> float32
Results count_grams(const Arguments& arguments);

// patterns.cpp
Results string_match(const Arguments& arguments);  // (x) {pattern} -> boolean

// numbers.cpp
Results determinant(const Arguments& arguments);  // (x […, N, N]) -> […]
Results unique(const Arguments& arguments);       // (rows [N, C]) {sorted} -> first rows, group of each row, counts

/// Throws ErrorCode::invalid_input for a tensor of numbers.
std::span<std::string> strings_of(const Tensor& tensor);

}  // namespace propfan::eval::host
