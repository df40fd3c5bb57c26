// `propfan inspect`
#include <fmt/ranges.h>

#include "cli/console.h"
#include "cli/json.h"
#include "cli/model.h"
#include "cli/triton.h"

namespace propfan::cli {
namespace {

Json range_json(const ShapeRange& range) { return {{"min", range.min}, {"opt", range.opt}, {"max", range.max}}; }

std::string range_text(const ShapeRange& range) {
  return fmt::format("{}:{}:{}", to_string(range.min), to_string(range.opt), to_string(range.max));
}

Json profiles_json(const Engine& engine) {
  Json profiles = Json::array();
  for (std::size_t profile = 0; profile < engine.info().profiles; ++profile) {
    Json ranges = Json::object();
    for (const Port& port : engine.inputs(profile)) {
      if (!port.range.opt.empty()) ranges[port.name] = range_json(port.range);
    }
    profiles.push_back(ranges);
  }
  return profiles;
}

Json ports_json(const std::vector<Port>& ports) {
  Json list = Json::array();
  for (const Port& port : ports) {
    Json item = {{"name", port.name},
                 {"kind", port.kind == Value::Kind::sequence ? "sequence" : "tensor"},
                 {"optional", port.optional},
                 {"type", to_string(port.type)},
                 {"shape", port.shape ? Json(*port.shape) : Json()},
                 {"dim_names", port.dim_names}};
    if (port.has_default) item["has_default"] = true;
    if (!port.range.opt.empty()) item["range"] = range_json(port.range);
    if (!port.values.opt.empty()) item["values"] = range_json(port.values);
    if (port.format) item["format"] = to_string(*port.format);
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
  const EngineInfo info = engine.info();
  Json report = {{"device", to_string(engine.device())},
                 {"precision", to_string(engine.precision())},
                 {"weight_bytes", engine.weight_bytes()},
                 {"workspace_bytes", info.workspace_bytes},
                 {"built_by", info.built_by},
                 {"tuned_for", info.tuned_for},
                 {"profiles", profiles_json(engine)},
                 {"inputs", ports_json(engine.inputs())},
                 {"outputs", ports_json(engine.outputs())}};
  if (const std::optional<std::size_t> bytes = scratch_bytes(engine)) report["scratch_bytes"] = *bytes;
  if (with_layers) {
    report["layers"] = Json::array();
    for (const Layer& layer : engine.layers()) report["layers"].push_back(layer_json(layer));
  }
  print_json(report);
}

/// `ranges` has one for each profile.
std::vector<std::string> port_row(const char* role, const Port& port, const std::vector<std::string>& ranges) {
  const std::string type = fmt::format("{}{}{}", port.optional ? "optional " : "",
                                       port.kind == Value::Kind::sequence ? "sequence of " : "", to_string(port.type));
  std::vector<std::string> row = {role, port.name, type, describe_shape(port)};
  if (!port.range.opt.empty() && port.range.opt != port.shape) {
    row.push_back(fmt::format("tuned for {}", fmt::join(ranges, ",")));
  }
  if (!port.values.opt.empty()) row.push_back("values " + range_text(port.values));
  if (port.format) row.push_back("as " + to_string(*port.format));
  return row;
}

void print_as_text(const Engine& engine, bool with_layers) {
  const std::optional<std::size_t> scratch = scratch_bytes(engine);
  const EngineInfo info = engine.info();
  fmt::print("precision {}, weights {}{}, workspace up to {}\n", to_string(engine.precision()),
             describe_bytes(engine.weight_bytes()), scratch ? ", scratch " + describe_bytes(*scratch) : "",
             describe_bytes(info.workspace_bytes));
  fmt::print("built by {}{}{}\n\n", printable(info.built_by), info.tuned_for.empty() ? "" : ", with tuning for ",
             printable(fmt::format("{}", fmt::join(info.tuned_for, " and "))));
  std::map<std::string, std::vector<std::string>> ranges;
  for (std::size_t profile = 0; profile < info.profiles; ++profile) {
    for (const Port& port : engine.inputs(profile)) ranges[port.name].push_back(range_text(port.range));
  }
  Table ports;
  for (const Port& port : engine.inputs()) ports.push_back(port_row("input", port, ranges[port.name]));
  for (const Port& port : engine.outputs()) ports.push_back(port_row("output", port, {}));
  print_table(ports);
  if (!with_layers) return;
  Table layers = {{}, layer_header({"#"})};
  int number = 0;
  for (const Layer& layer : engine.layers()) layers.push_back(layer_row({std::to_string(number++)}, layer));
  print_table(layers);
}

/// An engine file on the default device, where its scratch size is known. Nothing if it cannot run there as it is.
std::optional<Engine> load_without_tuning(Model& model) {
  if (model.is_onnx()) return std::nullopt;
  LoadOptions options = model.options();
  options.device.reset();
  options.tuning = Tuning::fail;
  try {
    Engine engine = Engine::load(model.path(), options);
    say("device", describe(engine.device()));
    return engine;
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// Still shows what a model that cannot be built declares, before the error.
void build_or_print_ports(Model& model, bool as_json) {
  const Signature& signature = model.signature();
  try {
    model.engine();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::invalid_argument) throw;
    Table ports;
    for (const Port& port : signature.inputs) ports.push_back(port_row("input", port, {range_text(port.range)}));
    for (const Port& port : signature.outputs) ports.push_back(port_row("output", port, {}));
    if (as_json) {
      print_json({{"inputs", ports_json(signature.inputs)}, {"outputs", ports_json(signature.outputs)}});
    } else {
      print_table(ports);
    }
    static_cast<void>(std::fflush(stdout));
    throw;
  }
}

}  // namespace

Exit inspect(const Arguments& arguments) {
  ModelArguments source = arguments.model;
  // Only the layers and the scratch size depend on a device, and tuning for one takes time.
  const bool needs_no_device = !arguments.layers && source.device.empty();
  if (needs_no_device) source.device = "none";
  Model model(source);
  if (arguments.triton) {
    fmt::print("{}", triton_config(model.engine()));
  } else {
    if (model.is_onnx()) build_or_print_ports(model, arguments.json);
    const std::optional<Engine> ready = needs_no_device ? load_without_tuning(model) : std::nullopt;
    (arguments.json ? print_as_json : print_as_text)(ready ? *ready : model.engine(), arguments.layers);
  }
  return Exit::success;
}

}  // namespace propfan::cli
