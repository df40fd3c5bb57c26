// Nodes for which each thread runs a loop: pooling, the statistics of a head, and the matrix products that no tuned
// kernel takes.
#include "backends/cuda/codegen/generated.h"
#include "backends/cuda/codegen/library_sums.h"
#include "backends/cuda/codegen/value_writer.h"
#include "core/types.h"
#include "ir/build.h"
#include "ir/quantised_rows.h"

namespace propfan::cuda {
namespace {

using std::size_t;

/// Moves a lane of a Window's or Conv's result to the input element under one tap, and guards against the padding.
void slide(const ir::Node& node, const Indices& tap, Lane& lane) {
  const ir::Sliding sliding = ir::Sliding::of(node);
  for (size_t i = 0; i < tap.size(); ++i) {
    Index& place = lane.position[i + 1];
    place = place * sliding.strides[i] + tap[i] * sliding.dilations[i] - sliding.before[i];
    if (sliding.before[i] != 0) lane.guard = lane.guard & is_at_least(place, 0);
    lane.guard = lane.guard & is_below(place, node.inputs[0].shape()[i + 1]);
  }
}

}  // namespace

Names ValueWriter::declare_sums(const ir::Node& node, size_t count, const std::string& initial) {
  Names sums;
  for (size_t i = 0; i < count; ++i) sums.push_back(code_.declare(wide_name(node.inputs[0].element()), initial));
  return sums;
}

Names ValueWriter::window(const ir::Node& node, const Lanes& lanes) {
  const DataType type = node.type().element;
  const std::string& op = node.attributes.text("op");
  const Dims kernel = to_dims(node.attributes.ints("kernel"));
  const std::int64_t taps = product(kernel).constant();
  Names totals = declare_sums(node, lanes.size(), identity(op, type));
  const Names counts = declare_sums(node, op == "mean" ? lanes.size() : 0, "0");
  const Indices tap = split_position(code_.open_loop(0, taps, 1, taps <= 25 ? static_cast<int>(taps) : 4), kernel);
  Lanes sources = lanes;
  for (Lane& lane : sources) slide(node, tap, lane);
  const Names elements = values(node.inputs[0], sources);
  for (size_t i = 0; i < lanes.size(); ++i) {
    const std::string inside = code_.holds(sources[i].guard);
    code_.line(text("if ({0}) {1} = {2}({1}, {3});", inside, totals[i], combiner(op, type), elements[i]));
    if (!counts.empty()) code_.line(text("{} += {};", counts[i], inside));
  }
  code_.close();
  for (size_t i = 0; i < counts.size(); ++i) {
    totals[i] = code_.define(wide_name(type), text("scalar::div({}, {})", totals[i], counts[i]));
  }
  return totals;
}

Names ValueWriter::reduce_rows(const ir::Node& node, const Lanes& lanes) {
  constexpr size_t width = 8;
  const ir::Expr x = node.inputs[0];
  const std::int64_t length = x.dim(-1).constant();
  const std::string combine = combiner(node.attributes.text("op"), x.element());
  Names names;
  for (Lane lane : lanes) {
    // Lanes under different guards, as in the halves of a rotary embedding, share a row that exists in any case.
    const auto exists = [](const Index& place, const Dim& size) {
      return place.is_never_negative() && is_below(place, size).always_holds();
    };
    if (std::ranges::equal(lane.position, x.shape(), exists)) lane.guard = {};
    const std::string key =
        text("row of %{} at {} if {}", node.id, join_position(lane.position, x.shape()).key(), lane.guard.key());
    if (code_.recall(key) == nullptr) {
      // Written out, so that all loads are in flight at once, and with a total for each place in a vector.
      Names totals;
      for (std::int64_t first = 0; first < length; first += width) {
        Lanes vector(width, lane);
        for (size_t i = 0; i < width; ++i) vector[i].position.back() = first + static_cast<std::int64_t>(i);
        Names elements = values(x, vector);
        for (size_t i = 0; i < totals.size(); ++i) {
          elements[i] = code_.define(wide_name(x.element()), text("{}({}, {})", combine, totals[i], elements[i]));
        }
        totals = std::move(elements);
      }
      std::string total = totals[0];
      for (size_t i = 1; i < width; ++i) total = text("{}({}, {})", combine, total, totals[i]);
      code_.remember(key, finish_reduction(code_, node, total, length));
    }
    names.push_back(*code_.recall(key));
  }
  return names;
}

Names ValueWriter::quantised_weights(const ir::Node& product, const Lanes& lanes, const Index& k) {
  const ir::QuantisedRows rows = ir::QuantisedRows::read(product.attributes);
  const std::string bytes = code_.request_input(node_, 1, "types::uint8::Stored");
  const auto load_part = [&](DataType type, std::int64_t offset, const Index& place) {
    const auto size = static_cast<std::int64_t>(size_of(type));
    Indices offsets;
    std::vector<Condition> guards;
    for (const Lane& lane : lanes) {
      offsets.push_back(lane.position.back() * (rows.row_bytes() / size) + place + offset / size);
      guards.push_back(lane.guard);
    }
    return load(text("reinterpret_cast<const {}::Stored*>({})", type_name(type), bytes), type, offsets, guards, false);
  };
  const Division in_bytes = divide(k, 8 / rows.bits);
  const Index block = divide(k, rows.block).quotient;
  const Names codes = load_part(DataType::uint8, 0, in_bytes.quotient);
  const Names scales = load_part(rows.scale_type, rows.scales_offset(), block);
  const Names zeros = rows.has_zero_points ? load_part(rows.scale_type, rows.zero_points_offset(), block)
                                           : Names(lanes.size(), std::to_string(1 << (rows.bits - 1)));
  Names weights;
  for (size_t i = 0; i < lanes.size(); ++i) {
    weights.push_back(text("((float({} >> {} & {}) - {}) * {})", codes[i], code_.index(in_bytes.remainder * rows.bits),
                           (1 << rows.bits) - 1, zeros[i], scales[i]));
  }
  return weights;
}

Names ValueWriter::matmul(const ir::Node& node, const Lanes& lanes) {
  Names sums = declare_sums(node, lanes.size(), "0");
  const Index k = code_.open_loop(0, node.inputs[0].dim(-1), 1, lanes.size() == 1 ? 4 : 1);
  Lanes left = lanes;
  Lanes right = lanes;
  for (Lane& lane : left) lane.position.back() = k;
  for (Lane& lane : right) {
    lane.position.erase(lane.position.begin(), lane.position.end() - node.inputs[1].rank());
    lane.position[lane.position.size() - 2] = k;
  }
  const Names a = values(node.inputs[0], left);
  const Names b =
      ir::has_quantised_rows(node.attributes) ? quantised_weights(node, lanes, k) : values(node.inputs[1], right);
  for (size_t i = 0; i < lanes.size(); ++i) code_.line(text("{} += {} * {};", sums[i], a[i], b[i]));
  code_.close();
  return sums;
}

Names ValueWriter::conv(const ir::Node& node, const Lanes& lanes) {
  const Dims& weights = node.inputs[1].shape();
  const Dims kernel(weights.begin() + 1, weights.end() - 1);
  const std::int64_t groups = node.attributes.integer("groups");
  Names sums = declare_sums(node, lanes.size(), "0");
  const Indices tap = split_position(code_.open_loop(0, product(kernel), 1, 1), kernel);
  const Index channel = code_.open_loop(0, weights.back(), 1, lanes.size() == 1 ? 4 : 1);
  Lanes left = lanes;
  Lanes right = lanes;
  for (size_t i = 0; i < lanes.size(); ++i) {
    const Index filter = lanes[i].position.back();
    const Index group = groups == 1 ? 0 : divide(filter, floor_div(weights[0], groups)).quotient;
    slide(node, tap, left[i]);
    left[i].position.back() = times_size(group, weights.back()) + channel;
    right[i].position = tap;
    right[i].position.insert(right[i].position.begin(), filter);
    right[i].position.push_back(channel);
  }
  const Names x = values(node.inputs[0], left);
  const Names w = values(node.inputs[1], right);
  for (size_t i = 0; i < lanes.size(); ++i) code_.line(text("{} += {} * {};", sums[i], x[i], w[i]));
  code_.close();
  code_.close();
  return sums;
}

Names ValueWriter::product_at(const Lanes& lanes) {
  const ir::Node& node = product_->core;
  const auto by_loops = [&] {
    return finish_product(lanes, node.op == ir::Op::MatMul ? matmul(node, lanes) : conv(node, lanes));
  };
  const auto& [pointer, is_finished] = stored_product_;
  if (pointer.empty()) return by_loops();
  Indices offsets;
  std::vector<Condition> guards;
  for (const Lane& lane : lanes) {
    offsets.push_back(join_position(lane.position, node.type().shape));
    guards.push_back(lane.guard);
  }
  const Names stored = load(pointer, library_sums_type(node_), offsets, guards, false);
  Names names = is_finished ? stored : finish_product(lanes, stored);
  if (!session_.options.guards(product_->has_rest ? *product_->finished.node : node_) || is_8_bit_product(node))
    return names;
  // The library's rounding may have made the infinity, so the value is computed again.
  for (std::string& name : names) name = code_.declare("float", name);
  code_.open(text("if (has_infinity<{}>({{{}}}))", stored.size(), join(stored)));
  const Names exact = by_loops();
  for (size_t i = 0; i < names.size(); ++i) code_.line(text("{} = {};", names[i], exact[i]));
  code_.close();
  return names;
}

Names ValueWriter::finish_product(const Lanes& lanes, Names sums) {
  Lanes columns = lanes;
  for (Lane& lane : columns) lane.position = {lane.position.back()};
  const DataType type = product_->finished.element();
  const bool scaled = is_8_bit_product(node_);
  const ir::ProductTerms& terms = product_->terms;
  const auto number = [&](const char* name, double value) {
    return code_.request("float", name, Parameter::real(value));
  };
  const auto factor = [&](const char* name, double value) { return scaled ? " * " + number(name, value) : ""; };
  const auto apply_input = [&](size_t input, const char* symbol, const std::string& suffix) {
    if (!node_.input(input)) return;
    const Names operands =
        values(node_.graphs[0]->inputs()[input].value, input == ir::ProductInput::residual ? lanes : columns);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += symbol + operands[i] + suffix;
  };
  apply_input(ir::ProductInput::scale, " * ", "");
  apply_input(ir::ProductInput::bias, " + ", "");
  if (terms.code_scale != 0) {
    for (std::string& sum : sums)
      sum = text("through_code({}, {}, {})", sum, number("code_scale", terms.code_scale),
                 number("code_shift", terms.code_shift));
  }
  apply_input(ir::ProductInput::residual, " + ", factor("residual_scale", terms.residual_scale));
  for (std::string& sum : sums) {
    sum = text("{}({}){}", activation_function(node_), sum, factor("output_factor", terms.result_factor));
    if (terms.result_zero != 0) sum = text("round_and_shift({}, {})", sum, number("output_zero", terms.result_zero));
    if (scaled && type == DataType::int8) sum = text("int(rintf(fminf(fmaxf({}, -128.0F), 127.0F)))", sum);
    if (scaled && type == DataType::float8e4m3fn)
      sum = text("{0}::decode({0}::encode({1}, true))", type_name(type), sum);
    sum = code_.define(wide_name(type), sum);
  }
  return sums;
}

}  // namespace propfan::cuda
