// Finding NVIDIA's libraries.
#include "backends/cuda/driver/libraries.h"

#include <dlfcn.h>

#include <array>
#include <climits>
#include <vector>

#include "core/error.h"
#include "core/files.h"

namespace propfan::cuda {
namespace {

/// Where to look after the loader's own path.
std::vector<std::string> folders(const char* wheel_folder) {
  std::vector<std::string> result;
  if (wheel_folder == nullptr) return result;
  Dl_info self{};
  if (::dladdr(reinterpret_cast<void*>(&driver), &self) != 0) {
    const std::string path = self.dli_fname;
    const std::string folder = path.substr(0, path.rfind('/'));
    for (const char* up : {"..", "../.."}) result.push_back(text("{}/{}/nvidia/{}", folder, up, wheel_folder));
  }
  if (const std::string home = environment("CUDA_HOME"); !home.empty()) result.push_back(home + "/lib64");
  result.emplace_back("/usr/local/cuda/lib64");
  return result;
}

/// What is installed in place of a library whose name ends in its major version; empty if nothing is.
std::string older_version(const std::string& soname) {
  const std::size_t digits = soname.rfind('.') + 1;
  const int needed = std::stoi(soname.substr(digits));
  for (int major = needed - 1; major > 0; --major) {
    const std::string older = soname.substr(0, digits) + std::to_string(major);
    if (::dlopen(older.c_str(), RTLD_LAZY | RTLD_LOCAL) == nullptr) continue;
    return text("{} is version {}, but Propfan needs version {}", older, major, needed);
  }
  return "";
}

}  // namespace

Library::Library(const char* soname, const char* wheel_folder)
    : soname_(soname), handle_(::dlopen(soname, RTLD_LAZY | RTLD_LOCAL)) {
  if (handle_ != nullptr) return;
  const std::string reason = ::dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps it per thread
  for (const std::string& folder : folders(wheel_folder)) {
    handle_ = ::dlopen(text("{}/{}", folder, soname).c_str(), RTLD_LAZY | RTLD_LOCAL);
    if (handle_ != nullptr) return;
  }
  const std::string older = older_version(soname);
  fail(ErrorCode::device, "{}; {}", older.empty() ? reason : older,
       wheel_folder == nullptr ? "install NVIDIA's driver"
                               : "install CUDA 13 and cuDNN 9, or add their folder to LD_LIBRARY_PATH");
}

void* Library::symbol(const char* name) const {
  void* found = ::dlsym(handle_, name);
  if (found == nullptr) fail(ErrorCode::device, "{} lacks {}: it is older than CUDA 13 needs", soname_, name);
  return found;
}

void Library::load_beside(const std::string& soname) const {
  std::array<char, PATH_MAX> folder{};
  if (::dlinfo(handle_, RTLD_DI_ORIGIN, folder.data()) != 0) return;
  ::dlopen(text("{}/{}", folder.data(), soname).c_str(), RTLD_LAZY | RTLD_LOCAL);
}

const Driver& driver() {
  static const Driver functions;
  return functions;
}

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  // Every call here comes after cuInit, so this is how the driver answers in a child of the process that started it.
  if (result == CUDA_ERROR_NOT_INITIALIZED) {
    fail(ErrorCode::device,
         "this process was forked after its parent had used CUDA, so it cannot use the GPU; fork before the first use, "
         "or start workers with the method 'spawn'");
  }
  const char* reason = nullptr;
  driver().cuGetErrorString(result, &reason);
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? ErrorCode::out_of_memory : ErrorCode::device,
       "CUDA could not {}: {} (error {})", action, reason != nullptr ? reason : "unknown", static_cast<int>(result));
}

}  // namespace propfan::cuda
