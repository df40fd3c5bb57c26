// The primitives that order elements: Sort and Suppress.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "eval/copy.h"
#include "eval/evaluate.h"
#include "eval/wide.h"

namespace propfan::eval {
namespace {

constexpr std::uint64_t top_bit = std::uint64_t{1} << 63U;

// Keys are in the order of their numbers. The two zeros have one key, and every NaN has the largest.
std::uint64_t key_of(std::uint64_t number) { return number; }
std::uint64_t key_of(std::int64_t number) { return static_cast<std::uint64_t>(number) ^ top_bit; }
std::uint64_t key_of(double number) {
  const std::uint64_t magnitude = std::bit_cast<std::uint64_t>(number) & ~top_bit;
  return scalar::is_nan(number) ? ~std::uint64_t{0} : std::signbit(number) ? top_bit - magnitude : top_bit + magnitude;
}

struct Entry {
  std::uint64_t key;
  std::int64_t index;

  friend bool operator<(const Entry& a, const Entry& b) {
    return a.key < b.key || (a.key == b.key && a.index < b.index);
  }
};

/// Finds the first entries of a row in time that is linear in its length.
class Ranking {
 public:
  explicit Ranking(std::int64_t count) : count_(count) {}

  /// Keys are xored with `flip`. The result may have more than the count.
  template <class T>
  const std::vector<Entry>& rank(std::span<const T> row, std::uint64_t flip) {
    // Entries gather, in the order of their indices, until they are worth cutting back to the count.
    const std::int64_t room = std::min(std::ssize(row), 3 * count_ + 32);
    entries_.resize(room);
    for (std::int64_t index = 0; index < room; ++index) entries_[index] = {key_of(row[index]) ^ flip, index};
    for (std::int64_t index = room; index < std::ssize(row);) {
      const std::uint64_t bound = cut();
      entries_.resize(room);
      std::int64_t size = count_;
      for (; index < std::ssize(row) && size < room; ++index) {
        entries_[size] = {key_of(row[index]) ^ flip, index};
        size += entries_[size].key < bound ? 1 : 0;
      }
      entries_.resize(size);
    }
    if (std::ssize(entries_) > count_ + count_ / 4) cut();
    entries_.size() < 256 ? std::sort(entries_.begin(), entries_.end()) : radix_sort();
    return entries_;
  }

 private:
  /// Keeps the best `count_` in their order, and returns the key of the worst of them.
  std::uint64_t cut() {
    spare_ = entries_;
    std::nth_element(spare_.begin(), spare_.begin() + count_ - 1, spare_.end());
    const Entry last = spare_[count_ - 1];
    std::size_t size = 0;
    for (const Entry entry : entries_) {
      entries_[size] = entry;
      size += last < entry ? 0 : 1;
    }
    entries_.resize(size);
    return last.key;
  }

  /// Stable, from the lowest byte up. Widening leaves many bytes the same in all keys.
  void radix_sort() {
    std::uint64_t varying = 0;
    for (const Entry& entry : entries_) varying |= entry.key ^ entries_[0].key;
    spare_.resize(entries_.size());
    for (int shift = std::countr_zero(varying); shift < std::bit_width(varying); shift += 8) {
      std::array<std::size_t, 256> starts{};
      for (const Entry& entry : entries_) ++starts[entry.key >> shift & 255U];
      std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), std::size_t{0});
      for (const Entry& entry : entries_) spare_[starts[entry.key >> shift & 255U]++] = entry;
      entries_.swap(spare_);
    }
  }

  std::int64_t count_;
  std::vector<Entry> entries_;
  std::vector<Entry> spare_;
};

struct Box {
  float top, left, bottom, right;

  [[nodiscard]] float area(float margin) const { return (bottom - top + margin) * (right - left + margin); }
};

bool overlap_exceeds(const Box& a, const Box& b, float limit, float margin) {
  const float height = std::min(a.bottom, b.bottom) - std::max(a.top, b.top);
  const float width = std::min(a.right, b.right) - std::max(a.left, b.left);
  if (std::min(height, width) <= 0) return false;
  const float shared = height * width;
  return shared / (a.area(margin) + b.area(margin) - shared) > limit;
}

}  // namespace

void sort_rows(const SortedRows& how, const void* from, void* to, std::int64_t* indices) {
  const DataType type = how.type;
  const std::int64_t length = how.length;
  const std::int64_t count = how.count;
  const std::uint64_t flip = how.descending ? ~std::uint64_t{0} : 0;
  PROPFAN_ASSERT(count <= length);
  Ranking ranking(count);
  with_wide_type(type, [&]<class T>(T) {
    std::vector<T> values(length);
    for (std::int64_t row = 0; row < how.rows; ++row) {
      const void* source = element_at(from, type, row * length);
      convert(source, type, values.data(), type_of<T>, length);
      const std::vector<Entry>& order = ranking.rank<T>(values, flip);
      for (std::int64_t place = 0; place < count; ++place) {
        indices[row * count + place] = order[place].index;
        copy_elements(type, element_at(source, type, order[place].index), element_at(to, type, row * count + place), 1);
      }
    }
  });
}

void sort(const Call& call) {
  const std::int64_t count = call.output_shape().back();
  sort_rows({.type = call.output_type(),
             .rows = element_count(call.output_shape()) / count,
             .length = call.input_shape(0).back(),
             .count = count,
             .descending = call.attributes().flag("descending")},
            call.inputs[0], call.outputs[0], static_cast<std::int64_t*>(call.outputs[1]));
}

void suppress(const Call& call, const std::function<void()>& checkpoint) {
  constexpr std::size_t pairs_per_checkpoint = 1 << 20;
  const Shape shape = call.output_shape();
  const auto* boxes = static_cast<const Box*>(call.inputs[0]);
  const auto* valid = static_cast<const std::uint8_t*>(call.inputs[1]);
  const float limit = *static_cast<const float*>(call.inputs[2]);
  const ir::Attributes& attributes = call.attributes();
  const std::int64_t wanted = attributes.has("wanted") ? attributes.dim("wanted").evaluate(call.symbols) : shape[1];
  const auto margin = static_cast<float>(attributes.has("margin") ? attributes.real("margin") : 0);
  auto* result = static_cast<std::uint8_t*>(call.outputs[0]);
  std::fill_n(result, element_count(shape), 0);
  std::vector<Box> kept;
  std::size_t pairs = 0;
  for (std::int64_t group = 0; group < shape[0]; ++group) {
    kept.clear();
    for (std::int64_t index = group * shape[1]; index < (group + 1) * shape[1] && std::ssize(kept) < wanted; ++index) {
      if (valid[index] == 0) continue;
      pairs += kept.size();
      if (checkpoint && pairs > pairs_per_checkpoint) {
        pairs = 0;
        checkpoint();
      }
      const Box box = boxes[index];
      if (std::ranges::any_of(kept, [&](const Box& other) { return overlap_exceeds(other, box, limit, margin); })) {
        continue;
      }
      result[index] = 1;
      kept.push_back(box);
    }
  }
}

}  // namespace propfan::eval
