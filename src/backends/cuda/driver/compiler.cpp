// Calling NVRTC, and loading what it makes.
#include "backends/cuda/driver/compiler.h"

#include <nvrtc.h>

#include <algorithm>
#include <utility>

#include "backends/cuda/driver/embedded.h"
#include "core/hash.h"
#include "core/log.h"

namespace propfan::cuda {
namespace {

// clang-format off
#define PROPFAN_NVRTC_FUNCTIONS(X) \
  X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcCreateProgram) X(nvrtcDestroyProgram) X(nvrtcCompileProgram) \
  X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) X(nvrtcGetPTXSize) \
  X(nvrtcGetPTX) X(nvrtcGetNumSupportedArchs) X(nvrtcGetSupportedArchs)
// clang-format on

struct Nvrtc {
  Library library{"libnvrtc.so.13", "cu13/lib"};
  PROPFAN_NVRTC_FUNCTIONS(PROPFAN_LIBRARY_FUNCTION)
  std::string version;

  Nvrtc() {
    int major = 0;
    int minor = 0;
    nvrtcVersion(&major, &minor);
    version = text("{}.{}", major, minor);
    // NVIDIA's wheel keeps it in a folder that the loader does not search.
    library.load_beside("libnvrtc-builtins.so." + version);
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc functions;
  return functions;
}

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) fail(ErrorCode::device, "NVRTC failed: {}", nvrtc().nvrtcGetErrorString(result));
}

/// The newest architecture that NVRTC knows, of those up to this one.
int newest_known(int architecture) {
  int count = 0;
  check(nvrtc().nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(static_cast<std::size_t>(count));
  check(nvrtc().nvrtcGetSupportedArchs(known.data()));
  std::erase_if(known, [&](int other) { return other > architecture; });
  return known.empty() ? architecture : std::ranges::max(known);
}

/// Machine code, or PTX, which the driver compiles when it is loaded.
struct Target {
  std::string name;
  bool is_ptx;
};

/// PTX is for a stand-in, and for a GPU that NVRTC does not know.
Target target_of(const Gpu& gpu) {
  const bool stands_in = gpu.stand_in_architecture != 0;
  const int known = newest_known(stands_in ? std::min(gpu.architecture, gpu.stand_in_architecture) : gpu.architecture);
  const bool is_ptx = stands_in || known != gpu.architecture;
  // Hopper's matrix instructions exist only in the target with the suffix.
  return {text("{}_{}{}", is_ptx ? "compute" : "sm", known, gpu.has_wgmma ? "a" : ""), is_ptx};
}

std::string run_nvrtc(const std::string& name, const std::string& source, const Gpu& gpu) {
  std::vector<const char*> names;
  std::vector<const char*> contents;
  // NOLINTBEGIN(bugprone-suspicious-stringview-data-usage): embedded text ends in a NUL
  for (const std::string_view file : embedded_source_names()) {
    names.push_back(file.data());
    contents.push_back(embedded_source(file).data());
  }
  // NOLINTEND(bugprone-suspicious-stringview-data-usage)
  Owned<nvrtcProgram> program([](nvrtcProgram handle) { nvrtc().nvrtcDestroyProgram(&handle); });
  check(nvrtc().nvrtcCreateProgram(program.put(), source.c_str(), "kernel.cu", static_cast<int>(names.size()),
                                   contents.data(), names.data()));
  const auto [target, is_ptx] = target_of(gpu);
  const std::string target_option = "--gpu-architecture=" + target;
  std::vector options = {target_option.c_str(), "--std=c++20", "--device-as-default-execution-space", "--minimal",
                         "--diag-suppress=128,177,186,550"};
  if (gpu.in_race_mode) options.push_back("-DRACE_MODE");
  // The log then gives registers, spills and static shared memory.
  if (is_dry_run()) options.push_back("--ptxas-options=-v");
  const nvrtcResult result =
      nvrtc().nvrtcCompileProgram(program.get(), static_cast<int>(options.size()), options.data());
  std::size_t size = 0;
  check(nvrtc().nvrtcGetProgramLogSize(program.get(), &size));
  std::string log(size, '\0');
  check(nvrtc().nvrtcGetProgramLog(program.get(), log.data()));
  log.pop_back();
  if (result != NVRTC_SUCCESS) {
    fail(result == NVRTC_ERROR_COMPILATION ? ErrorCode::internal : ErrorCode::device,
         "NVRTC could not compile the kernel '{}': {}\n{}", name, nvrtc().nvrtcGetErrorString(result), log);
  }
  if (!log.empty()) log_at(Severity::debug, "NVRTC, on the kernel '{}': {}", name, log);
  check((is_ptx ? nvrtc().nvrtcGetPTXSize : nvrtc().nvrtcGetCUBINSize)(program.get(), &size));
  std::string binary(size, '\0');
  check((is_ptx ? nvrtc().nvrtcGetPTX : nvrtc().nvrtcGetCUBIN)(program.get(), binary.data()));
  return binary;
}

/// Starts an entry of the store that goes on with a program's key and a symbol. No machine code or PTX starts so.
constexpr std::string_view part_of = "part of ";

std::string with_assertion(const std::string& source, const std::string& name) {
  return text("{}\nstatic_assert(takes_no_bare_pointer<decltype({})>, \"see early_launch.cuh\");\n", source, name);
}

}  // namespace

std::string compiler_version() { return nvrtc().version; }

Compiler::Compiler(const Gpu& gpu, runtime::Store& store) : gpu_(gpu), store_(store) {
  std::string embedded;
  for (const std::string_view file : embedded_source_names()) embedded += embedded_source(file);
  tag_ = text("{} nvrtc {} {}{}", target_of(gpu).name, compiler_version(), digest(embedded),
              gpu.in_race_mode ? " racing" : "");
}

Compiler::~Compiler() {
  const ContextScope scope(gpu_.context);
  modules_.clear();
}

const Function& Compiler::function(const std::string& name, const std::string& source) {
  const std::scoped_lock lock(mutex_);
  std::unique_ptr<Function>& slot = functions_[digest(name + source)];
  if (!slot) slot = std::make_unique<Function>(*this, name, source);
  return *slot;
}

const Function& Compiler::from_file(std::string_view file, const std::string& name, const std::string& definitions) {
  return function(name,
                  text("#include \"common.cuh\"\n#define KERNEL_{}\n{}\n#include \"{}\"\n", name, definitions, file));
}

bool Compiler::makes_ptx() const { return target_of(gpu_).is_ptx; }

std::optional<Compiler::Place> Compiler::find(const std::string& key, const std::string& name) const {
  const std::optional<std::string> entry = store_.find(key);
  if (!entry) return std::nullopt;
  if (!entry->starts_with(part_of)) return Place{key, name};
  const std::size_t space = entry->rfind(' ');
  Place place{entry->substr(part_of.size(), space - part_of.size()), entry->substr(space + 1)};
  // A cache may have dropped the program.
  return store_.find(place.key) ? std::optional(std::move(place)) : std::nullopt;
}

CUfunction Compiler::load(const Place& place) {
  Module& module = [&]() -> Module& {
    const std::scoped_lock lock(mutex_);
    return modules_[place.key];
  }();
  const std::scoped_lock lock(module.mutex);
  if (module.handle.get() == nullptr) {
    check(driver().cuModuleLoadData(module.handle.put(), store_.find(place.key).value_or("").data()), "load a kernel");
  }
  CUfunction function = nullptr;
  check(driver().cuModuleGetFunction(&function, module.handle.get(), place.symbol.c_str()), "find a kernel");
  return function;
}

Function::Function(Compiler& compiler, std::string name, std::string source)
    : compiler_(compiler), name_(std::move(name)), source_(std::move(source)) {}

std::string Function::key() const { return "cuda-kernel-" + digest(compiler_.tag() + source_); }

bool Function::can_share_program() const { return source_.rfind("#include") == 0; }

void Function::compile(std::span<const Function* const> functions) {
  const Function& first = *functions[0];
  runtime::Store& store = first.compiler_.store_;
  const Gpu& gpu = first.compiler_.gpu();
  if (functions.size() == 1) {
    return store.put(first.key(), run_nvrtc(first.name_, with_assertion(first.source_, first.name_), gpu));
  }
  std::string program = "#include \"common.cuh\"\n";
  std::vector<std::string> symbols;
  for (const Function* function : functions) {
    const std::string& symbol = symbols.emplace_back(text("{}_{}", function->name_, symbols.size()));
    std::string source = function->source_;
    source.replace(source.find(" " + function->name_ + "(", source.find("__global__")) + 1, function->name_.size(),
                   symbol);
    program += text("namespace of_{} {{\n{}}}\n", symbol, with_assertion(source, symbol));
  }
  const std::string key = "cuda-program-" + digest(first.compiler_.tag() + program);
  store.put(key, run_nvrtc(join(symbols), program, gpu));
  for (std::size_t i = 0; i < functions.size(); ++i)
    store.put(functions[i]->key(), text("{}{} {}", part_of, key, symbols[i]));
}

void Function::compile_together(std::span<const Function* const> functions) {
  std::vector<std::unique_lock<std::mutex>> locks;
  std::vector<const Function*> missing;
  for (const Function* function : functions) {
    // Whoever holds it is compiling it.
    if (!locks.emplace_back(function->mutex_, std::try_to_lock) || function->prepared_) continue;
    if (!function->compiler_.find(function->key(), function->name_)) missing.push_back(function);
  }
  if (!missing.empty()) compile(missing);
}

void Function::prepare() const {
  const std::scoped_lock lock(mutex_);
  if (prepared_) return;
  if (dump_enabled()) dump(name_ + ".cu", source_);
  const std::optional<Compiler::Place> stored = compiler_.find(key(), name_);
  if (!stored) compile(std::array{this});
  const Gpu& gpu = compiler_.gpu();
  if (gpu.context != nullptr) {
    const ContextScope scope(gpu.context);
    handle_ = compiler_.load(stored.value_or(Compiler::Place{key(), name_}));
    int fixed = 0;
    check(driver().cuFuncGetAttribute(&fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle_), "describe a kernel");
    check(
        driver().cuFuncSetAttribute(handle_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, gpu.shared_bytes - fixed),
        "give a kernel shared memory");
  }
  prepared_ = true;
}

void Function::check_shared_bytes(unsigned bytes) const {
  const Gpu& gpu = compiler_.gpu();
  if (std::cmp_greater(bytes, gpu.shared_bytes)) {
    fail(ErrorCode::internal, "the kernel '{}' wants {} bytes of shared memory, but a block of {} has {}", name_, bytes,
         gpu.name, gpu.shared_bytes);
  }
}

CUfunction Function::handle() const {
  prepare();
  return handle_;
}

}  // namespace propfan::cuda
