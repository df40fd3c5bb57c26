// Adds outputs to a portable graph, and loads it as an engine.
#include "quantisation/taps.h"

#include <algorithm>
#include <filesystem>

#include "compile/builder.h"
#include "engine/observed_engine.h"

namespace propfan::quantisation {
namespace {

Engine load_with_taps(const formats::Durable& durable, const ir::Exprs& taps, LoadOptions options) {
  ir::Graph& graph = *durable.graph;
  std::string prefix = "tap ";
  const auto clashes = [&](const ir::Port& port) { return port.name.starts_with(prefix); };
  while (std::ranges::any_of(graph.outputs(), clashes) || std::ranges::any_of(graph.inputs(), clashes)) prefix += '_';
  for (std::size_t i = 0; i < taps.size(); ++i) graph.add_output(text("{}{}", prefix, i), taps[i]);
  std::vector<std::byte> bytes;
  formats::write_engine_file(
      {durable, {}}, [&](std::span<const std::byte> part) { bytes.insert(bytes.end(), part.begin(), part.end()); });
  return Engine::load(bytes, engine::for_few_runs(std::move(options)));
}

}  // namespace

ModelSource::ModelSource(const std::string& path, const BuildOptions& options)
    : content(map_file(path)),
      folder(options.external_data_dir.empty() ? std::filesystem::absolute(path).parent_path().string()
                                               : options.external_data_dir),
      label(text("'{}'", path)) {}

ModelSource::ModelSource(std::span<const std::byte> bytes, const BuildOptions& options)
    : content{nullptr, bytes}, folder(options.external_data_dir), label("the model") {}

formats::Durable ModelSource::build(BuildOptions options) const {
  options.cache = false;
  return compile::build_durable(content.bytes, folder, label, options);
}

BuildOptions in_fp32(BuildOptions options) {
  options.precision = Precision::fp32;
  options.node_precisions.clear();
  options.calibration.clear();
  return options;
}

TappedEngine::TappedEngine(const formats::Durable& durable, const ir::Exprs& taps, LoadOptions options)
    : first_tap_(durable.graph->outputs().size()),
      engine_(load_with_taps(durable, taps, std::move(options))),
      context_(engine_.make_context()) {
  context_.seed(0);  // so that two precisions differ by rounding alone
}

std::vector<Tensor> TappedEngine::run(const std::map<std::string, Value>& inputs) {
  const Named<Value> outputs = context_.run_values(inputs);
  std::vector<Tensor> values;
  for (const auto& output : std::span(outputs).subspan(first_tap_)) {
    values.push_back(output.second.tensor().to(Device::cpu()));
  }
  return values;
}

}  // namespace propfan::quantisation
