// Conversions between ONNX's protobuf messages and our structures. Slow to compile: include it only where needed.
#pragma once

#include <absl/base/config.h>

// Under ThreadSanitizer the headers below would give each message a member that it lacks in the installed libraries.
#undef ABSL_HAVE_THREAD_SANITIZER

#include <google/protobuf/io/coded_stream.h>
#include <onnx/defs/schema.h>
#include <onnx/onnx-data.pb.h>
#include <onnx/onnx_pb.h>

#include "onnx/model.h"

namespace propfan::onnx {

namespace pb = ::ONNX_NAMESPACE;

// The readers take the message's raw data rather than copy it.
Tensor read_tensor(pb::TensorProto& proto, const std::string& external_data_dir);
Tensor read_sparse_tensor(pb::SparseTensorProto& proto, const std::string& external_data_dir);
FunctionDef read_function(pb::FunctionProto& proto, const std::string& external_data_dir);
TypeDef read_type(const pb::TypeProto& proto);

void write_tensor(const Tensor& tensor, pb::TensorProto& proto);
void write_type(const TypeDef& type, pb::TypeProto& proto);
void write_node(const NodeDef& node, pb::NodeProto& proto);

/// False if the bytes are not such a message. Put it on an arena: elsewhere, one whose parse has run out of memory
/// cannot be destroyed.
bool parse_message(std::span<const std::byte> bytes, google::protobuf::MessageLite& message);
/// Throws above protobuf's limit of 2 GB.
std::string serialize_message(const google::protobuf::MessageLite& message);

}  // namespace propfan::onnx
