// Grows regions backwards from the values that must be stored, visiting each node once, after all its readers.
#include "passes/fuse/regions.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "core/types.h"
#include "passes/layout.h"
#include "passes/match.h"
#include "passes/recognise/norms_over_space.h"

namespace propfan::passes {

using namespace ir;

namespace {

constexpr int most_region_nodes = 96;
/// Recomputing this many elements costs less than a kernel.
constexpr std::int64_t tiny_elements = 4;
/// Arithmetic that is copied into its readers has a limit, or copies of copies would grow exponentially.
constexpr std::size_t most_copies = 4;
/// Integer arithmetic on Broadcasts may be copied into any number of readers, up to this many operations.
constexpr int longest_index_formula = 6;
/// A longer row is too much for the one group of threads that a row gets.
constexpr std::int64_t longest_row = 1 << 18;

enum class Cost : std::uint8_t {
  free,    // an address, a counter or a conversion: computed wherever it is wanted
  light,   // may be repeated under a Broadcast
  costly,  // computed once per element
};

/// One way in which a region reads a value.
struct Access {
  int region = 0;
  /// Equal for reads at equal indices. 0 is the region's own index: only Maps, Reshapes, the region's row Reduces and
  /// the Broadcasts of their results lie between here and the root.
  int path = 0;
  bool repeats = false;  // an element may be read many times
  bool spread = false;   // by a Broadcast
  bool in_order = true;  // only Maps and Reshapes lie between here and the root

  friend auto operator<=>(const Access&, const Access&) = default;
};

struct Region {
  int nodes = 0;
  Exprs inputs;
  const Node* reduce = nullptr;  // fixes the form, and the shape of the rows
  bool has_norm = false;         // over space, which fixes the form too
};

bool is_tiny(const Node& node) {
  const Dim count = product(node.type().shape);
  return count.is_constant() && count.constant() <= tiny_elements;
}

/// Storing it would take more memory than anything that it reads.
bool is_formula(const Node& node) { return node.op == Op::Broadcast || node.op == Op::Iota || node.op == Op::Dims; }

/// One instruction on one operand that varies: repeating it costs no more loads than reading its result would.
bool is_trivial_map(const Node& node) {
  constexpr std::array simple = {Scalar::neg, Scalar::abs, Scalar::relu, Scalar::relu6, Scalar::floor,
                                 Scalar::add, Scalar::sub, Scalar::mul,  Scalar::min,   Scalar::max};
  return node.op == Op::Map && std::ranges::count(simple, node.scalar) > 0 &&
         std::ranges::count_if(node.inputs, [](Expr x) { return !is_literal(unbroadcast(x)); }) <= 1;
}

/// Constants times one computed number, as the scales of a dynamically quantised product are.
bool scales_constants(const Node& node) {
  const auto is_number = [](Expr x) { return product(unbroadcast(x).shape()) == 1; };
  const auto is_constant = [](Expr x) { return x.is(Op::Constant); };
  return node.scalar == Scalar::mul && std::ranges::any_of(node.inputs, is_number) &&
         std::ranges::any_of(node.inputs, is_constant);
}

Cost cost_of(const Node& node) {
  switch (node.op) {
    case Op::Dims:
    case Op::Iota:
    case Op::Reshape:
    case Op::Transpose:
    case Op::Broadcast:
    case Op::Slice:
      return Cost::free;
    case Op::Gather:
      return Cost::light;
    case Op::Map:
      if (node.scalar == Scalar::cast || node.scalar == Scalar::bitcast) return Cost::free;
      if (is_tiny(node) || is_trivial_map(node) || scales_constants(node) || node.scalar == Scalar::select) {
        return Cost::light;
      }
      if (node.scalar >= Scalar::div && node.scalar <= Scalar::pow) return Cost::costly;
      return is_float(node.type().element) ? Cost::costly : Cost::light;
    default:
      return Cost::costly;
  }
}

/// Whether it is a Transpose whose rows, of more than a few elements, are not contiguous in its operand.
bool scatters_rows(const Node& node) {
  if (!moves_last_axis(node) || node.type().shape.back().upper() <= tiny_elements) return false;
  const auto later = static_cast<std::size_t>(node.attributes.ints("permutation").back()) + 1;
  return product(std::span(node.input(0).shape()).subspan(later)) != 1;
}

/// Whether a Window may read an element more than once.
bool overlaps(const Node& node) {
  const Sliding sliding = Sliding::of(node);
  for (std::size_t axis = 0; axis < sliding.strides.size(); ++axis) {
    if ((node.attributes.ints("kernel")[axis] - 1) * sliding.dilations[axis] >= sliding.strides[axis]) return true;
  }
  return false;
}

/// Whether a Gather is hardly longer than its operand, as one that reflects its edges.
bool is_padding(const Node& gather) {
  if (gather.input(1).rank() != 1) return false;
  const Dim& length = gather.input(0).dim(gather.attributes.integer("axis"));
  const Dim extra = gather.input(1).dim(0) - length;
  return extra.is_constant() && extra.constant() > 0 &&
         extra.constant() <= std::min<std::int64_t>(length.upper() / 4, 64);
}

class Placer {
 public:
  Placer(const Graph& graph, const FusionRules& rules)
      : graph_(graph), rules_(rules), uses_(graph), states_(graph.nodes().size()), placements_(graph.nodes().size()) {}

  std::vector<Placement> run() {
    for (const Node* node : graph_.nodes()) states_[node->id].fusible = is_fusible(*node);
    for (const Node* node : graph_.nodes()) survey(*node);
    const std::vector<bool> live = graph_.live_nodes();
    for (auto node = graph_.nodes().rbegin(); node != graph_.nodes().rend(); ++node) {
      if (!live[(*node)->id]) {
        placements_[(*node)->id].inlined = true;  // into nothing
      } else if (states_[(*node)->id].fusible) {
        place(**node);
      }
    }
    // A Reshape of a stored value is an alias, and a region that takes it as an input has simpler addresses.
    for (const Node* node : graph_.nodes()) {
      if (node->op == Op::Reshape && !placements_[node->input(0)->id].inlined) placements_[node->id] = {};
    }
    return std::move(placements_);
  }

 private:
  struct State {
    bool fusible = false;
    bool wanted_in_memory = false;
    bool ends_costly_work = false;     // that could be inlined into its one reader, but not repeated
    const Node* row_reduce = nullptr;  // one that could be in a row region with it
    int index_formula = 0;             // its operations, if it is integer arithmetic on Broadcasts alone
    std::vector<Access> accesses;
  };

  [[nodiscard]] bool is_fusible(const Node& node) const {
    const bool by_kind =
        is_per_element(node.op) || node.op == Op::Reduce || node.op == Op::Window || is_norm_over_space(node);
    const auto is_text = [](Expr x) { return x.element() == DataType::string; };
    return by_kind && !is_text(node.result()) && std::ranges::none_of(node.inputs, is_text) && rules_.fusible(node);
  }

  [[nodiscard]] bool may_join(const Node& node, const Node& reader) const {
    if (!states_[reader.id].fusible) return false;
    if (reader.op == Op::Window && (moves_last_axis(node) || (overlaps(reader) && cost_of(node) != Cost::free)))
      return false;
    if (!rules_.fuse_reductions && (node.op == Op::Reduce || reader.op == Op::Reduce)) return false;
    return !rules_.may_inline || rules_.may_inline(node, reader);
  }

  void survey(const Node& node) {
    State& state = states_[node.id];
    if (!state.fusible) return;
    state.wanted_in_memory =
        uses_.is_output(node) ||
        !std::ranges::all_of(uses_.readers(node), [&](const Node* reader) { return may_join(node, *reader); });
    if (state.wanted_in_memory) return;
    state.index_formula = index_formula_size(node);
    const auto is_costly = [&](Expr input) { return node.op == Op::Map && states_[input->id].ends_costly_work; };
    state.ends_costly_work = uses_.has_one_reader(node.result()) &&
                             (cost_of(node) == Cost::costly || std::ranges::any_of(node.inputs, is_costly));
    if (node.op == Op::Reduce && reduces_rows(node)) {
      const Dim length = product(std::span(node.input(0).shape()).last(node.attributes.ints("axes").size()));
      if (!length.is_constant() || length.constant() <= longest_row) state.row_reduce = &node;
    } else if (node.op == Op::Broadcast) {
      state.row_reduce = spread_reduce(node);
    } else if (node.op == Op::Map) {
      for (const Expr input : node.inputs) {
        if (!state.row_reduce) state.row_reduce = states_[input->id].row_reduce;
      }
    }
  }

  /// Stored, such a value would be much larger than all that it is made from, as the flat indices of a GatherElements.
  [[nodiscard]] int index_formula_size(const Node& node) const {
    if (!rules_.fuse_reductions || node.op != Op::Map) return 0;
    int size = 1;
    for (const Expr input : node.inputs) {
      const int own = states_[input->id].index_formula;
      if (is_float(input.element()) || (own == 0 && !expands(input))) return 0;
      size += own;
    }
    const bool is_index = is_integer(node.type().element) && size_of(node.type().element) >= 4;
    return is_index && size <= longest_index_formula ? size : 0;
  }

  /// For a Broadcast that spreads a statistic over the row that it is of: that statistic's Reduce.
  [[nodiscard]] const Node* spread_reduce(const Node& node) const {
    const Node* reduce = states_[node.input(0)->id].row_reduce;
    const bool fits =
        reduce && reduce->type().shape == node.input(0).shape() && reduce->input(0).shape() == node.type().shape;
    return fits ? reduce : nullptr;
  }

  void place(const Node& node) {
    State& state = states_[node.id];
    std::vector<Access> accesses = std::move(state.accesses);
    std::ranges::sort(accesses);
    // Of reads at equal indices the first stays, which is in order only if all are.
    const auto indices = [](const Access& access) { return std::tuple(access.region, access.path, access.repeats); };
    accesses.erase(std::ranges::unique(accesses, {}, indices).begin(), accesses.end());

    const bool can_inline = !accesses.empty() && suits(node, accesses);
    const bool stored = state.wanted_in_memory || !can_inline;
    if (can_inline && (!stored || (is_formula(node) && !spreads_rows(node)))) {
      placements_[node.id].inlined = true;
      for (const Access& access : accesses) add(node, access);
    }
    if (!stored) return;
    if (node.op == Op::Reshape) {
      states_[node.input(0)->id].wanted_in_memory = true;
      return;
    }
    placements_[node.id].root = true;
    regions_.emplace_back();
    add(node, {.region = static_cast<int>(regions_.size()) - 1});
  }

  [[nodiscard]] bool spreads_rows(const Node& node) const { return node.op == Op::Broadcast && spread_reduce(node); }

  /// Whether the node can, and had better, be computed at each of these accesses.
  [[nodiscard]] bool suits(const Node& node, const std::vector<Access>& accesses) const {
    const Cost cost = cost_of(node);
    const bool may_be_copied = (cost == Cost::light && (is_tiny(node) || is_trivial_map(node))) || is_centring(node);
    const bool is_index_formula = cost == Cost::light && states_[node.id].index_formula > 0;
    if (cost != Cost::free && !is_index_formula && accesses.size() > (may_be_copied ? most_copies : 1)) return false;
    if ((accesses.size() > 1 || accesses[0].repeats) && is_better_stored_than_operand(node)) return false;
    return std::ranges::all_of(accesses, [&](const Access& access) {
      const Region& region = regions_[access.region];
      if (node.op == Op::Norm) return access.in_order && !region.reduce && !region.has_norm;
      if (region.has_norm && (node.op == Op::Reduce || states_[node.id].row_reduce)) return false;
      if (node.op == Op::Reduce) return access.path == 0 && (!region.reduce || same_rows(*region.reduce, node));
      // Stored, a norm's result takes one row kernel. Inlined where its Reduces cannot follow, it takes one for each.
      if (const Node* reduce = states_[node.id].row_reduce; reduce && node.op == Op::Map) {
        if (access.path != 0 || (region.reduce && !same_rows(*region.reduce, *reduce))) return false;
      }
      // Each repeat would fetch a cache line for every element, as would each pass of a norm.
      if ((access.spread || region.has_norm) && rules_.fuse_reductions && scatters_rows(node)) return false;
      if (cost == Cost::free) return region.nodes < 2 * most_region_nodes || is_formula(node);
      if (access.repeats && cost == Cost::costly) return false;
      return region.nodes < most_region_nodes && region.inputs.size() + node.inputs.size() <= most_region_inputs + 1;
    });
  }

  /// Whether it takes a statistic over other axes than rows from the value that it is of, as a spelled-out norm does.
  /// The difference is read twice, and is often wider than that value.
  [[nodiscard]] bool is_centring(const Node& node) const {
    if (!rules_.fuse_reductions || !node.result().is(Scalar::sub) || states_[node.id].row_reduce) return false;
    return node.input(1).is(Op::Broadcast) && !uses_.has_one_reader(node.input(0));
  }

  /// Whether repeating a Map would only make an operand be stored instead, which is no smaller.
  [[nodiscard]] bool is_better_stored_than_operand(const Node& node) const {
    return node.op == Op::Map && std::ranges::any_of(node.inputs, [&](Expr operand) {
             return states_[operand->id].ends_costly_work && size_of(node.type().element) <= size_of(operand.element());
           });
  }

  void add(const Node& node, const Access& access) {
    Region& region = regions_[access.region];
    ++region.nodes;
    std::erase(region.inputs, node.result());

    Access inner = access;
    if (!keeps_index(node, access)) inner.path = ++paths_;
    if (node.op != Op::Map && node.op != Op::Reshape) inner.in_order = false;
    if (node.op == Op::Reduce && !region.reduce) region.reduce = &node;
    if (node.op == Op::Norm) region.has_norm = true;
    if (expands(node.result())) inner.spread = true;
    for (std::size_t index = 0; index < node.inputs.size(); ++index) {
      const Expr input = node.inputs[index];
      if (is_literal(input)) continue;
      if (std::ranges::count(region.inputs, input) == 0) region.inputs.push_back(input);
      // The parts of a Concat, and the table and indices of a Gather, are each read at indices of their own.
      if (index > 0 && node.op != Op::Map) inner.path = ++paths_;
      inner.repeats = access.repeats || (inner.path != 0 && repeats_input(node, index));
      states_[input->id].accesses.push_back(inner);
    }
  }

  bool keeps_index(const Node& node, const Access& access) {
    if (node.op == Op::Map) return true;
    if (node.op == Op::Reshape) {
      return rules_.fuse_reductions && access.path == 0 && product(node.type().shape) == product(node.input(0).shape());
    }
    if (node.op == Op::Reduce) return reduces_rows(node);
    if (access.path != 0 || !spreads_rows(node)) return false;
    Region& region = regions_[access.region];
    if (!region.reduce) region.reduce = spread_reduce(node);
    return same_rows(*region.reduce, *spread_reduce(node));
  }

  [[nodiscard]] bool repeats_input(const Node& node, std::size_t index) const {
    if (node.op == Op::Gather && index == 0 && rules_.fuse_reductions && is_padding(node)) return false;
    // Windows on a few channels overlap too little to be worth a kernel that stores their operand.
    if (node.op == Op::Gather && index == 0 && node.attributes.has("windows")) return false;
    if (node.op == Op::Gather) return index == 0 || product(node.type().shape) != product(node.input(1).shape());
    if (node.op == Op::Window) return overlaps(node);
    return node.op == Op::Broadcast || (node.op == Op::Pad && index == 1);
  }

  const Graph& graph_;
  const FusionRules& rules_;
  Uses uses_;
  std::vector<State> states_;
  std::vector<Placement> placements_;
  std::vector<Region> regions_;
  int paths_ = 0;
};

}  // namespace

std::vector<Placement> place_nodes(const Graph& graph, const FusionRules& rules) { return Placer(graph, rules).run(); }

bool is_literal(Expr x) { return x.is(Op::Constant) && product(x.shape()) == 1; }

bool reduces_rows(const Node& node) {
  const Ints& axes = node.attributes.ints("axes");
  return !axes.empty() && axes.front() == node.input(0).rank() - std::ssize(axes);
}

bool moves_last_axis(const Node& node) {
  return node.op == Op::Transpose && node.attributes.ints("permutation").back() != node.result().rank() - 1;
}

bool same_rows(const Node& a, const Node& b) {
  return reduces_rows(a) && reduces_rows(b) && a.input(0).shape() == b.input(0).shape() &&
         a.attributes.ints("axes") == b.attributes.ints("axes");
}

}  // namespace propfan::passes
