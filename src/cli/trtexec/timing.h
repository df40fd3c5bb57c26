// Runs an engine for a while on several contexts at once, and keeps the time of each run.
#pragma once

#include <propfan/engine.h>

#include <vector>

#include "cli/trtexec/flags.h"

namespace propfan::cli::trtexec {

/// Milliseconds. The four parts follow each other from `start`, which counts from the start of the warm-up.
struct Query {
  double start = 0;
  double upload = 0;
  double enqueue = 0;  // the host's time that the device's does not cover
  double compute = 0;
  double download = 0;

  [[nodiscard]] double latency() const { return upload + compute + download; }
  [[nodiscard]] double end() const { return start + enqueue + latency(); }
};

struct Trace {
  std::size_t warm_ups = 0;
  std::vector<Query> queries;  // by start; never empty
};

Trace measure(const Engine& engine, const Bindings& inputs, const Pace& pace);

}  // namespace propfan::cli::trtexec
