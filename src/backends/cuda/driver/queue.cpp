// Launches, copies and waits on a stream.
#include "backends/cuda/driver/queue.h"

#include <bit>
#include <cstring>
#include <utility>

namespace propfan::cuda {
namespace {

/// Larger results are left to the driver, which overlaps its two copies.
constexpr std::size_t staging_bytes = std::size_t{1} << 20U;

Owned<CUevent> make_event(unsigned flags) {
  Owned<CUevent> event([](CUevent handle) { driver().cuEventDestroy(handle); });
  check(driver().cuEventCreate(event.put(), flags), "make an event");
  return event;
}

bool is_pinned(const void* host) {
  // This form answers 0 for memory that CUDA does not know. The other fails, which compute-sanitizer reports.
  CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  unsigned type = 0;
  void* answer = &type;
  return driver().cuPointerGetAttributes(1, &attribute, &answer, address_of(host)) == CUDA_SUCCESS && type != 0;
}

/// Allocates it on first need.
void* pinned(Owned<void*>& memory) {
  if (memory.get() == nullptr)
    check(driver().cuMemHostAlloc(memory.put(), staging_bytes, CU_MEMHOSTALLOC_DEVICEMAP), "allocate pinned memory");
  return memory.get();
}

}  // namespace

Queue::Queue(Session& session)
    : session_(session),
      own_stream_([](CUstream handle) { driver().cuStreamDestroy(handle); }),
      finished_([](CUevent handle) { driver().cuEventDestroy(handle); }),
      reports_([](void* word) { driver().cuMemFreeHost(word); }),
      staging_([](void* memory) { driver().cuMemFreeHost(memory); }),
      mapped_([](void* memory) { driver().cuMemFreeHost(memory); }) {
  if (session.gpu.context == nullptr) {
    fail(ErrorCode::device, "this engine was compiled in a dry run and cannot run; unset PROPFAN_CUDA_DRY_RUN");
  }
  const ContextScope scope(session.gpu.context);
  // It waits for the legacy default stream, on which callers who name no stream write their inputs.
  own_stream_ = make_stream(CU_STREAM_DEFAULT);
  finished_ = make_event(CU_EVENT_DISABLE_TIMING);
  // In host memory, so that looking at it needs no copy.
  check(driver().cuMemHostAlloc(reports_.put(), sizeof(Reports), CU_MEMHOSTALLOC_DEVICEMAP), "allocate pinned memory");
  *reports() = {};
  random_keys_ = session.allocate(sizeof(ir::RandomKeys));
  stream_ = own_stream_.get();
  counters_ = session.allocate(counter_count * sizeof(unsigned));
  check(driver().cuMemsetD32Async(address_of(counters_.get()), 0, counter_count, stream_), "clear counters");
  check(driver().cuEventRecord(finished_.get(), stream_), "mark a stream");
  has_marked_work_ = true;
}

Queue::~Queue() {
  scope_.reset();
  const ContextScope scope(session_.gpu.context);
  driver().cuEventSynchronize(finished_.get());
  cudnn_.reset();
  captured_cudnn_.reset();
  capture_.reset();
  finished_.reset();
  own_stream_.reset();
  reports_.reset();
  staging_.reset();
  mapped_.reset();
}

void Queue::begin(std::optional<Stream> stream) {
  scope_.emplace(session_.gpu.context);
  stream_ = stream ? static_cast<CUstream>(stream->handle) : own_stream_.get();
}

void Queue::end() noexcept {
  // The caller may destroy its stream before it waits, so later waits go through an event.
  if (has_unmarked_work_ && !is_captured()) {
    driver().cuEventRecord(finished_.get(), stream_);
    has_marked_work_ = true;
  }
  has_unmarked_work_ = false;
  scope_.reset();
}

bool Queue::is_captured() const noexcept {
  CUstreamCaptureStatus status{};
  return driver().cuStreamIsCapturing(stream_, &status) == CUDA_SUCCESS && status != CU_STREAM_CAPTURE_STATUS_NONE;
}

CUstream Queue::stream_for_work() {
  PROPFAN_ASSERT(graph_ == nullptr);
  // Even if the handle is that of the last call: the per-thread stream's is another stream in each thread, and a new
  // stream can get the handle of one that was destroyed. A capture cannot follow an event from outside it.
  if (has_marked_work_ && !has_unmarked_work_) {
    check(is_captured() ? driver().cuEventSynchronize(finished_.get())
                        : driver().cuStreamWaitEvent(stream_, finished_.get(), CU_EVENT_WAIT_DEFAULT),
          "follow the last run");
  }
  has_unmarked_work_ = true;
  return stream_;
}

std::unique_ptr<runtime::Replay> Queue::prepare(const runtime::Schedule& schedule) {
  return make_graph_replay(*this, schedule);
}

void Queue::copy(void* to, const void* from, std::size_t bytes, runtime::Direction direction) {
  if (bytes == 0) return;
  // A replay would read it again, and it may be a temporary.
  if (direction == runtime::Direction::to_device && is_captured() && !is_pinned(from)) {
    fail(ErrorCode::invalid_argument,
         "this run copies from host memory that is not pinned, so its stream cannot be captured");
  }
  check(driver().cuMemcpyAsync(address_of(to), address_of(from), bytes, stream_for_work()), "copy a tensor");
}

// A copy into pageable memory waits for the stream by itself, so each result would cost a round trip.
void Queue::fetch(Tensor& to, const void* from) {
  const std::size_t bytes = to.bytes();
  if (from == mapped_.get()) return staged_.push_back({to, from});
  if (staged_bytes_ + bytes > staging_bytes) return runtime::Queue::fetch(to, from);
  void* const stage = static_cast<std::byte*>(pinned(staging_)) + staged_bytes_;
  copy(stage, from, bytes, runtime::Direction::to_host);
  staged_.push_back({to, stage});
  staged_bytes_ += bytes;
}

void* Queue::mapped_memory(std::size_t bytes) { return bytes <= staging_bytes ? pinned(mapped_) : nullptr; }

void Queue::mark_undefined(void* data, std::size_t bytes) {
  if (!session_.gpu.in_race_mode || bytes == 0) return;
  // NaN in every floating-point type that has one.
  check(driver().cuMemsetD8Async(address_of(data), 0xff, bytes, stream_for_work()), "poison memory");
}

void Queue::synchronize() {
  if (has_unmarked_work_ && is_captured()) {
    fail(ErrorCode::invalid_argument, "this run has to wait for the GPU, so its stream cannot be captured");
  }
  check(has_unmarked_work_ ? driver().cuStreamSynchronize(stream_) : driver().cuEventSynchronize(finished_.get()),
        "finish a run");
  has_unmarked_work_ = has_marked_work_ = false;
  for (auto& [tensor, from] : staged_) std::memcpy(tensor.data(), from, tensor.bytes());
  staged_.clear();
  staged_bytes_ = 0;
  if (!ignores_reports) session_.deliver(*reports(), *this);
}

void Queue::set_random_keys(ir::RandomKeys keys) {
  runtime::Queue::set_random_keys(keys);
  // A copy from the host could wait for the stream.
  CUdeviceptr address = address_of(random_keys_.get());
  for (const unsigned word : std::bit_cast<std::array<unsigned, 4>>(keys)) {
    check(driver().cuMemsetD32Async(address, word, 1, stream_for_work()), "set the random keys");
    address += sizeof(word);
  }
}

double Queue::time(const std::function<void()>& enqueue) {
  const Owned<CUevent> start = make_event(CU_EVENT_DEFAULT);
  const Owned<CUevent> stop = make_event(CU_EVENT_DEFAULT);
  check(driver().cuEventRecord(start.get(), stream_for_work()), "record an event");
  enqueue();
  check(driver().cuEventRecord(stop.get(), stream_), "record an event");
  check(driver().cuEventSynchronize(stop.get()), "finish a timed run");
  float milliseconds = 0;
  check(driver().cuEventElapsedTime(&milliseconds, start.get(), stop.get()), "read a time");
  return milliseconds;
}

void* Queue::take_counters() {
  if (graph_ != nullptr) graph_->take_turn();
  return counters_.get();
}

void Queue::call_library(const LibraryCall& call) {
  if (graph_ == nullptr) return call(stream_for_work());
  if (!capture_) capture_.emplace(session_.compiler);
  graph_->put_library_call(capture_->capture(call).get());
}

void Queue::launch(const Function& function, const Geometry& geometry, void** parameters) {
  if (graph_ != nullptr) return graph_->put_kernel(function.handle(), geometry, parameters);
  std::array<CUlaunchAttribute, 5> attributes{};
  unsigned count = 0;
  geometry.for_each_attribute([&](const CUlaunchAttribute& attribute) { attributes.at(count++) = attribute; });
  if (session_.gpu.has_early_launch && !geometry.together) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  const auto [x, y, z] = geometry.grid;
  const CUlaunchConfig config{
      x, y, z, geometry.threads, 1, 1, geometry.shared_bytes, stream_for_work(), attributes.data(), count};
  check(driver().cuLaunchKernelEx(&config, function.handle(), parameters, nullptr), "launch a kernel");
}

}  // namespace propfan::cuda
