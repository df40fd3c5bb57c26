// The part of CBOR (RFC 8949) that engine files use. nlohmann::json reads it too, but recurses without a limit, and
// allocates in its destructor, which ends the process when memory has run out.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace propfan::formats::cbor {

/// An item in its written form.
struct Encoded {
  std::string bytes;
};

using Fields = std::vector<std::pair<std::string_view, Encoded>>;

Encoded null();
Encoded boolean(bool value);
Encoded integer(std::int64_t value);
Encoded count(std::uint64_t value);
Encoded real(double value);
Encoded bytes(std::string_view value);
/// Text if it is ASCII, else bytes: CBOR's text must be UTF-8, which a model's names need not be.
Encoded name(std::string_view value);
Encoded array(const std::vector<Encoded>& items);
Encoded map(const Fields& fields);

template <class Items, class Function>
Encoded array(const Items& items, const Function& encode) {
  std::vector<Encoded> encoded;
  for (const auto& item : items) encoded.push_back(encode(item));
  return array(encoded);
}

/// A parsed item, which points into the bytes. All of this throws ErrorCode::invalid_engine where they do not fit.
class Item {
 public:
  static Item parse(std::span<const std::byte> bytes, std::size_t deepest);

  [[nodiscard]] bool is_null() const;
  [[nodiscard]] bool is_name() const;

  [[nodiscard]] bool boolean() const;
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] std::uint64_t count() const;
  [[nodiscard]] double real() const;
  /// Text or bytes.
  [[nodiscard]] std::string_view name() const;

  // Of an array.
  [[nodiscard]] std::span<const Item> items() const;
  [[nodiscard]] const Item& at(std::size_t index) const;

  // Of a map: keys and values in turn; a value or null; a value.
  [[nodiscard]] std::span<const Item> fields() const;
  [[nodiscard]] const Item* find(std::string_view key) const;
  [[nodiscard]] const Item& at(std::string_view key) const;

 private:
  void read(std::string_view& rest, std::size_t levels);

  std::uint8_t head_ = 0;
  std::uint64_t number_ = 0;  // the head's argument
  std::string_view content_;
  std::vector<Item> items_;
};

}  // namespace propfan::formats::cbor
