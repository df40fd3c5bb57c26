// `propfan profile`
#include <algorithm>

#include "cli/console.h"
#include "cli/destination.h"
#include "cli/inputs.h"
#include "cli/json.h"

namespace propfan::cli {
namespace {

/// Chrome's trace format, in microseconds, with the layers' times laid end to end.
Json trace_of(const std::vector<LayerTime>& times) {
  Json events = Json::array();
  double start = 0;
  for (const LayerTime& time : times) {
    const double duration = time.milliseconds * 1000;
    events.push_back({{"name", time.layer.kind},
                      {"ph", "X"},
                      {"ts", start},
                      {"dur", duration},
                      {"pid", 1},
                      {"tid", 1},
                      {"args", layer_json(time.layer)}});
    start += duration;
  }
  return {{"traceEvents", events}};
}

double total_of(const std::vector<LayerTime>& times) {
  double total = 0;
  for (const LayerTime& time : times) total += time.milliseconds;
  return total;
}

void print_as_json(const std::vector<LayerTime>& times, Device device) {
  Json layers = Json::array();
  for (const LayerTime& time : times) {
    layers.push_back(layer_json(time.layer));
    layers.back().update({{"ms", time.milliseconds}, {"calls", time.calls}});
  }
  print_json({{"device", to_string(device)}, {"total_ms", total_of(times)}, {"layers", layers}});
}

void print_as_text(const std::vector<LayerTime>& times) {
  const double total = total_of(times);
  const auto share = [&](const std::vector<LayerTime>& part) -> Row {
    int calls = 0;
    for (const LayerTime& time : part) calls += time.calls;
    return {fmt::format("{:9.4f}", total_of(part)),
            fmt::format("{:5.1f}", total > 0 ? 100 * total_of(part) / total : 0), fmt::format("{:5}", calls)};
  };
  const Row header = {"       ms", "    %", "calls"};
  Table layers = {layer_header(header)};
  std::map<std::string, std::vector<LayerTime>> by_kind;
  for (const LayerTime& time : times) {
    layers.push_back(layer_row(share({time}), time.layer));
    by_kind[time.layer.kind].push_back(time);
  }
  print_table(layers);

  std::vector<std::pair<std::string, std::vector<LayerTime>>> kinds(by_kind.begin(), by_kind.end());
  std::ranges::sort(kinds, std::greater(), [](const auto& kind) { return total_of(kind.second); });
  kinds.emplace_back("all layers", times);
  Table summary = {{}, header};
  for (const auto& [kind, part] : kinds) summary.emplace_back(share(part)).push_back(kind);
  print_table(summary);
}

}  // namespace

Exit profile(const Arguments& arguments) {
  const std::string& trace = arguments.destination;
  if (!trace.empty()) check_destination(trace, files_read(arguments));
  const Session session = open_session(arguments);
  const std::vector<LayerTime> times =
      session.engine.make_context().profile(bindings_of(session.inputs), arguments.runs > 0 ? arguments.runs : 10);
  if (!trace.empty()) write_whole(trace, json_text(trace_of(times)));
  if (arguments.json) {
    print_as_json(times, session.engine.device());
  } else {
    print_as_text(times);
  }
  return Exit::success;
}

}  // namespace propfan::cli
