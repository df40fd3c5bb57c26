// The wording and the keys here are those that scripts for trtexec look for.
#include "cli/trtexec/report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <ctime>
#include <functional>
#include <numeric>

#include "cli/console.h"
#include "cli/destination.h"
#include "cli/json.h"
#include "cli/numbers.h"

namespace propfan::cli::trtexec {
namespace {

double sum(const std::vector<double>& values) { return std::reduce(values.begin(), values.end()); }

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

std::vector<double> times_of(const Trace& trace, const std::function<double(const Query&)>& part) {
  std::vector<double> times(trace.queries.size());
  std::ranges::transform(trace.queries, times.begin(), part);
  return times;
}

/// A percentile is one of the times, never between two.
std::string statistics(std::vector<double> times, const std::vector<double>& percentiles) {
  std::ranges::sort(times);
  const auto count = static_cast<double>(times.size());
  std::string text = fmt::format("min = {:g} ms, max = {:g} ms, mean = {:g} ms, median = {:g} ms", times.front(),
                                 times.back(), sum(times) / count, median(times));
  for (const double percent : percentiles) {
    const auto rank = static_cast<std::size_t>(std::max(1.0, std::ceil(percent * count / 100)));
    text += fmt::format(", percentile({:g}%) = {:g} ms", percent, times[rank - 1]);
  }
  return text;
}

// There can be a million runs or values, so these files are written as text and not through a tree.
std::string times_json(const Trace& trace) {
  std::vector<std::string> lines;
  for (const Query& query : trace.queries) {
    const double enqueued = query.start + query.upload;
    const double started = enqueued + query.enqueue;
    lines.push_back(fmt::format(
        R"({{ "startEnqMs" : {1:.6f}, "endEnqMs" : {2:.6f}, "startH2dMs" : {0:.6f}, "endH2dMs" : {1:.6f}, )"
        R"("startComputeMs" : {2:.6f}, "endComputeMs" : {3:.6f}, "startD2hMs" : {3:.6f}, "endD2hMs" : {4:.6f}, )"
        R"("h2dMs" : {5:g}, "computeMs" : {6:g}, "d2hMs" : {7:g}, "latencyMs" : {8:g} }})",
        query.start, enqueued, started, started + query.compute, query.end(), query.upload, query.compute,
        query.download, query.latency()));
  }
  return fmt::format("[\n  {}\n]\n", fmt::join(lines, "\n, "));
}

std::string json_string(const std::string& text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

/// With all their digits. JSON has no numbers that are not finite; these are the names that Python reads.
std::string values_text(const Tensor& tensor, std::string_view separator) {
  const bool floating = is_floating(tensor.type());
  const Tensor wide = floating || tensor.type() == DataType::boolean ? tensor.converted(DataType::float64) : tensor;
  const auto element = [&](std::int64_t i) -> std::string {
    if (wide.type() == DataType::string) return json_string(wide.data<std::string>()[i]);
    if (wide.type() != DataType::float64) return element_text(wide, i);
    const double value = wide.data<double>()[i];
    if (!std::isfinite(value)) return std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
    return tensor.type() == DataType::float64 ? fmt::format("{}", value) : fmt::format("{}", static_cast<float>(value));
  };
  std::string text;
  for (std::int64_t i = 0; i < wide.size(); ++i) text.append(i == 0 ? "" : separator).append(element(i));
  return text;
}

/// NAME.ROLE.SIZES.TYPE.raw, in the working folder whatever the name holds.
std::string binding_file(const std::string& name, const char* role, const TensorView& tensor) {
  static const std::map<DataType, std::string> trtexecs_names = {{DataType::float32, "fp32"},
                                                                 {DataType::float16, "fp16"},
                                                                 {DataType::bfloat16, "bf16"},
                                                                 {DataType::float8e4m3fn, "fp8"}};
  if (tensor.type == DataType::string) refuse("--dumpRawBindingsToFile: the strings of '{}' have no raw bytes", name);
  const std::string type =
      trtexecs_names.contains(tensor.type) ? trtexecs_names.at(tensor.type) : to_string(tensor.type);
  std::string file = fmt::format("{}.{}.{}.{}.raw", name, role, fmt::join(tensor.shape, "."), type);
  const auto is_unsafe = [](unsigned char c) { return std::isalnum(c) == 0 && c != '.' && c != ',' && c != '-'; };
  std::ranges::replace_if(file, is_unsafe, '_');
  return file;
}

/// Gives each layer a name of its own: its ONNX nodes, else its kind.
class Names {
 public:
  std::string operator()(const Layer& layer) {
    const std::string name = layer.sources.empty() ? layer.kind : fmt::format("{}", fmt::join(layer.sources, " + "));
    const int use = ++uses_[name];
    return use == 1 ? name : fmt::format("{} ({})", name, use);
  }

 private:
  std::map<std::string, int> uses_;
};

}  // namespace

void inform(std::string_view line) {
  const std::time_t now = std::time(nullptr);
  std::tm local = {};
  std::array<char, 32> date = {};
  static_cast<void>(std::strftime(date.data(), date.size(), "%m/%d/%Y-%H:%M:%S", ::localtime_r(&now, &local)));
  fmt::print("[{}] [I] {}\n", date.data(), printable(line));
  static_cast<void>(std::fflush(stdout));
}

void report_layers(const Flags& flags, const Engine& engine) {
  if (!flags.dump_layers && flags.export_layers.empty()) return;
  Json report = {{"Layers", Json::array()}, {"Bindings", Json::array()}};
  Names name_of;
  if (flags.dump_layers) inform("Layer Information:");
  for (const Layer& layer : engine.layers()) {
    const std::string name = name_of(layer);
    Json entry = name;
    if (flags.detailed_layers) {
      entry = {{"Name", name},
               {"LayerType", layer.kind},
               {"Precision", to_string(layer.type)},
               {"TacticName", layer.tactic},
               {"Metadata", layer.detail}};
    }
    report["Layers"].push_back(entry);
    if (!flags.dump_layers) continue;
    inform(flags.detailed_layers ? fmt::format("Name: {}, LayerType: {}, TacticName: {}, Metadata: {}", name,
                                               layer.kind, layer.tactic, layer.detail)
                                 : name);
  }
  for (const std::vector<Port>& ports : {engine.inputs(), engine.outputs()}) {
    for (const Port& port : ports) report["Bindings"].push_back(port.name);
  }
  if (!flags.export_layers.empty()) write_whole(flags.export_layers, json_text(report));
}

void report_times(const Flags& flags, const Trace& trace) {
  const double wall_ms = std::ranges::max(times_of(trace, &Query::end)) - trace.queries.front().start;
  const auto part = [&](const char* label, const std::function<double(const Query&)>& time) {
    inform(fmt::format("{}: {}", label, statistics(times_of(trace, time), flags.percentiles)));
  };
  inform(fmt::format("Warmup completed {} queries over {:g} ms", trace.warm_ups, flags.pace.warm_up_ms));
  inform(fmt::format("Timing trace has {} queries over {:g} s", trace.queries.size(), wall_ms / 1000));
  inform("=== Performance summary ===");
  inform(fmt::format("Throughput: {:g} qps", static_cast<double>(trace.queries.size()) * 1000 / wall_ms));
  part("Latency", &Query::latency);
  part("Enqueue Time", &Query::enqueue);
  part("H2D Latency", &Query::upload);
  part("GPU Compute Time", &Query::compute);
  part("D2H Latency", &Query::download);
  inform(fmt::format("Total Host Walltime: {:g} s", wall_ms / 1000));
  inform(fmt::format("Total GPU Compute Time: {:g} s", sum(times_of(trace, &Query::compute)) / 1000));
  if (!flags.export_times.empty()) write_whole(flags.export_times, times_json(trace));
}

void report_outputs(const Flags& flags, const Engine& engine, const Bindings& inputs) {
  if (!flags.dump_output && flags.export_output.empty()) return;
  const Named<Tensor> outputs = engine.make_context().run(inputs);
  if (flags.dump_output) {
    inform("Output Tensors:");
    for (const auto& [name, tensor] : outputs) {
      inform(fmt::format("{}: ({})", name, fmt::join(tensor.shape(), "x")));
      inform(values_text(tensor, " "));
    }
  }
  if (flags.export_output.empty()) return;
  std::vector<std::string> entries;
  for (const auto& [name, tensor] : outputs) {
    entries.push_back(fmt::format(R"({{ "name" : {}, "dimensions" : "{}", "values" : [ {} ] }})", json_string(name),
                                  fmt::join(tensor.shape(), "x"), values_text(tensor, ", ")));
  }
  write_whole(flags.export_output, fmt::format("[\n  {}\n]\n", fmt::join(entries, "\n, ")));
}

void report_bindings(const Flags& flags, const Engine& engine, const Bindings& inputs) {
  if (!flags.dump_bindings) return;
  const Named<Tensor> outputs = engine.make_context().run(inputs);
  std::vector<std::string> files;
  std::vector<std::string_view> contents;
  const auto add = [&](const std::string& name, const char* role, const TensorView& tensor) {
    files.push_back(binding_file(name, role, tensor));
    contents.emplace_back(static_cast<const char*>(tensor.data), element_count(tensor.shape) * size_of(tensor.type));
  };
  for (const auto& [name, tensor] : inputs) add(name, "input", tensor);
  for (const auto& [name, tensor] : outputs) add(name, "output", tensor);
  check_destinations(files);
  for (std::size_t i = 0; i < files.size(); ++i) {
    write_whole(files[i], contents[i]);
    inform("Wrote " + files[i]);
  }
}

void report_profile(const Flags& flags, const Engine& engine, const Bindings& inputs) {
  if (!flags.dump_profile && flags.export_profile.empty()) return;
  constexpr int most_runs = 100;  // on a GPU, each times every layer many times
  const int count = std::min(flags.pace.iterations, most_runs);
  Context context = engine.make_context();
  std::vector<std::string> order;
  std::map<std::string, std::vector<double>> times;
  std::vector<double> totals(count);
  for (int run = 0; run < count; ++run) {
    Names name_of;
    for (const LayerTime& time : context.profile(inputs, 1)) {
      const auto [entry, is_new] = times.try_emplace(name_of(time.layer), count, 0.0);
      if (is_new) order.push_back(entry->first);
      entry->second[run] = time.milliseconds;
      totals[run] += time.milliseconds;
    }
  }
  const double total = sum(totals);
  const auto share = [&](const std::vector<double>& part) { return total > 0 ? 100 * sum(part) / total : 0; };
  if (flags.dump_profile) {
    const auto row = [&](std::string_view name, const std::vector<double>& part) {
      inform(fmt::format("{:11.2f}{:13.4f}{:13.4f}{:10.1f}   {}", sum(part), sum(part) / count, median(part),
                         share(part), name));
    };
    inform(fmt::format("=== Profile ({} iterations ) ===", count));
    inform("   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer");
    for (const std::string& name : order) row(name, times.at(name));
    row("Total", totals);
  }
  if (flags.export_profile.empty()) return;
  Json report = Json::array({Json::object({{"count", count}})});
  for (const std::string& name : order) {
    const std::vector<double>& part = times.at(name);
    report.push_back({{"name", name},
                      {"timeMs", sum(part)},
                      {"averageMs", sum(part) / count},
                      {"medianMs", median(part)},
                      {"percentage", share(part)}});
  }
  write_whole(flags.export_profile, json_text(report));
}

}  // namespace propfan::cli::trtexec
