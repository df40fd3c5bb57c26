// Regular expressions: the part of RE2's syntax that ECMAScript reads in the same way.
#include <regex>

#include "core/limits.h"
#include "eval/host/functions.h"
#include "eval/host_ops.h"

namespace propfan::eval {
namespace {

std::wregex compile(const std::string& pattern) {
  // The library's compiler takes stack for each character.
  if (pattern.size() > limits::pattern_bytes) {
    fail(ErrorCode::unsupported, "the pattern has {} bytes; the limit is {}", pattern.size(), limits::pattern_bytes);
  }
  // The default matcher backtracks, which takes exponential time and a stack frame for each character.
  auto flags = std::regex::ECMAScript | std::regex::nosubs | std::regex_constants::__polynomial;
  std::wstring points = host::decode_utf8(pattern);
  if (points.starts_with(L"(?i)")) {
    points.erase(0, 4);
    flags |= std::regex::icase;
  }
  for (std::size_t at = points.find('\\'); at < points.size() - 1; at = points.find('\\', at + 2)) {
    if (std::wstring_view(L"pPAzQECa").find(points[at + 1]) != std::wstring_view::npos) {
      fail(ErrorCode::unsupported, "the escape \\{} in the pattern '{}' is not supported",
           static_cast<char>(points[at + 1]), pattern);
    }
  }
  try {
    return std::wregex(points, flags);
  } catch (const std::regex_error& error) {
    fail(ErrorCode::unsupported, "cannot use the pattern '{}': {}", pattern, error.what());
  }
}

}  // namespace

void check_pattern(const std::string& pattern) { compile(pattern); }

host::Results host::string_match(const Arguments& arguments) {
  const std::wregex pattern = compile(arguments.attributes().text("pattern"));
  const Tensor& x = arguments.tensor(0);
  const Tensor matches(DataType::boolean, x.shape());
  bool* match = matches.data<bool>();
  for (const std::string& string : strings_of(x)) *match++ = std::regex_match(decode_utf8(string), pattern);
  return {matches};
}

}  // namespace propfan::eval
