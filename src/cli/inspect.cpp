// `propfan inspect`
#include "cli/console.h"
#include "cli/json.h"
#include "cli/model.h"

namespace propfan::cli {
namespace {

Json ports_json(const std::vector<Port>& ports) {
  Json list = Json::array();
  for (const Port& port : ports) {
    Json item = {{"name", port.name},
                 {"kind", port.kind == Value::Kind::sequence ? "sequence" : "tensor"},
                 {"optional", port.optional},
                 {"type", to_string(port.type)},
                 {"shape", port.shape ? Json(*port.shape) : Json()},
                 {"dim_names", port.dim_names}};
    if (!port.range.opt.empty())
      item["range"] = {{"min", port.range.min}, {"opt", port.range.opt}, {"max", port.range.max}};
    list.push_back(item);
  }
  return list;
}

void print_as_json(const Engine& engine, bool with_layers) {
  Json report = {{"device", to_string(engine.device())},
                 {"precision", to_string(engine.precision())},
                 {"weight_bytes", engine.weight_bytes()},
                 {"inputs", ports_json(engine.inputs())},
                 {"outputs", ports_json(engine.outputs())}};
  if (with_layers) {
    report["layers"] = Json::array();
    for (const Layer& layer : engine.layers()) {
      report["layers"].push_back({{"kind", layer.kind},
                                  {"detail", layer.detail},
                                  {"tactic", layer.tactic},
                                  {"sources", layer.sources},
                                  {"on_host", layer.on_host}});
    }
  }
  print_json(report);
}

std::vector<std::string> port_row(const char* role, const Port& port) {
  const std::string type = fmt::format("{}{}{}", port.optional ? "optional " : "",
                                       port.kind == Value::Kind::sequence ? "sequence of " : "", to_string(port.type));
  std::vector<std::string> row = {role, port.name, type, describe_shape(port)};
  const auto& [min, opt, max] = port.range;
  if (!opt.empty() && opt != port.shape) {
    row.push_back(fmt::format("tuned for {}:{}:{}", to_string(min), to_string(opt), to_string(max)));
  }
  return row;
}

/// The first and the last; --json lists them all.
std::string abridged(const std::vector<std::string>& names) {
  if (names.size() <= 1) return names.empty() ? "" : names.front();
  if (names.size() == 2) return names.front() + ", " + names.back();
  return fmt::format("{}, {} more, {}", names.front(), names.size() - 2, names.back());
}

void print_as_text(const Engine& engine, bool with_layers) {
  fmt::print("precision {}, weights {}\n\n", to_string(engine.precision()), describe_bytes(engine.weight_bytes()));
  Table ports;
  for (const Port& port : engine.inputs()) ports.push_back(port_row("input", port));
  for (const Port& port : engine.outputs()) ports.push_back(port_row("output", port));
  print_table(ports);
  if (!with_layers) return;
  Table layers = {{}, {"#", "kind", "computes", "tactic", "ONNX nodes"}};
  int number = 0;
  for (const Layer& layer : engine.layers()) {
    layers.push_back({std::to_string(number++), layer.on_host ? layer.kind + " (host)" : layer.kind, layer.detail,
                      layer.tactic, abridged(layer.sources)});
  }
  print_table(layers);
}

}  // namespace

Exit inspect(const Arguments& arguments) {
  ModelArguments source = arguments.model;
  // Only the layers depend on a device, and tuning for one takes time.
  if (!arguments.layers && source.device.empty()) source.device = "none";
  Model model(source);
  (arguments.json ? print_as_json : print_as_text)(model.engine(), arguments.layers);
  return Exit::success;
}

}  // namespace propfan::cli
