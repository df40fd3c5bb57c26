// `propfan deploy triton`
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "cli/console.h"
#include "cli/destination.h"
#include "cli/model.h"
#include "cli/triton.h"

namespace propfan::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t default_batch_size = 8;

constexpr const char* backend_source = R"("""Serves model.engine. The server's Python needs the propfan package."""

from propfan.triton import TritonPythonModel

__all__ = ["TritonPythonModel"]
)";

/// 0 if requests must not be joined.
std::int64_t choose_batch_size(const Engine& engine, std::int64_t asked) {
  if (const std::string obstacle = engine.obstacle_to_batching(); !obstacle.empty()) {
    notice("requests will not be batched: {}", obstacle);
    return 0;
  }
  std::int64_t greatest = 1;
  for (std::size_t profile = 0; profile < engine.info().profiles; ++profile) {
    greatest = std::max(greatest, engine.inputs(profile).front().range.max.at(0));
  }
  return asked > 0 ? asked : greatest > 1 ? greatest : default_batch_size;
}

std::string config_of(const Arguments& arguments, const Engine& engine, std::int64_t batch_size) {
  // The default leaves the choice to the server, which may be another machine.
  const Device device = Device::parse(arguments.model.device.empty() ? "auto" : arguments.model.device);
  std::string place = device.kind == Device::Kind::cpu ? "KIND_CPU" : "KIND_AUTO";
  if (device.kind == Device::Kind::cuda) {
    place = arguments.model.device == "cuda" ? "KIND_GPU" : fmt::format("KIND_GPU gpus: [{}]", device.index);
  }
  std::string config = "backend: \"python\"\n" + triton_config(engine, batch_size);
  config += fmt::format("instance_group {{ count: {} kind: {} }}\n", arguments.instances, place);
  if (batch_size > 0) config += "dynamic_batching { max_queue_delay_microseconds: 100 }\n";
  if (arguments.model.threads > 0) {
    config +=
        fmt::format("parameters {{ key: \"threads\" value {{ string_value: \"{}\" }} }}\n", arguments.model.threads);
  }
  return config;
}

void check_ports(const Engine& engine) {
  static_cast<void>(triton_config(engine));
  for (const std::vector<Port>& ports : {engine.inputs(), engine.outputs()}) {
    const auto port = std::ranges::find(ports, DataType::bfloat16, &Port::type);
    if (port == ports.end()) continue;
    throw Error(ErrorCode::unsupported,
                fmt::format("Triton cannot pass '{0}' to Python in bfloat16; build with --io {0}=float32", port->name));
  }
}

/// The model's folder appears whole or not at all, since a server may be polling the repository.
void write_model(const fs::path& folder, const Engine& engine, const std::string& config,
                 const std::vector<std::string>& plugins) {
  const bool created = fs::create_directory(folder.parent_path());
  const fs::path draft = folder.parent_path() / fmt::format(".propfan.{}.tmp", ::getpid());
  try {
    fs::create_directories(draft / "1");
    write_whole(draft / "config.pbtxt", config);
    write_whole(draft / "1/model.py", backend_source);
    engine.save(draft / "1/model.engine");
    for (std::size_t i = 0; i < plugins.size(); ++i)
      fs::copy_file(plugins[i], draft / fmt::format("1/plugin_{}.so", i));
    fs::rename(draft, folder);
  } catch (...) {
    std::error_code ignored;
    fs::remove_all(draft, ignored);
    if (created) fs::remove(folder.parent_path(), ignored);
    throw;
  }
}

}  // namespace

Exit deploy_triton(const Arguments& arguments) {
  const std::string name = arguments.name.empty() ? fs::path(arguments.model.path).stem().string() : arguments.name;
  const std::string& repository = arguments.destination;
  ModelArguments source = arguments.model;
  if (source.max_batch_size == 0 && source.samples.empty()) source.max_batch_size = default_batch_size;
  Model model(source);
  if (name.starts_with('.') || name.find('/') != std::string::npos) {
    refuse("'{}' cannot name a model's folder; choose another with --name", name);
  }
  const fs::path folder = fs::path(repository) / name;
  if (fs::exists(repository) && !fs::is_directory(repository)) refuse("'{}' is not a folder", repository);
  if (fs::exists(folder)) refuse("'{}' exists; remove it, or choose another name with --name", folder.string());
  check_destination(repository);

  const Engine& engine = model.engine();
  check_ports(engine);
  const std::int64_t batch_size = choose_batch_size(engine, arguments.model.max_batch_size);
  write_uninterrupted(
      [&] { write_model(folder, engine, config_of(arguments, engine, batch_size), arguments.plugins); });
  fmt::print("Wrote {}, {}. Serve it with:\n  tritonserver --model-repository '{}'\n", folder.string(),
             batch_size > 0 ? fmt::format("with batches of up to {}", batch_size) : "without batching", repository);
  return Exit::success;
}

}  // namespace propfan::cli
