// The device that an engine's programs are compiled for, and the constants that they keep on it.
#pragma once

#include <map>
#include <mutex>

#include "runtime/backend.h"
#include "runtime/shared_constants.h"

namespace propfan::runtime {

/// Thread-safe. It outlives the programs.
class Target {
 public:
  explicit Target(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {}

  /// While it lives, the constants that were lent to the back end have their content, so that another program can be
  /// made from them. Those that the new programs also only pack are then lent again.
  class Recall {
   public:
    explicit Recall(Target& target);
    Recall(const Recall&) = delete;
    Recall& operator=(const Recall&) = delete;
    ~Recall();

   private:
    Target& target_;
    std::scoped_lock<std::recursive_mutex> lock_;
  };

  [[nodiscard]] Backend& backend() const { return *backend_; }

  /// As Backend::lend_weights, for the first program.
  void lend_weights(const ir::Graph& lowered);
  /// Due before anything else reads a constant. It is for good, unless this thread is within a Recall.
  void restore_weights();
  /// Shares the constants of a new program's graph with the earlier ones, and tells the present Recall of it.
  void add_program(const ir::GraphPtr& lowered);

  /// The tensor in device memory. Programs that hold the same tensor share one copy.
  std::shared_ptr<void> upload(const Tensor& tensor);

 private:
  std::unique_ptr<Backend> backend_;
  SharedConstants constants_;
  std::recursive_mutex loan_mutex_;  // for these three
  bool is_lent_ = false;
  int recalls_ = 0;
  std::vector<ir::GraphPtr> new_programs_;
  std::mutex mutex_;
  std::map<std::pair<const void*, std::size_t>, std::weak_ptr<void>> uploads_;  // by host address and size
  std::size_t sweep_at_ = 1024;
};

}  // namespace propfan::runtime
