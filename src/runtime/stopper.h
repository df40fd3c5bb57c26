// Ends a run early, at its deadline or when the caller asks.
#pragma once

#include <functional>
#include <optional>

namespace propfan::runtime {

class Stopper {
 public:
  /// The time of one run. Outside it, `check` does nothing.
  class Scope {
   public:
    explicit Scope(Stopper& stopper) : stopper_(stopper) { stopper.restart(); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { stopper_.watching_ = false; }

   private:
    Stopper& stopper_;
  };

  /// Inside a Scope: another run starts now.
  void restart();
  /// Throws ErrorCode::timed_out or ErrorCode::cancelled if the run is to end.
  void check() const {
    if (watching_) check_conditions();
  }

  std::optional<double> timeout;  // seconds
  std::function<bool()> should_stop;

 private:
  void check_conditions() const;

  double deadline_ = 0;
  bool watching_ = false;
};

}  // namespace propfan::runtime
