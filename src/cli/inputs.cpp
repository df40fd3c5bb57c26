// Reading, checking, converting and making up inputs.
#include "cli/inputs.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <random>

#include "cli/console.h"
#include "cli/model.h"
#include "cli/numbers.h"
#include "cli/options.h"
#include "cli/sources.h"

namespace propfan::cli {
namespace {

bool sizes_fit(std::span<const std::int64_t> expected, const Shape& actual) {
  return std::ranges::equal(expected, actual,
                            [](std::int64_t wanted, std::int64_t size) { return wanted < 0 || wanted == size; });
}

void check_shape(const Port& port, const Shape& shape) {
  if (!port.shape || sizes_fit(*port.shape, shape)) return;
  const Shape& expected = *port.shape;
  const std::string start = fmt::format("input '{}': expected", port.name);
  if (expected.size() == shape.size()) refuse("{} shape {}, got {}", start, describe_shape(port), to_string(shape));
  const bool lacks_batch = !expected.empty() && sizes_fit(std::span(expected).subspan(1), shape);
  refuse("{} rank {} ({}), got rank {} ({}){}", start, expected.size(), describe_shape(port), shape.size(),
         to_string(shape), lacks_batch ? "; the batch axis seems to be missing: add it in front, as with x[None]" : "");
}

/// Between floating-point types and between integer types only: anything else is more likely the wrong file.
Tensor convert(const Port& port, const Tensor& given) {
  if (given.type() == port.type || port.type == DataType::undefined) return given;
  const bool integers = is_integer(given.type()) && is_integer(port.type);
  if (!integers && !(is_floating(given.type()) && is_floating(port.type))) {
    refuse("input '{}': expected {}, got {}; convert it first", port.name, to_string(port.type),
           to_string(given.type()));
  }
  Tensor converted = given.converted(port.type);
  // An integer that wraps moves by at least half its size, so doubles are precise enough to see it.
  const Tensor before = given.converted(DataType::float64);
  const Tensor after = converted.converted(DataType::float64);
  for (std::int64_t i = 0; i < given.size(); ++i) {
    const double was = before.data<double>()[i];
    const double is = after.data<double>()[i];
    if (integers ? was != is : std::isfinite(was) && !std::isfinite(is)) {
      refuse("input '{}': expected {}, got {}, and its value {} at {} does not fit", port.name, to_string(port.type),
             to_string(given.type()), element_text(given, i), index_text(given.shape(), i));
    }
  }
  notice("input '{}' was converted from {} to {}", port.name, to_string(given.type()), to_string(port.type));
  return converted;
}

Tensor seeded_tensor(const Port& port, std::mt19937& random) {
  if (port.kind != Value::Kind::tensor || port.type == DataType::string || (!port.shape && port.range.opt.empty())) {
    refuse("cannot make up input '{}', which is not a numeric tensor of known rank; give it with --inputs", port.name);
  }
  if (!port.values.opt.empty()) {
    const Tensor sizes(DataType::int64, port.range.opt);
    std::ranges::copy(port.values.opt, sizes.data<std::int64_t>());
    return sizes.converted(port.type);
  }
  const Tensor values(DataType::float32, port.range.opt.empty() ? *port.shape : port.range.opt);
  for (std::int64_t i = 0; i < values.size(); ++i) {
    const float uniform = std::ldexp(static_cast<float>(random() >> 8U), -24);
    // 0 and 1 are valid as token ids, token types and masks. The first is 1, so that a mask is not empty.
    values.data<float>()[i] = is_floating(port.type) ? uniform : static_cast<float>(i == 0 || uniform > 0.25F);
  }
  return values.converted(port.type);
}

std::vector<std::string> sample_paths(const std::string& place) {
  namespace fs = std::filesystem;
  std::error_code problem;
  if (fs::is_regular_file(place, problem)) return {place};
  std::vector<std::string> paths;
  for (const fs::path& path : fs::directory_iterator(place, problem)) {
    const bool is_polygraphys =
        path.extension() == ".json" && path.stem().string().find_first_not_of("0123456789") == std::string::npos;
    const bool is_data =
        fs::is_directory(path) || path.extension() == ".npz" || path.extension() == ".npy" || is_polygraphys;
    if (is_data && !path.filename().string().starts_with('.')) paths.push_back(path);
  }
  if (problem) refuse("--samples: cannot read the folder '{}': {}", place, problem.message());
  if (paths.empty()) refuse("--samples: '{}' holds no .npz files and no folders of input_N.pb", place);
  std::ranges::sort(paths);
  return paths;
}

}  // namespace

Inputs fit_inputs(const Named<Value>& values, const std::vector<Port>& ports) {
  Inputs inputs;
  for (const auto& [name, value] : values) inputs[name] = value;
  for (const Port& port : ports) {
    const auto found = inputs.find(port.name);
    if (found == inputs.end() && !port.optional && !port.has_default) {
      refuse("input '{}' ({} {}) is missing; the model's inputs are {}", port.name, to_string(port.type),
             describe_shape(port), list_names(ports));
    }
    if (found == inputs.end() || found->second.kind() != Value::Kind::tensor || port.kind != Value::Kind::tensor)
      continue;
    check_shape(port, found->second.tensor().shape());
    found->second = convert(port, found->second.tensor());
  }
  return inputs;
}

std::optional<Sample> read_given(const Arguments& arguments, const Signature& signature) {
  if (arguments.inputs.empty() && arguments.named_inputs.empty()) return std::nullopt;
  const std::vector<Sample> runs =
      arguments.inputs.empty() ? std::vector<Sample>(1) : read_runs(arguments.inputs, signature);
  if (runs.size() > 1) notice("'{}' holds {} runs; using the first", arguments.inputs, runs.size());
  Sample sample = runs.front();
  const auto from_inputs_flag = std::ssize(sample.inputs);
  for (const std::string& assignment : arguments.named_inputs) {
    const auto [name, path] = split_assignment(assignment, "--input NAME=FILE");
    const auto port = std::ranges::find(signature.inputs, name, &Port::name);
    if (port == signature.inputs.end()) {
      refuse("the model has no input '{}'; its inputs are {}", name, list_names(signature.inputs));
    }
    const auto named_alike = [&](const auto& item) { return item.first == port->name; };
    if (std::any_of(sample.inputs.begin() + from_inputs_flag, sample.inputs.end(), named_alike)) {
      refuse("--input is given twice for '{}'", name);
    }
    sample.inputs.emplace_back(name, read_value(path, *port));
  }
  return sample;
}

void add_named_sources(const Arguments& arguments) {
  const ModelArguments& model = arguments.model;
  for (const std::string& path : {model.path, model.samples, model.calibration_cache, arguments.inputs}) {
    add_source(path);
  }
  for (const std::string& input : arguments.named_inputs) {
    add_source(split_assignment(input, "--input NAME=FILE").second);
  }
}

void read_samples(const std::string& place, const Signature& signature,
                  const std::function<void(const Inputs&, std::size_t, std::size_t)>& visit) {
  const std::vector<std::string> paths = sample_paths(place);
  std::size_t done = 0;
  std::size_t total = paths.size();
  for (const std::string& path : paths) {
    const std::vector<Sample> runs = read_runs(path, signature);
    total += runs.size() - 1;
    try {
      for (const Sample& run : runs) visit(fit_inputs(run.inputs, signature.inputs), done++, total);
    } catch (const Error& error) {
      refuse("{}: {}", path, error.what());
    }
  }
}

Inputs seeded_inputs(const std::vector<Port>& ports, unsigned seed) {
  std::mt19937 random(std::mt19937::default_seed + seed);  // NOLINT(bugprone-random-generator-seed): it must repeat
  Inputs inputs;
  for (const Port& port : ports) {
    if (!port.optional && !port.has_default) inputs[port.name] = seeded_tensor(port, random);
  }
  return inputs;
}

Session open_session(const Arguments& arguments) {
  Model model(arguments.model);
  const std::optional<Sample> given = read_given(arguments, model.signature());
  if (!given) return {model.engine(), seeded_inputs(model.engine(), arguments)};
  const Inputs inputs = fit_inputs(given->inputs, model.signature().inputs);
  return {model.engine({inputs}), inputs};
}

Context make_context(const Engine& engine, const Arguments& arguments) {
  Context context = engine.make_context();
  context.set_timeout(arguments.timeout);
  if (arguments.seed) context.seed(*arguments.seed);
  return context;
}

Bindings bindings_of(const Inputs& inputs) {
  Bindings bindings;
  for (const auto& [name, value] : inputs) {
    if (value.kind() != Value::Kind::tensor)
      refuse("input '{}' is {}, but only tensors can be timed", name, describe(value));
    bindings[name] = value.tensor();
  }
  return bindings;
}

}  // namespace propfan::cli
