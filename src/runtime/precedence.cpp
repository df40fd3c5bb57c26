// The transitive closure of an order, and its reduction.
#include "runtime/precedence.h"

#include <algorithm>

namespace propfan::runtime {

std::vector<std::size_t> Precedence::add(std::vector<std::size_t> earlier) {
  const std::size_t step = before_.size();
  std::vector<std::uint64_t>& bits = before_.emplace_back((step / 64) + 1);
  std::size_t& chain = chains_.emplace_back(1);
  std::vector<std::size_t> direct;
  std::ranges::sort(earlier, std::greater<>());
  for (const std::size_t other : earlier) {
    if (precedes(other, step)) continue;
    direct.push_back(other);
    std::ranges::transform(before_[other], bits, bits.begin(), std::bit_or<>());
    bits[other / 64] |= std::uint64_t{1} << other % 64;
    chain = std::max(chain, chains_[other] + 1);
  }
  longest_chain_ = std::max(longest_chain_, chain);
  return direct;
}

}  // namespace propfan::runtime
