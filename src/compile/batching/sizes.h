// A graph's sizes in terms of the number of rows in a batch.
#pragma once

#include <map>
#include <optional>

#include "core/dim_walk.h"

namespace propfan::compile::batching {

/// The number of rows, which is at least 1. Every other symbol has the same value in a batch as for one row alone.
Dim row_count();
/// Whether it is free of the number of rows.
bool is_fixed(const Dim& size);
/// The fixed k for which `size` is `row_count() * k`, if there is one.
std::optional<Dim> per_row(const Dim& size);

/// Translates the sizes of one graph.
class Sizes {
 public:
  Sizes();
  Sizes(const Sizes&) = delete;
  Sizes& operator=(const Sizes&) = delete;

  /// Has no effect on anything but a symbol that has no meaning yet.
  void define(const Dim& symbol, const Dim& meaning);

  /// All its symbols must be defined.
  Dim operator()(const Dim& size);
  Dims operator()(Dims sizes);

 private:
  std::map<int, Dim> meanings_;
  DimRewriter translate_;
};

}  // namespace propfan::compile::batching
