// Writing and reading many Dims, with each long part that they share written once.
#pragma once

#include <unordered_map>
#include <utility>

#include "core/dim_terms.h"

namespace propfan {

/// For people: a short formula in full, and a long one as a name such as "size_3fa2c1". Shapes are written so.
std::string brief(const Dim& dim);

class DimWriter {
 public:
  enum class Style : std::uint8_t {
    numbers,  // "d3" is the fourth definition
    brief,    // the names of `brief`, and definitions that begin with theirs
  };
  explicit DimWriter(Style style = Style::numbers) : style_(style) {}

  /// A short formula in full. A long one is defined, if it is not yet, and named.
  std::string write(const Dim& dim);
  /// Each uses only those before it.
  [[nodiscard]] const std::vector<std::string>& definitions() const { return definitions_; }

 private:
  using Numbers = std::unordered_map<Dim, std::size_t, DimHash>;
  std::string name(const Dim& dim);
  Numbers::iterator define(const Dim& dim);

  Style style_;
  Numbers numbers_;
  std::vector<std::string> definitions_;
};

/// Reads the style `numbers`. Throws ErrorCode::invalid_engine.
class DimReader {
 public:
  void define(std::string_view text);
  Dim read(std::string_view text);
  /// Each mention of a symbol since the last call.
  Dims take_symbols() { return std::exchange(symbols_, {}); }

 private:
  Dims definitions_;
  Dims symbols_;
};

}  // namespace propfan
