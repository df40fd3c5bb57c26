// Finds the function that a Host node names.
#include "eval/host_ops.h"

#include <algorithm>

#include "eval/host/functions.h"

namespace propfan::eval {
namespace {

struct HostFunction {
  std::string_view name;
  host::Results (*run)(const host::Arguments&);
  std::size_t moved_inputs = 0;  // how many of the first inputs it never reads the elements of
};

constexpr HostFunction functions[] = {
    {"count_grams", host::count_grams},
    {"determinant", host::determinant},
    {"optional", host::optional, 1},
    {"optional_get_element", host::optional_get_element, 1},
    {"optional_has_element", host::optional_has_element, 1},
    {"sequence", host::sequence, std::numeric_limits<std::size_t>::max()},
    {"sequence_at", host::sequence_at, 1},
    {"sequence_concat", host::sequence_concat},
    {"sequence_erase", host::sequence_erase, 1},
    {"sequence_insert", host::sequence_insert, 2},
    {"sequence_length", host::sequence_length, 1},
    {"sequence_split", host::sequence_split},
    {"string_concat", host::string_concat},
    {"string_match", host::string_match},
    {"string_normalize", host::string_normalize},
    {"string_split", host::string_split},
    {"unique", host::unique},
};

const HostFunction& function_of(const ir::Node& node) {
  const std::string& name = node.attributes.text("name");
  const HostFunction* found = std::ranges::find(functions, name, &HostFunction::name);
  if (found == std::end(functions)) {
    fail(ErrorCode::invalid_engine, "there is no host function '{}'", name);
  }
  return *found;
}

}  // namespace

const Value& host::Arguments::value(std::size_t index) const {
  if (index >= values.size()) fail(ErrorCode::invalid_input, "it lacks operand {}", index);
  return values[index];
}

const Tensor& host::Arguments::tensor(std::size_t index, std::size_t least_rank) const {
  const Tensor& found = value(index).tensor();
  if (found.shape().size() >= least_rank) return found;
  fail(ErrorCode::invalid_input, "operand {} needs a rank of at least {}, but has the shape {}", index, least_rank,
       to_string(found.shape()));
}

std::span<std::string> host::strings_of(const Tensor& tensor) {
  if (tensor.type() != DataType::string) fail(ErrorCode::invalid_input, "expected strings, but got {}", tensor.type());
  return {tensor.data<std::string>(), static_cast<std::size_t>(tensor.size())};
}

std::vector<Value> run_host(const ir::Node& node, std::span<const Value> inputs) {
  try {
    return function_of(node).run({node, inputs});
  } catch (const Error& error) {
    rethrow_within(error, describe(node));
  }
}

void check_host_function(const ir::Node& node) { function_of(node); }

bool moves_tensors_only(const ir::Node& node, std::size_t index) { return index < function_of(node).moved_inputs; }

}  // namespace propfan::eval
