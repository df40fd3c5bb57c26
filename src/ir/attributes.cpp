// Storing, reading and comparing attributes.
#include "ir/attributes.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/error.h"
#include "core/hash.h"
#include "core/types.h"
#include "ir/constant_reads.h"

namespace propfan::ir {
namespace {

using Items = std::vector<std::pair<std::string, Attribute>>;

template <class T>
const T& get(const Items& items, std::string_view name) {
  for (const auto& [key, value] : items) {
    if (key == name && std::holds_alternative<T>(value)) return std::get<T>(value);
  }
  fail(ErrorCode::invalid_model, "the attribute '{}' is missing or of the wrong kind", name);
}

bool counts_by_content(const Tensor& tensor) { return tensor.type() != DataType::string && tensor.bytes() <= 1024; }

std::uint64_t hash_of(const Attribute& value) {
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return static_cast<std::uint64_t>(*integer);
  if (const auto* real = std::get_if<double>(&value)) return std::bit_cast<std::uint64_t>(*real);
  if (const auto* string = std::get_if<std::string>(&value)) return hash_text(*string);
  if (const auto* ints = std::get_if<Ints>(&value)) return hash_bytes(std::as_bytes(std::span(*ints)));
  if (const auto* tensor = std::get_if<Tensor>(&value)) {
    return counts_by_content(*tensor) ? hash_bytes({tensor->data<const std::byte>(), tensor->bytes()})
                                      : reinterpret_cast<std::uintptr_t>(tensor->data());
  }
  std::uint64_t hash = 1;
  for (const Dim& dim : std::get<Dims>(value)) hash = hash_combine(hash, dim.hash());
  return hash;
}

bool same(const Attribute& a, const Attribute& b) {
  if (a.index() != b.index()) return false;
  if (const auto* string = std::get_if<std::string>(&a)) return *string == std::get<std::string>(b);
  if (const auto* ints = std::get_if<Ints>(&a)) return *ints == std::get<Ints>(b);
  if (const auto* dims = std::get_if<Dims>(&a)) return *dims == std::get<Dims>(b);
  if (const auto* x = std::get_if<Tensor>(&a)) {
    const auto& y = std::get<Tensor>(b);
    if (x->type() != y.type() || x->shape() != y.shape()) return false;
    return x->data() == y.data() || x->size() == 0 ||
           (counts_by_content(*x) && std::memcmp(x->data(), y.data(), y.bytes()) == 0);
  }
  return hash_of(a) == hash_of(b);  // numbers hash to their own bits
}

}  // namespace

// Out of line, so that the files that build nodes do not each compile the variant's members.
Attributes::Attributes() = default;
Attributes::Attributes(const Attributes& other) = default;
Attributes::Attributes(Attributes&& other) noexcept = default;
Attributes& Attributes::operator=(const Attributes& other) = default;
Attributes& Attributes::operator=(Attributes&& other) noexcept = default;
Attributes::~Attributes() = default;

Attributes& Attributes::set(std::string_view name, Attribute value) {
  const auto place = std::ranges::find_if(items_, [&](const auto& item) { return item.first >= name; });
  if (place != items_.end() && place->first == name) {
    place->second = std::move(value);
  } else {
    items_.emplace(place, name, std::move(value));
  }
  return *this;
}

Attributes& Attributes::set_int(std::string_view name, std::int64_t value) { return set(name, value); }
Attributes& Attributes::set_real(std::string_view name, double value) { return set(name, value); }
Attributes& Attributes::set_text(std::string_view name, std::string_view value) {
  return set(name, std::string(value));
}
Attributes& Attributes::set_ints(std::string_view name, const Ints& value) { return set(name, value); }
Attributes& Attributes::set_dims(std::string_view name, const Dims& value) { return set(name, value); }
Attributes& Attributes::set_dim(std::string_view name, const Dim& value) { return set(name, Dims{value}); }
Attributes& Attributes::set_type(std::string_view name, DataType value) {
  return set_int(name, static_cast<std::int64_t>(value));
}
Attributes& Attributes::set_tensor(std::string_view name, const Tensor& value) { return set(name, value); }

bool Attributes::has(std::string_view name) const {
  return std::ranges::any_of(items_, [&](const auto& item) { return item.first == name; });
}

std::int64_t Attributes::integer(std::string_view name) const { return get<std::int64_t>(items_, name); }
double Attributes::real(std::string_view name) const { return get<double>(items_, name); }
const std::string& Attributes::text(std::string_view name) const { return get<std::string>(items_, name); }
const Ints& Attributes::ints(std::string_view name) const { return get<Ints>(items_, name); }
const Dims& Attributes::dims(std::string_view name) const { return get<Dims>(items_, name); }

const Tensor& Attributes::tensor(std::string_view name) const {
  const auto& tensor = get<Tensor>(items_, name);
  ReadObserver::notify(tensor);
  return tensor;
}

const Dim& Attributes::dim(std::string_view name) const {
  const Dims& list = dims(name);
  if (list.size() != 1) fail(ErrorCode::invalid_model, "the attribute '{}' must hold one size", name);
  return list[0];
}

DataType Attributes::type(std::string_view name) const {
  const std::int64_t number = integer(name);
  if (!is_data_type(number)) fail(ErrorCode::unsupported, "the data type number {} is not supported", number);
  return static_cast<DataType>(number);
}

std::uint64_t Attributes::hash() const {
  std::uint64_t hash = 0;
  for (const auto& item : items_) hash = hash_combine(hash, hash_of(item.second));
  return hash;
}

bool operator==(const Attributes& a, const Attributes& b) {
  return std::ranges::equal(
      a.items_, b.items_, [](const auto& x, const auto& y) { return x.first == y.first && same(x.second, y.second); });
}

}  // namespace propfan::ir
