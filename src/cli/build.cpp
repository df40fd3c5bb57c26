// `propfan build`
#include <filesystem>

#include "cli/console.h"
#include "cli/destination.h"
#include "cli/model.h"
#include "cli/sources.h"

namespace propfan::cli {

Exit build(const Arguments& arguments) {
  Model model(arguments.model);
  const std::string& path = arguments.destination;
  // An engine may be tuned in place, since the new file holds all that the old one did.
  if (!model.is_onnx()) allow_replacing(model.path());
  check_destination(path);
  const Stopwatch stopwatch;
  const Engine& engine = model.engine();
  const double seconds = stopwatch.seconds();
  write_uninterrupted([&] { engine.save(path); });
  std::error_code not_a_file;
  const std::uintmax_t bytes = std::filesystem::file_size(path, not_a_file);
  if (!not_a_file) fmt::print("Built {} ({}) in {:.2f} s\n", path, describe_bytes(bytes), seconds);
  return Exit::success;
}

}  // namespace propfan::cli
