// Building, loading, saving and describing engines.

#include <algorithm>
#include <filesystem>

#include "compile/builder.h"
#include "core/guard.h"
#include "engine/devices.h"
#include "engine/port_shapes.h"
#include "runtime/layers.h"
#include "runtime/runner.h"

namespace propfan {
namespace {

using Bytes = std::span<const std::byte>;

std::shared_ptr<Engine::Impl> build_engine(Bytes bytes, const std::string& folder, const std::string& label,
                                           const BuildOptions& options, compile::Origin origin) {
  formats::EngineFile file = {compile::build_durable(bytes, folder, label, options, origin)};
  return std::make_shared<Engine::Impl>(std::move(file), options, true);
}

std::shared_ptr<Engine::Impl> load_engine(SharedBytes content, const std::string& label, const LoadOptions& options) {
  compile::report(options, "reading the engine");
  formats::EngineFile file =
      formats::read_engine_file(content.bytes, label, options.stored_kernels, content.owner != nullptr);
  content = {};
  return std::make_shared<Engine::Impl>(std::move(file), options, true);
}

formats::EngineFile to_file(const Engine::Impl& engine) {
  return {engine.durable(), engine.store.to_save(engine::device_name(engine.device()))};
}

}  // namespace

std::vector<DeviceInfo> devices() { return api::guarded(engine::list_devices); }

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
    const compile::Origin origin = is_stored_file(onnx_path) ? compile::Origin::file : compile::Origin::memory;
    return build_engine(file.bytes, folder, text("'{}'", onnx_path), options, origin);
  }));
}

Engine Engine::build(Bytes onnx_bytes, const BuildOptions& options) {
  return Engine(api::guarded([&] {
    return build_engine(onnx_bytes, options.external_data_dir, "the model", options, compile::Origin::memory);
  }));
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

Engine Engine::clone(Device device) const try {
  if (device == impl_->device()) return *this;
  LoadOptions options = impl_->options.load;
  options.device = device;
  return Engine(api::guarded([&] { return std::make_shared<Impl>(to_file(*impl_), options); }));
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

EngineInfo Engine::info() const try {
  return {impl_->built_by, impl_->store.devices(engine::device_name(impl_->device())), impl_->ranges.profiles().size(),
          impl_->options.workspace_bytes};
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

std::vector<Port> Engine::inputs(std::size_t profile) const try {
  const compile::Profiles profiles = impl_->ranges.profiles();
  if (profile >= profiles.size()) {
    fail(ErrorCode::invalid_argument, "there is no profile {}: the engine has {}, from 0", profile, profiles.size());
  }
  compile::ValueRanges values = impl_->ranges.values();
  std::vector<Port> ports = engine::describe_ports(impl_->graph->inputs(), impl_->io);
  for (std::size_t i = 0; i < ports.size(); ++i) {
    ports[i].range = profiles[profile][i];
    ports[i].values = values[ports[i].name];
    ports[i].has_default = impl_->defaults.values.contains(ports[i].name);
  }
  return ports;
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

std::vector<Port> Engine::outputs() const try {
  return engine::describe_ports(impl_->graph->outputs(), impl_->io);
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

std::vector<Layer> Engine::layers() const {
  return api::guarded([&] {
    return impl_->target ? runtime::list_layers(impl_->runnable()->first_program())
                         : runtime::list_layers(*impl_->graph);
  });
}

std::size_t Engine::weight_bytes() const try {
  return formats::weight_bytes(*impl_->graph);
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

Named<std::optional<Shape>> Engine::output_shapes(const std::map<std::string, Shape>& inputs) const {
  return api::guarded([&] { return engine::output_shapes(*impl_, inputs); });
}

bool Engine::has_exact_output_shapes() const try {
  const ir::Graph& graph = *impl_->graph;
  return std::ranges::all_of(graph.outputs(), [&](const ir::Port& port) {
    const ir::Type& type = port.value.type();
    const auto is_late = [&](const Dim& dim) { return runtime::depends_on_data(graph, dim); };
    return type.is_tensor() && std::ranges::none_of(type.shape, is_late);
  });
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

std::size_t Engine::scratch_bytes(const std::map<std::string, Shape>& inputs) const {
  return api::guarded([&] {
    const std::vector<std::int64_t> symbols = engine::symbols_for(*impl_, inputs);
    return impl_->runnable()->program_for(symbols).arena_bytes(symbols);
  });
}

}  // namespace propfan
