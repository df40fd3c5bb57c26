// Building, loading, saving and describing engines.

#include <algorithm>
#include <filesystem>

#include "api/devices.h"
#include "api/engine_impl.h"
#include "api/guard.h"
#include "core/log.h"
#include "onnx/import.h"
#include "passes/passes.h"
#include "runtime/layers.h"
#include "runtime/runner.h"

namespace propfan {
namespace {

using Bytes = std::span<const std::byte>;
using Kind = ir::Type::Kind;

void report(const LoadOptions& options, std::string_view stage) {
  if (options.progress) options.progress(stage, 0, 0);
}

std::shared_ptr<Engine::Impl> build_engine(Bytes bytes, const std::string& folder, const std::string& label,
                                           const BuildOptions& options) {
  if (formats::is_engine_file(bytes)) {
    fail(ErrorCode::invalid_model, "{} is an engine and not an ONNX model; load it instead", label);
  }
  report(options, "reading the model");
  // With no owner, constants are copied, and the engine does not depend on the file staying as it is.
  ir::GraphPtr graph = onnx::import_model({nullptr, bytes}, folder, label);
  if (dump_enabled()) dump("imported.txt", ir::to_string(*graph));
  std::vector<ShapeRange> ranges = api::choose_ranges(*graph, options);
  report(options, "simplifying");
  std::map<std::string, DataType> io_types;
  for (const auto& [name, format] : options.io) io_types[name] = format.type;
  graph = passes::make_portable(*graph, options.precision, io_types);
  return std::make_shared<Engine::Impl>(
      formats::EngineFile{{std::move(graph), options.precision, options.workspace_bytes, std::move(ranges)}}, options);
}

std::shared_ptr<Engine::Impl> load_engine(SharedBytes content, const std::string& label, const LoadOptions& options) {
  report(options, "reading the engine");
  formats::EngineFile file = formats::read_engine_file(content.bytes, label);
  content = {};
  return std::make_shared<Engine::Impl>(std::move(file), options);
}

formats::EngineFile to_file(const Engine::Impl& engine) {
  return {{engine.graph, engine.options.precision, engine.options.workspace_bytes, engine.ranges.get()},
          engine.store.to_save(api::device_name(engine.device()))};
}

/// `size_of_dim` gives -1 for a size that it does not know.
template <class Function>
std::optional<Shape> known_shape(const ir::Type& type, Function size_of_dim) {
  if (type.kind != Kind::tensor) return std::nullopt;
  Shape shape;
  for (const Dim& dim : type.shape) shape.push_back(dim.is_constant() ? dim.constant() : size_of_dim(dim));
  return shape;
}

std::vector<Port> describe(const std::vector<ir::Port>& ports) {
  std::vector<Port> result;
  for (const ir::Port& port : ports) {
    const ir::Type& type = port.value.type();
    result.push_back({port.name, type.kind == Kind::sequence ? Value::Kind::sequence : Value::Kind::tensor,
                      type.optional, type.element, known_shape(type, [](const Dim&) { return -1; }), port.dim_names});
    result.back().dim_names.resize(type.shape.size());
  }
  return result;
}

/// The symbols for inputs of these shapes, which are checked as a run would check them.
std::vector<std::int64_t> symbols_for(const ir::Graph& graph, const std::map<std::string, Shape>& shapes) {
  for (const auto& item : shapes) api::find_port(graph.inputs(), item.first, "input", ErrorCode::invalid_input);
  std::vector<runtime::Slot> inputs(graph.inputs().size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const ir::Port& port = graph.inputs()[i];
    const ir::Type& type = port.value.type();
    if (type.kind == Kind::sequence) {
      inputs[i].kind = Value::Kind::sequence;
    } else if (const auto given = shapes.find(port.name); given != shapes.end()) {
      if (std::ranges::any_of(given->second, [](std::int64_t size) { return size < 0; })) {
        fail(ErrorCode::invalid_input, "input '{}' has a negative size: {}", port.name, to_string(given->second));
      }
      inputs[i].reset(type.element, given->second);
    } else if (is_static(type.shape)) {
      inputs[i].reset(type.element, evaluate(type.shape, {}));
    } else if (!type.optional) {
      fail(ErrorCode::invalid_input, "the shape of input '{}' is missing", port.name);
    }
  }
  std::vector<std::int64_t> symbols(graph.symbol_count());
  runtime::bind_inputs(graph, inputs, symbols);
  runtime::check(runtime::input_requirements(graph), symbols);
  return symbols;
}

}  // namespace

Engine::Impl::Impl(formats::EngineFile file, const LoadOptions& load)
    : graph(file.durable.graph),
      ranges(*graph, file.durable.ranges, load.strict_shapes),
      store(std::move(file.disposable), load),
      options{load, file.durable.precision, file.durable.workspace_bytes, &store} {
  if (load.threads < 0) {
    fail(ErrorCode::invalid_argument, "the number of threads must not be negative, but it is {}", load.threads);
  }
  // The callback may refer to the caller's stack, so work that is done later, on first need, must not call it.
  const auto progress = std::make_shared<const decltype(load.progress)>(load.progress);
  if (load.progress) {
    options.load.progress = [weak = std::weak_ptr(progress)](std::string_view stage, std::size_t done,
                                                             std::size_t total) {
      if (const auto callback = weak.lock()) (*callback)(stage, done, total);
    };
  }
  std::unique_ptr<runtime::Backend> backend = api::open_backend(options);
  if (!backend) return;
  target = std::make_unique<runtime::Target>(std::move(backend));
  report(load, "compiling");
  routine = std::make_shared<runtime::Routine>(graph, api::typical_symbols(*graph, file.durable.ranges), *target);
}

const std::shared_ptr<const runtime::Routine>& Engine::Impl::runnable() const {
  if (!routine) {
    fail(ErrorCode::invalid_argument, "an engine on the device 'none' cannot run; load it on 'auto', 'cpu' or 'cuda'");
  }
  return routine;
}

FileKind file_kind(const std::string& path) {
  return api::guarded(
      [&] { return formats::is_engine_file(map_file(path).bytes) ? FileKind::engine : FileKind::onnx; });
}

Engine::Engine(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

Engine Engine::build(const std::string& onnx_path, const BuildOptions& options) {
  return Engine(api::guarded([&] {
    const SharedBytes file = map_file(onnx_path);
    const std::string folder = options.external_data_dir.empty()
                                   ? std::filesystem::absolute(onnx_path).parent_path().string()
                                   : options.external_data_dir;
    return build_engine(file.bytes, folder, text("'{}'", onnx_path), options);
  }));
}

Engine Engine::build(Bytes onnx_bytes, const BuildOptions& options) {
  return Engine(
      api::guarded([&] { return build_engine(onnx_bytes, options.external_data_dir, "the model", options); }));
}

Engine Engine::load(const std::string& path, const LoadOptions& options) {
  return Engine(api::guarded([&] { return load_engine(map_file(path), text("'{}'", path), options); }));
}

Engine Engine::load(Bytes bytes, const LoadOptions& options) {
  return Engine(api::guarded([&] { return load_engine({nullptr, bytes}, "the given engine", options); }));
}

void Engine::save(const std::string& path) const {
  api::guarded([&] {
    AtomicFile file(path);
    formats::write_engine_file(to_file(*impl_), [&](Bytes part) { file.write(part); });
    file.commit();
  });
}

std::vector<std::byte> Engine::to_bytes() const {
  return api::guarded([&] {
    std::vector<std::byte> bytes;
    formats::write_engine_file(to_file(*impl_),
                               [&](Bytes part) { bytes.insert(bytes.end(), part.begin(), part.end()); });
    return bytes;
  });
}

Device Engine::device() const { return impl_->device(); }

Precision Engine::precision() const { return impl_->options.precision; }

std::vector<Port> Engine::inputs(std::size_t /*profile*/) const {
  std::vector<Port> ports = describe(impl_->graph->inputs());
  std::vector<ShapeRange> ranges = impl_->ranges.get();
  for (std::size_t i = 0; i < ports.size(); ++i) ports[i].range = std::move(ranges[i]);
  return ports;
}

std::vector<Port> Engine::outputs() const { return describe(impl_->graph->outputs()); }

std::vector<Layer> Engine::layers() const {
  return api::guarded([&] {
    return impl_->routine ? runtime::list_layers(impl_->routine->first_program()) : runtime::list_layers(*impl_->graph);
  });
}

std::size_t Engine::weight_bytes() const { return formats::weight_bytes(*impl_->graph); }

Named<std::optional<Shape>> Engine::output_shapes(const std::map<std::string, Shape>& inputs) const {
  return api::guarded([&] {
    const ir::Graph& graph = *impl_->graph;
    const std::vector<std::int64_t> symbols = symbols_for(graph, inputs);
    const auto size = [&](const Dim& dim) { return runtime::depends_on_data(graph, dim) ? -1 : dim.evaluate(symbols); };
    Named<std::optional<Shape>> shapes;
    for (const ir::Port& port : graph.outputs()) shapes.emplace_back(port.name, known_shape(port.value.type(), size));
    return shapes;
  });
}

std::size_t Engine::scratch_bytes(const std::map<std::string, Shape>& inputs) const {
  return api::guarded([&] {
    const std::vector<std::int64_t> symbols = symbols_for(*impl_->graph, inputs);
    return impl_->runnable()->program_for(symbols).arena_bytes(symbols);
  });
}

}  // namespace propfan
