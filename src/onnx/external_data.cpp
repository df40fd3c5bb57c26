// Finds a model's side files, and keeps the model from naming any other file.
#include "onnx/external_data.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <utility>

#include "core/error.h"
#include "core/files.h"
#include "core/hash.h"
#include "core/workers.h"
#include "onnx/identify.h"

namespace propfan::onnx {
namespace {

namespace fs = std::filesystem;

bool is_inside(const fs::path& file, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), file.begin(), file.end()).first == folder.end();
}

/// That cache has models--NAME/snapshots/REVISION/…/FILE as a link to models--NAME/blobs/HASH.
bool is_blob_of_snapshot(const fs::path& file, const fs::path& folder) {
  const fs::path entry = file.parent_path().parent_path();
  return file.parent_path().filename() == "blobs" && entry.filename().string().find("--") != std::string::npos &&
         is_inside(folder, entry / "snapshots");
}

fs::path locate(const std::string& folder, const std::string& location) {
  if (folder.empty()) {
    fail(ErrorCode::invalid_argument,
         "its data is in the file '{}', but the model has no folder to look in; build from the model's path, or set "
         "external_data_dir",
         location);
  }
  const fs::path relative = fs::path(location).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == ".." ||
      location.find('\0') != std::string::npos) {
    fail(ErrorCode::invalid_model, "its external data '{}' is outside the model's folder, which is not allowed",
         location);
  }
  const fs::path named = fs::path(folder) / relative;
  std::error_code error;
  const fs::path root = fs::canonical(folder, error);
  fs::path file = error ? fs::path() : fs::canonical(named, error);
  if (error == std::errc::no_such_file_or_directory) {
    fail(ErrorCode::io, "the external data file '{}' is missing; it must be copied or downloaded with the model",
         named.string());
  }
  if (error) fail(ErrorCode::io, "cannot read the external data file '{}': {}", named.string(), error.message());
  if (!is_inside(file, root) && !is_blob_of_snapshot(file, root)) {
    fail(ErrorCode::invalid_model,
         "its external data '{}' links to a file outside the model's folder, which is not allowed; put the file itself "
         "beside the model",
         location);
  }
  if (!fs::is_regular_file(file, error)) {
    fail(ErrorCode::io, "the external data '{}' is not a regular file", named.string());
  }
  return file;
}

thread_local ExternalReadRecorder* recorder = nullptr;

}  // namespace

ExternalReadRecorder::ExternalReadRecorder() : outer_(std::exchange(recorder, this)) {}
ExternalReadRecorder::~ExternalReadRecorder() { recorder = outer_; }

Tensor read_external_data(const std::string& folder, const std::string& location, std::uint64_t offset,
                          std::uint64_t length) {
  const fs::path path = locate(folder, location);
  report_file(FileUse::read, path);
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if (!file) fail(ErrorCode::io, "cannot open the external data file '{}'", location);
  const auto size = static_cast<std::uint64_t>(file.tellg());
  std::string start(std::min<std::uint64_t>(size, 1024), '\0');
  file.seekg(0).read(start.data(), std::ssize(start));
  if (const auto failure = explain_failed_download(std::as_bytes(std::span(start)))) {
    fail(ErrorCode::invalid_model, "the external data file '{}' {}", location, *failure);
  }
  if (offset > size || length > size - offset) {
    fail(ErrorCode::invalid_model,
         "it needs {} bytes at offset {} of '{}', which has {}; the file is cut off or belongs to another model",
         length, offset, location, size);
  }
  // A copy, not a mapping: an engine must survive the file being rewritten.
  Tensor bytes(DataType::uint8, {static_cast<std::int64_t>(length)});
  in_pieces(length, [&](std::size_t first, std::size_t count) {
    std::ifstream own(path, std::ios::binary);
    own.seekg(static_cast<std::streamoff>(offset + first));
    if (!own.read(bytes.data<char>() + first, static_cast<std::streamsize>(count)))
      fail(ErrorCode::io, "cannot read the external data file '{}'", location);
  });
  if (recorder != nullptr) recorder->reads.push_back({location, offset, length, digest({bytes.data<char>(), length})});
  return bytes;
}

}  // namespace propfan::onnx
