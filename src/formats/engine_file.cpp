// The container of an engine file: a header with sizes and checksums, and three sections.
#include "formats/engine_file.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <set>

#include "core/hash.h"
#include "core/log.h"
#include "core/pages.h"
#include "formats/engine_schema.h"
#include "onnx/identify.h"
#include "propfan/engine.h"

namespace propfan::formats {
namespace {

using Bytes = std::span<const std::byte>;

static_assert(std::endian::native == std::endian::little, "engine files are little-endian");

constexpr std::array<char, 8> magic = {'\x89', 'P', 'R', 'O', 'P', 'F', 'A', 'N'};
constexpr std::uint64_t format_version = 1;
/// A checksum is a chain over blocks of this size, so that it can be computed while they are in the CPU's cache.
constexpr std::size_t block_bytes = std::size_t{256} << 10U;

struct Section {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::uint64_t checksum = 0;
};

struct Header {
  std::array<char, 8> magic = {};
  std::uint64_t version = 0;
  Section description;
  Section weights;
  Section disposable;
  std::uint64_t checksum = 0;  // of the fields before it

  [[nodiscard]] Bytes bytes() const { return std::as_bytes(std::span(this, 1)); }
  [[nodiscard]] std::uint64_t own_checksum() const { return hash_bytes(bytes().first(offsetof(Header, checksum))); }
};
static_assert(sizeof(Header) == 96);

/// The checksum of a section that comes in pieces.
class Checksum {
 public:
  void add(Bytes bytes) {
    while (!bytes.empty()) {
      const Bytes part = bytes.first(std::min(bytes.size(), block_bytes - partial_.size()));
      bytes = bytes.subspan(part.size());
      if (part.size() == block_bytes) {
        value_ = hash_bytes(part, value_);
        continue;
      }
      partial_.insert(partial_.end(), part.begin(), part.end());
      if (partial_.size() < block_bytes) continue;
      value_ = hash_bytes(partial_, value_);
      partial_.clear();
    }
  }

  [[nodiscard]] std::uint64_t value() const { return partial_.empty() ? value_ : hash_bytes(partial_, value_); }

 private:
  std::uint64_t value_ = 0;
  std::vector<std::byte> partial_;
};

std::uint64_t checksum_of(Bytes bytes) {
  Checksum checksum;
  checksum.add(bytes);
  return checksum.value();
}

Bytes padding(std::size_t count) {
  static constexpr std::array<std::byte, weight_alignment> zeros = {};
  return std::span(zeros).first(count);
}

void write_weights(const std::vector<Weight>& weights, const std::function<void(Bytes)>& write) {
  std::size_t end = 0;
  for (const Weight& weight : weights) {
    write(padding(weight.offset - end));
    write({weight.tensor.data<std::byte>(), weight.tensor.bytes()});
    end = weight.offset + weight.tensor.bytes();
  }
}

/// The weights in the process's own memory. A mapping of the file would change, or raise SIGBUS, when someone copies
/// another file over it.
SharedBytes copy_weights(Bytes from, bool consume, Checksum& checksum) {
  if (from.empty()) return {};
  const std::size_t size = from.size();
  void* memory = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail(ErrorCode::out_of_memory, "cannot allocate {} bytes for the engine's weights", size);
  const std::shared_ptr<void> owner(memory, [size](void* mapped) { ::munmap(mapped, size); });
  ::madvise(memory, size, MADV_HUGEPAGE);
  auto* const to = static_cast<std::byte*>(memory);
  for (std::size_t done = 0; done < size; done += block_bytes) {
    const std::size_t count = std::min(block_bytes, size - done);
    std::memcpy(to + done, from.data() + done, count);
    checksum.add({to + done, count});
    // Pages come and go in groups, so each range reaches well back into the one before.
    if (consume && done % (16 * block_bytes) == 0) drop_pages(from.first(done).last(std::min(done, 32 * block_bytes)));
  }
  return {owner, {to, size}};
}

[[noreturn]] void damaged(const std::string& label, std::string_view how) {
  fail(ErrorCode::invalid_engine, "{} is damaged: {}; copy it again, or build it again from the ONNX model", label,
       how);
}

Header read_header(Bytes bytes, const std::string& label) {
  if (!is_engine_file(bytes)) {
    const std::string plan = onnx::explain_tensorrt_plan(bytes);
    if (!plan.empty()) fail(ErrorCode::invalid_engine, "{} {}", label, plan);
    if (const auto failure = onnx::explain_failed_download(bytes)) {
      fail(ErrorCode::invalid_engine, "{} {}", label, *failure);
    }
    fail(ErrorCode::invalid_engine, "{} is not a Propfan engine; if it is an ONNX model, build an engine from it",
         label);
  }
  Header header;
  if (bytes.size() < sizeof header) damaged(label, text("it ends after {} bytes", bytes.size()));
  std::memcpy(static_cast<void*>(&header), bytes.data(), sizeof header);
  if (header.version > format_version) {
    fail(ErrorCode::invalid_engine,
         "{} has format version {}, but Propfan {} reads versions up to {}; upgrade Propfan, or build the engine again",
         label, header.version, version(), format_version);
  }
  if (header.version == 0) damaged(label, "it has no format version");
  if (header.checksum != header.own_checksum()) damaged(label, "its header does not match its checksum");
  for (const Section& section : {header.description, header.weights, header.disposable}) {
    if (section.offset > bytes.size() || section.size > bytes.size() - section.offset) {
      damaged(label,
              text("it ends after {} of {} bytes", bytes.size(), header.disposable.offset + header.disposable.size));
    }
  }
  return header;
}

void collect_constants(const ir::Graph& graph, std::set<std::pair<const void*, std::size_t>>& constants) {
  for (const ir::Node* node : graph.nodes()) {
    for (const ir::GraphPtr& inner : node->graphs) collect_constants(*inner, constants);
    if (node->op != ir::Op::Constant) continue;
    const Tensor& value = node->attributes.tensor("value");
    constants.emplace(value.data(), value.bytes());
  }
}

}  // namespace

bool is_engine_file(Bytes bytes) {
  return bytes.size() >= magic.size() && std::memcmp(bytes.data(), magic.data(), magic.size()) == 0;
}

void write_engine_file(const EngineFile& engine, const std::function<void(Bytes)>& write) {
  std::vector<Weight> weights;
  const std::string description_bytes = encode(engine.durable, weights);
  const std::string disposable_bytes = encode(engine.disposable);
  const Bytes description = std::as_bytes(std::span(description_bytes));
  const Bytes disposable = std::as_bytes(std::span(disposable_bytes));

  Header header = {magic, format_version, {sizeof header, description.size(), checksum_of(description)}};
  const std::size_t description_end = sizeof header + description.size();
  header.weights.offset = (description_end + weight_alignment - 1) / weight_alignment * weight_alignment;
  Checksum checksum;
  write_weights(weights, [&](Bytes part) {
    checksum.add(part);
    header.weights.size += part.size();
  });
  header.weights.checksum = checksum.value();
  header.disposable = {header.weights.offset + header.weights.size, disposable.size(), checksum_of(disposable)};
  header.checksum = header.own_checksum();

  write(header.bytes());
  write(description);
  write(padding(header.weights.offset - description_end));
  write_weights(weights, write);
  write(disposable);
}

EngineFile read_engine_file(Bytes bytes, const std::string& label, bool with_disposable, bool consume) {
  const Header header = read_header(bytes, label);
  const auto content = [&](const Section& section) { return bytes.subspan(section.offset, section.size); };
  if (checksum_of(content(header.description)) != header.description.checksum) {
    damaged(label, "its graph does not match its checksum");
  }
  Checksum checksum;
  const SharedBytes weights = copy_weights(content(header.weights), consume, checksum);
  if (checksum.value() != header.weights.checksum) damaged(label, "its weights do not match their checksum");

  EngineFile engine;
  try {
    engine.durable = decode_durable(content(header.description), weights);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::out_of_memory) throw;
    fail(ErrorCode::invalid_engine, "Propfan {} cannot read {}: {}; if a later version wrote it, upgrade Propfan",
         version(), label, error.what());
  }
  if (!with_disposable) return engine;
  try {
    if (checksum_of(content(header.disposable)) != header.disposable.checksum) {
      fail(ErrorCode::invalid_engine, "it does not match its checksum");
    }
    engine.disposable = decode_disposable(content(header.disposable));
  } catch (const Error& error) {
    log_at(Severity::warning, "the tuning in {} is damaged ({}) and will be made again", label, error.what());
  }
  return engine;
}

std::size_t weight_bytes(const ir::Graph& graph) {
  std::set<std::pair<const void*, std::size_t>> constants;
  collect_constants(graph, constants);
  std::size_t total = 0;
  for (const auto& constant : constants) total += constant.second;
  return total;
}

}  // namespace propfan::formats
