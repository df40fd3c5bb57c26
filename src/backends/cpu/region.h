// A fused region at fixed sizes, as a small program.
#pragma once

#include "backends/cpu/strided.h"

namespace propfan::cpu {

/// The elements that each step of a pass handles at a time. A handful of such blocks fit the first cache level.
constexpr Index block_elements = 768;

/// Where the elements of a value are.
struct Place {
  enum class Base : std::uint8_t { constant, input, output, workspace, scratch };
  Base base = Base::constant;
  std::size_t input = 0;
  Index offset = 0;  // in bytes; the address of a constant
  DataType type = DataType::undefined;
  Index advance = 0;  // bytes from one element of the pass to the next: 0 in the scratch memory
  Index period = 0;   // of a block in the scratch memory that repeats, and so is longer by that many elements
};

struct Step {
  enum class Kind : std::uint8_t { load, map, convert, check_index };
  Kind kind = Kind::load;
  std::array<Place, 3> operands = {};
  Place result = {};
  MapFunction function = nullptr;  // of a map
  Axes axes = {};                  // of a load
  bool holds = false;    // of a load that repeats each number for blocks on end, and keeps its block for the next
  bool saturate = true;  // of a convert
  std::array<float, 4> numbers = {};  // the second operand of a map that has only one
};

/// One sweep over `count` elements. Values in `scratch` hold the current block; all others hold every element.
struct Pass {
  Index count = 0;
  std::vector<Step> setup;  // loads of one number, or of a short row that repeats: once for each task
  std::vector<Step> steps;  // once for each block
  Index scratch_bytes = 0;
};

/// Most regions are one pass. A computed value that is then rearranged gets an earlier one, into the workspace.
struct RegionProgram {
  std::vector<Pass> passes;
  Index workspace_bytes = 0;
};

/// The body has only Input, Constant, Reshape, Transpose, Broadcast, Slice, and Maps that `can_map`.
RegionProgram translate_region(const Routines& simd, const ir::Graph& body, SymbolValues symbols);

}  // namespace propfan::cpu
