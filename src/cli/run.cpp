// `propfan run`
#include <algorithm>

#include "cli/console.h"
#include "cli/destination.h"
#include "cli/inputs.h"
#include "cli/numbers.h"

namespace propfan::cli {
namespace {

std::string first_elements(const Value& value) {
  if (value.kind() != Value::Kind::tensor) return "";
  constexpr std::int64_t shown = 8;
  const Tensor& tensor = value.tensor();
  std::string text;
  for (std::int64_t i = 0; i < std::min(shown, tensor.size()); ++i) text += element_text(tensor, i) + " ";
  return tensor.size() > shown ? text + "..." : text;
}

}  // namespace

Exit run(const Arguments& arguments) {
  if (!arguments.outputs.empty()) check_destination(arguments.outputs);
  const Session session = open_session(arguments);
  const Named<Value> outputs = make_context(session.engine, arguments).run_values(session.inputs);
  if (!arguments.outputs.empty()) {
    write_uninterrupted([&] { write_outputs(arguments.outputs, outputs, session.engine.outputs()); });
  }
  Table table;
  for (const auto& [name, value] : outputs) table.push_back({name, describe(value), first_elements(value)});
  print_table(table);
  return Exit::success;
}

}  // namespace propfan::cli
