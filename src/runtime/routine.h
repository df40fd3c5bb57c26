// A portable graph on a device: a program for each profile's likely sizes, and one for all others.
#pragma once

#include "runtime/program.h"

namespace propfan::runtime {

/// A profile, as the values of a graph's symbols.
struct TunedSizes {
  Typical typical;
  std::vector<std::int64_t> low = {};  // these two are empty if there is no range
  std::vector<std::int64_t> high = {};
  std::vector<int> stated = {};  // the symbols that depend on data and whose typical values are no guesses
  std::vector<FurtherSize> further = {};
};

/// Thread-safe. Symbols are bound by the portable graph's inputs, whichever program runs.
class Routine {
 public:
  Routine(ir::GraphPtr portable, std::vector<TunedSizes> profiles, Target& target);
  Routine(ir::GraphPtr portable, Typical typical, Target& target)
      : Routine(std::move(portable), std::vector<TunedSizes>{{std::move(typical)}}, target) {}
  /// One program for all sizes, of a graph that is specialised already.
  struct AsItIs {};
  Routine(AsItIs /*tag*/, ir::GraphPtr graph, Typical typical, Target& target);

  [[nodiscard]] const ir::Graph& portable() const { return *portable_; }
  /// The program that runs at the first profile's typical sizes.
  [[nodiscard]] const Program& first_program() const { return *variants_.front().program; }
  /// The program for these input sizes. Throws ErrorCode::invalid_input if the model cannot take them.
  [[nodiscard]] const Program& program_for(SymbolValues symbols) const;

 private:
  struct Variant {
    TunedSizes sizes;
    Dims guards;  // `program` is right when none is 0
    std::unique_ptr<Program> program;
  };

  [[nodiscard]] std::unique_ptr<Program> compile(const ir::Graph& graph, const TunedSizes& sizes) const;

  ir::GraphPtr portable_;
  Target& target_;
  Requirements requirements_;
  std::vector<Variant> variants_;

  mutable std::mutex mutex_;
  mutable std::unique_ptr<Program> general_;
};

/// Orders profiles by how well they suit `sizes`: by how far those are outside the range, then from the typical ones.
std::pair<double, double> distance(SymbolValues sizes, SymbolValues low, SymbolValues typical, SymbolValues high);

/// Throws ErrorCode::invalid_input for the first that does not hold.
void check(const Requirements& requirements, SymbolValues symbols);

}  // namespace propfan::runtime
