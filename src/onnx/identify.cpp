// Recognises other formats by their first bytes, and a cut-off model by its protobuf framing.
#include "onnx/identify.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

#include "core/error.h"
#include "core/limits.h"

namespace propfan::onnx {
namespace {

using namespace std::string_view_literals;

struct Format {
  std::size_t offset;
  std::string_view magic;
  const char* what;
  const char* advice;
};

constexpr const char* kExportFromTorch = "load it in PyTorch and call torch.onnx.export";
constexpr const char* kUseOriginal = "use the ONNX file that it was made from";
constexpr const char* kConvert = "convert it to ONNX first";

constexpr std::array kFormats = {
    Format{0, "\x80\x02\x8a\x0a", "a PyTorch checkpoint", kExportFromTorch},
    Format{0, "PK\x03\x04", "a zip archive", "unpack it, or check the order of the arguments"},
    Format{0, "\x1f\x8b", "a gzip archive", "unpack it"},
    Format{257, "ustar", "a tar archive", "unpack it"},
    Format{0, "\x93NUMPY", "a NumPy array", "check the order of the arguments"},
    Format{0, "\x89HDF", "an HDF5 file, such as a Keras model", kConvert},
    Format{4, "TFL3", "a TensorFlow Lite model", kConvert},
    Format{0, "GGUF", "a GGUF model", "export the original model to ONNX"},
    Format{4, "ORTM", "in ONNX Runtime's own format", kUseOriginal},
    Format{6, "\0\0{\""sv, "a safetensors file, which holds weights alone", kExportFromTorch},
    Format{0, "\x80\x02", "a Python pickle", kConvert},
    Format{0, "\x80\x03", "a Python pickle", kConvert},
    Format{0, "\x80\x04", "a Python pickle", kConvert},
    Format{0, "\x80\x05", "a Python pickle", kConvert},
};

std::string other_format(const char* what, const char* advice) {
  return text("is {}, not an ONNX model; {}", what, advice);
}

bool is_text(std::string_view bytes) {
  return std::ranges::all_of(bytes, [](unsigned char c) { return c >= ' ' || std::isspace(c) != 0; });
}

std::optional<std::uint64_t> take_varint(std::string_view& rest) {
  std::uint64_t number = 0;
  for (unsigned shift = 0; shift < 64 && !rest.empty(); shift += 7) {
    const auto byte = static_cast<std::uint8_t>(rest.front());
    rest.remove_prefix(1);
    number |= std::uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return number;
  }
  return std::nullopt;
}

/// How many bytes the last top-level field lacks; 0 if the bytes are whole, or are not framed like a model.
std::uint64_t missing_bytes(std::string_view rest) {
  constexpr std::uint64_t kLastField = 32;
  while (!rest.empty()) {
    const auto tag = take_varint(rest);
    if (!tag) return rest.empty() ? 1 : 0;
    const std::uint64_t wire_type = *tag & 7U;
    if (*tag >> 3U > kLastField || (wire_type != 0 && wire_type != 2)) return 0;
    const auto number = take_varint(rest);
    if (!number) return rest.empty() ? 1 : 0;
    if (wire_type == 0) continue;
    if (*number > rest.size()) return *number - rest.size();
    rest.remove_prefix(*number);
  }
  return 0;
}

}  // namespace

std::string explain_tensorrt_plan(std::span<const std::byte> bytes) {
  std::string_view content(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  // Ultralytics puts JSON before the plan, and its length before that.
  if (std::uint32_t length = 0; content.size() > sizeof length && content[sizeof length] == '{') {
    std::memcpy(&length, content.data(), sizeof length);
    content.remove_prefix(std::min(content.size(), sizeof length + length));
  }
  // The last is that of TensorRT for RTX.
  if (!content.starts_with("ftrt") && !content.starts_with("ptrt") && !content.starts_with("vtrt")) return "";
  return "is a TensorRT plan, which only TensorRT can read; build an engine from the ONNX file that it was made from";
}

std::optional<std::string> explain_failed_download(std::span<const std::byte> bytes) {
  std::string head(reinterpret_cast<const char*>(bytes.data()), std::min<std::size_t>(bytes.size(), 1024));
  if (head.starts_with("version https://git-lfs")) {
    return "is a Git LFS pointer; fetch the real file with `git lfs pull`";
  }
  for (char& c : head) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (is_text(head) && (head.find("<html") != std::string::npos || head.find("<!doctype html") != std::string::npos)) {
    return "is an HTML page; the download probably failed, so fetch it again from the raw file's address";
  }
  return std::nullopt;
}

std::string explain_not_onnx(std::span<const std::byte> bytes) {
  if (std::string plan = explain_tensorrt_plan(bytes); !plan.empty()) return plan;
  const std::string_view content(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (content.empty()) return "is empty, not an ONNX model; download or export it again";
  if (const auto failure = explain_failed_download(bytes)) return *failure;
  const std::string_view head = content.substr(0, 1024);
  if (head.starts_with("PK") && head.find("data.pkl") != std::string::npos) {
    return other_format("a PyTorch checkpoint", kExportFromTorch);
  }
  for (const Format& format : kFormats) {
    if (head.size() > format.offset && head.compare(format.offset, format.magic.size(), format.magic) == 0) {
      return other_format(format.what, format.advice);
    }
  }
  if (is_text(head)) return other_format("a text file", "Propfan reads ONNX's binary format");
  const bool starts_like_a_model = content.front() == '\x08';  // the tag of ir_version
  if (const std::uint64_t missing = starts_like_a_model ? missing_bytes(content) : 0; missing > 0) {
    return text("is an ONNX model that is cut off: it has {} bytes and needs at least {} more; download it again",
                content.size(), missing);
  }
  if (starts_like_a_model && content.size() > 0x7fffffff) {
    return "is larger than the 2 GB that an ONNX file can hold; save the model with external data";
  }
  if (!starts_like_a_model) return "is not an ONNX model, or is damaged";
  return text("is not an ONNX model, or is damaged, or its subgraphs nest over {} deep", limits::nesting);
}

}  // namespace propfan::onnx
