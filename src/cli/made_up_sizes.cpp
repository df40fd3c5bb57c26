// Seeded inputs of sizes that the model takes. The build has met the conditions that it can see; those inside a branch,
// or on an index such as a position, show only in a run.
#include <fmt/ranges.h>

#include <algorithm>

#include "cli/console.h"
#include "cli/inputs.h"

namespace propfan::cli {
namespace {

constexpr std::int64_t default_size = 128;
constexpr std::int64_t most_elements = 1 << 24;

bool is_dynamic(const Port& port) { return port.shape && std::ranges::count(*port.shape, -1) > 0; }

/// With `size` in the place of the default, also in sums such as 128 + 128 and 128 + 1. Nothing if that is very large.
std::optional<std::vector<Port>> resized(std::vector<Port> ports, std::int64_t size) {
  for (Port& port : ports) {
    if (!is_dynamic(port)) continue;
    Shape& shape = port.range.opt;
    for (std::size_t axis = 1; axis < shape.size(); ++axis) {
      if ((*port.shape)[axis] < 0) shape[axis] = shape[axis] / default_size * size + shape[axis] % default_size;
    }
    if (element_count(shape) > most_elements) return std::nullopt;
  }
  return ports;
}

/// Why the engine refuses the inputs, if it does.
std::optional<std::string> refusal(const Engine& engine, const Arguments& arguments, const Inputs& inputs) {
  try {
    make_context(engine, arguments).run_values(inputs);
    return std::nullopt;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_input) throw;
    return error.what();
  }
}

/// One for each name, or for each input that has a dynamic axis without one.
std::string size_options(const std::vector<Port>& ports) {
  constexpr std::size_t most_listed = 6;
  std::vector<std::string> options;
  const auto add = [&](const std::string& option) {
    if (std::ranges::count(options, option) == 0) options.push_back(option);
  };
  for (const Port& port : ports) {
    for (std::size_t axis = 0; is_dynamic(port) && axis < port.shape->size(); ++axis) {
      if ((*port.shape)[axis] >= 0) continue;
      const std::string name = axis < port.dim_names.size() ? port.dim_names[axis] : "";
      const bool needs_quotes = name.find_first_of(" *()") != std::string::npos;
      add(name.empty() ? fmt::format("--shape {}=SHAPE", port.name)
                       : fmt::format("--dim {1}{0}=SIZE{1}", name, needs_quotes ? "'" : ""));
    }
  }
  if (options.size() > most_listed) {
    options.resize(most_listed);
    options.emplace_back("...");
  }
  return fmt::format("{}", fmt::join(options, " "));
}

std::string shortened(const std::string& message) {
  constexpr std::size_t longest = 200;
  const std::size_t end = std::min(message.find('\n'), longest);
  return message.size() > end ? message.substr(0, end) + "..." : message;
}

}  // namespace

Inputs seeded_inputs(const Engine& engine, const Arguments& arguments) {
  const std::vector<Port> ports = engine.inputs();
  Inputs inputs = seeded_inputs(ports);
  if (!inputs.empty()) notice("no inputs were given; using seeded random ones");
  const ModelArguments& model = arguments.model;
  const bool has_sizes = !model.shapes.empty() || !model.samples.empty();
  if (has_sizes || std::ranges::none_of(ports, is_dynamic)) return inputs;
  const std::optional<std::string> reason = refusal(engine, arguments, inputs);
  if (!reason) return inputs;

  for (const std::int64_t size : {64, 16, 4, 224, 512, 4096}) {
    const std::optional<std::vector<Port>> others = model.dims.empty() ? resized(ports, size) : std::nullopt;
    if (!others) break;
    inputs = seeded_inputs(*others);
    if (refusal(engine, arguments, inputs)) continue;
    notice("using {} in the place of {}, which the model refuses: {}", size, default_size, shortened(*reason));
    return inputs;
  }
  const bool is_onnx = file_kind(model.path) == FileKind::onnx;
  refuse("the model refuses the inputs that were made up for it: {}\n{} {}, or give real inputs with --inputs",
         shortened(*reason), is_onnx ? "set their sizes with" : "build it with", size_options(ports));
}

}  // namespace propfan::cli
