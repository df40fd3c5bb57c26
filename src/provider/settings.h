// What the provider's options ask for.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "propfan/options.h"

namespace propfan::provider {

struct Settings {
  /// Its `dims` and `profiles` may name what a given engine lacks.
  BuildOptions build;
  std::set<std::string> excluded_operators;
  Stream stream;
  /// Options of TensorRT's provider that mean nothing here.
  std::vector<std::string> ignored;
};

/// Throws for an unknown option or a bad value.
Settings read_settings(const std::map<std::string, std::string>& options, Device device);

}  // namespace propfan::provider
