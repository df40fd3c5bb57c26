// Sequences and optionals. Where a sequence's items are known while lowering, its operators just pick among them, and
// the sequence itself is never made.
#include "onnx/ops/operands.h"
#include "onnx/schemas.h"
#include "onnx/scope.h"

namespace propfan::onnx {
namespace {

using Kind = ir::Type::Kind;

ir::Type sequence_of(DataType element) { return {element, {}, Kind::sequence}; }
ir::Type item_of(Expr sequence) { return {sequence.element(), {}, Kind::unranked}; }

Expr construct(const Call& call, const Exprs& items, DataType element) {
  // The type tells empty sequences apart.
  return on_host(call, "sequence", items, {sequence_of(element)}, ir::Attributes().set_type("type", element))[0];
}

std::optional<Exprs> known_items(Expr sequence) {
  if (!sequence.is(ir::Op::Host) || sequence->attributes.text("name") != "sequence") return std::nullopt;
  return sequence->inputs;
}

/// The position that input `index` names, by default the last. Insertion has one place more than there are items.
std::optional<std::int64_t> known_position(const Call& call, std::size_t index, const std::optional<Exprs>& items,
                                           std::int64_t extra_places) {
  if (!items) return std::nullopt;
  const std::int64_t count = std::ssize(*items);
  std::int64_t position = count + extra_places - 1;
  if (call.has_input(index)) {
    const auto values = call.value(index).type().is_tensor() ? known_values(call.value(index)) : std::nullopt;
    if (!values || values->size() != 1 || !is_static(*values)) return std::nullopt;
    position = values->front().constant();
  }
  // A bad position is left to be reported if the node ever runs.
  if (position < -count || position >= count + extra_places) return std::nullopt;
  return position < 0 ? position + count : position;
}

Expr sequence_at(Call& call) {
  const auto items = known_items(call.value(0));
  if (const auto position = known_position(call, 1, items, 0)) return (*items)[*position];
  return on_host(call, "sequence_at", call.values(), {item_of(call.value(0))})[0];
}

Expr sequence_insert(Call& call) {
  const DataType element = call.value(1).element();
  auto items = known_items(call.value(0));
  const auto position = known_position(call, 2, items, 1);
  if (!position) return on_host(call, "sequence_insert", call.values(), {sequence_of(element)})[0];
  items->insert(items->begin() + *position, call.value(1));
  return construct(call, *items, element);
}

Expr sequence_erase(Call& call) {
  const DataType element = call.value(0).element();
  auto items = known_items(call.value(0));
  const auto position = known_position(call, 1, items, 0);
  if (!position) return on_host(call, "sequence_erase", call.values(), {sequence_of(element)})[0];
  items->erase(items->begin() + *position);
  return construct(call, *items, element);
}

Expr sequence_length(Call& call) {
  if (const auto items = known_items(call.value(0))) return dim_scalar(call.graph(), std::ssize(*items));
  return on_host(call, "sequence_length", call.values(), {{DataType::int64}})[0];
}

Expr concat_from_sequence(Call& call) {
  const std::int64_t axis = call.integer("axis");
  const bool new_axis = call.flag("new_axis");
  const auto items = known_items(call.value(0));
  bool all_tensors = items && !items->empty();
  for (const Expr item : items.value_or(Exprs{})) all_tensors = all_tensors && item.type().is_tensor();
  if (all_tensors) return new_axis ? stack(*items, axis) : concat(*items, axis);
  const auto attributes = ir::Attributes().set_int("axis", axis).set_int("new_axis", new_axis ? 1 : 0);
  return on_host(call, "sequence_concat", call.values(), {item_of(call.value(0))}, attributes)[0];
}

/// The lengths of the parts that SplitToSequence makes of an axis, if their number is known and modest.
std::optional<Dims> known_lengths(const Call& call, const Dim& size) {
  constexpr std::int64_t most_parts = 256;
  const Expr split = call.optional_input(1);
  if (split && split.rank() > 0) {
    if (split.dim(0).upper() > most_parts || !split.dim(0).is_constant()) return std::nullopt;
    return call.dims(1, false);
  }
  const std::optional<Dims> stated = split ? known_values(split) : Dims{1};
  if (!stated) return std::nullopt;
  const Dim length = stated->front();
  call.require(less(0, length), "split is {}; expected at least 1", {length});
  const Dim count = ceil_div(size, length);
  if (!count.is_constant() || count.constant() > most_parts) return std::nullopt;
  Dims lengths(count.constant(), length);
  if (!lengths.empty()) lengths.back() = size - (count - 1) * length;
  return lengths;
}

Expr split_to_sequence(Call& call) {
  const Expr x = call.input(0);
  const int axis = call.axis("axis", 0, x.rank());
  const bool keep_axis = call.flag("keepdims", true) || call.has_input(1);
  const std::optional<Dims> lengths = known_lengths(call, x.dim(axis));
  if (!lengths) {
    const auto attributes = ir::Attributes().set_int("axis", axis).set_int("keep_axis", keep_axis ? 1 : 0);
    return on_host(call, "sequence_split", call.values(), {sequence_of(x.element())}, attributes)[0];
  }
  Dim total = 0;
  for (const Dim& length : *lengths) {
    call.require(less_equal(0, length), "a part has length {}", {length});
    total = total + length;
  }
  call.require(equal(total, x.dim(axis)), "the parts add up to {}, but the axis has size {}", {total, x.dim(axis)});
  Exprs items;
  Dim start = 0;
  for (const Dim& length : *lengths) {
    items.push_back(keep_axis ? slice_axis(x, axis, start, length) : take(x, axis, start));
    start = start + length;
  }
  return construct(call, items, x.element());
}

/// The inputs of each call of SequenceMap's body, if the items are known and there are some. A tensor goes to all.
std::optional<std::vector<Exprs>> known_calls(const Call& call) {
  const std::optional<Exprs> first = known_items(call.value(0));
  if (!first || first->empty()) return std::nullopt;
  std::vector<Exprs> calls(first->size());
  for (const Expr value : call.values()) {
    const std::optional<Exprs> items = value.type().is_tensor() ? Exprs(calls.size(), value) : known_items(value);
    if (!items || items->size() != calls.size()) return std::nullopt;
    for (std::size_t i = 0; i < calls.size(); ++i) calls[i].push_back((*items)[i]);
  }
  return calls;
}

/// PyTorch's dynamo exporter writes this for hstack and its kin, with a body that reads outer constants.
Exprs sequence_map(Call& call) {
  const GraphDef& body = call.subgraph("body");
  for (std::size_t i = 0; i < call.input_count(); ++i) {
    // This defers the node while a type is unknown, which libonnx's body cannot bear.
    if (call.value(i).type().kind != Kind::sequence) static_cast<void>(call.input(i));
  }
  const std::vector<std::string> names = call.node().captures();
  const auto lower = [&](const GraphDef& definition, const Exprs& inputs) {
    return call.scope().lower_subgraph(definition, call.graph(), inputs, names, call.scope().find(names));
  };
  const auto calls = known_calls(call);
  if (!calls) {
    return lower(standard_function(call.node(), call.opset(), call.values()).instantiate(call.node()), call.values());
  }
  std::vector<Exprs> by_output(body.outputs.size());
  for (const Exprs& inputs : *calls) {
    const Exprs results = lower(body, inputs);
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (results[i].type().kind == Kind::sequence || results[i].type().optional) invalid("its body must give tensors");
      by_output[i].push_back(results[i]);
    }
  }
  Exprs sequences;
  for (const Exprs& items : by_output) sequences.push_back(construct(call, items, items[0].element()));
  return sequences;
}

Expr optional(Call& call) {
  call.ignore("type");
  ir::Type type = call.has_input(0) ? call.value(0).type() : call.type("type");
  type.optional = true;
  const auto attributes = ir::Attributes().set_type("type", type.element).set_int("kind", static_cast<int>(type.kind));
  return on_host(call, "optional", {call.value(0)}, {type}, attributes)[0];
}

bool may_be_empty(Expr value) { return value.type().optional || value.type().kind == Kind::unknown; }

Expr optional_has_element(Call& call) {
  const Expr value = call.value(0);
  if (!value || !may_be_empty(value)) return ir::scalar(call.graph(), DataType::boolean, value ? 1 : 0);
  return on_host(call, "optional_has_element", {value}, {{DataType::boolean}})[0];
}

Expr optional_get_element(Call& call) {
  return may_be_empty(call.value(0)) ? content_of(call.value(0)) : call.value(0);
}

const Family family("Sequences and optionals", [](Registry& registry) {
  constexpr const char* note = "runs on the host if the number of items is known only at run time";
  registry.add("ConcatFromSequence", 11, concat_from_sequence).note = note;
  registry.add("Optional", 15, optional);
  registry.add("OptionalGetElement", 15, optional_get_element);
  registry.add("OptionalHasElement", 15, optional_has_element);
  registry.add("SequenceAt", 11, sequence_at);
  registry.add("SequenceConstruct", 11,
               [](Call& call) { return construct(call, call.values(), call.value(0).element()); });
  registry.add("SequenceEmpty", 11,
               [](Call& call) { return construct(call, {}, call.data_type("dtype", DataType::float32)); });
  registry.add("SequenceErase", 11, sequence_erase);
  registry.add("SequenceInsert", 11, sequence_insert);
  registry.add("SequenceLength", 11, sequence_length);
  registry.add("SequenceMap", 17, sequence_map).note = note;
  registry.add("SplitToSequence", 11, split_to_sequence).note = note;
});

}  // namespace
}  // namespace propfan::onnx
