// `propfan bench`
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cli/console.h"
#include "cli/inputs.h"
#include "cli/json.h"

namespace propfan::cli {
namespace {

/// Sorted milliseconds. Without a count, about a second of runs; a tenth as many go before as a warm-up.
std::vector<double> measure(Context& context, const Bindings& inputs, int runs) {
  const double estimate = context.time(inputs, 1, 2).front();
  if (runs == 0) runs = static_cast<int>(std::clamp(1000 / estimate, 10.0, 10000.0));
  std::vector<double> times = context.time(inputs, runs, std::max(1, runs / 10));
  std::ranges::sort(times);
  return times;
}

double percentile(const std::vector<double>& sorted, double percent) {
  const double position = percent / 100 * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<std::size_t>(position);
  return std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)], position - std::floor(position));
}

}  // namespace

Exit bench(const Arguments& arguments) {
  const Session session = open_session(arguments);
  Context context = make_context(session.engine, arguments);
  const Bindings inputs = bindings_of(session.inputs);
  const std::vector<double> times = measure(context, inputs, arguments.runs);
  const double mean = std::reduce(times.begin(), times.end()) / static_cast<double>(times.size());
  const std::vector<std::pair<const char*, double>> latencies = {
      {"median", percentile(times, 50)}, {"mean", mean},       {"min", times.front()}, {"p90", percentile(times, 90)},
      {"p99", percentile(times, 99)},    {"max", times.back()}};

  if (arguments.json) {
    Json report = {{"device", to_string(session.engine.device())},
                   {"precision", to_string(session.engine.precision())},
                   {"inputs", Json::object()},
                   {"runs", times.size()}};
    for (const auto& [name, view] : inputs) report["inputs"][name] = view.shape;
    for (const auto& [name, milliseconds] : latencies) report["latency_ms"][name] = milliseconds;
    report["throughput"] = 1000 / mean;
    print_json(report);
    return Exit::success;
  }
  Table table;
  for (const auto& [name, value] : session.inputs) table.push_back({"input", name + ": " + describe(value)});
  table.push_back({"runs", std::to_string(times.size())});
  for (const auto& [name, milliseconds] : latencies) table.push_back({name, fmt::format("{:.4f} ms", milliseconds)});
  table.push_back({"throughput", fmt::format("{:.1f} runs/s", 1000 / mean)});
  print_table(table);
  return Exit::success;
}

}  // namespace propfan::cli
