// Checksums of the host's memory, by which torch.compile's back end notices that weights have changed.
#include <xxhash.h>

#include <atomic>
#include <cstring>
#include <system_error>
#include <thread>
#include <vector>

#include "gil.h"

namespace propfan::python {
namespace {

struct Chunk {
  const void* start;
  std::size_t bytes;
};

// `table` holds the chunks. The result has 8 bytes for each.
nb::bytes checksums(const nb::bytes& table, int threads) {
  std::vector<Chunk> chunks(table.size() / sizeof(Chunk));
  if (chunks.empty()) return nb::bytes("");
  std::memcpy(chunks.data(), table.data(), chunks.size() * sizeof(Chunk));
  std::vector<std::uint64_t> sums(chunks.size());
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < chunks.size(); i = next++) sums[i] = XXH3_64bits(chunks[i].start, chunks[i].bytes);
  };
  {
    const WithoutGil released;
    std::vector<std::jthread> workers;
    try {
      for (int i = 1; i < threads; ++i) workers.emplace_back(work);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the threads that did start do all the work
    }
    work();
  }
  return nb::bytes(sums.data(), sums.size() * sizeof(std::uint64_t));
}

}  // namespace

void bind_checksums(nb::module_& module) { module.def("checksums", checksums); }

}  // namespace propfan::python
