// Tactics for kernels/scans.cuh: PrefixScan, ArgReduce and Suppress.
#include "backends/cuda/codegen/value_writer.h"
#include "backends/cuda/tactic.h"

namespace propfan::cuda {
namespace {

std::unique_ptr<runtime::Launch> plan_lines(const ir::Node& node, const Function& function, int guard,
                                            SymbolValues symbols) {
  const std::span<const Dim> shape = node.inputs[0].shape();
  const auto axis = static_cast<std::size_t>(node.attributes.integer("axis"));
  const std::int64_t length = shape[axis].evaluate(symbols);
  const std::int64_t inner = product(shape.subspan(axis + 1)).evaluate(symbols);
  const std::int64_t lines = product(shape.first(axis)).evaluate(symbols) * inner;
  const bool together = length > 128 ? inner == 1 || lines < 4096 : length > 8 && lines <= 1024;
  return make_launch({{&function,
                       together ? blocks(lines) : threads_for(lines),
                       {Parameter::input(0), Parameter::output(), lines, length, inner, together ? 1 : 0,
                        Parameter::reports(), guard}}});
}

std::unique_ptr<runtime::Launch> plan_suppress(const ir::Node& node, const Function& function, SymbolValues symbols) {
  const Shape shape = evaluate(node.type().shape, symbols);
  const std::int64_t wanted =
      node.attributes.has("wanted") ? node.attributes.dim("wanted").evaluate(symbols) : shape[1];
  return make_launch(
      {{&function,
        blocks(shape[0], shape[1] > 1024 ? 1024 : 256),
        {Parameter::input(0), Parameter::input(1), Parameter::input(2), Parameter::output(), shape[1], wanted}}});
}

}  // namespace

void offer_scans(const Site& site, Tactics& tactics) {
  const ir::Node& node = site.node;
  if (node.op != ir::Op::PrefixScan && node.op != ir::Op::ArgReduce && node.op != ir::Op::Suppress) return;
  if (node.attributes.has("margin")) return;
  const DataType type = node.inputs[0].element();
  std::string definitions = text("using Type = {};\n", type_name(type));
  std::string name = "suppress";
  if (node.op == ir::Op::PrefixScan) {
    const std::string& op = node.attributes.text("op");
    name = "prefix_scan";
    definitions += text("#define combine {}\n#define IDENTITY {}", combiner(op, type), identity(op, type));
  } else if (node.op == ir::Op::ArgReduce) {
    name = "arg_reduce";
    definitions += text("constexpr bool wants_largest = {}, wants_last = {};", node.attributes.text("op") == "max",
                        node.attributes.flag("last"));
  }
  const Function& function = site.session.compiler.from_file("scans.cuh", name, definitions);
  const int guard = site.session.register_guard(node);
  tactics.push_back(make_tactic(name, {&function}, [&node, &function, guard](SymbolValues symbols) {
    return node.op == ir::Op::Suppress ? plan_suppress(node, function, symbols)
                                       : plan_lines(node, function, guard, symbols);
  }));
}

}  // namespace propfan::cuda
