// Binds Engine: building, loading, saving and describing it.
#include <atomic>
#include <optional>
#include <span>
#include <thread>

#include "calibration.h"
#include "callback.h"

namespace propfan::python {
namespace {

// Carries progress to Python, and Ctrl-C or the callback's exception back. An engine can outlive the call that made
// it, so the library's copy of the callback holds no Python object.
class ProgressRelay {
 public:
  // Not a std::exception, which the library could take for the failure of one tactic.
  struct Stop {};

  ProgressRelay(nb::handle callback, LoadOptions& options) : callback_(callback) {
    options.progress = [target = target_](std::string_view stage, std::size_t done, std::size_t total) {
      if (ProgressRelay* relay = target->load()) relay->report(stage, done, total);
    };
  }
  ProgressRelay(const ProgressRelay&) = delete;
  ProgressRelay& operator=(const ProgressRelay&) = delete;
  ~ProgressRelay() { *target_ = nullptr; }

  template <class Make>
  Engine watch(const Make& make) {
    std::optional<Engine> engine;
    try {
      const WithoutGil released;
      engine = make();
    } catch (...) {
      if (!failure_) throw;
    }
    if (failure_) std::rethrow_exception(failure_);
    return engine.value();
  }

 private:
  void report(std::string_view stage, std::size_t done, std::size_t total) {
    const SafePoint safe;
    const WithGil acquired;
    try {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      if (!failure_ && !callback_.is_none()) callback_(to_python(stage), done, total);
    } catch (const nb::python_error&) {
      failure_ = std::current_exception();
    }
    if (failure_ && std::this_thread::get_id() == caller_) throw Stop{};
  }

  nb::handle callback_;
  std::exception_ptr failure_;
  std::thread::id caller_ = std::this_thread::get_id();
  std::shared_ptr<std::atomic<ProgressRelay*>> target_ = std::make_shared<std::atomic<ProgressRelay*>>(this);
};

// A mapping from str to bytes.
class MappingCache final : public Cache {
 public:
  explicit MappingCache(nb::handle mapping) : mapping_(mapping) {}

  std::optional<std::string> find(const std::string& key) override {
    return mapping_.with([&](nb::handle mapping) {
      const nb::object value = mapping.attr("get")(to_python(key));
      return nb::isinstance<nb::bytes>(value) ? std::optional(to_text(value)) : std::nullopt;
    });
  }

  void put(const std::string& key, std::string value) override {
    mapping_.with([&](nb::handle mapping) { mapping[to_python(key)] = nb::bytes(value.data(), value.size()); });
  }

 private:
  Callback mapping_;
};

std::map<std::string, Shape> to_shapes(const nb::dict& given) {
  std::map<std::string, Shape> shapes;
  for (const auto [name, shape] : given) shapes.emplace(to_text(name), to_shape(shape));
  return shapes;
}

std::map<std::string, ShapeRange> to_ranges(nb::handle given) {
  std::map<std::string, ShapeRange> ranges;
  for (const auto [name, range] : nb::cast<nb::dict>(given)) {
    ranges[to_text(name)] = {to_shape(range[0]), to_shape(range[1]), to_shape(range[2])};
  }
  return ranges;
}

std::map<std::string, DimRange> to_dim_ranges(nb::handle given) {
  std::map<std::string, DimRange> ranges;
  for (const auto [name, range] : nb::cast<nb::dict>(given)) {
    const Shape sizes = to_shape(range);
    ranges[to_text(name)] = {sizes.at(0), sizes.at(1), sizes.at(2)};
  }
  return ranges;
}

void read_load_options(const nb::dict& given, LoadOptions& options) {
  if (!given["device"].is_none()) options.device = Device::parse(to_text(given["device"]));
  options.threads = nb::cast<int>(given["threads"]);
  options.cache = nb::cast<bool>(given["cache"]);
  if (!given["custom_cache"].is_none()) options.custom_cache = std::make_shared<MappingCache>(given["custom_cache"]);
  options.allocator = to_allocator(given["allocator"]);
  options.cache_dir = to_text(given["cache_dir"]);
  options.strict_shapes = nb::cast<bool>(given["strict_shapes"]);
  options.stored_kernels = nb::cast<bool>(given["stored_kernels"]);
  options.tuning = static_cast<Tuning>(nb::cast<int>(given["tuning"]));
}

BuildOptions read_build_options(const nb::dict& given) {
  BuildOptions options;
  read_load_options(given, options);
  options.precision = parse_precision(to_text(given["precision"]));
  for (const auto [pattern, precision] : nb::cast<nb::dict>(given["node_precisions"])) {
    options.node_precisions[to_text(pattern)] = parse_precision(to_text(precision));
  }
  options.calibration = to_calibration(given["calibration"]);
  options.shapes = to_ranges(given["shapes"]);
  options.dims = to_dim_ranges(given["dims"]);
  options.values = to_ranges(given["values"]);
  for (const nb::handle sample : given["samples"]) options.samples.push_back(to_shapes(nb::cast<nb::dict>(sample)));
  for (const nb::handle profile : given["profiles"]) {
    options.profiles.push_back({to_ranges(profile["shapes"]), to_dim_ranges(profile["dims"])});
  }
  for (const auto [name, format] : nb::cast<nb::dict>(given["io"])) {
    IoFormat& parsed = options.io[to_text(name)];
    try {
      if (nb::isinstance<nb::str>(format)) parsed = IoFormat::parse(to_text(format));
    } catch (const Error& error) {
      throw Error(error.code(), "io['" + to_text(name) + "']: " + error.what());
    }
    if (!nb::isinstance<nb::str>(format)) parsed.type = static_cast<DataType>(nb::cast<int>(format));
  }
  options.max_batch_size = nb::cast<std::int64_t>(given["max_batch_size"]);
  if (!given["workspace_bytes"].is_none()) options.workspace_bytes = nb::cast<std::size_t>(given["workspace_bytes"]);
  options.external_data_dir = to_text(given["external_data_dir"]);
  return options;
}

// Calls `make` with a path if `source` is a str, else with its bytes.
template <class Make>
Engine make_engine(nb::handle source, nb::handle progress, LoadOptions& options, Make make) {
  ProgressRelay relay(progress, options);
  if (nb::isinstance<nb::str>(source)) return relay.watch([&, path = to_text(source)] { return make(path); });
  const auto bytes = nb::cast<nb::bytes>(source);
  const std::span content(static_cast<const std::byte*>(bytes.data()), bytes.size());
  return relay.watch([&] { return make(content); });
}

Engine build(nb::handle source, const nb::dict& given) {
  BuildOptions options = read_build_options(given);
  return make_engine(source, given["progress"], options,
                     [&](const auto& from) { return Engine::build(from, options); });
}

Engine load(nb::handle source, const nb::dict& given) {
  LoadOptions options;
  read_load_options(given, options);
  return make_engine(source, given["progress"], options, [&](const auto& from) { return Engine::load(from, options); });
}

void save(const Engine& engine, nb::handle path) {
  const std::string text = to_text(path);
  const WithoutGil released;
  engine.save(text);
}

Engine clone(const Engine& engine, nb::handle device) {
  const Device parsed = Device::parse(to_text(device));
  const WithoutGil released;
  return engine.clone(parsed);
}

nb::bytes to_bytes(const Engine& engine) {
  std::vector<std::byte> bytes;
  {
    const WithoutGil released;
    bytes = engine.to_bytes();
  }
  return nb::bytes(bytes.data(), bytes.size());
}

nb::tuple describe(const std::vector<std::string>& names) {
  nb::list result;
  for (const std::string& name : names) result.append(to_python(name));
  return nb::tuple(result);
}

nb::tuple describe(const ShapeRange& range) {
  return nb::make_tuple(to_python(range.min), to_python(range.opt), to_python(range.max));
}

nb::tuple describe(const EngineInfo& info) {
  return nb::make_tuple(to_python(info.built_by), describe(info.tuned_for), info.profiles, info.workspace_bytes);
}

nb::list describe(const std::vector<Port>& ports) {
  nb::list result;
  for (const Port& port : ports) {
    const nb::object shape = port.shape ? nb::object(to_python(*port.shape)) : nb::none();
    result.append(nb::make_tuple(to_python(port.name), port.kind == Value::Kind::sequence, port.optional,
                                 static_cast<int>(port.type), shape, describe(port.dim_names), describe(port.range),
                                 describe(port.values), to_python(port.format ? to_string(*port.format) : ""),
                                 port.has_default));
  }
  return result;
}

nb::list describe(const std::vector<Layer>& layers) {
  nb::list result;
  for (const Layer& layer : layers) result.append(python::describe(layer));
  return result;
}

nb::dict output_shapes(const Engine& engine, const nb::dict& inputs) {
  nb::dict result;
  for (const auto& [name, shape] : engine.output_shapes(to_shapes(inputs))) {
    result[to_python(name)] = shape ? nb::object(to_python(*shape)) : nb::none();
  }
  return result;
}

std::size_t scratch_bytes(const Engine& engine, const nb::dict& inputs) {
  const std::map<std::string, Shape> shapes = to_shapes(inputs);
  const WithoutGil released;
  return engine.scratch_bytes(shapes);
}

nb::list describe_devices() {
  nb::list result;
  for (const DeviceInfo& info : devices()) {
    result.append(nb::make_tuple(to_python(to_string(info.device)), to_python(info.name), to_python(info.details),
                                 info.memory_bytes, to_python(info.problem)));
  }
  return result;
}

}  // namespace

BuildOptions to_build_options(const nb::dict& given) { return read_build_options(given); }

nb::tuple describe(const Layer& layer) {
  return nb::make_tuple(to_python(layer.kind), to_python(layer.detail), to_python(layer.tactic),
                        describe(layer.sources), layer.on_host);
}

void bind_engine(nb::module_& module) {
  nb::class_<Engine>(module, "Engine")
      .def("save", save)
      .def("to_bytes", to_bytes)
      .def(
          "make_context", [](const Engine& self) { return self.make_context(); }, nb::call_guard<WithoutGil>())
      .def("device", [](const Engine& self) { return to_python(to_string(self.device())); })
      .def("precision", [](const Engine& self) { return to_string(self.precision()); })
      .def("inputs", [](const Engine& self, std::size_t profile) { return describe(self.inputs(profile)); })
      .def("info", [](const Engine& self) { return describe(self.info()); })
      .def("clone", clone)
      .def("outputs", [](const Engine& self) { return describe(self.outputs()); })
      .def("layers", [](const Engine& self) { return describe(self.layers()); })
      .def("output_shapes", output_shapes)
      .def("has_exact_output_shapes", [](const Engine& self) { return self.has_exact_output_shapes(); })
      .def("scratch_bytes", scratch_bytes)
      .def("weight_bytes", [](const Engine& self) { return self.weight_bytes(); });
  module.def("build", build);
  module.def("load", load);
  module.def("devices", describe_devices);
  bind_calibration(module);
}

}  // namespace propfan::python
