// A run of kernels with no host work between them, and its plan for one set of sizes.
#pragma once

#include <map>
#include <mutex>

#include "runtime/liveness.h"
#include "runtime/lru.h"
#include "runtime/memory_planner.h"
#include "runtime/target.h"

namespace propfan::runtime {

/// The values of the symbols that a segment uses.
using PlanKey = std::vector<std::int64_t>;

/// Immutable, and shared between contexts.
struct Plan {
  Schedule schedule;
  std::size_t arena_bytes = 0;
  std::vector<Shape> export_shapes;

  // For making the next plan from this one.
  std::vector<std::int64_t> symbols;
  std::vector<int> calls;  // by task: its place in the schedule, or -1 if its results are empty
  std::vector<std::size_t> temporary_bytes;
};

struct Task {
  const ir::Node* node = nullptr;
  std::unique_ptr<Kernel> kernel;
  bool on_host = false;  // the back end left it to the evaluator
};

/// Its bases are null, the arena, the imports and then the exports. All other results live in the arena.
class Segment {
 public:
  static constexpr std::uint32_t arena_base = 1;
  static constexpr std::uint32_t first_import_base = 2;

  /// Uploads the constants that the kernels read.
  Segment(std::vector<Task> tasks, const Liveness& liveness, Target& target);

  [[nodiscard]] const std::vector<Task>& tasks() const { return tasks_; }
  /// Stored values that it reads and does not compute, constants aside.
  [[nodiscard]] const ir::Exprs& imports() const { return imports_; }
  /// Results that are needed after it.
  [[nodiscard]] const ir::Exprs& exports() const { return exports_; }
  [[nodiscard]] bool draws_random_numbers() const { return random_; }

  /// Those that its plans depend on.
  [[nodiscard]] const std::vector<int>& symbols() const { return symbols_; }
  void make_key(SymbolValues symbols, PlanKey& key) const;
  /// Thread-safe.
  [[nodiscard]] std::shared_ptr<const Plan> plan(SymbolValues symbols) const;

 private:
  /// Where a stored value is.
  struct Place {
    Address address;
    int temporary = -1;  // its index in `temporaries_`, if it is in the arena
    int writer = -1;     // the task, if it is one of these
  };
  struct Operands {
    std::vector<Place> inputs;
    std::vector<Place> outputs;
    std::vector<int> symbols;          // that the task's Launch depends on
    std::vector<std::size_t> sources;  // the tasks whose results it reads
    std::size_t column_bytes = 0;      // from the start of its result's buffer, if that is shared
  };

  /// A temporary for a result of that task. The parts of a Join share one, which `shared` has by their buffer.
  int add_temporary(std::size_t step, std::map<std::int64_t, int>& shared);
  /// Sets `branches_`, if enough tasks could run side by side.
  void find_branches();
  /// Places the buffers, and says in the plan which calls wait for which.
  void place_branches(Plan& plan, std::vector<Lifetime>& buffers) const;

  /// Takes from `earlier`, which may be null, the Launches of the tasks whose own sizes are the same.
  [[nodiscard]] std::shared_ptr<const Plan> make_plan(SymbolValues symbols, const Plan* earlier) const;

  std::vector<Task> tasks_;
  std::vector<Operands> operands_;  // by task
  std::vector<Lifetime> temporaries_;
  std::vector<std::vector<std::size_t>> readers_;  // by temporary
  std::vector<std::vector<std::size_t>> writers_;  // likewise, after the first
  std::optional<Precedence> branches_;             // of the tasks, by the flow of their data
  ir::Exprs imports_;
  ir::Exprs exports_;
  std::vector<std::shared_ptr<void>> constants_;
  std::vector<int> symbols_;
  bool random_ = false;

  mutable std::mutex mutex_;
  mutable Lru<PlanKey, std::shared_ptr<const Plan>> plans_;
  mutable std::shared_ptr<const Plan> newest_;
};

/// Whether it is a Random node or a Fused node with one inside.
bool draws_random_numbers(const ir::Node& node);

/// The shape of a result. Throws ErrorCode::invalid_input, naming the node, if a size is negative.
Shape result_shape(ir::Expr result, SymbolValues symbols);
/// Of the memory that it lies in, which it may share with the other parts of a Join.
std::size_t stored_bytes(ir::Expr result, SymbolValues symbols);

}  // namespace propfan::runtime
