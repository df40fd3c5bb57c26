// Imports and simplifies a model, unless the cache has the result.
//
// Only the importer can tell which external data a model has, so a build leaves two entries. The first, under the key
// of the model's own bytes, lists that data and the build's messages. The second is the engine, under a key that also
// has the data's content.
#include "api/builder.h"

#include <link.h>

#include <algorithm>
#include <iomanip>
#include <sstream>

#include "compile/ranges.h"
#include "core/hash.h"
#include "core/log.h"
#include "core/log_recorder.h"
#include "formats/checked_cache.h"
#include "onnx/custom.h"
#include "onnx/external_data.h"
#include "onnx/import.h"
#include "passes/io_formats.h"
#include "passes/precision/overflows.h"
#include "passes/precision/precision.h"
#include "passes/simplify/store_once.h"
#include "propfan/engine.h"

namespace propfan::api {
namespace {

using Bytes = std::span<const std::byte>;

std::set<std::string> named_inputs(const BuildOptions& options) {
  std::set<std::string> names;
  const auto add = [&](const auto& by_name) {
    for (const auto& item : by_name) names.insert(item.first);
  };
  add(options.shapes);
  add(options.values);
  for (const Profile& profile : options.profiles) add(profile.shapes);
  std::ranges::for_each(options.samples, add);
  return names;
}

formats::Durable make_durable(Bytes model, const std::string& folder, const std::string& label,
                              const BuildOptions& options) {
  report(options, "reading the model");
  // With no owner, constants are copied, and the engine does not depend on the file staying as it is.
  auto [graph, defaults] = onnx::import_model({nullptr, model}, folder, label, named_inputs(options));
  // A default is in the model's own format.
  for (const auto& item : options.io) defaults.values.erase(item.first);
  if (dump_enabled()) dump("imported.txt", ir::to_string(*graph));
  graph = passes::join_rows(std::move(graph));
  passes::Converted converted = passes::convert_io(graph, options.io);
  formats::Durable durable = {.precision = options.precision,
                              .workspace_bytes = options.workspace_bytes,
                              .profiles = compile::choose_profiles(*graph, options),
                              .values = compile::check_value_ranges(*converted.graph, options.values),
                              .io = options.io,
                              .built_by = text("Propfan {}", version()),
                              .defaults = std::move(defaults)};
  if (passes::has_float16(options.precision)) durable.model_halves = passes::find_model_halves(*graph);
  graph.reset();
  report(options, "simplifying");
  graph = passes::make_portable(*converted.graph, {options.precision, options.node_precisions, options.calibration},
                                converted.float_types);
  converted.graph.reset();
  durable.graph = passes::share_weights(*passes::join_rows(std::move(graph)));
  return durable;
}

/// The digest of this library's code: the version does not tell two builds from source apart.
const std::string& library_digest() {
  static const auto* const result = [] {
    auto* const found = new std::string;
    const auto visit = [](dl_phdr_info* object, std::size_t /*size*/, void* data) {
      const auto own = reinterpret_cast<std::uintptr_t>(&make_durable) - object->dlpi_addr;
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
  return key + "customs" + onnx::registered_customs();
}

struct Manifest {
  std::vector<onnx::ExternalRead> reads;
  std::vector<LogRecorder::Message> messages;

  [[nodiscard]] std::string write() const {
    std::ostringstream out;
    out.imbue(std::locale::classic());
    for (const auto& read : reads) out << "r " << read.offset << ' ' << read.length << std::quoted(read.location);
    for (const auto& [severity, words] : messages)
      out << "m " << static_cast<int>(severity) << " 0" << std::quoted(words);
    return out.str();
  }

  static Manifest parse(const std::string& written) {
    Manifest manifest;
    std::istringstream in(written);
    in.imbue(std::locale::classic());
    char kind = 0;
    std::uint64_t first = 0;
    std::uint64_t second = 0;
    for (std::string words; in >> kind >> first >> second >> std::quoted(words);) {
      if (kind == 'r') manifest.reads.push_back({words, first, second});
      if (kind == 'm') manifest.messages.push_back({static_cast<Severity>(first), words});
    }
    return manifest;
  }
};

std::string with_data(std::string key, const std::vector<onnx::ExternalRead>& reads) {
  key += " with data ";
  for (const onnx::ExternalRead& read : reads) key += read.digest;
  return key;
}

std::optional<formats::Durable> find(formats::CheckedCache& cache, const std::string& key, const std::string& folder) {
  const std::optional<std::string> written = cache.find(key);
  if (!written) return std::nullopt;
  const Manifest manifest = Manifest::parse(*written);
  onnx::ExternalReadRecorder now;
  try {
    for (const auto& read : manifest.reads) onnx::read_external_data(folder, read.location, read.offset, read.length);
  } catch (const Error&) {
    return std::nullopt;  // the importer says it better
  }
  std::optional<formats::Durable> durable = cache.find_engine(with_data(key, now.reads));
  if (!durable) return std::nullopt;
  log_at(Severity::info, "the cache has this engine");
  for (const auto& [severity, words] : manifest.messages) log_at(severity, "{}", words);
  return durable;
}

}  // namespace

formats::Durable build_durable(Bytes model, const std::string& folder, const std::string& label,
                               const BuildOptions& options, Origin origin) {
  if (formats::is_engine_file(model)) {
    fail(ErrorCode::invalid_model, "{} is an engine and not an ONNX model; load it instead", label);
  }
  // An entry holds the weights, which a caller may have decrypted or kept off the disk for a reason.
  const bool may_store = origin == Origin::file || options.custom_cache || !options.cache_dir.empty();
  if (!options.cache || !may_store || dump_enabled()) return make_durable(model, folder, label, options);
  formats::CheckedCache cache(options);
  const std::string key = key_of(model, options);
  if (std::optional<formats::Durable> known = find(cache, key, folder)) return *std::move(known);

  LogRecorder log;
  onnx::ExternalReadRecorder data;
  const std::size_t customs_before = onnx::lowered_customs();
  formats::Durable durable = make_durable(model, folder, label, options);
  // No key can stand for what a custom operator's functions return.
  if (onnx::lowered_customs() != customs_before) return durable;
  const Manifest manifest = {data.reads, log.messages};
  cache.put_engine(with_data(key, manifest.reads), durable);
  cache.put(key, manifest.write());
  return durable;
}

}  // namespace propfan::api
