// Regular expressions, which ONNX defines as RE2's.
#include <re2/re2.h>

#include "core/limits.h"
#include "eval/host/functions.h"
#include "eval/host_ops.h"

namespace propfan::eval {
namespace {

std::unique_ptr<const RE2> compile(const std::string& pattern) {
  if (pattern.size() > limits::pattern_bytes) {
    fail(ErrorCode::unsupported, "the pattern has {} bytes; the limit is {}", pattern.size(), limits::pattern_bytes);
  }
  auto compiled = std::make_unique<const RE2>(pattern, RE2::Quiet);
  if (!compiled->ok()) fail(ErrorCode::unsupported, "cannot use the pattern '{}': {}", pattern, compiled->error());
  return compiled;
}

}  // namespace

void check_pattern(const std::string& pattern) { compile(pattern); }

host::Results host::string_match(const Arguments& arguments) {
  const auto pattern = compile(arguments.attributes().text("pattern"));
  const Tensor& x = arguments.tensor(0);
  const Tensor matches(DataType::boolean, x.shape());
  bool* match = matches.data<bool>();
  for (const std::string& string : strings_of(x)) *match++ = RE2::FullMatch(string, *pattern);
  return {matches};
}

}  // namespace propfan::eval
