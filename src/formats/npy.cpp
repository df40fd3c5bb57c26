// Reads and writes .npy: a magic string, a Python dict that describes the array, then its elements.
#include "formats/npy.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/types.h"

namespace propfan::formats {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view magic = "\x93NUMPY";
constexpr std::size_t highest_rank = 64;  // NumPy's own limit

struct NumpyType {
  std::string_view code;
  DataType type;
};

constexpr std::array<NumpyType, 12> numpy_types = {{
    {"b1", DataType::boolean},
    {"i1", DataType::int8},
    {"i2", DataType::int16},
    {"i4", DataType::int32},
    {"i8", DataType::int64},
    {"u1", DataType::uint8},
    {"u2", DataType::uint16},
    {"u4", DataType::uint32},
    {"u8", DataType::uint64},
    {"f2", DataType::float16},
    {"f4", DataType::float32},
    {"f8", DataType::float64},
}};

std::optional<std::string_view> numpy_code(DataType type) {
  const auto* const found = std::ranges::find(numpy_types, type, &NumpyType::type);
  return found == numpy_types.end() ? std::nullopt : std::optional(found->code);
}

struct Header {
  std::string_view description;  // such as "<f4": byte order, kind, size
  bool fortran_order = false;
  Shape shape;
  std::string_view data;
};

[[noreturn]] void fail_header() {
  fail(ErrorCode::invalid_input, "the header of this .npy data is damaged or cut off");
}

/// The text of the dict from a key's value on.
std::string_view value_of(std::string_view dict, std::string_view key) {
  std::size_t at = dict.find(key);
  if (at != std::string_view::npos) at = dict.find(':', at);
  if (at != std::string_view::npos) at = dict.find_first_not_of(' ', at + 1);
  if (at == std::string_view::npos) fail_header();
  return dict.substr(at);
}

Shape parse_tuple(std::string_view tuple) {
  Shape shape;
  if (tuple.front() != '(') fail_header();
  for (std::size_t at = 1; shape.size() <= highest_rank;) {
    // Python 2 wrote sizes as "3L".
    at = tuple.find_first_not_of(" ,L", at);
    if (at == std::string_view::npos) break;
    if (tuple[at] == ')') return shape;
    const auto [end, problem] = std::from_chars(&tuple[at], tuple.data() + tuple.size(), shape.emplace_back());
    if (problem != std::errc() || shape.back() < 0) break;
    at = static_cast<std::size_t>(end - tuple.data());
  }
  fail_header();
}

Header parse_header(std::string_view file) {
  constexpr std::size_t length_at = magic.size() + 2;
  if (file.size() < length_at + 4) fail_header();
  const int version = static_cast<unsigned char>(file[magic.size()]);
  if (version < 1 || version > 3) fail(ErrorCode::invalid_input, "expected .npy format 1 to 3, got {}", version);
  const std::size_t length_bytes = version == 1 ? 2 : 4;
  std::uint32_t length = 0;
  std::memcpy(&length, &file[length_at], length_bytes);
  file.remove_prefix(length_at + length_bytes);
  if (length > file.size()) fail_header();
  const std::string_view dict = file.substr(0, length);
  const std::string_view description = value_of(dict, "descr");
  if (description.front() == '[') fail(ErrorCode::invalid_input, "expected a plain array, got one with named fields");
  const std::size_t closing_quote = description.find(description.front(), 1);
  if (closing_quote == std::string_view::npos || closing_quote < 3) fail_header();
  return {description.substr(1, closing_quote - 1), value_of(dict, "fortran_order").starts_with("True"),
          parse_tuple(value_of(dict, "shape")), file.substr(length)};
}

/// The type of the elements, and the bytes that each takes in the file.
std::pair<DataType, std::size_t> element_of(std::string_view description, DataType expected) {
  const std::string_view code = description.substr(1);
  const auto* const known = std::ranges::find(numpy_types, code, &NumpyType::code);
  if (known != numpy_types.end()) return {known->type, size_of(known->type)};
  std::uint32_t size = 0;
  std::from_chars(code.data() + 1, code.data() + code.size(), size);
  if (code[0] == 'S' && size > 0) return {DataType::string, size};
  if (code[0] == 'U' && size > 0) return {DataType::string, size * sizeof(char32_t)};
  if (code[0] == 'O')
    fail(ErrorCode::invalid_input, "the array holds pickled Python objects; convert it with astype first");
  const bool foreign = expected != DataType::undefined && expected != DataType::string && !numpy_code(expected);
  // ml_dtypes describes float8_e5m2 as "f1", and its other types as void.
  const bool untyped = code[0] == 'V' || (code == "f1" && expected == DataType::float8e5m2);
  if (foreign && untyped && size == size_of(expected)) return {expected, size};
  fail(ErrorCode::invalid_input, "expected an array of {}, got NumPy's type '{}'", expected, description);
}

void append_utf8(std::string& text, char32_t point) {
  if (point > 0x10FFFF) fail(ErrorCode::invalid_input, "the array holds a character that is not Unicode");
  constexpr std::array<unsigned, 4> leads = {0x00, 0xC0, 0xE0, 0xF0};
  unsigned trailing = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  text += static_cast<char>(leads[trailing] | (point >> (6 * trailing)));
  while (trailing-- > 0) text += static_cast<char>(0x80U | ((point >> (6 * trailing)) & 0x3FU));
}

std::optional<std::u32string> decode_utf8(std::string_view text) {
  std::u32string points;
  for (std::size_t at = 0; at < text.size();) {
    const auto lead = static_cast<unsigned char>(text[at]);
    const auto ones = static_cast<unsigned>(std::countl_one(lead));
    const std::string_view encoded = text.substr(at, std::max(1U, ones));
    char32_t point = lead & (0x7FU >> ones);
    for (const char byte : encoded.substr(1)) point = (point << 6U) | (static_cast<unsigned char>(byte) & 0x3FU);
    std::string again;
    if (point <= 0x10FFFF) append_utf8(again, point);
    if (again != encoded) return std::nullopt;
    points += point;
    at += encoded.size();
  }
  return points;
}

std::string parse_string(std::string_view element, std::string_view description) {
  std::string text;
  if (description[1] == 'S') text = element;
  for (std::size_t at = 0; description[1] == 'U' && at < element.size(); at += sizeof(char32_t)) {
    std::uint32_t point = 0;
    std::memcpy(&point, &element[at], sizeof point);
    append_utf8(text, description[0] == '>' ? __builtin_bswap32(point) : point);
  }
  text.erase(text.find_last_not_of('\0') + 1);
  return text;
}

/// The file's elements in the order in which they are stored.
Tensor parse_elements(const Header& header, DataType type, std::size_t element_bytes) {
  Tensor tensor(type, header.shape);
  const auto count = static_cast<std::size_t>(tensor.size());
  if (type == DataType::string) {
    for (std::size_t i = 0; i < count; ++i) {
      tensor.data<std::string>()[i] =
          parse_string(header.data.substr(i * element_bytes, element_bytes), header.description);
    }
    return tensor;
  }
  char* const data = tensor.data<char>();
  std::ranges::copy(header.data, data);
  for (std::size_t i = 0; header.description[0] == '>' && i < count; ++i) {
    std::reverse(data + (i * element_bytes), data + ((i + 1) * element_bytes));
  }
  normalise_narrow_elements(tensor);
  return tensor;
}

/// NumPy's description and the data of strings, which all take the room of the longest.
std::pair<std::string, std::string> serialize_strings(const Tensor& tensor) {
  std::vector<std::u32string> strings;
  std::size_t width = 1;
  for (std::int64_t i = 0; i < tensor.size(); ++i) {
    const std::optional<std::u32string> points = decode_utf8(tensor.data<std::string>()[i]);
    if (!points)
      fail(ErrorCode::invalid_argument, "string {} is not UTF-8, which NumPy needs; write to a folder instead", i);
    width = std::max(width, strings.emplace_back(*points).size());
  }
  std::string data(strings.size() * width * sizeof(char32_t), '\0');
  for (std::size_t i = 0; i < strings.size(); ++i) {
    std::memcpy(&data[i * width * sizeof(char32_t)], strings[i].data(), strings[i].size() * sizeof(char32_t));
  }
  return {text("<U{}", width), data};
}

std::string serialize_header(std::string_view description, const Shape& shape) {
  std::string sizes;
  for (const std::int64_t size : shape) sizes += text("{}, ", size);
  std::string dict = text("{{'descr': '{}', 'fortran_order': False, 'shape': ({}), }}", description, sizes);
  // The data starts at a multiple of 64 bytes.
  constexpr std::size_t before_dict = magic.size() + 4;
  dict.append(63 - ((before_dict + dict.size()) % 64), ' ') += '\n';
  return std::string(magic) + '\1' + '\0' + static_cast<char>(dict.size() % 256) +
         static_cast<char>(dict.size() / 256) + dict;
}

std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace

void normalise_narrow_elements(const Tensor& tensor) {
  const DataType type = tensor.type();
  if (type == DataType::string || bit_width(type) >= 8) return;
  const auto unused_bits = static_cast<unsigned>(8 - bit_width(type));
  for (std::uint8_t& byte : std::span(tensor.data<std::uint8_t>(), tensor.bytes())) {
    const auto raised = static_cast<std::uint8_t>(byte << unused_bits);
    const int value = is_signed_integer(type) ? static_cast<std::int8_t>(raised) >> unused_bits : raised >> unused_bits;
    byte = static_cast<std::uint8_t>(type == DataType::boolean ? static_cast<int>(byte != 0) : value);
  }
}

bool is_npy(std::span<const std::byte> bytes) { return as_text(bytes).starts_with(magic); }

Tensor parse_npy(std::span<const std::byte> bytes, DataType expected) {
  if (!is_npy(bytes)) fail(ErrorCode::invalid_input, "expected NumPy's .npy format, as numpy.save writes it");
  const Header header = parse_header(as_text(bytes));
  const auto [type, element_bytes] = element_of(header.description, expected);
  const auto count = static_cast<std::size_t>(element_count(header.shape));
  if (header.data.size() / element_bytes != count || header.data.size() % element_bytes != 0) {
    fail(ErrorCode::invalid_input,
         "expected {} elements of {} bytes for shape {}, got {} bytes; the file is cut off or damaged", count,
         element_bytes, to_string(header.shape), header.data.size());
  }
  Tensor tensor = parse_elements(header, type, element_bytes);
  if (!header.fortran_order || count == 0) return tensor;
  TensorView columns = tensor.view();
  std::int64_t stride = 1;
  for (const std::int64_t size : header.shape) columns.strides.push_back(std::exchange(stride, stride * size));
  return Tensor::copy_of(columns);
}

std::string serialize_npy(const Tensor& tensor) {
  if (tensor.type() == DataType::string) {
    const auto [description, data] = serialize_strings(tensor);
    return serialize_header(description, tensor.shape()) + data;
  }
  const std::optional<std::string_view> code = numpy_code(tensor.type());
  std::string file = serialize_header(code ? text("<{}", *code) : text("|V{}", size_of(tensor.type())), tensor.shape());
  file.append(as_text({tensor.data<std::byte>(), tensor.bytes()}));
  return file;
}

}  // namespace propfan::formats
