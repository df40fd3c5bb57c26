// Each item starts with a head: a major type in three bits, and a number in five bits or in the bytes that follow.
#include "formats/cbor.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/types.h"

namespace propfan::formats::cbor {
namespace {

enum Head : std::uint8_t {
  major_bits = 0xe0,
  positive = 0x00,
  negative = 0x20,
  byte_string = 0x40,
  text_string = 0x60,
  list = 0x80,
  pairs = 0xa0,
  tag = 0xc0,
  no = 0xf4,
  yes = 0xf5,
  nothing = 0xf6,
  float16 = 0xf9,
  float32 = 0xfa,
  float64 = 0xfb,
};

/// In the head's five bits, this and the next three numbers say that 1, 2, 4 or 8 bytes follow.
constexpr unsigned first_long = 24;

Encoded big_endian(unsigned first, std::uint64_t number, unsigned width) {
  Encoded result = {std::string(1, static_cast<char>(first))};
  while (width-- > 0) result.bytes += static_cast<char>(number >> (8 * width));
  return result;
}

Encoded head(Head major, std::uint64_t number) {
  if (number < first_long) return big_endian(major | number, 0, 0);
  const unsigned width = std::bit_ceil((static_cast<unsigned>(std::bit_width(number)) + 7) / 8);
  return big_endian(major | (first_long + std::countr_zero(width)), number, width);
}

Encoded string(Head major, std::string_view value) {
  Encoded result = head(major, value.size());
  result.bytes += value;
  return result;
}

void expect(bool condition, const char* what) {
  if (!condition) fail(ErrorCode::invalid_engine, "expected {} in its CBOR", what);
}

std::string_view take(std::string_view& rest, std::uint64_t count) {
  expect(count <= rest.size(), "more bytes");
  return std::exchange(rest, rest.substr(count)).substr(0, count);
}

}  // namespace

Encoded null() { return big_endian(nothing, 0, 0); }
Encoded boolean(bool value) { return big_endian(value ? yes : no, 0, 0); }
Encoded integer(std::int64_t value) { return value < 0 ? head(negative, ~value) : head(positive, value); }
Encoded count(std::uint64_t value) { return head(positive, value); }
Encoded real(double value) { return big_endian(float64, std::bit_cast<std::uint64_t>(value), 8); }
Encoded bytes(std::string_view value) { return string(byte_string, value); }

Encoded name(std::string_view value) {
  const bool is_ascii = std::ranges::all_of(value, [](unsigned char c) { return c < 0x80; });
  return string(is_ascii ? text_string : byte_string, value);
}

Encoded array(const std::vector<Encoded>& items) {
  Encoded result = head(list, items.size());
  for (const Encoded& item : items) result.bytes += item.bytes;
  return result;
}

Encoded map(const Fields& fields) {
  Encoded result = head(pairs, fields.size());
  for (const auto& [key, value] : fields) result.bytes.append(name(key).bytes).append(value.bytes);
  return result;
}

Item Item::parse(std::span<const std::byte> bytes, std::size_t deepest) {
  std::string_view rest(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  Item item;
  item.read(rest, deepest);
  expect(rest.empty(), "one item");
  return item;
}

void Item::read(std::string_view& rest, std::size_t levels) {
  head_ = static_cast<std::uint8_t>(take(rest, 1)[0]);
  const unsigned major = head_ & major_bits;
  const unsigned small = head_ - major;
  expect(major != tag && small < first_long + 4, "no tags and no indefinite lengths");
  if (small < first_long) number_ = small;
  for (const unsigned char byte : take(rest, small < first_long ? 0 : 1U << (small - first_long))) {
    number_ = number_ << 8U | byte;
  }
  if (is_name()) content_ = take(rest, number_);
  if (major != list && major != pairs) return;
  expect(levels > 0, "less nesting");
  expect(number_ <= rest.size(), "more bytes");
  const std::size_t total = major == pairs ? 2 * number_ : number_;
  // Memory follows what is there, not what is stated.
  items_.reserve(std::min<std::size_t>(total, 32));
  while (items_.size() < total) items_.emplace_back().read(rest, levels - 1);
}

bool Item::is_null() const { return head_ == nothing; }
bool Item::is_name() const { return (head_ & major_bits) == byte_string || (head_ & major_bits) == text_string; }

bool Item::boolean() const {
  expect(head_ == no || head_ == yes, "true or false");
  return head_ == yes;
}

std::int64_t Item::integer() const {
  expect(head_ < byte_string && std::in_range<std::int64_t>(number_), "an integer of 64 bits");
  return static_cast<std::int64_t>(head_ < negative ? number_ : ~number_);
}

std::uint64_t Item::count() const {
  expect(head_ < negative, "an integer that is not negative");
  return number_;
}

double Item::real() const {
  expect(head_ >= float16 && head_ <= float64, "a float");
  constexpr DataType types[] = {DataType::float16, DataType::float32, DataType::float64};
  double value = 0;
  convert(&number_, types[head_ - float16], &value, DataType::float64, 1);
  return value;
}

std::string_view Item::name() const {
  expect(is_name(), "a string");
  return content_;
}

std::span<const Item> Item::items() const {
  expect((head_ & major_bits) == list, "an array");
  return items_;
}

const Item& Item::at(std::size_t index) const {
  expect(index < items().size(), "a longer array");
  return items_[index];
}

std::span<const Item> Item::fields() const {
  expect((head_ & major_bits) == pairs, "a map");
  return items_;
}

const Item* Item::find(std::string_view key) const {
  for (std::size_t i = 0; i < fields().size(); i += 2) {
    if (items_[i].content_ == key) return &items_[i + 1];
  }
  return nullptr;
}

const Item& Item::at(std::string_view key) const {
  const Item* const found = find(key);
  if (found == nullptr) fail(ErrorCode::invalid_engine, "it lacks the key '{}'", key);
  return *found;
}

}  // namespace propfan::formats::cbor
