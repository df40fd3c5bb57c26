// Interval arithmetic in 64 bits, which cannot overflow while all earlier values fit 32.
#include "backends/cuda/codegen/range_proof.h"

#include <algorithm>
#include <limits>

#include "core/dim_terms.h"

namespace propfan::cuda {
namespace {

using std::int64_t;
using Step = RangeProof::Step;

struct Interval {
  int64_t low;
  int64_t high;
};

Interval apply(Step step, Interval a, Interval b) {
  if (step == Step::below) return {0, std::max<int64_t>(a.high - 1, 0)};
  if (step == Step::sum) return {a.low + b.low, a.high + b.high};
  if (step == Step::difference) return {a.low - b.high, a.high - b.low};
  const auto corner = [&](int64_t x, int64_t y) { return step == Step::product ? x * y : floor_quotient(x, y); };
  const auto [low, high] =
      std::minmax({corner(a.low, b.low), corner(a.low, b.high), corner(a.high, b.low), corner(a.high, b.high)});
  return {low, high};
}

}  // namespace

RangeProof::Value RangeProof::add(const Dim& size) {
  const auto known = std::ranges::find(entries_, std::optional(size), &Entry::size);
  if (known != entries_.end()) return static_cast<Value>(known - entries_.begin());
  entries_.push_back({size});
  return entries_.size() - 1;
}

RangeProof::Value RangeProof::add(Step step, Value a, Value b) {
  entries_.push_back({std::nullopt, step, a, b});
  return entries_.size() - 1;
}

bool RangeProof::fits_32_bits(SymbolValues symbols) const {
  constexpr int64_t largest = std::numeric_limits<std::int32_t>::max();
  std::vector<Interval> intervals;
  intervals.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    const int64_t size = entry.size ? entry.size->evaluate(symbols) : 0;
    const Interval interval =
        entry.size ? Interval{size, size} : apply(entry.step, intervals[entry.a], intervals[entry.b]);
    if (interval.low < -largest || interval.high > largest) return false;
    intervals.push_back(interval);
  }
  return true;
}

}  // namespace propfan::cuda
