// `propfan trtexec`
#include <fmt/ranges.h>

#include <algorithm>

#include "cli/console.h"
#include "cli/destination.h"
#include "cli/sources.h"
#include "cli/trtexec/model.h"
#include "cli/trtexec/report.h"

namespace propfan::cli {
namespace {

using trtexec::Flags;
using trtexec::inform;

void build_and_run(const Flags& flags) {
  for (const std::string& path : {flags.onnx, flags.load_engine, flags.calibration}) add_source(path);
  for (const auto& [name, file] : flags.input_files) add_source(file);
  const std::vector<std::string> destinations = {flags.save_engine, flags.export_times, flags.export_output,
                                                 flags.export_profile, flags.export_layers};
  check_destinations(destinations);
  for (const std::string& plugin : flags.plugins) load_plugin(plugin);

  const Stopwatch stopwatch;
  const Engine engine = trtexec::make_engine(flags);
  inform(fmt::format("Engine {} in {:g} sec.", flags.load_engine.empty() ? "built" : "loaded", stopwatch.seconds()));
  inform("Selected Device: " + describe(engine.device()));
  inform(fmt::format("Precision: {}", to_string(engine.precision())));
  check_destinations(destinations);  // against the sources that the build found, before any is written
  if (!flags.save_engine.empty()) write_uninterrupted([&] { engine.save(flags.save_engine); });
  trtexec::report_layers(flags, engine);
  if (flags.skip_inference) return;

  const Inputs values = trtexec::make_inputs(flags, engine);
  for (const auto& [name, value] : values) inform(fmt::format("Input {}: {}", name, describe(value)));
  const Bindings inputs = bindings_of(values);
  if (flags.pace.seconds < 0) inform("Running until it is stopped");
  trtexec::report_times(flags, trtexec::measure(engine, inputs, flags.pace));
  trtexec::report_outputs(flags, engine, inputs);
  trtexec::report_bindings(flags, engine, inputs);
  trtexec::report_profile(flags, engine, inputs);
}

}  // namespace

Exit run_trtexec(const std::vector<std::string>& words) {
  if (words.empty() || std::ranges::count(words, "--help") + std::ranges::count(words, "-h") > 0) {
    fmt::print(words.empty() ? stderr : stdout, "{}", trtexec::usage());
    return words.empty() ? Exit::error : Exit::success;
  }
  const auto banner = [&](const char* state) {
    fmt::print("&&&& {} Propfan.trtexec [Propfan v{}] # propfan trtexec {}\n", state, version(), fmt::join(words, " "));
    static_cast<void>(std::fflush(stdout));
  };
  banner("RUNNING");
  const Exit status = reporting_errors([&] {
    build_and_run(trtexec::parse_flags(words));
    return Exit::success;
  });
  banner(status == Exit::success ? "PASSED" : "FAILED");
  return status;
}

}  // namespace propfan::cli
