// One thread and one context for each stream.
#include "cli/trtexec/timing.h"

#include <algorithm>
#include <future>

#include "cli/console.h"

namespace propfan::cli::trtexec {
namespace {

class Worker {
 public:
  Worker(const Engine& engine, const Bindings& inputs, bool transfers) : context_(engine.make_context()) {
    for (const auto& [name, view] : inputs) context_.bind(name, view);
    context_.time({}, 0, 1);
    if (!transfers || engine.device().kind != Device::Kind::cuda) return;
    uploads_ = inputs;
    // `time` keeps no results, so those of an equal run stand in for them.
    for (const auto& [name, tensor] : context_.run({})) {
      if (tensor.type() != DataType::string) downloads_.push_back(tensor.to(engine.device()));
    }
  }

  Trace run(const Pace& pace, const Stopwatch& clock) {
    Trace trace;
    for (; clock.seconds() * 1000 < pace.warm_up_ms; ++trace.warm_ups) query(clock);
    while (pace.seconds < 0) query(clock);  // no report follows, so no times are kept
    const double end = clock.seconds() + pace.seconds;
    while (std::ssize(trace.queries) < pace.iterations || clock.seconds() < end) trace.queries.push_back(query(clock));
    return trace;
  }

 private:
  Query query(const Stopwatch& clock) {
    Query query = {.start = clock.seconds() * 1000};
    const auto since_end = [&] { return std::max(0.0, (clock.seconds() * 1000) - query.end()); };
    for (const auto& [name, view] : uploads_) context_.bind(name, view);
    if (!uploads_.empty()) query.upload = since_end();
    query.compute = context_.time({}, 1, 0).front();
    query.enqueue = since_end();
    for (const Tensor& tensor : downloads_) static_cast<void>(tensor.to(Device::cpu()));
    if (!downloads_.empty()) query.download = since_end();
    return query;
  }

  Context context_;
  Bindings uploads_;
  std::vector<Tensor> downloads_;
};

}  // namespace

Trace measure(const Engine& engine, const Bindings& inputs, const Pace& pace) {
  std::vector<Worker> workers;
  for (int i = 0; i < pace.streams; ++i) workers.emplace_back(engine, inputs, pace.transfers);
  const Stopwatch clock;
  std::vector<std::future<Trace>> running;
  for (Worker& worker : workers) running.push_back(std::async(std::launch::async, &Worker::run, &worker, pace, clock));
  Trace all;
  for (std::future<Trace>& stream : running) {
    const Trace trace = stream.get();
    all.warm_ups += trace.warm_ups;
    all.queries.insert(all.queries.end(), trace.queries.begin(), trace.queries.end());
  }
  std::ranges::sort(all.queries, {}, &Query::start);
  return all;
}

}  // namespace propfan::cli::trtexec
