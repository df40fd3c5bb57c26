// `propfan verify`
#include <fmt/ranges.h>
#include <propfan/accuracy.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "cli/compare.h"
#include "cli/console.h"
#include "cli/extras.h"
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
double default_relative_tolerance(const Engine& engine) {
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

/// Asked for, or as the model's own Q/DQ nodes have it.
bool computes_in_8_bits(const Engine& engine) {
  const auto is_narrow_product = [](const Layer& layer) {
    return (layer.kind == "MatMul" || layer.kind == "Conv") && size_of(layer.type) == 1;
  };
  return engine.precision() == Precision::int8 || engine.precision() == Precision::fp8 ||
         std::ranges::any_of(engine.layers(), is_narrow_product);
}

/// The limits that are given, else those that suit the engine. Rounding to 8 bits moves single elements too far for
/// any limit on them to tell a healthy engine from a broken one.
Tolerance choose_tolerance(const Arguments& arguments, const Engine& engine) {
  constexpr double max_l2_of_8_bits = 0.25;
  Tolerance tolerance = {arguments.relative_tolerance, arguments.absolute_tolerance, arguments.max_l2,
                         arguments.min_cosine};
  const bool is_given = tolerance.relative || tolerance.absolute || tolerance.max_l2 || tolerance.min_cosine;
  if (!is_given && computes_in_8_bits(engine)) return {.max_l2 = max_l2_of_8_bits};
  if (!tolerance.relative && (!is_given || tolerance.absolute)) tolerance.relative = default_relative_tolerance(engine);
  return tolerance;
}

std::string limits_text(const Tolerance& tolerance) {
  std::vector<std::string> limits;
  if (tolerance.relative) limits.push_back(fmt::format("rtol {:g}", *tolerance.relative));
  if (tolerance.max_l2) limits.push_back(fmt::format("relative L2 error up to {:g}", *tolerance.max_l2));
  if (tolerance.min_cosine) limits.push_back(fmt::format("cosine from {:g}", *tolerance.min_cosine));
  return fmt::format("{}", fmt::join(limits, ", "));
}

void check_arguments(const Arguments& arguments) {
  for (const std::optional<double>& given : {arguments.relative_tolerance, arguments.absolute_tolerance}) {
    if (given && !(*given >= 0)) refuse("--rtol and --atol: expected a number of at least 0, got {}", *given);
  }
  if (!(arguments.max_l2.value_or(0) >= 0)) refuse("--max-l2: expected a number of at least 0");
  if (!(std::abs(arguments.min_cosine.value_or(0)) <= 1)) refuse("--min-cosine: expected a number from -1 to 1");
  if (arguments.reference.empty()) return;
  if (arguments.reference != "onnxruntime") refuse("--reference: expected onnxruntime, got '{}'", arguments.reference);
  if (!arguments.outputs.empty()) refuse("--reference takes the place of --outputs; give one of them");
  if (!arguments.model.io.empty())
    refuse("--io cannot apply with --reference, which has the model's inputs and outputs");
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
  check_arguments(arguments);
  Model model(arguments.model);
  if (arguments.layers) model.need_onnx("verify --layers");
  if (!arguments.reference.empty()) model.need_onnx("verify --reference");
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
  if (examples.empty()) examples.push_back(checks[0].inputs);
  if (arguments.layers) print_layer_errors(compare_layers(model.path(), model.options(), examples));
  if (!arguments.reference.empty()) {
    const std::vector<Named<Value>> results = run_onnxruntime(model.path(), engine.outputs(), examples);
    for (std::size_t i = 0; i < checks.size(); ++i) checks[i].expected = results[i];
  }

  const Tolerance tolerance = choose_tolerance(arguments, engine);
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
  fmt::print("{}: {} of {} outputs match ({})\n", mismatches == 0 ? "PASSED" : "FAILED", table.size() - mismatches,
             table.size(), limits_text(tolerance));
  return mismatches == 0 ? Exit::success : Exit::no;
}

}  // namespace propfan::cli
