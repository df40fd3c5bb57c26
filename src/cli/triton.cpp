// Writes protobuf text for Triton's ModelInput and ModelOutput.
#include "cli/triton.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "cli/console.h"

namespace propfan::cli {
namespace {

const char* triton_type(DataType type) {
  static const std::map<DataType, const char*> names = {
      {DataType::boolean, "BOOL"},  {DataType::uint8, "UINT8"},   {DataType::uint16, "UINT16"},
      {DataType::uint32, "UINT32"}, {DataType::uint64, "UINT64"}, {DataType::int8, "INT8"},
      {DataType::int16, "INT16"},   {DataType::int32, "INT32"},   {DataType::int64, "INT64"},
      {DataType::float16, "FP16"},  {DataType::float32, "FP32"},  {DataType::float64, "FP64"},
      {DataType::bfloat16, "BF16"}, {DataType::string, "STRING"}};
  return names.contains(type) ? names.at(type) : nullptr;
}

std::string quoted(const std::string& name) {
  std::string text = "\"";
  for (const unsigned char byte : name) {
    text += byte < ' ' || byte > '~' || byte == '"' || byte == '\\' ? fmt::format("\\{:03o}", byte)
                                                                    : std::string(1, static_cast<char>(byte));
  }
  return text + '"';
}

std::string blocks(const char* field, const std::vector<Port>& ports, bool batched) {
  std::string text;
  for (const Port& port : ports) {
    if (&port != &*std::ranges::find(ports, port.name, &Port::name)) continue;  // a model may list an output twice
    const char* type = triton_type(port.type);
    if (port.kind != Value::Kind::tensor || !port.shape || type == nullptr) {
      throw Error(
          ErrorCode::unsupported,
          fmt::format("Triton cannot describe {} '{}': it needs a tensor of known rank and of a type that it has",
                      field, port.name));
    }
    // Triton has no scalars. It passes one element, and can take that axis away only if a batch axis is left.
    const Shape shape(port.shape->begin() + (batched ? 1 : 0), port.shape->end());
    const std::string dims = !shape.empty() ? fmt::format("{}", shape)
                             : batched      ? "[1]\n  reshape: { shape: [] }"
                                            : "[1]";
    text += fmt::format(
        "{} {{\n  name: {}\n  data_type: TYPE_{}\n  dims: {}\n{}}}\n", field, quoted(port.name), type, dims,
        (port.optional || port.has_default) && field == std::string_view("input") ? "  optional: true\n" : "");
  }
  return text;
}

}  // namespace

std::string triton_config(const Engine& engine, std::int64_t max_batch_size) {
  const bool batched = max_batch_size > 0;
  return fmt::format("max_batch_size: {}\n{}{}", max_batch_size, blocks("input", engine.inputs(), batched),
                     blocks("output", engine.outputs(), batched));
}

}  // namespace propfan::cli
