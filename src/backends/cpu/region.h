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
  Index leap = 0;     // elsewhere a period is the length of a row, and these are the bytes from each row to the next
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
  std::array<float, 8> numbers = {};  // stand in for the operands that a map lacks
};

/// One sweep over `count` elements. Values in `scratch` hold the current block; all others hold every element.
struct Pass {
  Index count = 0;
  std::vector<Step> setup;  // loads of one number, or of a short row that repeats: once for each task
  std::vector<Step> steps;  // once for each block
  Index scratch_bytes = 0;
  Index row = 0;  // if there is one, no block crosses a multiple of it, so that such rows are read where they lie
};

/// Most regions are one pass. A computed value that is then rearranged gets an earlier one, into the workspace.
struct RegionProgram {
  std::vector<Pass> passes;
  Index workspace_bytes = 0;
};

/// The body has only Input, Constant, Reshape, Transpose, Broadcast, Slice, and Maps that `can_map`.
RegionProgram translate_region(const Routines& simd, const ir::Graph& body, SymbolValues symbols);

/// Runs such a body. Errors name `node`.
class Region {
 public:
  Region(const Resources& resources, const ir::Node& node, const ir::Graph& body, SymbolValues symbols);

  [[nodiscard]] Index workspace_bytes() const;
  void run(const Arguments& arguments) const;

  // For a caller that shares out the last pass by itself.
  [[nodiscard]] const Pass& last_pass() const { return program_.passes.back(); }
  [[nodiscard]] bool has_one_pass() const { return program_.passes.size() == 1; }
  void run_earlier_passes(const Arguments& arguments) const;
  /// Readies a thread's scratch memory for any number of sweeps.
  void set_up(const Pass& pass, const Arguments& arguments, std::byte* scratch) const;
  /// Computes the elements from `begin` up to `end`.
  void sweep(const Pass& pass, const Arguments& arguments, std::byte* scratch, Index begin, Index end) const;

 private:
  struct Memory;

  [[nodiscard]] Split split(const Pass& pass) const;
  void run_pass(const Pass& pass, const Arguments& arguments) const;
  void run_step(const Step& step, const Memory& memory, Index first, Index count) const;

  const Resources& resources_;
  const ir::Node& node_;
  RegionProgram program_;
};

}  // namespace propfan::cpu
