// The types and constants that configure a hand-written kernel.
#pragma once

#include <algorithm>

#include "backends/cuda/codegen/value_writer.h"

namespace propfan::cuda {

class Definitions {
 public:
  explicit Definitions(std::string start = "") : source_(std::move(start)) {}

  Definitions& type(const char* name, DataType value) { return line(text("using {} = {};", name, type_name(value))); }
  Definitions& flag(const char* name, bool value) { return line(text("constexpr bool {} = {};", name, value)); }
  Definitions& number(const char* name, std::int64_t value) {
    return line(text("constexpr int {} = {};", name, value));
  }
  Definitions& real(const char* name, double value) {
    return line(text("constexpr float {} = {:.9e};", name, std::clamp(value, -3e38, 3e38)));
  }
  Definitions& line(const std::string& code) {
    source_ += code + '\n';
    return *this;
  }

  [[nodiscard]] const std::string& source() const { return source_; }

 private:
  std::string source_;
};

}  // namespace propfan::cuda
