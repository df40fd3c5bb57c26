// Which steps of a list must end before which others start. Those with no order between them can run side by side.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace propfan::runtime {

/// It takes memory that is quadratic in the number of steps.
class Precedence {
 public:
  /// Appends a step that follows these earlier ones, and returns those of them that no other follows, latest first.
  std::vector<std::size_t> add(std::vector<std::size_t> earlier);

  /// Directly or through others. `a` is the earlier in the list.
  [[nodiscard]] bool precedes(std::size_t a, std::size_t b) const { return (before_[b][a / 64] >> a % 64 & 1) != 0; }
  /// The most steps that must run one after another.
  [[nodiscard]] std::size_t longest_chain() const { return longest_chain_; }

 private:
  std::vector<std::vector<std::uint64_t>> before_;  // by step, a bit for each earlier one
  std::vector<std::size_t> chains_;                 // by step, the longest that ends with it
  std::size_t longest_chain_ = 0;
};

}  // namespace propfan::runtime
