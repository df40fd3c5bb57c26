// Unwraps the arrays in Polygraphy's JSON.
#include "formats/polygraphy.h"

#include <absl/strings/escaping.h>

#include <nlohmann/json.hpp>

#include "core/error.h"

namespace propfan::formats {
namespace {

using Json = nlohmann::json;

std::string_view text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::string npy_of(const std::string& name, const Json& value) {
  const auto array = value.find("array");
  if (array == value.end() || !array->is_string()) {
    const auto kind = value.find("polygraphy_class");
    const bool is_torch = kind != value.end() && *kind == "Tensor";
    fail(ErrorCode::invalid_input, "'{}' is {}; save NumPy arrays with Polygraphy's --save-inputs", name,
         is_torch ? "a pickled PyTorch tensor" : "not an encoded array");
  }
  std::string npy;
  if (!absl::Base64Unescape(array->get_ref<const std::string&>(), &npy)) {
    fail(ErrorCode::invalid_input, "the array of '{}' is not base64; the file is damaged", name);
  }
  return npy;
}

}  // namespace

bool looks_like_json(std::span<const std::byte> bytes) {
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";  // the parser skips it too
  std::string_view content = text_of(bytes);
  if (content.starts_with(byte_order_mark)) content.remove_prefix(byte_order_mark.size());
  const std::size_t first = content.find_first_not_of(" \t\r\n");
  return first != std::string_view::npos && (content[first] == '[' || content[first] == '{');
}

std::vector<std::vector<ZipEntry>> parse_polygraphy_inputs(std::span<const std::byte> bytes) {
  Json list = Json::parse(text_of(bytes), nullptr, false);
  if (list.is_discarded()) fail(ErrorCode::invalid_input, "expected Polygraphy's saved inputs, got damaged JSON");
  // A file in a folder of runs holds just one. Saved outputs name their class.
  if (list.is_object() && !list.contains("polygraphy_class")) list = Json::array({std::move(list)});
  if (!list.is_array() || list.empty()) {
    fail(ErrorCode::invalid_input, "expected a list of runs, as Polygraphy's --save-inputs writes it, got {}",
         list.is_array() ? "an empty one" : "an object, as its --save-outputs does");
  }
  std::vector<std::vector<ZipEntry>> runs;
  for (const Json& run : list) {
    if (!run.is_object()) {
      fail(ErrorCode::invalid_input, "expected arrays by name in run {}, as Polygraphy's --save-inputs writes them",
           runs.size());
    }
    std::vector<ZipEntry>& entries = runs.emplace_back();
    for (const auto& [name, value] : run.items()) entries.push_back({name + ".npy", npy_of(name, value)});
  }
  return runs;
}

}  // namespace propfan::formats
