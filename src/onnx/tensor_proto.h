// Values as ONNX's `.pb` files hold them: a TensorProto, a SequenceProto or an OptionalProto.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "propfan/value.h"

namespace propfan::onnx {

struct NamedValue {
  std::string name;  // may be empty
  Value value;
};

/// The bytes do not say which message they are, so `kind` and `optional` must. Throws ErrorCode::invalid_input.
NamedValue parse_value(std::span<const std::byte> bytes, Value::Kind kind = Value::Kind::tensor, bool optional = false);

/// The tensors must be on the host. An empty Value is always written as an optional.
std::string serialize_value(const Value& value, const std::string& name, bool optional = false);

}  // namespace propfan::onnx
