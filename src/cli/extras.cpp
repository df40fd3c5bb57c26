// Starts python/propfan/_extras.py, which describes the protocol.
#include "cli/extras.h"

#include <propfan/export.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <memory>

#include "cli/console.h"
#include "cli/destination.h"
#include "cli/json.h"
#include "cli/model.h"
#include "cli/sources.h"

namespace propfan::cli {
namespace {

namespace fs = std::filesystem;

constexpr int unsupported_status = 3;
constexpr int failure_status = 4;

[[noreturn]] void fail_to(const char* action) {
  throw Error(ErrorCode::io, fmt::format("cannot {}: {}", action, std::generic_category().message(errno)));
}

std::string read_whole(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

/// Returns the exit status, or -1 if the program did not start.
int run_program(std::vector<std::string> words, int output) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  pid_t child = 0;
  const int failed = posix_spawnp(&child, pointers[0], &actions, nullptr, pointers.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failed != 0) return -1;
  int status = 0;
  while (::waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return -1;
  }
  if (!WIFEXITED(status)) {
    throw Error(ErrorCode::internal, fmt::format("'{}' was ended by signal {}", words[0], WTERMSIG(status)));
  }
  return WEXITSTATUS(status);
}

/// Returns the path of the result. That is a file in memory, so that no signal can leave it behind.
std::string run_extra(const std::string& extra, const std::vector<std::string>& arguments) {
  const char* chosen = std::getenv("PROPFAN_PYTHON");  // NOLINT(concurrency-mt-unsafe): nothing sets variables
  const std::string python = chosen != nullptr && *chosen != '\0' ? chosen : "python3";
  std::vector<std::string> words = {python, "-P", "-m", "propfan._extras", extra};
  words.insert(words.end(), arguments.begin(), arguments.end());
  const int output = ::memfd_create("propfan", MFD_CLOEXEC);
  if (output < 0) fail_to("make a file in memory");
  std::string path = fmt::format("/proc/self/fd/{}", output);
  const int status = run_program(words, output);
  if (status == unsupported_status) throw Error(ErrorCode::unsupported, read_whole(path));
  if (status == failure_status) refuse("{}", read_whole(path));
  if (status != 0) {
    refuse("'{}' could not do this job; it needs `pip install 'propfan[{}]'`, or set PROPFAN_PYTHON to another Python",
           python, extra);
  }
  return path;
}

void remove_folder(std::string* path) {
  std::error_code ignored;
  fs::remove_all(*path, ignored);
}

void in_temporary_folder(const std::function<void(const std::string&)>& work) {
  write_uninterrupted([&] {
    std::string folder = fs::temp_directory_path() / "propfan-XXXXXX";
    if (::mkdtemp(folder.data()) == nullptr) fail_to("make a temporary folder");
    const std::unique_ptr<std::string, decltype(&remove_folder)> remover(&folder, remove_folder);
    work(folder);
  });
}

/// A path under which another process finds the model, with its external data beside it.
std::string for_others(const std::string& model, const std::string& folder) {
  if (!model.starts_with("/proc/self/")) return model;
  std::ofstream(folder + "/model.onnx", std::ios::binary) << read_whole(model);
  return folder + "/model.onnx";
}

}  // namespace

std::string convert_if_paddle(const std::string& path) {
  if (!path.ends_with(".pdmodel") && !path.ends_with(".json")) return path;
  add_source(fs::path(path).replace_extension(".pdiparams"));
  return run_extra("paddle", {path});
}

void write_tensorrt_plan(Model& model, bool limits_workspace, const std::string& destination) {
  BuildOptions options = model.options();
  if (!options.io.empty()) refuse("--io cannot apply to a TensorRT plan, which has the model's inputs and outputs");
  options.device = Device::parse("none");
  const Engine engine = Engine::build(model.path(), options);
  in_temporary_folder([&](const std::string& folder) {
    std::vector<std::string> arguments = {folder + "/model.onnx", folder + "/model.engine"};
    if (options.precision != Precision::model && options.precision != Precision::tf32) {
      export_model(model.path(), arguments[0], options);
    } else {
      arguments[0] = for_others(model.path(), folder);
    }
    engine.save(arguments[1]);
    if (limits_workspace) arguments.push_back(std::to_string(options.workspace_bytes));
    write_whole(destination, read_whole(run_extra("tensorrt", arguments)));
  });
}

std::vector<Named<Value>> run_onnxruntime(const std::string& path, const std::vector<Port>& outputs,
                                          const std::vector<Inputs>& runs) {
  std::vector<Named<Value>> results;
  in_temporary_folder([&](const std::string& folder) {
    // The arrays go by their places, since an .npz cannot hold every name.
    Json names = Json::array();
    for (const Inputs& inputs : runs) {
      Named<Value> arrays;
      Json& own = names.emplace_back(Json::array());
      for (const auto& [name, value] : inputs) {
        if (value.kind() != Value::Kind::tensor) refuse("--reference needs tensors, but '{}' is none", name);
        arrays.emplace_back(fmt::format("arr_{}", arrays.size()), value);
        own.push_back(name);
      }
      write_outputs(fmt::format("{}/{}.npz", folder, names.size() - 1), arrays, {});
    }
    write_whole(folder + "/names.json", json_text(names));
    run_extra("onnxruntime", {for_others(path, folder), folder});
    for (std::size_t i = 0; i < runs.size(); ++i) {
      results.push_back(read_sample(fmt::format("{}/{}.npz", folder, i), {{}, outputs}).outputs);
    }
  });
  return results;
}

}  // namespace propfan::cli
