// A compiled model.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "propfan/context.h"
#include "propfan/layer.h"
#include "propfan/options.h"

namespace propfan {

/// An input or output of an engine.
struct Port {
  std::string name;
  Value::Kind kind = Value::Kind::tensor;
  bool optional = false;  // may be empty or left out
  DataType type = DataType::undefined;
  std::optional<Shape> shape;           // -1 for a dynamic size; absent if even the rank is dynamic
  std::vector<std::string> dim_names;   // per axis; empty where the model gives none
  ShapeRange range;                     // of an input: what the engine is tuned for
  ShapeRange values = {};               // likewise for the elements of an input that holds sizes, if they were given
  std::optional<IoFormat> format = {};  // if it differs from the model's; `type`, `shape` and `range` follow it
  bool has_default = false;             // an input that may be left out, since the model has a value for it
};

/// How an engine was made.
struct EngineInfo {
  std::string built_by;                // such as "Propfan 0.1.0"
  std::vector<std::string> tuned_for;  // the devices whose tactics and kernels it holds
  std::size_t profiles = 1;
  std::size_t workspace_bytes = 0;  // the most that one tactic may use
};

enum class FileKind : std::uint8_t { onnx, engine };

/// Tells an engine file from anything else by content. Throws if the file cannot be read.
FileKind file_kind(const std::string& path);

/// A cheap, thread-safe handle: copies share the weights.
class Engine {
 public:
  static Engine build(const std::string& onnx_path, const BuildOptions& options = {});
  static Engine build(std::span<const std::byte> onnx_bytes, const BuildOptions& options = {});
  static Engine load(const std::string& path, const LoadOptions& options = {});
  static Engine load(std::span<const std::byte> bytes, const LoadOptions& options = {});

  /// Replaces `path` whole or not at all.
  void save(const std::string& path) const;
  [[nodiscard]] std::vector<std::byte> to_bytes() const;

  [[nodiscard]] Context make_context() const;
  /// This engine if it is on `device`, else a new one there with the same options and ranges.
  [[nodiscard]] Engine clone(Device device) const;

  [[nodiscard]] Device device() const;
  [[nodiscard]] Precision precision() const;
  [[nodiscard]] EngineInfo info() const;
  /// With the ranges of that profile.
  [[nodiscard]] std::vector<Port> inputs(std::size_t profile = 0) const;
  [[nodiscard]] std::vector<Port> outputs() const;
  [[nodiscard]] std::vector<Layer> layers() const;
  [[nodiscard]] std::size_t weight_bytes() const;

  /// The outputs' shapes for inputs of these shapes. A size that depends on data is an upper bound, or -1 if it has
  /// none. An input with a static shape may be left out.
  [[nodiscard]] Named<std::optional<Shape>> output_shapes(const std::map<std::string, Shape>& inputs) const;
  /// Whether `output_shapes` is exact: every output is a tensor whose shape follows from the inputs' shapes alone.
  [[nodiscard]] bool has_exact_output_shapes() const;
  /// What `Context::set_scratch` needs for inputs of these shapes.
  [[nodiscard]] std::size_t scratch_bytes(const std::map<std::string, Shape>& inputs) const;

  /// Empty if the graph proves that requests may be joined along the first axes: each row of every output is then what
  /// that row of the inputs gives alone. Else it says what stands in the way.
  [[nodiscard]] std::string obstacle_to_batching() const;

  struct Impl;

 private:
  friend class Context;
  explicit Engine(std::shared_ptr<Impl> impl);
  std::shared_ptr<Impl> impl_;
};

/// This library's version, such as "0.1.0".
const char* version();

}  // namespace propfan
