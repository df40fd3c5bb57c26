// One file with a namespace for each kernel, and a shared library from it.
#include "host_compiler.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>

#include "core/error.h"

namespace propfan::emulator {
namespace {

/// Never closed.
void* make_library(const std::string& source) {
  static int libraries = 0;
  const std::string path = std::filesystem::temp_directory_path() / text("kernels-{}-{}", ::getpid(), libraries++);
  std::ofstream(path + ".cpp") << source;
  const std::string command = text(
      "'{0}' -std=c++20 -Og -w -pipe -fPIC -shared -fvisibility=hidden -fsanitize=signed-integer-overflow "
      "-I'{1}/tests/emulator' -I'{1}/src' -I'{1}/src/core' -I'{1}/src/ir' -I'{1}/src/backends/cuda/kernels' "
      "'{2}.cpp' -o '{2}.so' -fno-exceptions -nodefaultlibs -lm -lc",
      PROPFAN_HOST_COMPILER, PROPFAN_SOURCES, path);
  // NOLINTNEXTLINE(concurrency-mt-unsafe,cert-env33-c,bugprone-command-processor): the caller holds a lock
  void* const library = std::system(command.c_str()) == 0 ? ::dlopen((path + ".so").c_str(), RTLD_NOW) : nullptr;
  if (library == nullptr) fail(ErrorCode::internal, "cannot compile and load '{}.cpp'", path);
  for (const char* suffix : {".cpp", ".so"}) std::filesystem::remove(path + suffix);
  return library;
}

}  // namespace

std::vector<Thread> compile_for_host(const std::vector<Source>& sources) {
  static std::mutex mutex;
  static std::map<std::string, Thread> known;
  const std::scoped_lock lock(mutex);
  std::map<std::string, std::size_t> numbers;
  std::string all = "#include \"shim.cuh\"\n#include \"common.cuh\"\n#include \"moments.cuh\"\n";
  for (const Source& source : sources) {
    if (known.contains(source.text) || !numbers.emplace(source.text, numbers.size()).second) continue;
    all += text(
        "#define {0} kernel_{1}\nnamespace scope_{1} {{\n{2}}}\n#undef {0}\n"
        "extern \"C\" __attribute__((visibility(\"default\"))) void thread_{1}(propfan::emulator::Block* block) {{\n"
        "  run_thread(scope_{1}::kernel_{1}, block);\n}}\n",
        source.name, numbers.size() - 1, source.text);
  }
  void* const library = numbers.empty() ? nullptr : make_library(all);
  for (const auto& [source, number] : numbers) {
    known[source] = reinterpret_cast<Thread>(::dlsym(library, text("thread_{}", number).c_str()));
  }
  std::vector<Thread> threads;
  threads.reserve(sources.size());
  for (const Source& source : sources) threads.push_back(known.at(source.text));
  return threads;
}

}  // namespace propfan::emulator
