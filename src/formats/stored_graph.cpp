// Checks the operands, attributes, subgraphs and symbols of stored nodes.
#include "formats/stored_graph.h"

#include <algorithm>
#include <array>

#include "core/dim_walk.h"
#include "core/types.h"
#include "eval/host_ops.h"

namespace propfan::formats {
namespace {

using ir::Op;

constexpr std::size_t any_number = std::numeric_limits<std::size_t>::max();

struct Form {
  Op op;
  std::size_t most_inputs;
  std::array<std::string_view, 10> attributes;
};

/// Host and Custom nodes have the attributes of their functions.
constexpr Form forms[] = {
    {Op::Input, 0, {"index"}},
    {Op::Constant, 0, {"value"}},
    {Op::Dims, 0, {"values", "shape", "type"}},
    {Op::Map, 3, {"op", "type", "saturate"}},
    {Op::Iota, 0, {"size", "type"}},
    {Op::Random, 0, {"shape", "normal", "stream"}},
    {Op::Reshape, 1, {"shape"}},
    {Op::Transpose, 1, {"permutation"}},
    {Op::Broadcast, 1, {"shape"}},
    {Op::Slice, 1, {"starts", "shape", "steps"}},
    {Op::Pad, 2, {"before", "after"}},
    {Op::Concat, any_number, {"axis"}},
    {Op::Gather, 2, {"axis"}},
    {Op::Scatter, 3, {"op"}},
    {Op::Reduce, 1, {"axes", "op"}},
    {Op::ArgReduce, 1, {"axis", "op", "last"}},
    {Op::PrefixScan, 1, {"axis", "op"}},
    {Op::Window, 1, {"op", "kernel", "strides", "dilations", "before", "after"}},
    {Op::MatMul, 2, {}},
    {Op::Conv, 2, {"groups", "strides", "dilations", "before", "after"}},
    {Op::Sort, 1, {"count", "descending"}},
    {Op::Suppress, 3, {"wanted", "margin"}},
    {Op::Norm, 3, {"epsilon", "centre"}},
    {Op::Softmax, 1, {"axis", "log"}},
    {Op::Attention, 4, {"scale", "causal", "zero_empty_rows"}},
    {Op::ConvTranspose, 2, {"groups", "strides", "dilations", "before", "after"}},
    {Op::Dequantise, 1, {"columns", "bits", "block", "scale_type", "zero_points", "type", "accuracy_level"}},
    {Op::ReadDims, 1, {"symbols"}},
    {Op::If, any_number, {}},
    {Op::Loop, any_number, {"carried"}},
    {Op::Deferred,
     any_number,
     {"model", "static_inputs", "shape_of", "stream", "group_levels", "precision", "pins", "calibrated", "ranges",
      "wide"}},
};

void expect(bool condition, std::string_view otherwise) {
  if (!condition) fail(ErrorCode::invalid_engine, "{}", otherwise);
}

/// An operand or attribute that a later version has added may change the result, so it cannot be passed over.
void check_form(const ir::Node& node) {
  const Form* const form = std::ranges::find(forms, node.op, &Form::op);
  if (form == std::end(forms)) return;
  expect(node.inputs.size() <= form->most_inputs, "it has too many operands");
  for (const auto& [name, value] : node.attributes.items()) {
    if (!name.empty() && std::ranges::count(form->attributes, name) != 0) continue;
    fail(ErrorCode::invalid_engine, "it has the unknown attribute '{}'", name);
  }
}

void check_type(const ir::Type& type) {
  if (type.kind != ir::Type::Kind::tensor) return expect(type.shape.empty(), "only a tensor can have a shape");
  expect(type.element != DataType::undefined, "a tensor has no element type");
  expect(std::ranges::none_of(type.shape, [](const Dim& size) { return size.upper() < 0; }), "a size is negative");
}

/// Kernels rely on a boolean being 0 or 1, and likewise for the other types that do not fill their byte.
void check_elements(const Tensor& tensor) {
  if (tensor.type() == DataType::string || bit_width(tensor.type()) >= 8) return;
  const int values = 1 << bit_width(tensor.type());
  const int least = is_signed_integer(tensor.type()) ? -values / 2 : 0;
  const auto fits = [&](std::int8_t element) { return element >= least && element < least + values; };
  expect(std::ranges::all_of(std::span(tensor.data<std::int8_t>(), tensor.bytes()), fits),
         "an element is out of its type's range");
}

void check_subgraphs(const ir::Node& node) {
  const std::size_t count = node.op == Op::If ? 2 : node.op == Op::Loop ? 1 : 0;
  expect(node.graphs.size() == count, "it has the wrong number of graphs");
  const std::size_t conditions = node.op == Op::Loop ? 1 : 0;
  for (const ir::GraphPtr& graph : node.graphs) {
    expect(graph->inputs().size() + 1 == node.inputs.size() && node.inputs.size() > conditions &&
               graph->outputs().size() == conditions + node.types.size(),
           "its graph does not fit its operands and results");
  }
  if (node.op != Op::Loop) return;
  const std::int64_t carried = node.attributes.integer("carried");
  expect(carried >= 0 && carried <= std::ssize(node.types) && carried <= std::ssize(node.inputs) - 2,
         "it carries more values than it has");
}

void check_read_dims(const ir::Node& node) {
  const ir::Type& source = node.input(0).type();
  const std::size_t count = node.attributes.dims("symbols").size();
  expect(source.is_tensor() && (is_integer(source.element) || source.element == DataType::boolean) &&
             product(source.shape) == static_cast<std::int64_t>(count) && node.symbols.size() == count &&
             node.types.empty(),
         "it must define one new symbol for each integer of its operand");
}

/// A size that changed its value in the middle of a run would not fit the memory that was planned for it.
void check_defined(const ir::Graph& graph, const std::vector<int>& symbols, int node_id) {
  for (const int symbol : symbols) {
    const ir::Node* const definer = graph.definer(symbol);
    expect(definer != nullptr && (definer->op == Op::Input || definer->id <= node_id),
           "a size uses a symbol that has no value yet");
  }
}

}  // namespace

void check_stored_graph(const ir::Graph& graph) {
  for (const ir::Node* node : graph.nodes()) {
    try {
      check_form(*node);
      std::ranges::for_each(node->types, check_type);
      check_subgraphs(*node);
      if (node->op == Op::Constant) check_elements(node->attributes.tensor("value"));
      if (node->op == Op::ReadDims) check_read_dims(*node);
      if (node->op == Op::Host) eval::check_host_function(*node);
      check_defined(graph, ir::symbols_used(*node), node->op == Op::Input ? -1 : node->id);
    } catch (const Error& error) {
      rethrow_within(error, ir::describe(*node));
    }
  }
  SymbolFinder finder([&](int symbol) { check_defined(graph, {symbol}, std::numeric_limits<int>::max()); });
  for (const ir::Requirement& requirement : graph.requirements()) {
    finder.search(requirement.condition);
    for (const Dim& argument : requirement.arguments) finder.search(argument);
  }
}

}  // namespace propfan::formats
