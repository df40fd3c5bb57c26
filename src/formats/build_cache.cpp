// The keys of whole engines in the cache.
//
// Only the importer can tell which external data a model has, so a build leaves two entries. The first, under the key
// of the model's own bytes, lists that data and the build's messages. The second is the engine, under a key that also
// has the data's content.
#include "formats/build_cache.h"

#include <link.h>

#include <algorithm>

#include "core/hash.h"
#include "core/log.h"
#include "core/log_recorder.h"
#include "formats/cbor.h"
#include "formats/checked_cache.h"
#include "onnx/custom.h"
#include "onnx/external_data.h"
#include "propfan/engine.h"

namespace propfan::formats {
namespace {

using Bytes = std::span<const std::byte>;

/// The digest of this library's code: the version does not tell two builds from source apart.
const std::string& library_digest() {
  static const auto* const result = [] {
    auto* const found = new std::string;
    const auto visit = [](dl_phdr_info* object, std::size_t /*size*/, void* data) {
      const auto own = reinterpret_cast<std::uintptr_t>(&find_or_build) - object->dlpi_addr;
      const std::span segments(object->dlpi_phdr, object->dlpi_phnum);
      const auto holds_own = [&](const auto& part) {
        return part.p_type == PT_LOAD && own - part.p_vaddr < part.p_memsz;
      };
      if (std::ranges::none_of(segments, holds_own)) return 0;
      for (const auto& part : segments) {
        // Writable parts hold addresses, which differ from process to process.
        if (part.p_type != PT_LOAD || (part.p_flags & (PF_R | PF_W)) != PF_R) continue;
        // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as numbers
        const auto* const start = reinterpret_cast<const char*>(object->dlpi_addr + part.p_vaddr);
        *static_cast<std::string*>(data) += digest({start, part.p_filesz});
      }
      return 1;
    };
    ::dl_iterate_phdr(visit, found);
    return found;
  }();
  return *result;
}

std::string describe(const Shape& shape) { return to_string(shape); }
std::string describe(const IoFormat& format) { return to_string(format); }
std::string describe(Precision precision) { return to_string(precision); }
std::string describe(const TensorRange& range) {
  return text("{}:{}:{}", range.low, range.high, hash_bytes(std::as_bytes(std::span(range.channels))));
}
std::string describe(const DimRange& range) { return text("{}:{}:{}", range.min, range.opt, range.max); }
std::string describe(const ShapeRange& range) {
  return text("{}:{}:{}", to_string(range.min), to_string(range.opt), to_string(range.max));
}

template <class T>
std::string describe(const std::map<std::string, T>& items) {
  std::string all = "{";
  for (const auto& [name, item] : items) all += text("{} {}={};", name.size(), name, describe(item));
  return all + "}";
}

std::string key_of(Bytes model, const BuildOptions& options) {
  std::string key = text("engine {} {} {} {} {} {}", version(), library_digest(),
                         digest({reinterpret_cast<const char*>(model.data()), model.size()}),
                         to_string(options.precision), options.max_batch_size, options.workspace_bytes);
  key += describe(options.shapes) + describe(options.dims) + describe(options.values) + describe(options.io);
  key += describe(options.node_precisions) + describe(options.calibration);
  for (const Profile& profile : options.profiles) key += "profile" + describe(profile.shapes) + describe(profile.dims);
  for (const auto& sample : options.samples) key += "sample" + describe(sample);
  // An operator that is registered later can take the place of a built-in one.
  return key + "customs" + eval::registered_customs();
}

struct Manifest {
  std::vector<onnx::ExternalRead> reads;
  std::vector<LogRecorder::Message> messages;

  [[nodiscard]] std::string write() const {
    const auto of_read = [](const onnx::ExternalRead& read) {
      return cbor::array({cbor::name(read.location), cbor::count(read.offset), cbor::count(read.length)});
    };
    const auto of_message = [](const LogRecorder::Message& message) {
      return cbor::array({cbor::integer(static_cast<int>(message.severity)), cbor::name(message.text)});
    };
    return cbor::map({{"reads", cbor::array(reads, of_read)}, {"messages", cbor::array(messages, of_message)}}).bytes;
  }

  static Manifest parse(const std::string& written) {
    constexpr std::size_t deepest = 4;
    const cbor::Item root = cbor::Item::parse(std::as_bytes(std::span(written)), deepest);
    Manifest manifest;
    for (const cbor::Item& read : root.at("reads").items()) {
      manifest.reads.push_back(
          {.location = std::string(read.at(0).name()), .offset = read.at(1).count(), .length = read.at(2).count()});
    }
    for (const cbor::Item& message : root.at("messages").items()) {
      manifest.messages.push_back(
          {.severity = static_cast<Severity>(message.at(0).integer()), .text = std::string(message.at(1).name())});
    }
    return manifest;
  }
};

std::string with_data(std::string key, const std::vector<onnx::ExternalRead>& reads) {
  key += " with data ";
  for (const onnx::ExternalRead& read : reads) key += read.digest;
  return key;
}

std::optional<Durable> find(CheckedCache& cache, const std::string& key, const std::string& folder) {
  const std::optional<std::string> written = cache.find(key);
  if (!written) return std::nullopt;
  Manifest manifest;
  onnx::ExternalReadRecorder now;
  try {
    manifest = Manifest::parse(*written);
    for (const auto& read : manifest.reads) onnx::read_external_data(folder, read.location, read.offset, read.length);
  } catch (const Error&) {
    return std::nullopt;  // the entry is damaged, or the importer says it better
  }
  std::optional<Durable> durable = cache.find_engine(with_data(key, now.reads));
  if (!durable) return std::nullopt;
  log_at(Severity::info, "the cache has this engine");
  for (const auto& [severity, words] : manifest.messages) log_at(severity, "{}", words);
  return durable;
}

}  // namespace

Durable find_or_build(Bytes model, const std::string& folder, const BuildOptions& options,
                      const std::function<Durable()>& build) {
  CheckedCache cache(options);
  const std::string key = key_of(model, options);
  if (std::optional<Durable> known = find(cache, key, folder)) return *std::move(known);

  LogRecorder log;
  onnx::ExternalReadRecorder data;
  const std::size_t customs_before = onnx::lowered_customs();
  Durable durable = build();
  // No key can stand for what a custom operator's functions return.
  if (onnx::lowered_customs() != customs_before) return durable;
  const Manifest manifest = {data.reads, log.messages};
  cache.put_engine(with_data(key, manifest.reads), durable);
  cache.put(key, manifest.write());
  return durable;
}

}  // namespace propfan::formats
