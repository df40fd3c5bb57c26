// If, Loop and Scan.
#include <algorithm>

#include "core/log.h"
#include "onnx/ops/common.h"
#include "onnx/scope.h"
#include "onnx/subgraphs.h"

namespace propfan::onnx {
namespace {

/// A condition or a count, as rank 0. The runtime reads one of unknown rank as it is.
Expr single(Expr x) { return x && x.type().is_tensor() ? reshape(x, {}) : x; }

Exprs slice_of(const Exprs& values, std::size_t first, std::size_t last) {
  return {values.begin() + static_cast<std::ptrdiff_t>(first), values.begin() + static_cast<std::ptrdiff_t>(last)};
}

Exprs joined(Exprs first, const Exprs& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// One of a node's graphs, with the outer values that the node's graphs read.
struct Subgraph {
  Subgraph(Call& call, const char* attribute)
      : scope(call.scope()),
        definition(call.subgraph(attribute)),
        names(call.node().captures()),
        captures(scope.find(names)) {}

  Exprs lower(ir::Graph& graph, const Exprs& inputs, const Exprs& inner_captures) const {
    // A graph that is lowered again finds its failures again.
    if (std::vector<Failure>* failures = scope.import().failures) {
      if (!failures_before) failures_before = failures->size();
      failures->resize(*failures_before);
    }
    return scope.lower_subgraph(definition, graph, inputs, names, inner_captures);
  }

  const Scope& scope;
  const GraphDef& definition;
  std::vector<std::string> names;
  Exprs captures;
  mutable std::optional<std::size_t> failures_before;
};

/// A branch that cannot work on the shapes that reach it. That is no fault as long as it is not taken.
struct BadBranch {
  bool is_then;
  std::string reason;
};

Branch branch_of(const Subgraph& subgraph, bool is_then) {
  return [&subgraph, is_then](ir::Graph& graph, const Exprs& captures) {
    std::vector<Failure>* failures = subgraph.scope.import().failures;
    const std::size_t before = failures != nullptr ? failures->size() : 0;
    try {
      Exprs outputs = subgraph.lower(graph, {}, captures);
      if (failures == nullptr || failures->size() == before) return outputs;
      const Failure first = (*failures)[before];
      if (first.code != ErrorCode::invalid_model) return outputs;
      failures->resize(before);
      throw BadBranch{is_then, first.problem.reason};
    } catch (const Error& error) {
      if (error.code() != ErrorCode::invalid_model) throw;
      throw BadBranch{is_then, error.what()};
    }
  };
}

Exprs conditional(Call& call) {
  const Subgraph then_branch(call, "then_branch");
  const Subgraph else_branch(call, "else_branch");
  const auto only = [&](bool is_then) {
    return (is_then ? then_branch : else_branch).lower(call.graph(), {}, then_branch.captures);
  };
  const Expr condition = single(call.value(0));
  if (const std::optional<double> known = uniform_value(condition)) return only(*known != 0);
  try {
    return build_if(condition, then_branch.captures, branch_of(then_branch, true), branch_of(else_branch, false));
  } catch (BadBranch& bad) {
    const Dim taken = equal(call.dim(0, false), bad.is_then ? 1 : 0);
    const char* name = bad.is_then ? "then" : "else";
    log_at(Severity::warning, "If (node '{}') will fail if it takes its {} branch: {}", call.node().label(), name,
           bad.reason);
    std::erase(bad.reason, '{');
    call.require(1 - taken, propfan::text("the {} branch is taken, but cannot run: {}", name, bad.reason));
    return only(!bad.is_then);
  }
}

/// Some exporters declare a Loop's iteration number and condition as vectors of one element.
Expr as_declared(Expr value, const ValueDef& declared) {
  return declared.type.shape.size() == 1 ? unsqueeze(value, 0) : value;
}

Exprs loop(Call& call) {
  const Subgraph body(call, "body");
  const std::size_t count = std::max<std::size_t>(call.input_count(), 2) - 2;
  const std::vector<ValueDef>& declared = body.definition.inputs;
  if (declared.size() != count + 2 || body.definition.outputs.size() < count + 1) {
    invalid("with {} carried values, its body needs {} inputs and at least {} outputs, but has {} and {}", count,
            count + 2, count + 1, declared.size(), body.definition.outputs.size());
  }
  // With a trip count and no condition, the specification has the body's condition ignored.
  const bool counted = call.has_input(0) && !call.has_input(1);
  const auto step = [&](Expr iteration, const Exprs& carried, const Exprs& captures) {
    ir::Graph& graph = iteration.graph();
    const Expr running = ir::scalar(graph, DataType::boolean, 1);
    const Exprs first = {as_declared(iteration, declared[0]), as_declared(running, declared[1])};
    const Exprs outputs = body.lower(graph, joined(first, carried), captures);
    const DataType type = outputs[0].element();
    if (type != DataType::boolean && type != DataType::undefined) invalid("its body's condition is {}, not bool", type);
    return LoopStep{counted ? Expr{} : single(outputs[0]), slice_of(outputs, 1, count + 1),
                    slice_of(outputs, count + 1, outputs.size())};
  };
  return build_loop(call.graph(), single(call.value(0)), single(call.value(1)),
                    slice_of(call.values(), call.input_count() - count, call.input_count()), body.captures, step);
}

Ints scan_list(Call& call, const char* name, std::size_t count) {
  Ints values = call.ints(name, Ints(count));
  if (values.size() != count) invalid("attribute '{}' needs {} values, but has {}", name, count, values.size());
  return values;
}

/// The number of states, which come before the scanned tensors among the node's `input_count` inputs.
std::size_t count_states(Call& call, const Subgraph& body, std::size_t input_count) {
  const std::int64_t scanned = call.integer("num_scan_inputs");
  if (scanned < 1 || std::cmp_greater(scanned, input_count))
    invalid("it cannot scan {} of {} inputs", scanned, input_count);
  const std::size_t states = input_count - scanned;
  if (body.definition.outputs.size() < states) invalid("its body must give {} states", states);
  return states;
}

/// Each tensor's item at `index` of its first axis.
Exprs items_at(Exprs tensors, Expr index) {
  for (Expr& tensor : tensors) tensor = gather(tensor, index, 0);
  return tensors;
}

/// Runs the body along the first axis of `scanned`.
Exprs scan_forward(const Subgraph& body, const Exprs& states, const Exprs& scanned, const Exprs& captures) {
  ir::Graph& graph = scanned[0].graph();
  const Dim length = scanned[0].dim(0);
  for (const Expr tensor : scanned) {
    graph.require(equal(tensor.dim(0), length), "it scans lengths of {} and {}", {length, tensor.dim(0)});
  }
  const auto step = [&](Expr iteration, const Exprs& carried, const Exprs& inner) {
    const Exprs items = items_at(slice_of(inner, 0, scanned.size()), iteration);
    const Exprs outputs =
        body.lower(iteration.graph(), joined(carried, items), slice_of(inner, scanned.size(), inner.size()));
    return LoopStep{{}, slice_of(outputs, 0, carried.size()), slice_of(outputs, carried.size(), outputs.size())};
  };
  return build_loop(graph, dim_scalar(graph, length), {}, states, joined(scanned, captures), step);
}

Exprs scan(Call& call) {
  const Subgraph body(call, "body");
  const Exprs inputs = call.inputs();
  const std::size_t states = count_states(call, body, inputs.size());
  Exprs scanned = slice_of(inputs, states, inputs.size());
  const Ints input_axes = scan_list(call, "scan_input_axes", scanned.size());
  const Ints input_directions = scan_list(call, "scan_input_directions", scanned.size());
  for (std::size_t i = 0; i < scanned.size(); ++i) {
    scanned[i] = move_axis(scanned[i], input_axes[i], 0);
    if (input_directions[i] != 0) scanned[i] = reverse(scanned[i], 0);
  }
  Exprs results = scan_forward(body, slice_of(inputs, 0, states), scanned, body.captures);
  const Ints output_axes = scan_list(call, "scan_output_axes", results.size() - states);
  const Ints output_directions = scan_list(call, "scan_output_directions", results.size() - states);
  for (std::size_t i = 0; i < output_axes.size(); ++i) {
    Expr& stack = results[states + i];
    if (output_directions[i] != 0) stack = reverse(stack, 0);
    if (output_axes[i] != 0) stack = move_axis(stack, 0, output_axes[i]);
  }
  return results;
}

/// In opset 8 every tensor has a batch axis first, and each entry of the batch may have its own length.
Exprs batched_scan(Call& call) {
  const Subgraph body(call, "body");
  Exprs inputs;
  for (std::size_t i = 1; i < call.input_count(); ++i) inputs.push_back(call.input(i));
  const std::size_t states = count_states(call, body, inputs.size());
  const Ints directions = scan_list(call, "directions", inputs.size() - states);
  const Expr lengths = call.optional_input(0);
  const auto step = [&](Expr entry, const Exprs& /*carried*/, const Exprs& inner) {
    const Exprs own = items_at(slice_of(inner, 1, 1 + inputs.size()), entry);
    Exprs scanned = slice_of(own, states, own.size());
    const Dim longest = scanned[0].dim(0);
    const Dim length = lengths ? read_dims(gather(inner[0], entry, 0), false)[0] : longest;
    for (std::size_t i = 0; i < scanned.size(); ++i) {
      scanned[i] = slice_axis(scanned[i], 0, 0, length);
      if (directions[i] != 0) scanned[i] = reverse(scanned[i], 0);
    }
    Exprs results =
        scan_forward(body, slice_of(own, 0, states), scanned, slice_of(inner, 1 + inputs.size(), inner.size()));
    for (std::size_t i = states; lengths && i < results.size(); ++i) {
      Dims after = {longest - length};
      after.resize(results[i].rank());
      results[i] = pad(results[i], Dims(after.size()), after);
    }
    return LoopStep{.items = results};
  };
  return build_loop(call.graph(), dim_scalar(call.graph(), inputs[0].dim(0)), {}, {},
                    joined(joined({lengths}, inputs), body.captures), step);
}

const Family family("Control flow", [](Registry& registry) {
  registry.add("If", 1, conditional);
  registry.add("Loop", 1, loop);
  registry.add("Scan", 8, batched_scan);
  registry.add("Scan", 9, scan);
});

}  // namespace
}  // namespace propfan::onnx
