// The named parameters of a node.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "core/dim.h"
#include "propfan/tensor.h"

namespace propfan::ir {

using Ints = std::vector<std::int64_t>;

/// A single Dim is stored as Dims of one, a DataType as its number, and a list of strings or floats as a Tensor.
using Attribute = std::variant<std::int64_t, double, std::string, Ints, Dims, Tensor>;

/// Kept sorted by name. Reading one that is missing or of another kind throws.
class Attributes {
 public:
  Attributes();
  Attributes(const Attributes& other);
  Attributes(Attributes&& other) noexcept;
  Attributes& operator=(const Attributes& other);
  Attributes& operator=(Attributes&& other) noexcept;
  ~Attributes();

  Attributes& set(std::string_view name, Attribute value);
  Attributes& set_int(std::string_view name, std::int64_t value);
  Attributes& set_real(std::string_view name, double value);
  Attributes& set_text(std::string_view name, std::string_view value);
  Attributes& set_ints(std::string_view name, const Ints& value);
  Attributes& set_dims(std::string_view name, const Dims& value);
  Attributes& set_dim(std::string_view name, const Dim& value);
  Attributes& set_type(std::string_view name, DataType value);
  Attributes& set_tensor(std::string_view name, const Tensor& value);

  [[nodiscard]] bool has(std::string_view name) const;
  [[nodiscard]] std::int64_t integer(std::string_view name) const;
  [[nodiscard]] bool flag(std::string_view name) const { return integer(name) != 0; }
  [[nodiscard]] double real(std::string_view name) const;
  [[nodiscard]] const std::string& text(std::string_view name) const;
  [[nodiscard]] const Ints& ints(std::string_view name) const;
  [[nodiscard]] const Dims& dims(std::string_view name) const;
  [[nodiscard]] const Dim& dim(std::string_view name) const;
  [[nodiscard]] DataType type(std::string_view name) const;
  [[nodiscard]] const Tensor& tensor(std::string_view name) const;

  [[nodiscard]] const std::vector<std::pair<std::string, Attribute>>& items() const { return items_; }
  /// Small tensors count by content, large ones by address.
  [[nodiscard]] std::uint64_t hash() const;
  friend bool operator==(const Attributes& a, const Attributes& b);

 private:
  std::vector<std::pair<std::string, Attribute>> items_;
};

}  // namespace propfan::ir
