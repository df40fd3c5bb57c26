// Joining, splitting, filtering and counting strings.
#include <algorithm>
#include <bit>
#include <clocale>
#include <cwctype>
#include <map>
#include <set>
#include <utility>

#include "core/types.h"
#include "eval/host/functions.h"

namespace propfan::eval::host {
namespace {

void append_utf8(std::string& bytes, std::uint32_t point) {
  const int extra = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  const std::uint32_t marker = extra == 0 ? 0 : 0xff80U >> extra;
  bytes.push_back(static_cast<char>(marker | (point >> (6 * extra))));
  for (int rest = extra - 1; rest >= 0; --rest)
    bytes.push_back(static_cast<char>(0x80 | ((point >> (6 * rest)) & 0x3f)));
}

std::wstring decode_utf8(const std::string& bytes) {
  std::wstring points;
  for (std::size_t index = 0; index < bytes.size();) {
    const auto first = static_cast<unsigned char>(bytes[index++]);
    const int ones = std::countl_one(first);
    bool valid = ones != 1 && ones <= 4;
    std::uint32_t point = first & (0x7fU >> ones);
    for (int extra = 1; valid && extra < ones; ++extra) {
      valid = index < bytes.size() && (bytes[index] & 0xc0) == 0x80;
      point = (point << 6U) | (bytes[index++] & 0x3fU);
    }
    if (!valid) fail(ErrorCode::invalid_input, "expected UTF-8, but byte {} of a string is not", index - 1);
    points.push_back(static_cast<wchar_t>(point));
  }
  return points;
}

std::string change_case(const std::string& bytes, bool upper) {
  // The C library's Unicode tables, without touching the process's locale. Only ASCII changes where they are missing.
  static const locale_t unicode = [] {
    const locale_t found = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
    return found != nullptr ? found : newlocale(LC_CTYPE_MASK, "C", nullptr);
  }();
  std::string changed;
  for (const wchar_t point : decode_utf8(bytes)) {
    append_utf8(changed, upper ? towupper_l(point, unicode) : towlower_l(point, unicode));
  }
  return changed;
}

/// With no delimiter, runs of white space separate the parts.
std::vector<std::string_view> split(std::string_view rest, std::string_view delimiter, std::int64_t most) {
  constexpr std::string_view spaces = " \t\n\v\f\r";
  std::vector<std::string_view> parts;
  while (true) {
    if (delimiter.empty()) {
      rest.remove_prefix(std::min(rest.find_first_not_of(spaces), rest.size()));
      if (rest.empty()) return parts;
    }
    std::size_t end = delimiter.empty() ? rest.find_first_of(spaces) : rest.find(delimiter);
    if (std::ssize(parts) == most) end = std::string_view::npos;
    parts.push_back(rest.substr(0, end));
    if (end == std::string_view::npos) return parts;
    rest.remove_prefix(end + delimiter.size());
  }
}

}  // namespace

Results string_concat(const Arguments& arguments) {
  const Tensor result(DataType::string, arguments.tensor(0).shape());
  if (arguments.tensor(1).shape() != result.shape()) fail(ErrorCode::invalid_input, "the operands differ in shape");
  std::ranges::transform(strings_of(arguments.tensor(0)), strings_of(arguments.tensor(1)), result.data<std::string>(),
                         std::plus<>());
  return {result};
}

Results string_split(const Arguments& arguments) {
  const Tensor& x = arguments.tensor(0);
  std::vector<std::vector<std::string_view>> rows;
  Shape counts;
  for (const std::string& string : strings_of(x)) {
    rows.push_back(split(string, arguments.attributes().text("delimiter"), arguments.attributes().integer("most")));
    counts.push_back(std::ssize(rows.back()));
  }
  Shape shape = x.shape();
  shape.push_back(counts.empty() ? 0 : std::ranges::max(counts));
  const Tensor parts(DataType::string, shape);
  for (std::size_t row = 0; row < rows.size(); ++row) {
    std::ranges::copy(rows[row], parts.data<std::string>() + row * shape.back());
  }
  return {parts, make_integers(DataType::int64, x.shape(), counts)};
}

Results string_normalize(const Arguments& arguments) {
  const std::string& action = arguments.attributes().text("case");
  const bool case_sensitive = arguments.attributes().flag("case_sensitive");
  const auto key = [&](const std::string& word) { return case_sensitive ? word : change_case(word, false); };
  std::set<std::string> stop_words;
  for (const std::string& word : strings_of(arguments.attributes().tensor("stop_words"))) stop_words.insert(key(word));

  std::vector<std::string> kept;
  for (const std::string& word : strings_of(arguments.tensor(0))) {
    if (!stop_words.contains(key(word))) kept.push_back(action == "NONE" ? word : change_case(word, action == "UPPER"));
  }
  Shape shape = arguments.tensor(0, 1).shape();
  if (element_count(shape) != shape.back()) fail(ErrorCode::invalid_input, "expected one row of strings");
  shape.back() = std::max<std::int64_t>(std::ssize(kept), 1);
  const Tensor result(DataType::string, shape);
  std::ranges::move(kept, result.data<std::string>());
  return {result};
}

Results count_grams(const Arguments& arguments) {
  const ir::Attributes& attributes = arguments.attributes();
  const ir::Ints& lengths = attributes.ints("lengths");
  const ir::Ints& columns = attributes.ints("columns");
  std::map<std::vector<std::string_view>, std::int64_t> column_of;
  const auto expect = [](bool condition) {
    if (!condition) fail(ErrorCode::invalid_input, "the n-grams' lengths and columns do not fit their pool");
  };
  expect(!columns.empty() && columns.size() == lengths.size());
  std::span<std::string> pool = strings_of(arguments.tensor(1));
  for (std::size_t gram = 0; gram < lengths.size(); pool = pool.subspan(lengths[gram++])) {
    expect(lengths[gram] >= 0 && lengths[gram] <= std::ssize(pool));
    expect(columns[gram] >= 0 && columns[gram] < std::numeric_limits<std::int64_t>::max());
    column_of[{pool.begin(), pool.begin() + lengths[gram]}] = columns[gram];
  }

  const std::span<std::string> tokens = strings_of(arguments.tensor(0));
  Shape shape = arguments.tensor(0, 1).shape();
  const std::int64_t size = std::exchange(shape.back(), std::ranges::max(columns) + 1);
  const Tensor counts = zeros(DataType::float32, shape);
  const std::int64_t shortest = attributes.integer("shortest");
  const std::int64_t longest = std::min(attributes.integer("longest"), lengths.back());
  const std::int64_t most_skipped = std::min(attributes.integer("most_skipped"), size);
  for (std::int64_t start = 0; start < std::ssize(tokens); ++start) {
    const std::int64_t row = start / size;
    for (std::int64_t skipped = 0; skipped <= most_skipped; ++skipped) {
      std::vector<std::string_view> gram;
      for (std::int64_t place = start; place < (row + 1) * size && std::ssize(gram) < longest; place += skipped + 1) {
        gram.emplace_back(tokens[place]);
        // A single token counts once, however many are skipped after it.
        if (std::ssize(gram) < shortest || (gram.size() == 1 && skipped > 0)) continue;
        const auto found = column_of.find(gram);
        if (found != column_of.end()) ++counts.data<float>()[row * shape.back() + found->second];
      }
    }
  }
  return {counts};
}

}  // namespace propfan::eval::host
