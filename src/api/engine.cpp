// Building, loading, saving and describing engines.

#include <algorithm>
#include <filesystem>
#include <sstream>

#include "api/builder.h"
#include "api/devices.h"
#include "api/engine_impl.h"
#include "core/guard.h"
#include "core/log.h"
#include "ir/ports.h"
#include "passes/precision/overflows.h"
#include "runtime/further_sizes.h"
#include "runtime/layers.h"
#include "runtime/runner.h"

namespace propfan {
namespace {

using Bytes = std::span<const std::byte>;
using Kind = ir::Type::Kind;

using api::report;

std::shared_ptr<Engine::Impl> build_engine(Bytes bytes, const std::string& folder, const std::string& label,
                                           const BuildOptions& options, api::Origin origin) {
  formats::EngineFile file = {api::build_durable(bytes, folder, label, options, origin)};
  return std::make_shared<Engine::Impl>(std::move(file), options, true);
}

std::shared_ptr<Engine::Impl> load_engine(SharedBytes content, const std::string& label, const LoadOptions& options) {
  report(options, "reading the engine");
  formats::EngineFile file =
      formats::read_engine_file(content.bytes, label, options.stored_kernels, content.owner != nullptr);
  content = {};
  return std::make_shared<Engine::Impl>(std::move(file), options, true);
}

formats::EngineFile to_file(const Engine::Impl& engine) {
  return {engine.durable(), engine.store.to_save(api::device_name(engine.device()))};
}

/// `size_of_dim` gives -1 for a size that it does not know.
template <class Function>
std::optional<Shape> known_shape(const ir::Type& type, Function size_of_dim) {
  if (type.kind != Kind::tensor) return std::nullopt;
  Shape shape;
  for (const Dim& dim : type.shape) shape.push_back(dim.is_constant() ? dim.constant() : size_of_dim(dim));
  return shape;
}

std::vector<Port> describe(const std::vector<ir::Port>& ports, const std::map<std::string, IoFormat>& io) {
  std::vector<Port> result;
  for (const ir::Port& port : ports) {
    const ir::Type& type = port.value.type();
    result.push_back({port.name, type.kind == Kind::sequence ? Value::Kind::sequence : Value::Kind::tensor,
                      type.optional, type.element, known_shape(type, [](const Dim&) { return -1; }), port.dim_names});
    result.back().dim_names.resize(type.shape.size());
    if (io.contains(port.name)) result.back().format = io.at(port.name);
  }
  return result;
}

/// The symbols for inputs of these shapes, which are checked as a run would check them.
std::vector<std::int64_t> symbols_for(const Engine::Impl& engine, std::map<std::string, Shape> shapes) {
  const ir::Graph& graph = *engine.graph;
  for (const auto& [name, tensor] : engine.defaults.values) shapes.try_emplace(name, tensor.shape());
  for (const auto& item : shapes) ir::find_port(graph.inputs(), item.first, "input", ErrorCode::invalid_input);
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

/// Runs widen the ranges that an engine saves. What it was tuned for must stay, or it would load with other tactics.
runtime::TunedSizes as_first_tuned(runtime::TunedSizes sizes, std::size_t profile, formats::TuningStore& store) {
  const runtime::TunedSizes widest = sizes;
  std::string ends;
  for (const auto* end : {&widest.low, &widest.high}) {
    for (const std::int64_t size : *end) ends += text("{} ", size);
  }
  std::istringstream stored(store.keep(text("tuned-range-{}", profile), ends));
  for (std::vector<std::int64_t>* end : {&sizes.low, &sizes.high}) {
    std::int64_t size = 0;
    for (std::size_t i = 0; i < end->size() && stored >> size; ++i) {
      (*end)[i] = std::max(widest.low[i], std::min(size, widest.high[i]));
    }
  }
  return sizes;
}

}  // namespace

Engine::Impl::Impl(formats::EngineFile file, const LoadOptions& load, bool owns_weights)
    : weights(owns_weights),
      graph(weights.adopt(file.durable.graph)),
      io(file.durable.io),
      built_by(file.durable.built_by),
      defaults(file.durable.defaults),
      ranges(*graph, file.durable.profiles, compile::check_value_ranges(*graph, file.durable.values),
             load.strict_shapes),
      store(std::move(file.disposable), load),
      options{load, file.durable.precision, file.durable.workspace_bytes, &store, file.durable.model_halves, &weights},
      latest_graph_(graph) {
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
  target = std::make_unique<runtime::Target>(std::move(backend), weights);
  // An engine file stores equal tensors once, whatever holds them.
  for (const auto& item : defaults.values) weights.keep(item.second);
  report(load, "compiling");
  const compile::DataSizes data(graph, ranges.values());
  for (const auto& profile : file.durable.profiles) {
    runtime::TunedSizes& sizes = profiles_.emplace_back(compile::tuned_sizes(*graph, profile, data));
    if (device().kind != Device::Kind::cuda) continue;
    sizes.further = runtime::further_sizes(*graph, as_first_tuned(sizes, profiles_.size(), store));
  }
  routine_ = std::make_shared<runtime::Routine>(graph, profiles_, *target);
  steps_ = std::make_shared<runtime::StepPrograms>(routine_, profiles_.at(0).typical, *target, options);
}

std::shared_ptr<const runtime::Routine> Engine::Impl::runnable() const {
  if (!target) {
    fail(ErrorCode::invalid_argument, "an engine on the device 'none' cannot run; load it on 'auto', 'cpu' or 'cuda'");
  }
  const std::scoped_lock lock(mutex_);
  return routine_;
}

std::shared_ptr<runtime::StepPrograms> Engine::Impl::steps() const {
  const std::scoped_lock lock(mutex_);
  return steps_;
}

formats::Durable Engine::Impl::durable() const {
  const ir::GraphPtr latest = [&] {
    const std::scoped_lock lock(mutex_);
    return latest_graph_;
  }();
  return {weights.whole(latest),
          options.precision,
          options.workspace_bytes,
          ranges.profiles(),
          ranges.values(),
          io,
          built_by,
          options.model_halves,
          defaults};
}

bool Engine::Impl::widen(const ir::Sites& sites) {
  const ir::GraphPtr whole = durable().graph;
  ir::GraphPtr wider = passes::widen_overflows(*whole, sites, options.model_halves);
  if (!wider) return false;
  wider = weights.adopt(std::move(wider));
  if (dump_enabled()) dump("widen_overflows.txt", ir::to_string(*wider));
  auto routine = std::make_shared<const runtime::Routine>(wider, profiles_, *target);
  auto steps = std::make_shared<runtime::StepPrograms>(routine, profiles_.at(0).typical, *target, options);
  const std::scoped_lock lock(mutex_);
  steps_ = std::move(steps);
  latest_graph_ = std::move(wider);
  routine_ = std::move(routine);
  ++revision;
  return true;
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
    const api::Origin origin = is_stored_file(onnx_path) ? api::Origin::file : api::Origin::memory;
    return build_engine(file.bytes, folder, text("'{}'", onnx_path), options, origin);
  }));
}

Engine Engine::build(Bytes onnx_bytes, const BuildOptions& options) {
  return Engine(api::guarded(
      [&] { return build_engine(onnx_bytes, options.external_data_dir, "the model", options, api::Origin::memory); }));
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

Engine Engine::clone(Device device) const {
  if (device == impl_->device()) return *this;
  LoadOptions options = impl_->options.load;
  options.device = device;
  return Engine(api::guarded([&] { return std::make_shared<Impl>(to_file(*impl_), options); }));
}

EngineInfo Engine::info() const {
  return {impl_->built_by, impl_->store.devices(api::device_name(impl_->device())), impl_->ranges.profiles().size(),
          impl_->options.workspace_bytes};
}

std::vector<Port> Engine::inputs(std::size_t profile) const {
  const compile::Profiles profiles = impl_->ranges.profiles();
  if (profile >= profiles.size()) {
    fail(ErrorCode::invalid_argument, "there is no profile {}: the engine has {}, from 0", profile, profiles.size());
  }
  compile::ValueRanges values = impl_->ranges.values();
  std::vector<Port> ports = describe(impl_->graph->inputs(), impl_->io);
  for (std::size_t i = 0; i < ports.size(); ++i) {
    ports[i].range = profiles[profile][i];
    ports[i].values = values[ports[i].name];
    ports[i].has_default = impl_->defaults.values.contains(ports[i].name);
  }
  return ports;
}

std::vector<Port> Engine::outputs() const { return describe(impl_->graph->outputs(), impl_->io); }

std::vector<Layer> Engine::layers() const {
  return api::guarded([&] {
    return impl_->target ? runtime::list_layers(impl_->runnable()->first_program())
                         : runtime::list_layers(*impl_->graph);
  });
}

std::size_t Engine::weight_bytes() const { return formats::weight_bytes(*impl_->graph); }

Named<std::optional<Shape>> Engine::output_shapes(const std::map<std::string, Shape>& inputs) const {
  return api::guarded([&] {
    const ir::Graph& graph = *impl_->graph;
    const std::vector<std::int64_t> symbols = symbols_for(*impl_, inputs);
    const runtime::WeightStore::Reading reading(impl_->weights);
    const compile::DataSizes data(impl_->graph, impl_->ranges.values());
    const auto size = [&](const Dim& dim) {
      return runtime::depends_on_data(graph, dim) ? data.upper_bound(dim, symbols).value_or(-1) : dim.evaluate(symbols);
    };
    Named<std::optional<Shape>> shapes;
    for (const ir::Port& port : graph.outputs()) shapes.emplace_back(port.name, known_shape(port.value.type(), size));
    return shapes;
  });
}

bool Engine::has_exact_output_shapes() const {
  const ir::Graph& graph = *impl_->graph;
  return std::ranges::all_of(graph.outputs(), [&](const ir::Port& port) {
    const ir::Type& type = port.value.type();
    const auto is_late = [&](const Dim& dim) { return runtime::depends_on_data(graph, dim); };
    return type.is_tensor() && std::ranges::none_of(type.shape, is_late);
  });
}

std::size_t Engine::scratch_bytes(const std::map<std::string, Shape>& inputs) const {
  return api::guarded([&] {
    const std::vector<std::int64_t> symbols = symbols_for(*impl_, inputs);
    return impl_->runnable()->program_for(symbols).arena_bytes(symbols);
  });
}

}  // namespace propfan
