// libzip over buffers, so that files are read and written in one place elsewhere.
#include "formats/zip.h"

#include <zip.h>

#include <array>
#include <memory>
#include <tuple>

#include "core/error.h"

namespace propfan::formats {
namespace {

using Source = std::unique_ptr<zip_source_t, decltype(&zip_source_free)>;
using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;

[[noreturn]] void fail_reading(const char* reason) {
  fail(ErrorCode::invalid_input, "the archive is cut off or damaged ({})", reason);
}

Source make_source(const void* data, std::size_t size) {
  Source source(zip_source_buffer_create(data, size, 0, nullptr), zip_source_free);
  if (!source) throw std::bad_alloc();
  return source;
}

Archive open_archive(const Source& source, int flags) {
  zip_error_t error;
  zip_error_init(&error);
  const std::unique_ptr<zip_error_t, decltype(&zip_error_fini)> finisher(&error, zip_error_fini);
  Archive archive(zip_open_from_source(source.get(), flags, &error), zip_discard);
  if (!archive) fail_reading(zip_error_strerror(&error));
  // The archive has taken the caller's reference.
  zip_source_keep(source.get());
  return archive;
}

/// Grows with what is really there, never by the size that the archive claims. False if `read` fails.
template <class Handle, class Read>
bool read_all(Handle* handle, Read read, std::string& content) {
  std::array<char, 65536> block{};
  zip_int64_t count = 0;
  while ((count = read(handle, block.data(), block.size())) > 0)
    content.append(block.data(), static_cast<std::size_t>(count));
  return count == 0;
}

}  // namespace

bool is_zip(std::span<const std::byte> bytes) {
  const std::string_view start(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  return start.starts_with("PK\3\4") || start.starts_with("PK\5\6");
}

std::vector<ZipEntry> parse_zip(std::span<const std::byte> bytes) {
  const Source source = make_source(bytes.data(), bytes.size());
  const Archive archive = open_archive(source, ZIP_RDONLY);
  std::vector<ZipEntry> entries(static_cast<std::size_t>(zip_get_num_entries(archive.get(), 0)));
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const char* name = zip_get_name(archive.get(), i, ZIP_FL_ENC_RAW);
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(zip_fopen_index(archive.get(), i, 0), zip_fclose);
    if (name == nullptr || !file) fail_reading(zip_strerror(archive.get()));
    entries[i].name = name;
    if (!read_all(file.get(), zip_fread, entries[i].content)) fail_reading(zip_file_strerror(file.get()));
  }
  return entries;
}

std::string serialize_zip(const std::vector<ZipEntry>& entries) {
  const Source buffer = make_source(nullptr, 0);
  Archive archive = open_archive(buffer, ZIP_TRUNCATE);
  const auto check = [&](bool succeeded) {
    if (!succeeded) fail(ErrorCode::io, "cannot make the archive: {}", zip_strerror(archive.get()));
  };
  check(zip_set_archive_flag(archive.get(), ZIP_AFL_CREATE_OR_KEEP_FILE_FOR_EMPTY_ARCHIVE, 1) == 0);
  for (const ZipEntry& entry : entries) {
    Source content = make_source(entry.content.data(), entry.content.size());
    const zip_int64_t added = zip_file_add(archive.get(), entry.name.c_str(), content.get(), ZIP_FL_ENC_GUESS);
    check(added >= 0);
    std::ignore = content.release();
    const auto index = static_cast<zip_uint64_t>(added);
    constexpr zip_uint16_t first_dos_date = 0x21;  // 1 January 1980
    check(zip_set_file_compression(archive.get(), index, ZIP_CM_STORE, 0) == 0);
    check(zip_file_set_dostime(archive.get(), index, 0, first_dos_date, 0) == 0);
  }
  check(zip_close(archive.get()) == 0);
  std::ignore = archive.release();
  std::string bytes;
  if (zip_source_open(buffer.get()) != 0 || !read_all(buffer.get(), zip_source_read, bytes)) {
    fail(ErrorCode::io, "cannot make the archive: {}", zip_error_strerror(zip_source_error(buffer.get())));
  }
  return bytes;
}

}  // namespace propfan::formats
