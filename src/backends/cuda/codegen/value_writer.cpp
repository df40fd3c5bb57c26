// The code for loads, movement and scalar operations.
#include "backends/cuda/codegen/value_writer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "core/types.h"
#include "ir/joined_part.h"
#include "passes/match.h"

namespace propfan::cuda {
namespace {

using ir::Expr;
using ir::Op;
using ir::Scalar;
using std::size_t;

std::string literal(const Tensor& value) {
  const DataType type = value.type();
  if (!is_float(type)) return text("{}({}ULL)", wide_name(type), static_cast<std::uint64_t>(to_integers(value)[0]));
  const double number = to_doubles(value)[0];
  if (type == DataType::float64) return text("__longlong_as_double({}ULL)", std::bit_cast<std::uint64_t>(number));
  return text("__uint_as_float({:#x}U /* {} */)", std::bit_cast<std::uint32_t>(static_cast<float>(number)), number);
}

/// Rounds or wraps a wide value to what `type` can hold.
std::string narrowed(DataType type, const std::string& wide) {
  return bit_width(type) >= 32 ? wide : text("{0}::decode({0}::encode({1}))", type_name(type), wide);
}

/// A float that can be rounded again with no second error.
std::string to_single(const std::string& x, DataType from) {
  const bool is_exact = compute_type(from) == DataType::float32 || bit_width(from) <= 16;
  return is_exact ? text("float({})", x) : text("narrow::round_to_odd(double({}))", x);
}

std::string converted(const std::string& x, DataType from, DataType to, bool saturate) {
  if (to == DataType::boolean) return text("{} != 0", x);
  if (is_integer(to)) {
    const char* truncate = !is_float(from) ? "" : to == DataType::uint64 ? "narrow::to_unsigned" : "narrow::to_signed";
    return narrowed(to, text("{}({}({}))", wide_name(to), truncate, x));
  }
  if (bit_width(to) >= 32) return text("{}({})", wide_name(to), x);
  const std::string single = to_single(x, from);
  return narrowed(to, is_half(to) ? single : text("{}, {}", single, saturate));
}

/// The float32 value that `codes` rounds and saturates to int8 or float8e4m3fn, else null.
Expr before_rounding(Expr codes) {
  if (!codes.is(Scalar::cast) || codes->input(0).element() != DataType::float32) return {};
  if (codes.element() == DataType::float8e4m3fn) return codes->attributes.flag("saturate") ? codes->input(0) : Expr{};
  const Expr whole =
      passes::operand_beside(passes::operand_beside(codes->input(0), Scalar::min, 127), Scalar::max, -128);
  return codes.element() == DataType::int8 && whole.is(Scalar::round) ? whole->input(0) : Expr{};
}

/// False if that result of a kernel is bounded, or is no larger than the values that the kernel loads.
bool may_overflow(const ir::Node& node, size_t result) {
  if (node.op != Op::Fused && node.op != Op::Product) return true;
  const Expr sums = node.op == Op::Product ? ir::Product(node).finished : Expr{};
  constexpr std::array bounded = {Scalar::sigmoid, Scalar::tanh, Scalar::erf, Scalar::sin, Scalar::cos, Scalar::relu6};
  constexpr std::array shrinking = {Scalar::neg,  Scalar::abs,    Scalar::relu, Scalar::min,      Scalar::max,
                                    Scalar::silu, Scalar::select, Scalar::gelu, Scalar::gelu_tanh};
  std::vector<bool> grows;
  for (const ir::Node* inner : node.graphs[0]->nodes()) {
    const auto is_among = [&](const auto& ops) {
      return inner->op == Op::Map && std::ranges::count(ops, inner->scalar) != 0;
    };
    const bool passes_on = is_movement(inner->op) || inner->op == Op::Gather || is_among(shrinking) ||
                           (inner->op == Op::Window && inner->attributes.text("op") != "add");
    const auto is_large = [&](Expr x) { return x.element() == DataType::float16 && grows[x->id]; };
    const bool is_new = inner->op != Op::Input && inner->op != Op::Constant && !is_among(bounded);
    grows.push_back(inner == sums.node || (passes_on ? std::ranges::any_of(inner->inputs, is_large) : is_new));
  }
  return grows[node.graphs[0]->outputs()[result].value->id];
}

/// For a float32 quotient by a constant that is only rounded to 16 bits: the factor that does as well. A division has
/// a branch, past which the compiler moves no load.
std::optional<double> reciprocal_for_halves(const ir::Node& node) {
  const double divisor = ir::uniform_value(node.inputs[1]).value_or(0);
  if (node.type().element != DataType::float32 || !(std::abs(divisor) > 1e-30 && std::abs(divisor) < 1e30))
    return std::nullopt;
  const ir::Uses uses(*node.graph);
  const auto rounds = [](const ir::Node* reader) {
    return reader->result().is(Scalar::cast) && is_half(reader->type().element);
  };
  if (uses.is_output(node) || !std::ranges::all_of(uses.readers(node), rounds)) return std::nullopt;
  return 1 / divisor;
}

/// Whether it is a product in 16 bits or fewer, with a result that is as narrow.
bool follows_narrow_product(const ir::Node& node) {
  return ir::is_matmul_or_conv(node) && bit_width(node.inputs[0].element()) <= 16 &&
         bit_width(node.type().element) <= 16;
}

/// Where a Reshape, Transpose, Broadcast or Slice finds an element in its operand.
Indices source_position(const ir::Node& node, const Indices& position) {
  const Dims& from = node.inputs[0].shape();
  const Dims& to = node.type().shape;
  Indices source(from.size());
  if (node.op == Op::Reshape) {
    // Axes that match at either end keep their positions, so that only the rest costs divisions.
    size_t head = 0;
    size_t tail = 0;
    const size_t most = std::min(from.size(), to.size());
    while (head < most && from[head] == to[head]) ++head;
    while (head + tail < most && from[from.size() - 1 - tail] == to[to.size() - 1 - tail]) ++tail;
    const auto middle = [&](const auto& all) {
      return std::vector(all.begin() + static_cast<std::ptrdiff_t>(head),
                         all.end() - static_cast<std::ptrdiff_t>(tail));
    };
    const Indices inner = split_position(join_position(middle(position), middle(to)), middle(from));
    std::copy_n(position.begin(), head, source.begin());
    std::ranges::copy(inner, source.begin() + static_cast<std::ptrdiff_t>(head));
    std::copy_n(position.rbegin(), tail, source.rbegin());
    return source;
  }
  for (size_t axis = 0; axis < from.size(); ++axis) {
    if (node.op == Op::Transpose) {
      source[static_cast<size_t>(node.attributes.ints("permutation")[axis])] = position[axis];
    } else if (node.op == Op::Slice) {
      source[axis] = node.attributes.dims("starts")[axis] + position[axis] * node.attributes.ints("steps")[axis];
    } else {
      source[axis] = from[axis] == to[axis] ? position[axis] : position[axis] * (1 - equal(from[axis], 1));
    }
  }
  return source;
}

}  // namespace

std::string type_name(DataType type) {
  return text("types::{}", type == DataType::boolean ? "boolean" : to_string(type));
}

const char* wide_name(DataType type) {
  if (is_float(type)) return type == DataType::float64 ? "double" : "float";
  if (bit_width(type) == 64) return type == DataType::int64 ? "int64" : "uint64";
  return type == DataType::uint32 ? "unsigned" : "int";
}

std::string identity(std::string_view op, DataType type) {
  const char* wide = wide_name(type);
  if (op != "min" && op != "max") return text("{}({})", wide, op == "mul" ? 1 : 0);
  if (is_float(type)) return text("{}({}infinity())", wide, op == "max" ? "-" : "");
  const auto value_bits = static_cast<unsigned>(bit_width(type) - (is_signed_integer(type) ? 1 : 0));
  const std::uint64_t largest = ~std::uint64_t{0} >> (64 - value_bits);
  return text("{}({}ULL)", wide, op == "min" ? largest : is_signed_integer(type) ? ~largest : 0);
}

std::string combiner(std::string_view op, DataType type) {
  return text("scalar::{}<{}>", op == "mean" ? "add" : op, wide_name(type));
}

std::string activation_function(const ir::Node& node) {
  const ir::Product product(node);
  const std::optional<Scalar> op = product.terms.activation;
  if (!op) return "";
  const bool has_quick_form = op == Scalar::gelu || op == Scalar::gelu_tanh || op == Scalar::silu || op == Scalar::relu;
  const bool is_narrow =
      bit_width(product.finished.element()) <= 16 && (is_float(product.finished.element()) || is_8_bit_product(node));
  return text("{}::{}", has_quick_form && is_narrow ? "quick" : "scalar", to_string(*op));
}

// The node may be a tactic's altered copy, whose `result` would be the original's.
ValueWriter::ValueWriter(Session& session, IndexWriter& code, const ir::Node& node)
    : session_(session),
      code_(code),
      node_(node),
      result_(has_region() ? node.graphs[0]->outputs()[0].value : Expr{const_cast<ir::Node*>(&node)}) {
  if (is_matmul_or_conv(node)) product_.emplace(node);
}

Names ValueWriter::values(Expr value, const Lanes& lanes) {
  if (const auto fixed = fixed_.find(value.node); fixed != fixed_.end()) {
    return fixed->second.size() == 1 ? Names(lanes.size(), fixed->second[0]) : fixed->second;
  }
  std::vector<std::string> keys;
  Names names;
  for (const Lane& lane : lanes) {
    keys.push_back(text("%{}.{} if {}", value->id, value.index, lane.guard.key()));
    for (const Index& place : lane.position) keys.back() += text("[{}]", place.key());
    if (const std::string* known = code_.recall(keys.back())) names.push_back(*known);
  }
  if (names.size() == lanes.size()) return names;
  if (product_ && value == product_->finished) {
    names = product_at(lanes);
  } else if (has_region() && value.is(Op::Input)) {
    const auto index = static_cast<size_t>(value->attributes.integer("index"));
    names = load_input(index, node_.inputs[index], lanes);
  } else if (!has_inline_body(node_.op) && value != result_) {
    names =
        load_input(static_cast<size_t>(std::ranges::find(node_.inputs, value) - node_.inputs.begin()), value, lanes);
  } else {
    names = compute(*value.node, lanes);
  }
  for (size_t i = 0; i < keys.size(); ++i) code_.remember(keys[i], names[i]);
  return names;
}

Names ValueWriter::load_input(size_t index, Expr value, const Lanes& lanes) {
  const std::string pointer = code_.request_input(node_, index, type_name(value.element()) + "::Stored");
  Indices offsets;
  std::vector<Condition> guards;
  for (const Lane& lane : lanes) {
    offsets.push_back(value.is(Op::View) ? strided_offset(lane.position, value->attributes.dims("strides"))
                                         : join_position(lane.position, value.shape()));
    guards.push_back(lane.guard);
  }
  const bool is_whole_pair = lanes.size() == 2 && offsets[1] == offsets[0] + 1 && offsets[0].known_divisor() % 2 == 0 &&
                             !value.is(Op::View) && product(value.shape()).known_divisor() % 2 == 0;
  if (is_whole_pair && guards[0].always_holds() && guards[1] == discarded_unless_) guards[1] = {};
  return load(pointer, value.element(), offsets, guards, value.is(Op::Constant));
}

Names ValueWriter::load(const std::string& pointer, DataType type, const Indices& offsets,
                        const std::vector<Condition>& guards, bool is_constant) {
  Names names;
  for (size_t first = 0; first < offsets.size(); first = names.size()) {
    size_t count = 1;
    while (first + count < offsets.size() && guards[first + count] == guards[first] &&
           offsets[first + count] == offsets[first] + static_cast<std::int64_t>(count)) {
      ++count;
    }
    count = std::bit_floor(count);
    while (offsets[first].known_divisor() % static_cast<std::int64_t>(count) != 0) count /= 2;
    const Condition& guard = guards[first];
    // Constants are fetched while the kernel before is still running.
    const bool early = is_constant && offsets[first].is_early() && guard.is_early();
    const std::string offset = code_.index(offsets[first]);
    const std::string loaded = code_.define(
        "auto",
        text("Elements<{}, {}>::load({} + {}, {})", type_name(type), count, pointer, offset, code_.holds(guard)),
        early);
    for (size_t i = 0; i < count; ++i) names.push_back(text("{}[{}]", loaded, i));
  }
  return names;
}

std::string ValueWriter::output(size_t index) {
  return code_.request_pointer(type_name(node_.types[index].element) + "::Stored", text("out{}", index),
                               Parameter::output(index));
}

void ValueWriter::store(const Index& offset, const Names& names, const Condition& guard) {
  store_with("store_elements", 0, offset, names, guard);
}

void ValueWriter::store_results(const Index& offset, const Lanes& lanes, const Condition& guard) {
  for (size_t i = 0; i < node_.types.size(); ++i) {
    const Expr result = i == 0 ? result_ : node_.graphs[0]->outputs()[i].value;
    const Expr steps = lanes.size() > 1 && !product_ ? before_rounding(result) : Expr{};
    store_with(steps ? "store_rounded" : "store_elements", i, offset, values(steps ? steps : result, lanes), guard);
  }
}

void ValueWriter::store_with(const char* function, size_t index, const Index& offset, const Names& names,
                             const Condition& guard) {
  const std::string condition = guard.always_holds() ? "" : text("if ({}) ", code_.holds(guard));
  Index address = offset;
  if (const std::optional<ir::JoinedPart> part = ir::JoinedPart::of(node_)) {
    const auto [row, column] = divide(offset, node_.type().shape.back());
    address = row * part->pitch + column;
  }
  const std::string place = code_.index(address);
  if (node_.types[index].element == DataType::float16 && may_overflow(node_, index)) check_range(names, guard, index);
  code_.line(text("{}{}<{}, {}>({} + {}, {{{}}});", condition, function, type_name(node_.types[index].element),
                  names.size(), output(index), place, join(names)));
}

void ValueWriter::check_range(const Names& names, const Condition& guard, size_t result) {
  // A node has the type and the name of its first result.
  const int site = node_.op == Op::Recurrence
                       ? session_.register_inner_guard(node_)
                       : session_.register_guard(result == 0 ? node_ : *node_.graphs[0]->outputs()[result].value.node);
  if (site == 0) return;
  code_.line(text("if ({}) check_range<{}>({{{}}}, {}, {});", code_.holds(guard), names.size(), join(names),
                  code_.request_pointer("Reports", "reports", Parameter::reports()),
                  code_.request("int", "site", site)));
}

Names ValueWriter::compute(const ir::Node& node, const Lanes& lanes) {
  switch (node.op) {
    case Op::Reshape:
    case Op::Transpose:
    case Op::Broadcast:
    case Op::Slice: {
      Lanes sources = lanes;
      for (Lane& lane : sources) lane.position = source_position(node, lane.position);
      return values(node.inputs[0], sources);
    }
    case Op::Map:
      return map(node, lanes);
    case Op::Pad:
      return pad(node, lanes);
    case Op::Concat:
      return concat(node, lanes);
    case Op::Gather:
      return gather(node, lanes);
    case Op::Window:
      return window(node, lanes);
    case Op::Reduce:
      return reduce_rows(node, lanes);
    default:
      break;
  }
  Names names;
  for (const Lane& lane : lanes) names.push_back(code_.define(wide_name(node.type().element), leaf(node, lane)));
  return names;
}

std::string ValueWriter::leaf(const ir::Node& node, const Lane& lane) {
  if (node.op == Op::Constant) return literal(node.attributes.tensor("value"));
  const DataType type = node.type().element;
  const Index place = join_position(lane.position, node.type().shape);
  if (node.op == Op::Iota) return converted(code_.index(place), DataType::int64, type, true);
  if (node.op == Op::Random) {
    const std::string key = code_.request_pointer("const uint64", "random_keys", Parameter::random_keys());
    const std::int64_t stream = node.attributes.integer("stream");
    return text("scalar::random({}[{}] + {}, {}, {})", key, stream < 0 ? 1 : 0, code_.number(stream),
                code_.index(place), node.attributes.flag("normal"));
  }
  PROPFAN_ASSERT(node.op == Op::Dims);
  const Dims& all = node.attributes.dims("values");
  std::string chain;
  for (size_t i = 0; i + 1 < all.size(); ++i) {
    chain += text("{} == {} ? {} : ", code_.index(place), i, code_.number(all[i]));
  }
  return converted(text("({}{})", chain, all.empty() ? "0" : code_.number(all.back())), DataType::int64, type, true);
}

std::string ValueWriter::checked(const std::string& index, const std::string& size, const Condition& guard) {
  if (fault_ == 0) {
    fault_ = session_.register_fault(text("{}: an index is out of range", describe(node_)));
    const std::string reports = code_.request_pointer("Reports", "reports", Parameter::reports());
    code_.line_after_wait(text("IndexCheck checked({}, {});", reports, code_.request("int", "fault", fault_)));
  }
  return text("checked({}, {}, {})", index, size, code_.holds(guard));
}

std::string ValueWriter::apply(const ir::Node& node, const Names& x, const Condition& guard) {
  const DataType from = node.inputs.back().element();
  const DataType to = node.type().element;
  switch (node.scalar) {
    case Scalar::select:
      return text("{} ? {} : {}", x[0], x[1], x[2]);
    case Scalar::cast:
      if (session_.options.guards(node) && (bit_width(from) > 8 || is_float(from))) {
        const bool is_only_stored = node.result() == result_ && node_.types.size() == 1;
        return is_only_stored ? to_single(x[0], from) : text("round_within_range({})", to_single(x[0], from));
      }
      return converted(x[0], from, to, !node.attributes.has("saturate") || node.attributes.flag("saturate"));
    case Scalar::bitcast: {
      const std::string bits =
          text("{0}::decode(narrow::bits_as<{0}::Stored>({1}::encode({2})))", type_name(to), type_name(from), x[0]);
      return is_integer(to) ? narrowed(to, bits) : bits;
    }
    case Scalar::div:
      if (const std::optional<double> factor = reciprocal_for_halves(node)) {
        return text("{} * {}", x[0], literal(make_tensor(DataType::float32, {}, {*factor})));
      }
      break;
    case Scalar::check_index:
      return checked(x[0], x[1], guard);
    case Scalar::sin:
    case Scalar::cos:
      if (follows_narrow_product(node_) && to != DataType::float64) {
        return text("quick::{}({})", to_string(node.scalar), x[0]);
      }
      break;
    case Scalar::sigmoid:
    case Scalar::silu:
    case Scalar::gelu:
    case Scalar::gelu_tanh:
      if (is_half(to)) return text("for_halves::{}({})", to_string(node.scalar), x[0]);
      break;
    default:
      break;
  }
  const std::string call = text("scalar::{}<{}>({})", to_string(node.scalar), wide_name(from), join(x));
  return is_integer(to) ? narrowed(to, call) : call;
}

Names ValueWriter::map(const ir::Node& node, const Lanes& lanes) {
  std::vector<Names> operands;
  for (const Expr& input : node.inputs) operands.push_back(values(input, lanes));
  Names names;
  for (size_t i = 0; i < lanes.size(); ++i) {
    Names own;
    for (const Names& operand : operands) own.push_back(operand[i]);
    names.push_back(code_.define(wide_name(node.type().element), apply(node, own, lanes[i].guard)));
  }
  return names;
}

Names ValueWriter::pad(const ir::Node& node, const Lanes& lanes) {
  const Dims& before = node.attributes.dims("before");
  const Dims& after = node.attributes.dims("after");
  Lanes inner = lanes;
  std::vector<Condition> inside(lanes.size());
  for (size_t i = 0; i < lanes.size(); ++i) {
    for (size_t axis = 0; axis < before.size(); ++axis) {
      Index& place = inner[i].position[axis];
      if (before[axis] != 0) inside[i] = inside[i] & is_at_least(place, before[axis]);
      if (after[axis] != 0) inside[i] = inside[i] & is_below(place, before[axis] + node.inputs[0].shape()[axis]);
      place = place - before[axis];
    }
    inner[i].guard = inner[i].guard & inside[i];
  }
  Names names = values(node.inputs[0], inner);
  const std::string fill = values(node.inputs[1], {Lane{}})[0];
  for (size_t i = 0; i < lanes.size(); ++i) {
    names[i] =
        code_.define(wide_name(node.type().element), text("{} ? {} : {}", code_.holds(inside[i]), names[i], fill));
  }
  return names;
}

Names ValueWriter::concat(const ir::Node& node, const Lanes& lanes) {
  if (Names loaded = load_concat(node, lanes); !loaded.empty()) return loaded;
  const auto axis = static_cast<size_t>(node.attributes.integer("axis"));
  Names names(lanes.size(), "0");
  Dim start;
  for (const Expr& part : node.inputs) {
    const Dim end = start + part.shape()[axis];
    Lanes inner = lanes;
    std::vector<Condition> inside;
    for (Lane& lane : inner) {
      Index& place = lane.position[axis];
      inside.push_back((start == 0 ? Condition{} : is_at_least(place, start)) &
                       (end == node.type().shape[axis] ? Condition{} : is_below(place, end)));
      lane.guard = lane.guard & inside.back();
      place = place - start;
    }
    const Names own = values(part, inner);
    for (size_t i = 0; i < lanes.size(); ++i) {
      names[i] =
          code_.define(wide_name(part.element()), text("{} ? {} : {}", code_.holds(inside[i]), own[i], names[i]));
    }
    start = end;
  }
  return names;
}

Names ValueWriter::gather_elements(const ir::Node& node, const Lanes& lanes) {
  const Dims& shape = node.attributes.dims("elements");
  const auto along = static_cast<size_t>(node.attributes.integer("along"));
  const Dim& size = shape[along];
  const Names indices = values(node.inputs[1], lanes);
  Lanes of_data;
  for (size_t i = 0; i < lanes.size(); ++i) {
    Indices position = lanes[i].position;
    position[along] = code_.variable(checked(indices[i], code_.index(size), lanes[i].guard), size, false);
    of_data.push_back({{join_position(position, shape)}, lanes[i].guard & is_below(0, size)});
  }
  return values(node.inputs[0], of_data);
}

Names ValueWriter::gather(const ir::Node& node, const Lanes& lanes) {
  const std::int64_t axis = node.attributes.integer("axis");
  if (node.attributes.has("windows")) {
    const ir::Ints& steps = node.attributes.ints("windows");
    Lanes of_windows = lanes;
    for (Lane& lane : of_windows) {
      const auto window = lane.position.begin() + axis;
      window[0] = (window[0] * steps[0]) + (window[1] * steps[1]);
      lane.position.erase(window + 1);
    }
    return values(node.inputs[0], of_windows);
  }
  if (node.attributes.has("elements")) return gather_elements(node, lanes);
  const Dim& size = node.inputs[0].dim(axis);
  Lanes of_indices;
  for (const Lane& lane : lanes) {
    const auto first = lane.position.begin() + axis;
    of_indices.push_back({Indices(first, first + node.inputs[1].rank()), lane.guard});
  }
  const Names indices = values(node.inputs[1], of_indices);
  Lanes of_data = lanes;
  for (size_t i = 0; i < lanes.size(); ++i) {
    const bool is_checked = !node.attributes.has("unchecked");
    const Index index =
        code_.variable(is_checked ? checked(indices[i], code_.index(size), lanes[i].guard) : indices[i], size, false);
    Indices& position = of_data[i].position;
    position.insert(position.erase(position.begin() + axis, position.begin() + axis + node.inputs[1].rank()), index);
    // Even the 0 that stands in for a bad index is out of range on an empty axis.
    of_data[i].guard = lanes[i].guard & is_below(0, size);
  }
  return values(node.inputs[0], of_data);
}

}  // namespace propfan::cuda
