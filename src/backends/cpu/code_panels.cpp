// Packing is a transposition of words, which loses nothing, so the constant itself need not be kept.
#include "backends/cpu/code_panels.h"

#include <cstring>

#include "core/types.h"

namespace propfan::cpu {
namespace {

constexpr Index word_bytes = 4;

CodePanel form_of(const ir::QuantisedRows& rows) {
  return {.bits = rows.bits,
          .words = divide_up(rows.columns * rows.bits, 32),
          .block_words = divide_up(std::min(rows.block, rows.columns) * rows.bits, 32),
          .has_zero_points = rows.has_zero_points};
}

/// Calls `code(line, word)` for each word of a column's codes, and `number(line, index)` for each of its scales and
/// then zero points.
template <class Code, class Number>
void for_each_line(const CodePanel& form, const Code& code, const Number& number) {
  const Index blocks = form.blocks();
  for (Index block = 0, line = 0, word = 0; block < blocks; ++block) {
    for (Index head = 0; head < form.head_lines(); ++head) number(line++, (head * blocks) + block);
    for (const Index end = std::min(word + form.block_words, form.words); word < end; ++word) code(line++, word);
  }
}

}  // namespace

bool fits_code_panels(const ir::QuantisedRows& rows) { return rows.blocks() == 1 || rows.block * rows.bits % 32 == 0; }

CodePanels::CodePanels(const Resources& resources, ir::Expr constant, const ir::QuantisedRows& rows)
    : routines_(weight_code_routines(resources.simd)),
      rows_(rows),
      columns_(constant.dim(0).constant()),
      form_(form_of(rows_)),
      panel_floats_(form_.lines() * routines_.panel_width) {
  const Tensor& plain = ir::peek_value(constant->attributes);
  const auto* source = plain.data<const std::byte>();
  const Index width = routines_.panel_width;
  const auto pack = [&](float* packed) {
    Split(resources, count(), static_cast<double>(panel_floats_)).run([&](Index begin, Index end, int /*slot*/) {
      if (end * width > columns_) std::fill_n(packed + ((end - 1) * panel_floats_), panel_floats_, 0.0F);
      for (Index row = begin * width; row < std::min(end * width, columns_); ++row) {
        pack_row(source + (row * rows_.row_bytes()), row, packed);
      }
    });
  };
  const auto unpack = [self = *this](const float* packed, float* to) {
    for (Index row = 0; row < self.columns_; ++row) {
      self.restore_row(packed, row, reinterpret_cast<std::byte*>(to) + (row * self.rows_.row_bytes()));
    }
  };
  const std::string form = text("codes {} {} {} {} {} {}", columns_, rows_.columns, rows_.bits, rows_.block,
                                rows_.scale_type, rows_.has_zero_points);
  packed_ = resources.weights.get(plain, form, count() * panel_floats_, pack, unpack);
}

CodePanel CodePanels::operator[](Index panel) const {
  CodePanel result = form_;
  result.data = packed_.get() + (panel * panel_floats_);
  return result;
}

Index CodePanels::start_of(Index row) const {
  return (row / routines_.panel_width * panel_floats_) + (row % routines_.panel_width);
}

void CodePanels::pack_row(const std::byte* from, Index row, float* packed) const {
  const Index blocks = form_.blocks();
  const Index width = routines_.panel_width;
  std::vector<float> numbers(form_.head_lines() * blocks);
  convert(from + rows_.scales_offset(), rows_.scale_type, numbers.data(), DataType::float32, blocks);
  if (rows_.has_zero_points) {
    convert(from + rows_.zero_points_offset(), rows_.scale_type, &numbers[blocks], DataType::float32, blocks);
  }
  float* to = packed + start_of(row);
  for_each_line(
      form_, [&](Index line, Index word) { std::memcpy(to + (line * width), from + (word * word_bytes), word_bytes); },
      [&](Index line, Index index) { to[line * width] = numbers[index]; });
}

void CodePanels::restore_row(const float* packed, Index row, std::byte* to) const {
  const Index blocks = form_.blocks();
  const Index width = routines_.panel_width;
  std::vector<float> numbers(form_.head_lines() * blocks);
  const float* from = packed + start_of(row);
  std::memset(to, 0, rows_.row_bytes());
  for_each_line(
      form_, [&](Index line, Index word) { std::memcpy(to + (word * word_bytes), from + (line * width), word_bytes); },
      [&](Index line, Index index) { numbers[index] = from[line * width]; });
  convert(numbers.data(), DataType::float32, to + rows_.scales_offset(), rows_.scale_type, blocks, false);
  if (rows_.has_zero_points) {
    convert(&numbers[blocks], DataType::float32, to + rows_.zero_points_offset(), rows_.scale_type, blocks, false);
  }
}

}  // namespace propfan::cpu
