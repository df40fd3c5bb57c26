// Attention's keys and the carried output must be the same updated cache, in any layout and float type. An update is a
// Concat, or a Gather or Scatter whose indices have the formula of rows that go to each sequence's own length.
// The output may lack the first rows of that.
#include "passes/state/find_caches.h"

#include <algorithm>
#include <cmath>

#include "core/types.h"
#include "passes/layout.h"
#include "passes/match.h"
#include "passes/state/element_formulas.h"
#include "passes/state/settle_sizes.h"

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

/// Whether an output passes through 16 bits that are neither its own type nor the one that attention reads.
bool has_own_rounding(Expr output, DataType read) {
  for (Expr x = output; x.is(Op::Reshape) || x.is(Op::Transpose) || is_float_cast(x); x = x->input(0)) {
    const bool rounds = is_float_cast(x) && is_half(x.element());
    if (rounds && x.element() != output.element() && x.element() != read) return true;
  }
  return false;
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

/// The rows before the one of zeros that a Pad has added.
std::optional<Rows> before_zero_row(const Rows& rows) {
  const std::optional<Rows> padded = at_source(rows);
  if (!padded || !padded->value.is(Op::Pad) || !is_number(padded->value->input(1), 0)) return std::nullopt;
  const std::optional<Rows> source = before_resize(*padded, padded->value->attributes.dims("before"));
  return source && source->shape[1] == rows.shape[1] - 1 ? source : std::nullopt;
}

/// For a Gather that gives each sequence rows of a value, or a row of zeros that follows those: that value.
std::optional<Rows> before_picking(const Rows& rows) {
  const Expr x = rows.value;
  if (!x.is(Op::Gather) || x->attributes.integer("axis") != 0 || !has_order(rows, by_position)) return std::nullopt;
  if (x->input(1).shape() != Dims{rows.shape[0], rows.shape[1]}) return std::nullopt;
  const Dim count = floor_div(x->input(0).dim(0), rows.shape[0]);
  return before_zero_row(part_of({{}, rows.shape, by_position}, x->input(0), count));
}

/// A position in `shape` as one in `other`, if the two differ only in axes of size 1.
std::optional<Dims> with_ones(const Dims& other, const Dims& shape, const Dims& position) {
  Dims result(other.size());
  std::size_t at = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    while (at < other.size() && other[at] == 1) ++at;
    if (at == other.size() || other[at] != shape[axis]) return std::nullopt;
    result[at++] = position[axis];
  }
  return product(other) == product(shape) ? std::optional(result) : std::nullopt;
}

struct Operands {
  std::optional<Rows> keys;
  std::optional<Rows> values;
  Expr mask;
  Expr sinks = {};
};

/// A sink is a last key and value of zeros, whose score is what the mask has for it.
Operands read_operands(const Node& attention) {
  const auto rows = [&](int i) { return Rows{attention.input(i), attention.input(i).shape(), by_position}; };
  const Expr mask = attention.input(3);
  if (mask.is(Op::Concat) && mask->inputs.size() == 2 && mask->attributes.integer("axis") == 3) {
    const Operands operands{before_zero_row(rows(1)), before_zero_row(rows(2)), unbroadcast(mask->input(0)),
                            unbroadcast(mask->input(1))};
    const bool is_by_head = mask->input(1).dim(3) == 1 && operands.sinks.dim(0) == 1 && operands.sinks.dim(2) == 1;
    if (operands.keys && operands.values && is_by_head && !attention.attributes.flag("causal")) return operands;
  }
  return {at_source(rows(1)), at_source(rows(2)), mask};
}

struct Update {
  Rows whole;  // the node that makes it
  int input = 0;
  Rows added;
  Growth growth;
};

class Finder {
 public:
  Finder(const Graph& graph, const StepRequest& request, const Windows& windows)
      : graph_(graph),
        carries_(request.carries),
        windows_(windows),
        sum_(sum_symbol(request.sizes.size())),
        first_own_symbol_(std::max(graph.symbol_count(), sum_.symbol_number() + 1)),
        next_symbol_(first_own_symbol_) {}

  FoundCaches run() {
    std::vector<Growth> growths;
    std::map<const Node*, CacheUse> uses;
    for (const Node* node : graph_.nodes()) {
      if (node->op != Op::Attention || node->type().element == DataType::float64) continue;
      const Operands operands = read_operands(*node);
      std::optional<Update> keys = find_update(operands.keys);
      std::optional<Update> values = find_update(operands.values);
      const std::optional<Carry> key_ports = keys ? find_ports(*keys, node->input(1).element()) : std::nullopt;
      const std::optional<Carry> value_ports = values ? find_ports(*values, node->input(2).element()) : std::nullopt;
      if (!key_ports || !value_ports || key_ports == value_ports) continue;
      CacheUse use{.keys = {*key_ports, keys->added},
                   .values = {*value_ports, values->added},
                   .causal = node->attributes.flag("causal"),
                   .mask = operands.mask,
                   .sinks = operands.sinks};
      Growth& growth = keys->growth;
      const bool are_alike = growth == values->growth;
      if (growth.form != Form::append) read_mask(*node, growth, use);
      if (!are_alike || (!growths.empty() && !go_together(growths[0], growth))) {
        fail(ErrorCode::unsupported, "the caches of {} do not grow like the others", describe(*node));
      }
      use.growth = std::ranges::find(growths, growth) - growths.begin();
      if (use.growth == growths.size()) growths.push_back(growth);
      uses.emplace(node, use);
    }
    if (uses.empty() && std::ranges::count(graph_.nodes(), Op::Softmax, &Node::op) != 0) {
      fail(ErrorCode::unsupported, "{} is in no form of attention that can read a cache in place",
           describe(**std::ranges::find(graph_.nodes(), Op::Softmax, &Node::op)));
    }
    if (uses.empty()) fail(ErrorCode::unsupported, "no attention reads carried keys and values that only get new rows");
    return {growths, uses};
  }

 private:
  Dim new_symbol() { return Dim::symbol(next_symbol_++); }
  Dim new_position(const Dim& size) { return size == 1 ? 0 : new_symbol(); }

  static bool go_together(const Growth& a, const Growth& b) {
    return a.form == Form::overwrite || b.form == Form::overwrite ? a == b : a.batch == b.batch && a.added == b.added;
  }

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

  /// The formula of an element of `indices`, with `sum_` for the one input that it may read.
  struct Indices {
    Dim formula;
    int input = -1;
  };

  /// Whether the host can compute it for a sequence, from the sizes and the sum of that input.
  [[nodiscard]] bool is_by_sum(const Dim& number, const Indices& indices) const {
    std::vector<int> symbols;
    number.collect_symbols(symbols);
    return indices.input >= 0 && std::ranges::all_of(symbols, [&](int symbol) { return symbol < first_own_symbol_; });
  }

  std::optional<Indices> trace(Expr indices, const Dim& batch, const Dim& sequence, const Dims& position) {
    Indices result;
    const auto row_sum = [&](int input) {
      if (result.input < 0) result.input = input;
      return input == result.input ? sum_ : new_symbol();
    };
    const std::optional<Dim> formula = ElementFormulas(batch, sequence, row_sum).integer(indices, position);
    if (!formula) return std::nullopt;
    result.formula = *formula;
    return result;
  }

  /// The operands of each atom of that kind in a formula.
  static std::vector<Dims> operands_of(Dim::Kind kind, const Dim& formula) {
    std::vector<Dims> found;
    static_cast<void>(formula.transform([&](const Dim& atom) {
      if (atom.kind() == kind) found.push_back(atom.operands());
      return atom;
    }));
    return found;
  }

  /// Row j is the cache's below the length, then a new one, and then the row of zeros that follows those.
  std::optional<Update> as_truncation(const Rows& rows) {
    const std::optional<Rows> joined = before_picking(rows);
    std::optional<Update> update = joined ? as_append(*joined) : std::nullopt;
    if (!update) return std::nullopt;
    const Dim count = joined->shape[1] + 1;
    const Dim sequence = new_position(rows.shape[0]);
    const Dim row = new_symbol();
    const std::optional<Indices> indices = trace(rows.value->input(1), rows.shape[0], sequence, {sequence, row});
    if (!indices) return std::nullopt;
    for (const Dims& sides : operands_of(Dim::Kind::less, indices->formula)) {
      const Dim& length = sides[1];
      const Dim source = min(select(less(row, length), row, update->growth.past + row - length), count - 1);
      if (!is_by_sum(length, *indices) || indices->formula != (sequence * count) + wrapped_index(source, count))
        continue;
      update->whole = rows;
      update->growth.form = Form::truncate;
      update->growth.present = rows.shape[1];
      update->growth.lengths = {{indices->input, length}};
      return update;
    }
    return std::nullopt;
  }

  /// A Scatter of pieces of the cache, in any order of its axes. Those before the pieces have an index each.
  std::optional<Update> as_overwrite(const Rows& rows) {
    const Expr x = rows.value;
    if (!x.is(Op::Scatter) || x->attributes.text("op") != "assign") return std::nullopt;
    const auto& [batch, count] = std::tie(rows.shape[0], rows.shape[1]);
    const std::optional<int> input = as_input(part_of(rows, x->input(0), count));
    const Dim added = floor_div(product(x->input(2).shape()), batch * rows.shape[2] * rows.shape[3]);
    const Rows fresh = part_of(rows, x->input(2), added);
    if (!input || product(fresh.shape) != product(fresh.value.shape())) return std::nullopt;
    const Dims position = {new_position(batch), new_position(added), new_position(rows.shape[2]),
                           new_position(rows.shape[3])};
    Ints outer = rows.order;
    for (Dim piece = 1; piece != x.dim(1); outer.pop_back()) {
      if (outer.back() == 1) return std::nullopt;
      piece = piece * rows.shape[outer.back()];
    }
    const Expr places = without_reshapes(x->input(1));
    const std::optional<Dims> place =
        with_ones(places.shape(), permuted(fresh.shape, outer), permuted(position, outer));
    const std::optional<Indices> indices = place ? trace(places, batch, position[0], *place) : std::nullopt;
    if (!indices) return std::nullopt;
    for (const Dims& sides : operands_of(Dim::Kind::less, indices->formula)) {
      const Dim length = sides[0] - position[1];
      Dims target = position;
      target[1] = wrapped_index(sides[0], count);
      if (!is_by_sum(length, *indices) ||
          indices->formula != offset_of(permuted(target, outer), permuted(rows.shape, outer)))
        continue;
      return Update{rows,
                    *input,
                    fresh,
                    {.form = Form::overwrite,
                     .batch = batch,
                     .past = count,
                     .added = added,
                     .present = count,
                     .lengths = {{indices->input, length}}}};
    }
    return std::nullopt;
  }

  std::optional<Update> find_update(std::optional<Rows> rows) {
    if (!rows) return std::nullopt;
    const Dim keys = rows->shape[1];
    const bool is_cut = rows->value.is(Op::Slice);
    if (is_cut) {
      if (std::ranges::count(rows->value->attributes.ints("steps"), 1) != rows->value.rank()) return std::nullopt;
      rows = before_resize(*rows, rows->value->attributes.dims("starts"));
    }
    if (!rows) return std::nullopt;
    std::optional<Update> update = is_cut ? std::nullopt : as_append(*rows);
    if (!update) update = as_truncation(*rows);
    if (!update) update = as_overwrite(*rows);
    if (update) update->growth.keys = keys;
    return update;
  }

  /// For an output whose row j is row j + `dropped` of a value, or zeros: that value. Sets what `growth` says of it.
  std::optional<Rows> before_shift(const Rows& rows, Growth& growth) {
    std::optional<Rows> source = before_picking(rows);
    if (!source || growth.form != Form::truncate) return std::nullopt;
    const Dim& count = source->shape[1];
    const Dim sequence = new_position(growth.batch);
    const Dim row = new_symbol();
    const std::optional<Indices> indices = trace(rows.value->input(1), growth.batch, sequence, {sequence, row});
    if (!indices || indices->input != growth.lengths[0].input) return std::nullopt;
    for (const Dims& sides : operands_of(Dim::Kind::min, indices->formula)) {
      const Dim dropped = sides[0] + sides[1] - count - row;
      const Dim expected = (sequence * (count + 1)) + wrapped_index(min(row + dropped, count), count + 1);
      if (!is_by_sum(dropped, *indices) || indices->formula != expected) continue;
      growth.present = rows.shape[1];
      growth.dropped = dropped;
      return source;
    }
    return std::nullopt;
  }

  /// Also finds which rows the output lacks. Attention reads the cache in the type `read`.
  std::optional<Carry> find_ports(Update& update, DataType read) {
    const auto carry = std::ranges::find(carries_, update.input, &Carry::input);
    if (carry == carries_.end() || std::ranges::count(carries_, carry->output, &Carry::output) != 1)
      return std::nullopt;
    const Expr output = graph_.outputs()[carry->output].value;
    if (output.rank() != 4 || has_own_rounding(output, read)) return std::nullopt;
    Growth& growth = update.growth;
    std::optional<Rows> rows = at_source({output, permuted(output.shape(), by_head), by_head});
    if (rows && rows->value != update.whole.value) rows = before_shift(*rows, growth);
    if (!rows || rows->value != update.whole.value || rows->shape != update.whole.shape) return std::nullopt;
    if (!has_order(*rows, update.whole.order)) return std::nullopt;
    if (const auto window = windows_.find(update.input); window != windows_.end()) {
      if (growth.form != Form::append) return std::nullopt;
      growth.present = min(growth.keys, window->second);
      growth.dropped = growth.keys - growth.present;
    }
    return *carry;
  }

  /// Where sequences have lengths of their own, the mask must hide all that follows the new rows.
  void read_mask(const Node& attention, Growth& growth, CacheUse& use) {
    // A length that is a sum plus an offset gets a symbol, so that the prover knows it not to be negative.
    const Dim formula = growth.lengths[0].length;
    const auto is_offset = [&](const Dim& own) { return !has_symbol(own - sum_, std::array{sum_.symbol_number()}); };
    const Dim length = is_offset(formula) ? new_symbol() : formula;
    const Dim sequence = new_position(growth.batch);
    // Another input that the mask reads is likely to be the length with the new rows.
    const auto row_sum = [&](int input) {
      if (std::ranges::count(growth.lengths, input, &RowSum::input) == 0) {
        const Dims& shape = graph_.inputs()[input].value.shape();
        if (shape.empty() || shape[0] != growth.batch) return Dim::symbol(next_symbol_++, true);
        growth.lengths.push_back({input, sum_ - growth.added});
      }
      const Dim& own = std::ranges::find(growth.lengths, input, &RowSum::input)->length;
      return is_offset(own) ? length - (own - sum_) : sum_;
    };
    const auto mask_at = [&](const Dim& query, const Dim& key, const ElementFormulas::Element& element = {}) {
      const Dims position = {sequence, new_symbol(), query, length + key};
      return use.mask ? ElementFormulas(growth.batch, sequence, row_sum, element).mask(use.mask, position)
                      : std::nullopt;
    };
    // Counted from the end, so that the prover knows it to be among the new rows.
    const Dim query = growth.added - 1 - new_position(growth.added);
    const auto shows_query = [&](int input, const Dim& offset) -> std::optional<Dim> {
      const Dims& shape = graph_.inputs()[input].value.shape();
      if (shape != Dims{growth.batch, growth.keys} || offset != offset_of({sequence, length + query}, shape))
        return std::nullopt;
      if (std::ranges::count(growth.shown, input) == 0) growth.shown.push_back(input);
      return 1;
    };
    // A finite number hides a key only beside one that is not hidden, such as the query's own.
    const auto hides = [&](std::optional<double> number) {
      return number == -HUGE_VAL || (number.value_or(0) < 0 && mask_at(query, query, shows_query) == 0);
    };
    const Dim gap = new_symbol();
    if (use.causal || attention.input(0).dim(1) != growth.added || !hides(mask_at(query, growth.added + gap))) {
      fail(ErrorCode::unsupported, "{} may see keys beyond the new ones", describe(attention));
    }
    use.causal = hides(mask_at(query, query + 1 + gap));
    if (mask_at(query, (use.causal ? query : growth.added - 1) - gap) == 0) use.mask = {};
  }

  const Graph& graph_;
  std::span<const Carry> carries_;
  const Windows& windows_;
  Dim sum_;
  int first_own_symbol_;
  int next_symbol_;
};

}  // namespace

FoundCaches find_caches(const Graph& graph, const StepRequest& request, const Windows& windows) {
  return Finder(graph, request, windows).run();
}

}  // namespace propfan::passes
