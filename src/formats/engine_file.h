// Reading and writing engine files, whose format docs/engine-format.md describes.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "core/files.h"
#include "ir/defaults.h"
#include "ir/graph.h"
#include "propfan/options.h"

namespace propfan::formats {

/// The part of an engine that never has to be made again.
struct Durable {
  ir::GraphPtr graph;  // portable
  Precision precision = Precision::model;
  std::size_t workspace_bytes = 0;
  /// At least one. Each has a range for every input, with empty shapes for one that has no rank.
  std::vector<std::vector<ShapeRange>> profiles = {};
  std::map<std::string, ShapeRange> values = {};
  std::map<std::string, IoFormat> io = {};  // already written into the graph
  std::string built_by = {};
  std::set<std::string> model_halves = {};  // the ONNX nodes whose float16 is not the builder's choice
  ir::Defaults defaults = {};
};

/// Tactic choices and compiled kernels: by the name of a device, then by key.
using Disposable = std::map<std::string, std::map<std::string, std::string>>;

struct EngineFile {
  Durable durable;
  Disposable disposable;
};

/// Whether it starts as an engine file does.
bool is_engine_file(std::span<const std::byte> bytes);

void write_engine_file(const EngineFile& engine, const std::function<void(std::span<const std::byte>)>& write);

/// The result keeps no pointer into `bytes`. `label` names them in messages. Damage throws ErrorCode::invalid_engine,
/// except in the disposable part, which is dropped with a warning. With `consume`, `bytes` lose their pages as the
/// weights are copied.
EngineFile read_engine_file(std::span<const std::byte> bytes, const std::string& label, bool with_disposable = true,
                            bool consume = false);

/// The bytes that the constants of a graph and its subgraphs take.
std::size_t weight_bytes(const ir::Graph& graph);

}  // namespace propfan::formats
