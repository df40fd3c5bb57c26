// Tensors, sequences and optionals to and from their protobuf messages.
#include "onnx/tensor_proto.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <climits>
#include <cstring>
#include <utility>

#include "core/limits.h"
#include "core/types.h"
#include "onnx/external_data.h"
#include "onnx/protobuf.h"

namespace propfan::onnx {
namespace {

static_assert(std::endian::native == std::endian::little, "ONNX's raw data is little-endian");

/// Elements in one byte of a file: more than 1 for the types that ONNX packs.
std::int64_t packing(DataType type) {
  return type != DataType::boolean && bit_width(type) < 8 ? 8 / bit_width(type) : 1;
}

/// The size of a tensor's raw data.
std::uint64_t stored_bytes(DataType type, std::int64_t count) {
  if (count > INT64_MAX / 16) fail(ErrorCode::invalid_model, "it claims to have {} elements", count);
  return static_cast<std::uint64_t>((count + packing(type) - 1) / packing(type)) * size_of(type);
}

void check_count(std::uint64_t found, std::uint64_t needed, const char* unit, const Shape& shape) {
  if (found != needed) {
    fail(ErrorCode::invalid_model, "its shape {} needs {} {}, but it has {}", to_string(shape), needed, unit, found);
  }
}

/// From raw data of the right size, which `data` keeps alive.
Tensor from_raw(DataType type, const Shape& shape, const std::shared_ptr<void>& data) {
  auto* bytes = static_cast<std::uint8_t*>(data.get());
  if (type == DataType::boolean) {
    std::transform(bytes, bytes + element_count(shape), bytes, [](std::uint8_t byte) { return byte != 0; });
  }
  const std::int64_t per_byte = packing(type);
  if (per_byte == 1) return {type, shape, data};
  Tensor tensor(type, shape);
  const int bits = bit_width(type);
  const int sign = is_signed_integer(type) ? 1 << (bits - 1) : 0;
  auto* elements = tensor.data<std::int8_t>();
  for (std::int64_t i = 0; i < tensor.size(); ++i) {
    const int code = (bytes[i / per_byte] >> (i % per_byte * bits)) & ((1 << bits) - 1);
    elements[i] = static_cast<std::int8_t>((code ^ sign) - sign);
  }
  return tensor;
}

Tensor from_raw(DataType type, const Shape& shape, const Tensor& bytes) {
  return from_raw(type, shape, std::shared_ptr<void>(bytes.data(), [bytes](void*) {}));
}

/// The typed fields hold each element, or each packed byte, in the low bytes of an item.
template <class Items>
Tensor from_items(DataType type, const Shape& shape, const Items& items) {
  const std::size_t width = size_of(type);
  const std::uint64_t length = stored_bytes(type, element_count(shape));
  check_count(items.size(), length / width, "values", shape);
  const Tensor bytes(DataType::uint8, {static_cast<std::int64_t>(length)});
  for (int i = 0; i < items.size(); ++i) std::memcpy(bytes.data<char>() + i * width, &items[i], width);
  return from_raw(type, shape, bytes);
}

std::uint64_t parse_count(const pb::StringStringEntryProto& entry) {
  std::uint64_t number = 0;
  const char* last = entry.value().data() + entry.value().size();
  const auto [end, error] = std::from_chars(entry.value().data(), last, number);
  if (error != std::errc() || end != last) {
    fail(ErrorCode::invalid_model, "the {} of its external data is '{}', not a count", entry.key(), entry.value());
  }
  return number;
}

Tensor from_external(DataType type, const Shape& shape, const pb::TensorProto& proto, const std::string& folder) {
  const std::uint64_t length = stored_bytes(type, element_count(shape));
  std::string location;
  std::uint64_t offset = 0;
  for (const auto& entry : proto.external_data()) {
    if (entry.key() == "location") location = entry.value();
    if (entry.key() == "offset") offset = parse_count(entry);
    if (entry.key() == "length") check_count(parse_count(entry), length, "bytes", shape);
  }
  return from_raw(type, shape, read_external_data(folder, location, offset, length));
}

DataType read_element_type(int number) {
  if (number == pb::TensorProto::UNDEFINED) fail(ErrorCode::invalid_model, "it has no element type");
  if (number == pb::TensorProto::COMPLEX64 || number == pb::TensorProto::COMPLEX128) {
    fail(ErrorCode::unsupported, "complex numbers are not supported");
  }
  if (!is_data_type(number)) fail(ErrorCode::unsupported, "element type number {} is not supported", number);
  return static_cast<DataType>(number);
}

template <class Sizes>
Shape read_shape(const Sizes& sizes) {
  Shape shape(sizes.begin(), sizes.end());
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, std::max<std::int64_t>(size, 1), &count)) {
      fail(ErrorCode::invalid_model, "its shape {} is impossible", to_string(shape));
    }
  }
  return shape;
}

std::vector<Tensor> read_sequence(pb::SequenceProto& proto) {
  if (proto.sequence_values_size() + proto.map_values_size() + proto.optional_values_size() +
          proto.sparse_tensor_values_size() >
      0) {
    fail(ErrorCode::unsupported, "only sequences of tensors are supported");
  }
  std::vector<Tensor> tensors;
  for (pb::TensorProto& tensor : *proto.mutable_tensor_values()) tensors.push_back(read_tensor(tensor, ""));
  return tensors;
}

void write_sequence(const std::vector<Tensor>& tensors, pb::SequenceProto& proto) {
  proto.set_elem_type(pb::SequenceProto::TENSOR);
  for (const Tensor& tensor : tensors) write_tensor(tensor, *proto.add_tensor_values());
}

template <class Message>
Message& parse_as(std::span<const std::byte> bytes, const char* name, google::protobuf::Arena& arena) {
  Message& message = *google::protobuf::Arena::Create<Message>(&arena);
  if (!parse_message(bytes, message)) fail(ErrorCode::invalid_input, "it is not an ONNX {}, or is cut off", name);
  return message;
}

NamedValue parse_any(std::span<const std::byte> bytes, Value::Kind kind, bool optional) {
  google::protobuf::Arena arena;
  if (optional || kind == Value::Kind::none) {
    auto& proto = parse_as<pb::OptionalProto>(bytes, "OptionalProto", arena);
    if (proto.has_tensor_value()) return {proto.name(), read_tensor(*proto.mutable_tensor_value(), "")};
    if (proto.has_sequence_value()) return {proto.name(), read_sequence(*proto.mutable_sequence_value())};
    return {proto.name(), Value()};
  }
  if (kind == Value::Kind::sequence) {
    auto& proto = parse_as<pb::SequenceProto>(bytes, "SequenceProto", arena);
    return {proto.name(), read_sequence(proto)};
  }
  auto& proto = parse_as<pb::TensorProto>(bytes, "TensorProto", arena);
  return {proto.name(), read_tensor(proto, "")};
}

}  // namespace

bool parse_message(std::span<const std::byte> bytes, google::protobuf::MessageLite& message) {
  if (bytes.size() > INT_MAX) return false;
  google::protobuf::io::CodedInputStream stream(reinterpret_cast<const std::uint8_t*>(bytes.data()),
                                                static_cast<int>(bytes.size()));
  // A subgraph is three messages deep: a node, its attribute and the graph.
  stream.SetRecursionLimit(3 * limits::nesting + 16);
  return message.ParseFromCodedStream(&stream) && stream.ConsumedEntireMessage();
}

std::string serialize_message(const google::protobuf::MessageLite& message) {
  if (const std::size_t size = message.ByteSizeLong(); size > INT_MAX) {
    fail(ErrorCode::unsupported, "{} bytes do not fit in an ONNX file, which holds at most 2 GB", size);
  }
  return message.SerializeAsString();
}

Tensor read_tensor(pb::TensorProto& proto, const std::string& external_data_dir) {
  const DataType type = read_element_type(proto.data_type());
  const Shape shape = read_shape(proto.dims());
  if (proto.has_segment()) fail(ErrorCode::unsupported, "tensors stored in segments are not supported");
  if (type == DataType::string) {
    check_count(proto.string_data_size(), element_count(shape), "strings", shape);
    Tensor tensor(type, shape);
    std::copy(proto.string_data().begin(), proto.string_data().end(), tensor.data<std::string>());
    return tensor;
  }
  if (proto.data_location() == pb::TensorProto::EXTERNAL) return from_external(type, shape, proto, external_data_dir);
  if (!proto.raw_data().empty()) {
    check_count(proto.raw_data().size(), stored_bytes(type, element_count(shape)), "bytes", shape);
    const auto raw = std::make_shared<std::string>(std::move(*proto.mutable_raw_data()));
    return from_raw(type, shape, std::shared_ptr<void>(raw, raw->data()));
  }
  switch (type) {
    case DataType::float32:
      return from_items(type, shape, proto.float_data());
    case DataType::float64:
      return from_items(type, shape, proto.double_data());
    case DataType::int64:
      return from_items(type, shape, proto.int64_data());
    case DataType::uint32:
    case DataType::uint64:
      return from_items(type, shape, proto.uint64_data());
    default:
      return from_items(type, shape, proto.int32_data());
  }
}

Tensor read_sparse_tensor(pb::SparseTensorProto& proto, const std::string& external_data_dir) {
  const Tensor values = read_tensor(*proto.mutable_values(), external_data_dir);
  const Tensor indices = read_tensor(*proto.mutable_indices(), external_data_dir);
  const Shape shape = read_shape(proto.dims());
  // An index is either one position in the flattened tensor, or a coordinate for each axis.
  const Shape bounds = indices.shape().size() == 1 ? Shape{element_count(shape)} : shape;
  if (!is_integer(indices.type()) || indices.size() != values.size() * std::ssize(bounds)) {
    fail(ErrorCode::invalid_model, "it has {} values, but {} indices of shape {}", values.size(), indices.type(),
         to_string(indices.shape()));
  }
  if (std::cmp_greater(element_count(shape), limits::sparse_bytes / size_of(values.type()))) {
    fail(ErrorCode::unsupported, "made dense, its shape {} takes over {} bytes", to_string(shape),
         limits::sparse_bytes);
  }
  const bool strings = values.type() == DataType::string;
  Tensor dense = strings ? Tensor(values.type(), shape) : zeros(values.type(), shape);
  const std::size_t width = size_of(values.type());
  const ir::Ints coordinates = to_integers(indices);
  auto coordinate = coordinates.begin();
  for (std::int64_t i = 0; i < values.size(); ++i) {
    std::int64_t position = 0;
    for (const std::int64_t bound : bounds) {
      if (*coordinate < 0 || *coordinate >= bound) {
        fail(ErrorCode::invalid_model, "its index {} is outside the shape {}", *coordinate, to_string(shape));
      }
      position = position * bound + *coordinate++;
    }
    if (strings) {
      dense.data<std::string>()[position] = values.data<std::string>()[i];
    } else {
      std::memcpy(dense.data<char>() + position * width, values.data<char>() + i * width, width);
    }
  }
  return dense;
}

void write_tensor(const Tensor& tensor, pb::TensorProto& proto) {
  proto.set_data_type(static_cast<int>(tensor.type()));
  for (const std::int64_t size : tensor.shape()) proto.add_dims(size);
  if (tensor.type() == DataType::string) {
    for (std::int64_t i = 0; i < tensor.size(); ++i) proto.add_string_data(tensor.data<std::string>()[i]);
    return;
  }
  std::string& raw = *proto.mutable_raw_data();
  const std::int64_t per_byte = packing(tensor.type());
  if (per_byte == 1) {
    raw.assign(tensor.data<char>(), tensor.bytes());
    return;
  }
  const int bits = bit_width(tensor.type());
  raw.resize(stored_bytes(tensor.type(), tensor.size()));
  for (std::int64_t i = 0; i < tensor.size(); ++i) {
    const int code = tensor.data<std::uint8_t>()[i] & ((1 << bits) - 1);
    raw[i / per_byte] = static_cast<char>(raw[i / per_byte] | code << (i % per_byte * bits));
  }
}

NamedValue parse_value(std::span<const std::byte> bytes, Value::Kind kind, bool optional) {
  try {
    return parse_any(bytes, kind, optional);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::out_of_memory) throw;
    throw Error(ErrorCode::invalid_input, error.what());
  }
}

std::string serialize_value(const Value& value, const std::string& name, bool optional) {
  if (optional || value.kind() == Value::Kind::none) {
    pb::OptionalProto proto;
    proto.set_name(name);
    if (value.kind() == Value::Kind::tensor) {
      proto.set_elem_type(pb::OptionalProto::TENSOR);
      write_tensor(value.tensor(), *proto.mutable_tensor_value());
    } else if (value.kind() == Value::Kind::sequence) {
      proto.set_elem_type(pb::OptionalProto::SEQUENCE);
      write_sequence(value.sequence(), *proto.mutable_sequence_value());
    }
    return serialize_message(proto);
  }
  if (value.kind() == Value::Kind::sequence) {
    pb::SequenceProto proto;
    proto.set_name(name);
    write_sequence(value.sequence(), proto);
    return serialize_message(proto);
  }
  pb::TensorProto proto;
  proto.set_name(name);
  write_tensor(value.tensor(), proto);
  return serialize_message(proto);
}

}  // namespace propfan::onnx
