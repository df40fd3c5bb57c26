// `propfan profile`
#include <algorithm>
#include <chrono>
#include <filesystem>

#include "cli/console.h"
#include "cli/destination.h"
#include "cli/inputs.h"
#include "cli/json.h"
#include "cli/limits.h"
#include "cli/page/page.h"

namespace propfan::cli {
namespace {

/// What the layers' times leave out, in milliseconds.
struct WholeRun {
  double plan = 0;   // on the host, for shapes that the engine has not met: checks of the sizes, and the launches
  double first = 0;  // after that; it lowers Deferred nodes, plans what depends on data and touches new memory
  double later = 0;  // the median
};

/// The engine must not have run yet.
WholeRun time_whole_runs(const Session& session, Context& context, int runs) {
  const Bindings inputs = bindings_of(session.inputs);
  std::map<std::string, Shape> shapes;
  for (const auto& [name, value] : session.inputs) shapes[name] = value.tensor().shape();
  const auto start = std::chrono::steady_clock::now();
  static_cast<void>(session.engine.scratch_bytes(shapes));
  const std::chrono::duration<double, std::milli> plan = std::chrono::steady_clock::now() - start;
  const double first = context.time(inputs, 1, 0).front();
  std::vector<double> later = context.time(inputs, runs, 2);
  std::ranges::sort(later);
  return {plan.count(), first, later[later.size() / 2]};
}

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

/// Layers that are timed one by one can add up to more than a run.
double between_layers(const std::vector<LayerTime>& times, const WholeRun& whole) {
  return std::max(whole.later - total_of(times), 0.0);
}

Json profile_json(const std::vector<LayerTime>& times, const WholeRun& whole, Device device) {
  Json layers = Json::array();
  for (const LayerTime& time : times) {
    layers.push_back(layer_json(time.layer));
    layers.back().update({{"ms", time.milliseconds},
                          {"calls", time.calls},
                          {"bytes", time.layer.bytes},
                          {"operations", time.layer.operations},
                          {"scratch", Json::array()}});
    for (const ScratchBlock& block : time.layer.scratch) {
      layers.back()["scratch"].push_back({{"offset", block.offset},
                                          {"bytes", block.bytes},
                                          {"last_layer", block.last_layer},
                                          {"is_workspace", block.is_workspace}});
    }
  }
  return {{"device", to_string(device)},
          {"total_ms", total_of(times)},
          {"host_ms", between_layers(times, whole)},
          {"run_ms", whole.later},
          {"plan_ms", whole.plan},
          {"first_run_ms", whole.first},
          {"layers", layers}};
}

/// The page reads its data as JSON, in which no text from a model can close the element that holds it.
std::string page_of(const Json& data) {
  std::string json;
  for (const char c : data.dump(-1, ' ', false, Json::error_handler_t::replace)) {
    json += c == '<' ? "\\u003c" : std::string(1, c);
  }
  constexpr std::string_view mark = "{{data}}";
  std::string page(page_template);
  return page.replace(page.find(mark), mark.size(), json);
}

Json page_data(const Arguments& arguments, const Session& session, Json data, int runs) {
  data.update({{"model", std::filesystem::path(arguments.model.path).filename().string()},
               {"version", version()},
               {"precision", to_string(session.engine.precision())},
               {"weight_bytes", session.engine.weight_bytes()},
               {"runs", runs},
               {"inputs", Json::array()}});
  data["device"] = describe(session.engine.device());
  for (const auto& [name, value] : session.inputs) data["inputs"].push_back(Json::array({name, describe(value)}));
  return data;
}

struct Loss {
  std::size_t layer;  // its place in the profile
  Limits::Limit limit;
  double share;  // of that limit
};

/// The layers that are furthest from their limits in milliseconds, worst first.
std::vector<Loss> greatest_losses(const std::vector<LayerTime>& times, const Engine& engine,
                                  const Arguments& arguments) {
  LoadOptions options;
  options.device = engine.device();
  options.threads = arguments.model.threads;
  options.cache = !arguments.model.no_cache;
  Limits limits(options, engine.precision());
  std::vector<Loss> losses;
  for (const LayerTime& time : times) {
    const Limits::Limit limit = limits.of(time.layer);
    losses.push_back({losses.size(), limit, time.milliseconds > 0 ? limit.milliseconds / time.milliseconds : 1});
  }
  std::ranges::stable_sort(losses, std::greater(),
                           [&](const Loss& loss) { return times[loss.layer].milliseconds - loss.limit.milliseconds; });
  losses.resize(std::min(losses.size(), static_cast<std::size_t>(arguments.top)));
  return losses;
}

const char* name_of(const Limits::Limit& limit) { return limit.is_arithmetic ? "arithmetic" : "memory"; }

Json losses_json(const std::vector<Loss>& losses) {
  Json all = Json::array();
  for (const Loss& loss : losses) {
    all.push_back({{"layer", loss.layer}, {"limit", name_of(loss.limit)}, {"limit_ms", loss.limit.milliseconds}});
  }
  return all;
}

void print_as_text(const std::vector<LayerTime>& times, const WholeRun& whole, const std::vector<Loss>& losses) {
  const double total = total_of(times);
  const auto share = [&](const std::vector<LayerTime>& part) -> Row {
    int calls = 0;
    for (const LayerTime& time : part) calls += time.calls;
    return {fmt::format("{:9.4f}", total_of(part)),
            fmt::format("{:5.1f}", total > 0 ? 100 * total_of(part) / total : 0), fmt::format("{:5}", calls)};
  };
  const Row header = {"       ms", "    %", "calls"};
  Table layers = {layer_header(losses.empty() ? header : Row{header[0], header[1], header[2], "% of limit"})};
  for (const Loss& loss : losses) {
    Row start = share({times[loss.layer]});
    start.push_back(fmt::format("{:5.1f} {}", 100 * loss.share, name_of(loss.limit)));
    layers.push_back(layer_row(std::move(start), times[loss.layer].layer));
  }
  std::map<std::string, std::vector<LayerTime>> by_kind;
  for (const LayerTime& time : times) {
    if (losses.empty()) layers.push_back(layer_row(share({time}), time.layer));
    by_kind[time.layer.kind].push_back(time);
  }
  print_table(layers);

  std::vector<std::pair<std::string, std::vector<LayerTime>>> kinds(by_kind.begin(), by_kind.end());
  std::ranges::sort(kinds, std::greater(), [](const auto& kind) { return total_of(kind.second); });
  kinds.emplace_back("all layers", times);
  Table summary = {{}, header};
  for (const auto& [kind, part] : kinds) summary.emplace_back(share(part)).push_back(kind);
  summary.emplace_back();
  const auto add = [&](double milliseconds, const char* what) {
    summary.push_back({fmt::format("{:9.4f}", milliseconds), "", "", what});
  };
  add(between_layers(times, whole), "host, between the layers");
  add(whole.later, "one run");
  add(whole.plan, "host, once for each new shape");
  add(whole.first, "the first run after that");
  print_table(summary);
}

}  // namespace

Exit profile(const Arguments& arguments) {
  const std::string& trace = arguments.destination;
  check_destinations({trace, arguments.html});
  const Session session = open_session(arguments);
  check_destinations({trace, arguments.html});  // against the sources that the build found, before either is written
  const int runs = arguments.runs > 0 ? arguments.runs : 10;
  Context context = make_context(session.engine, arguments);
  const WholeRun whole = time_whole_runs(session, context, runs);
  const std::vector<LayerTime> times = context.profile(bindings_of(session.inputs), runs);
  const auto losses = arguments.top > 0 ? greatest_losses(times, session.engine, arguments) : std::vector<Loss>();
  Json report = profile_json(times, whole, session.engine.device());
  if (arguments.top > 0) report["top"] = losses_json(losses);
  if (!arguments.html.empty()) {
    write_whole(arguments.html, page_of(page_data(arguments, session, report, runs)));
  }
  if (!trace.empty()) write_whole(trace, json_text(trace_of(times)));
  if (arguments.json) {
    print_json(report);
  } else {
    print_as_text(times, whole, losses);
  }
  return Exit::success;
}

}  // namespace propfan::cli
