// How large the parts of a model or an engine may be. docs/reliability.md states these numbers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace propfan::limits {

constexpr int axes = 32;
/// Of one axis. Arithmetic on sizes is simplified on this assumption.
constexpr std::int64_t axis_size = std::int64_t{1} << 48U;
/// Of one tensor, with an empty axis counted as 1, so that no stride or count of bytes overflows.
constexpr std::int64_t elements = std::int64_t{1} << 56U;
/// Of a pooling window's sizes, and of strides and dilations.
constexpr std::int64_t window = std::int64_t{1} << 31U;
/// A build computes from constants up to this many elements, and `growth` times those that it starts from. It leaves
/// the rest to the runs.
constexpr double folded_elements = 1 << 24;
constexpr double folded_growth = 8;
/// Of subgraphs and calls of functions, together.
constexpr std::size_t nesting = 64;
/// That functions and subgraphs may add to a model's own.
constexpr std::size_t expanded_nodes = 1'000'000;
/// In all graphs of an engine file together.
constexpr std::size_t symbols = 4'000'000;
/// How deep functions such as min and div nest in one text of an engine file. A deeper size is written in parts.
constexpr int dim_depth = 200;
/// Of a sparse tensor, once it is dense.
constexpr std::size_t sparse_bytes = std::size_t{1} << 31U;
/// Of a regular expression.
constexpr std::size_t pattern_bytes = 4096;

}  // namespace propfan::limits
