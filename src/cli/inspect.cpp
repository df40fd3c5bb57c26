// `propfan inspect`
#include "cli/console.h"
#include "cli/json.h"
#include "cli/model.h"
#include "cli/triton.h"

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

/// At the shapes that the engine is tuned for. Nothing if that takes a device, or more than shapes.
std::optional<std::size_t> scratch_bytes(const Engine& engine) {
  if (engine.device().kind == Device::Kind::none) return std::nullopt;
  std::map<std::string, Shape> shapes;
  for (const Port& port : engine.inputs()) {
    if (port.kind != Value::Kind::tensor || port.optional || !port.shape) return std::nullopt;
    shapes[port.name] = port.range.opt.empty() ? *port.shape : port.range.opt;
  }
  try {
    return engine.scratch_bytes(shapes);
  } catch (const Error& error) {
    notice("the scratch size is not known: {}", error.what());
    return std::nullopt;
  }
}

void print_as_json(const Engine& engine, bool with_layers) {
  Json report = {{"device", to_string(engine.device())},
                 {"precision", to_string(engine.precision())},
                 {"weight_bytes", engine.weight_bytes()},
                 {"inputs", ports_json(engine.inputs())},
                 {"outputs", ports_json(engine.outputs())}};
  if (const std::optional<std::size_t> bytes = scratch_bytes(engine)) report["scratch_bytes"] = *bytes;
  if (with_layers) {
    report["layers"] = Json::array();
    for (const Layer& layer : engine.layers()) report["layers"].push_back(layer_json(layer));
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

void print_as_text(const Engine& engine, bool with_layers) {
  const std::optional<std::size_t> scratch = scratch_bytes(engine);
  fmt::print("precision {}, weights {}{}\n\n", to_string(engine.precision()), describe_bytes(engine.weight_bytes()),
             scratch ? ", scratch " + describe_bytes(*scratch) : "");
  Table ports;
  for (const Port& port : engine.inputs()) ports.push_back(port_row("input", port));
  for (const Port& port : engine.outputs()) ports.push_back(port_row("output", port));
  print_table(ports);
  if (!with_layers) return;
  Table layers = {{}, layer_header({"#"})};
  int number = 0;
  for (const Layer& layer : engine.layers()) layers.push_back(layer_row({std::to_string(number++)}, layer));
  print_table(layers);
}

}  // namespace

Exit inspect(const Arguments& arguments) {
  ModelArguments source = arguments.model;
  // Only the layers depend on a device, and tuning for one takes time.
  if (!arguments.layers && source.device.empty()) source.device = "none";
  Model model(source);
  if (arguments.triton) {
    fmt::print("{}", triton_config(model.engine()));
  } else {
    (arguments.json ? print_as_json : print_as_text)(model.engine(), arguments.layers);
  }
  return Exit::success;
}

}  // namespace propfan::cli
