// Attention's keys and the carried output must be the same updated cache, in any layout and float type. An update is a
// Concat, or a Gather or Scatter whose indices have the formula of rows that go to each sequence's own length.
#include "passes/state/find_caches.h"

#include <algorithm>
#include <cmath>

#include "passes/layout.h"
#include "passes/match.h"
#include "passes/state/element_formulas.h"

namespace propfan::passes {

using namespace ir;

namespace {

using Form = Growth::Form;
using Rows = NewRows;

const Ints by_position = {0, 1, 2, 3};
const Ints by_head = {0, 2, 1, 3};

/// The same rows in the value that Reshapes, Transposes and casts have made `rows.value` from.
std::optional<Rows> at_source(const Rows& rows) {
  Exprs chain;
  Expr x = rows.value;
  for (; x.is(Op::Reshape) || x.is(Op::Transpose) || is_float_cast(x); x = x->input(0)) {
    if (!is_float_cast(x)) chain.insert(chain.begin(), x);
  }
  Layout layout = Layout::dense(x.shape());
  const auto follows = [&](Expr step) { return layout.follow(*step.node); };
  if (!std::ranges::all_of(chain, follows) || !layout.reshape(permuted(rows.shape, rows.order))) return std::nullopt;
  const std::optional<Dims> strides = layout.strides();
  const std::optional<Ints> order =
      strides ? memory_order(rows.shape, permuted(*strides, inverse(rows.order))) : std::nullopt;
  return order ? std::optional(Rows{x, rows.shape, *order}) : std::nullopt;
}

/// Whether the two orders differ only in axes of size 1.
bool has_order(const Rows& rows, const Ints& order) {
  const auto without_ones = [&](Ints axes) {
    std::erase_if(axes, [&](std::int64_t axis) { return rows.shape[axis] == 1; });
    return axes;
  };
  return without_ones(rows.order) == without_ones(order);
}

/// Whether that axis of the value is the one along which the rows follow each other.
bool is_row_axis(const Rows& rows, std::int64_t axis) {
  const Dims strides = permuted(dense_strides(permuted(rows.shape, rows.order)), inverse(rows.order));
  return rows.value.dim(axis) == rows.shape[1] && dense_strides(rows.value.shape())[axis] == strides[1];
}

/// For an operand that differs from `rows.value` only in the number of rows.
Rows part_of(Rows rows, Expr operand, const Dim& count) {
  rows.value = operand;
  rows.shape[1] = count;
  return rows;
}

/// The operand of a Slice or Pad that changes only the end of the rows.
std::optional<Rows> before_resize(const Rows& rows, const Dims& starts) {
  const Expr source = rows.value->input(0);
  if (std::ranges::count(starts, Dim(0)) != source.rank()) return std::nullopt;
  const auto axis = std::ranges::mismatch(source.shape(), rows.value.shape()).in1 - source.shape().begin();
  if (axis == source.rank() || !is_row_axis(rows, axis)) return std::nullopt;
  const Rows whole = part_of(rows, source, source.dim(axis));
  return product(whole.shape) == product(source.shape()) ? at_source(whole) : std::nullopt;
}

struct Update {
  Rows whole;  // the node that makes it
  int input = 0;
  Rows added;
  Growth growth;
};

class Finder {
 public:
  Finder(const Graph& graph, std::span<const Carry> carries)
      : graph_(graph), carries_(carries), next_symbol_(graph.symbol_count()) {}

  FoundCaches run() {
    std::optional<Growth> growth;
    std::map<const Node*, CacheUse> uses;
    for (const Node* node : graph_.nodes()) {
      if (node->op != Op::Attention || node->type().element == DataType::float64) continue;
      std::optional<Update> keys = find_update(node->input(1));
      const std::optional<Update> values = find_update(node->input(2));
      const std::optional<Carry> key_ports = keys ? find_ports(*keys) : std::nullopt;
      const std::optional<Carry> value_ports = values ? find_ports(*values) : std::nullopt;
      if (!key_ports || !value_ports || key_ports == value_ports) continue;
      CacheUse use{.keys = {*key_ports, keys->added},
                   .values = {*value_ports, values->added},
                   .causal = node->attributes.flag("causal"),
                   .needs_mask = static_cast<bool>(node->input(3))};
      const bool are_alike = keys->growth == values->growth;
      if (keys->growth.form != Form::append) read_mask(*node, keys->growth, use);
      if (!are_alike || growth.value_or(keys->growth) != keys->growth) {
        fail(ErrorCode::unsupported, "the caches of {} do not grow like the others", describe(*node));
      }
      growth = keys->growth;
      uses.emplace(node, use);
    }
    if (!growth && std::ranges::count(graph_.nodes(), Op::Softmax, &Node::op) != 0) {
      fail(ErrorCode::unsupported, "{} is in no form of attention that can read a cache in place",
           describe(**std::ranges::find(graph_.nodes(), Op::Softmax, &Node::op)));
    }
    if (!growth) fail(ErrorCode::unsupported, "no attention reads carried keys and values that only get new rows");
    return {*growth, uses};
  }

 private:
  Dim new_symbol() { return Dim::symbol(next_symbol_++); }
  Dim new_position(const Dim& size) { return size == 1 ? 0 : new_symbol(); }

  /// The index of the input [B, G, rows, D] that they are.
  static std::optional<int> as_input(const Rows& rows) {
    const std::optional<Rows> source = at_source(rows);
    if (!source || !source->value.is(Op::Input) || !has_order(*source, by_head)) return std::nullopt;
    if (source->value.shape() != permuted(rows.shape, by_head)) return std::nullopt;
    return static_cast<int>(source->value->attributes.integer("index"));
  }

  static std::optional<Update> as_append(const Rows& rows) {
    const Expr x = rows.value;
    if (!x.is(Op::Concat) || x->inputs.size() != 2) return std::nullopt;
    const std::int64_t axis = x->attributes.integer("axis");
    if (!is_row_axis(rows, axis)) return std::nullopt;
    const Dim& past = x->input(0).dim(axis);
    const Dim& added = x->input(1).dim(axis);
    const std::optional<int> input = as_input(part_of(rows, x->input(0), past));
    if (!input) return std::nullopt;
    return Update{rows,
                  *input,
                  part_of(rows, x->input(1), added),
                  {.batch = rows.shape[0], .past = past, .added = added, .present = rows.shape[1]}};
  }

  /// The formula of an element of `indices`, with `sum` for the one input that it may read.
  struct Indices {
    Dim formula;
    int input = -1;
    Dim sum;

    /// For a length that is the sum plus what depends on sizes alone.
    [[nodiscard]] std::optional<RowSum> as_row_sum(const Dim& length, int first_own_symbol) const {
      std::vector<int> symbols;
      (length - sum).collect_symbols(symbols);
      if (std::ranges::any_of(symbols, [&](int symbol) { return symbol >= first_own_symbol; })) return std::nullopt;
      return RowSum{input, length - sum};
    }
  };

  std::optional<Indices> trace(Expr indices, const Dim& batch, const Dims& position) {
    Indices result{.sum = Dim::symbol(next_symbol_++, true)};
    const auto row_sum = [&](int input) {
      if (result.input < 0) result.input = input;
      return input == result.input ? result.sum : new_symbol();
    };
    const std::optional<Dim> formula = ElementFormulas(batch, position[0], row_sum).integer(indices, position);
    if (!formula) return std::nullopt;
    result.formula = *formula;
    return result;
  }

  /// The operands of each comparison in a formula.
  static std::vector<Dims> comparisons(const Dim& formula) {
    std::vector<Dims> found;
    static_cast<void>(formula.transform([&](const Dim& atom) {
      if (atom.kind() == Dim::Kind::less) found.push_back(atom.operands());
      return atom;
    }));
    return found;
  }

  /// Row j is the cache's below the length, then a new one, and then the row of zeros that follows those.
  std::optional<Update> as_truncation(const Rows& rows) {
    const Expr x = rows.value;
    if (!x.is(Op::Gather) || x->attributes.integer("axis") != 0 || !has_order(rows, by_position)) return std::nullopt;
    const Dim& batch = rows.shape[0];
    if (x->input(1).shape() != Dims{batch, rows.shape[1]}) return std::nullopt;
    const Dim count = floor_div(x->input(0).dim(0), batch);
    const std::optional<Rows> padded = at_source(part_of({{}, rows.shape, by_position}, x->input(0), count));
    if (!padded || !padded->value.is(Op::Pad) || !is_number(padded->value->input(1), 0)) return std::nullopt;
    const std::optional<Rows> joined = before_resize(*padded, padded->value->attributes.dims("before"));
    std::optional<Update> update = joined && joined->shape[1] == count - 1 ? as_append(*joined) : std::nullopt;
    const Dim sequence = new_position(batch);
    const Dim row = new_symbol();
    const std::optional<Indices> indices = update ? trace(x->input(1), batch, {sequence, row}) : std::nullopt;
    if (!indices) return std::nullopt;
    for (const Dims& sides : comparisons(indices->formula)) {
      const Dim& length = sides[1];
      const Dim source = min(select(less(row, length), row, update->growth.past + row - length), count - 1);
      const std::optional<RowSum> sum = indices->as_row_sum(length, graph_.symbol_count());
      if (!sum || indices->formula != (sequence * count) + wrapped_index(source, count)) continue;
      update->whole = rows;
      update->growth.form = Form::truncate;
      update->growth.present = rows.shape[1];
      update->growth.lengths = {*sum};
      return update;
    }
    return std::nullopt;
  }

  std::optional<Update> as_overwrite(const Rows& rows) {
    const Expr x = rows.value;
    if (!x.is(Op::Scatter) || x->attributes.text("op") != "assign" || !has_order(rows, by_head)) return std::nullopt;
    const auto& [batch, count, groups] = std::tie(rows.shape[0], rows.shape[1], rows.shape[2]);
    const std::optional<int> input = as_input(part_of(rows, x->input(0), count));
    const Expr places = without_reshapes(x->input(1));
    if (!input || x.dim(1) != rows.shape[3] || places.rank() != 3) return std::nullopt;
    const Dim& added = places.dim(2);
    if (places.shape() != Dims{batch, groups, added}) return std::nullopt;
    const Dims position = {new_position(batch), new_position(groups), new_position(added)};
    const std::optional<Indices> indices = trace(places, batch, position);
    if (!indices) return std::nullopt;
    for (const Dims& sides : comparisons(indices->formula)) {
      const Dim line = (position[0] * groups) + position[1];
      const std::optional<RowSum> sum = indices->as_row_sum(sides[0] - position[2], graph_.symbol_count());
      if (!sum || indices->formula != (line * count) + wrapped_index(sides[0], count)) continue;
      return Update{rows,
                    *input,
                    part_of({{}, rows.shape, by_head}, x->input(2), added),
                    {.form = Form::overwrite,
                     .batch = batch,
                     .past = count,
                     .added = added,
                     .present = count,
                     .lengths = {*sum}}};
    }
    return std::nullopt;
  }

  std::optional<Update> find_update(Expr read) {
    std::optional<Rows> rows = at_source({read, read.shape(), by_position});
    const bool is_cut = rows && rows->value.is(Op::Slice);
    if (is_cut) {
      if (std::ranges::count(rows->value->attributes.ints("steps"), 1) != rows->value.rank()) return std::nullopt;
      rows = before_resize(*rows, rows->value->attributes.dims("starts"));
    }
    if (!rows) return std::nullopt;
    std::optional<Update> update = is_cut ? std::nullopt : as_append(*rows);
    if (!update) update = as_truncation(*rows);
    if (!update) update = as_overwrite(*rows);
    if (update) update->growth.keys = read.dim(1);
    return update;
  }

  [[nodiscard]] std::optional<Carry> find_ports(const Update& update) const {
    const auto carry = std::ranges::find(carries_, update.input, &Carry::input);
    if (carry == carries_.end() || std::ranges::count(carries_, carry->output, &Carry::output) != 1)
      return std::nullopt;
    const Expr output = graph_.outputs()[carry->output].value;
    if (output.shape() != permuted(update.whole.shape, by_head)) return std::nullopt;
    const std::optional<Rows> rows = at_source({output, update.whole.shape, by_head});
    const bool is_same = rows && rows->value == update.whole.value && has_order(*rows, update.whole.order);
    return is_same ? std::optional(*carry) : std::nullopt;
  }

  /// Where sequences have lengths of their own, the mask must hide all that follows the new rows.
  void read_mask(const Node& attention, Growth& growth, CacheUse& use) {
    const Dim length = new_symbol();
    const Dim sequence = new_position(growth.batch);
    // Another input that the mask reads is likely to be the length with the new rows.
    const auto row_sum = [&](int input) {
      if (std::ranges::count(growth.lengths, input, &RowSum::input) == 0)
        growth.lengths.push_back({input, -growth.added});
      return length - std::ranges::find(growth.lengths, input, &RowSum::input)->offset;
    };
    const auto mask_at = [&](const Dim& query, const Dim& key) {
      const Dims position = {sequence, new_symbol(), query, length + key};
      return ElementFormulas(growth.batch, sequence, row_sum).mask(attention.input(3), position);
    };
    const Dim query = new_position(growth.added);
    const Dim gap = new_symbol();
    if (use.causal || !use.needs_mask || attention.input(0).dim(1) != growth.added ||
        mask_at(query, growth.added + gap) != -HUGE_VAL) {
      fail(ErrorCode::unsupported, "{} may see keys beyond the new ones", describe(attention));
    }
    use.causal = mask_at(query, query + 1 + gap) == -HUGE_VAL;
    // Counted from the end, so that the prover knows it to be among the new rows.
    const Dim from_end = growth.added - 1 - query;
    use.needs_mask = mask_at(from_end, (use.causal ? from_end : growth.added - 1) - gap) != 0;
  }

  const Graph& graph_;
  std::span<const Carry> carries_;
  int next_symbol_;
};

}  // namespace

FoundCaches find_caches(const Graph& graph, std::span<const Carry> carries) { return Finder(graph, carries).run(); }

}  // namespace propfan::passes
