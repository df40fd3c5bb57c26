// The least time that a layer could take on its device.
#pragma once

#include <propfan/propfan.h>

#include <map>

namespace propfan::cli {

/// Measures each rate when it is first needed, with a small engine of its own.
class Limits {
 public:
  /// `options` have the device, the threads and the cache.
  Limits(const LoadOptions& options, Precision precision);

  struct Limit {
    double milliseconds = 0;
    bool is_arithmetic = false;  // else the memory sets it
  };
  /// For a layer of a profile.
  Limit of(const Layer& layer);

 private:
  double operations_per_ms(DataType type);

  BuildOptions options_;
  Precision precision_;
  double bytes_per_ms_;
  std::map<Precision, double> operations_per_ms_;
};

}  // namespace propfan::cli
