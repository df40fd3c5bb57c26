// `propfan verify`
#include <fmt/ranges.h>
#include <propfan/accuracy.h>

#include <algorithm>
#include <filesystem>

#include "cli/compare.h"
#include "cli/console.h"
#include "cli/model.h"

namespace propfan::cli {
namespace {

struct Check {
  std::string label;
  Inputs inputs;
  Named<Value> expected;
};

/// The folder of an ONNX test stands for its data sets.
std::vector<std::string> data_sets(const std::string& path) {
  std::vector<std::string> paths;
  std::error_code not_a_folder;
  for (const auto& entry : std::filesystem::directory_iterator(path, not_a_folder)) {
    if (entry.path().filename().string().starts_with("test_data_set_")) paths.push_back(entry.path());
  }
  std::ranges::sort(paths);
  return paths.empty() ? std::vector{path} : paths;
}

std::vector<Check> read_checks(const Arguments& arguments, const Signature& signature) {
  std::vector<Check> checks;
  std::optional<Sample> given = read_given(arguments, signature);
  if (!arguments.outputs.empty()) {
    if (!given && !signature.inputs.empty())
      refuse("--outputs needs the inputs that gave them: add --inputs or --input");
    if (!given) given.emplace();
    given->outputs = read_sample(arguments.outputs, {{}, signature.outputs}).outputs;
    if (given->outputs.empty()) refuse("'{}' holds no outputs", arguments.outputs);
  }
  if (given) checks.push_back({"given inputs", fit_inputs(given->inputs, signature.inputs), given->outputs});
  for (const std::string& data : arguments.data) {
    for (const std::string& path : data_sets(data)) {
      const std::vector<Sample> runs = read_runs(path, signature);
      try {
        for (std::size_t i = 0; i < runs.size(); ++i) {
          checks.push_back({runs.size() == 1 ? path : fmt::format("{}, run {}", path, i),
                            fit_inputs(runs[i].inputs, signature.inputs), runs[i].outputs});
        }
      } catch (const Error& error) {
        refuse("{}: {}", path, error.what());
      }
    }
  }
  return checks;
}

/// Set by the coarsest arithmetic that the engine is known to use.
double default_tolerance(const Engine& engine) {
  const auto at_boundary = [&](DataType type) {
    return std::ranges::count(engine.inputs(), type, &Port::type) +
               std::ranges::count(engine.outputs(), type, &Port::type) >
           0;
  };
  const Precision precision = engine.precision();
  if (precision == Precision::int8 || precision == Precision::fp8) return 5e-1;
  if (precision == Precision::bf16 || at_boundary(DataType::bfloat16)) return 2e-1;
  if (precision == Precision::fp16 || precision == Precision::tf32 || at_boundary(DataType::float16)) return 2e-2;
  return 1e-4;
}

void print_layer_errors(const std::vector<LayerError>& layers) {
  Table table = {{"added", "error", "tensor", "nodes"}};
  for (const LayerError& layer : layers) {
    table.push_back({fmt::format("{:.2e}", layer.added), fmt::format("{:.2e}", layer.error), layer.tensor,
                     fmt::format("{}", fmt::join(layer.sources, " "))});
  }
  print_table(table);
  fmt::print("\n");
}

}  // namespace

Exit verify(const Arguments& arguments) {
  for (const std::optional<double>& given : {arguments.relative_tolerance, arguments.absolute_tolerance}) {
    if (given && !(*given >= 0)) refuse("--rtol and --atol: expected a number of at least 0, got {}", *given);
  }
  Model model(arguments.model);
  if (arguments.layers) model.need_onnx("verify --layers");
  std::vector<Check> checks = read_checks(arguments, model.signature());
  std::vector<Inputs> examples(checks.size());
  std::ranges::transform(checks, examples.begin(), &Check::inputs);
  const Engine& engine = model.engine(examples);
  if (engine.device().kind == Device::Kind::cpu &&
      (engine.precision() == Precision::fp16 || engine.precision() == Precision::bf16)) {
    notice("the CPU computes {} in float32; --device reference shows what a GPU would lose",
           to_string(engine.precision()));
  }
  if (checks.empty()) checks.push_back({"seeded inputs", seeded_inputs(engine, arguments), {}});
  if (arguments.layers) {
    if (examples.empty()) examples.push_back(checks[0].inputs);
    print_layer_errors(compare_layers(model.path(), model.options(), examples));
  }

  const Tolerance tolerance = {arguments.relative_tolerance.value_or(default_tolerance(engine)),
                               arguments.absolute_tolerance};
  // Random operators must draw alike in both.
  const auto seeded_context = [&](const Engine& of) {
    Context seeded = make_context(of, arguments);
    seeded.seed(arguments.seed.value_or(0));
    return seeded;
  };
  Context context = seeded_context(engine);
  std::optional<Context> oracle;
  Table table;
  std::size_t mismatches = 0;
  for (Check& check : checks) {
    const Named<Value> outputs = context.run_values(check.inputs);
    if (check.expected.empty()) {
      if (!oracle) oracle = seeded_context(model.oracle());
      check.expected = oracle->run_values(check.inputs);
    } else if (check.expected.size() < outputs.size()) {
      notice("{}: only {} of the {} outputs are stored", check.label, check.expected.size(), outputs.size());
    }
    for (const auto& [name, expected] : check.expected) {
      const Verdict verdict = compare(outputs.at(name), expected, tolerance);
      if (!verdict.matches) ++mismatches;
      table.push_back({verdict.matches ? "ok" : "MISMATCH", check.label, name, verdict.detail});
    }
  }
  print_table(table);
  fmt::print("{}: {} of {} outputs match (rtol {:g})\n", mismatches == 0 ? "PASSED" : "FAILED",
             table.size() - mismatches, table.size(), tolerance.relative);
  return mismatches == 0 ? Exit::success : Exit::no;
}

}  // namespace propfan::cli
