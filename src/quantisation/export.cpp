// Reads the choices of precision off a portable graph, and makes the same ones in the ONNX model that it came from.
#include "propfan/export.h"

#include <algorithm>
#include <tuple>

#include "core/guard.h"
#include "core/log.h"
#include "core/types.h"
#include "onnx/editor.h"
#include "passes/match.h"
#include "passes/quantise/quantised.h"
#include "passes/quantise/weight_codes.h"
#include "quantisation/export_offsets.h"
#include "quantisation/taps.h"

namespace propfan {
namespace {

using onnx::Editor;
using onnx::NodeDef;

bool is_one_of(const NodeDef& node, std::initializer_list<std::string_view> types) {
  return node.domain.empty() && std::ranges::count(types, node.op_type) > 0;
}

bool has_flag(const NodeDef& node, std::string_view name) {
  const onnx::AttributeDef* attribute = node.find(name);
  return attribute && std::get<std::int64_t>(attribute->value) != 0;
}

/// For the same range with no zero point, which TensorRT refuses.
double symmetric_scale(const passes::Encoding& encoding) { return encoding.scale * (127 - encoding.zero) / 127; }

/// By how much to lower values so that their codes need no zero point; 0 unless those are the 256 codes of a ReLU.
double offset_of(const passes::Encoding& encoding) { return encoding.zero == -128 ? 128 * encoding.scale : 0; }

/// What a product with no padding gives in each channel when its whole operand is `level`.
std::vector<double> response_to(double level, const passes::WeightCodes& weights, bool channels_last) {
  std::vector<double> sums(weights.scales.size());
  const std::int64_t run = channels_last ? 1 : weights.codes.size() / std::ssize(sums);
  for (std::int64_t i = 0; i < weights.codes.size(); ++i) {
    const std::int64_t channel = i / run % std::ssize(sums);
    sums[channel] += weights.codes.data<std::int8_t>()[i] * weights.scales[channel] * level;
  }
  return sums;
}

/// Gives each node that the engine runs in half its operands in half. Every tensor keeps its name and type, as a Cast
/// that is dropped if nothing reads it.
class CastWriter {
 public:
  CastWriter(Editor& editor, const ir::Graph& portable) : editor_(editor) {
    for (const ir::Node* node : portable.nodes()) {
      if (node->types.empty() || !is_float(node->type().element) || node->inputs.empty()) continue;
      if (node->result().is(ir::Scalar::cast) || ir::is_movement(node->op)) continue;
      for (const std::string& source : node->sources) {
        (node->type().element == DataType::float16 ? half_ : wide_).insert(source);
        if (node->op == ir::Op::Norm || node->op == ir::Op::Softmax) composite_.insert(source);
      }
    }
  }

  void write(NodeDef node) {
    if (!is_half(node)) return editor_.add(std::move(node));
    for (std::string& input : node.inputs) {
      if (is_float32(input)) input = half_of(input);
    }
    const std::vector<std::string> outputs = node.outputs;
    for (std::string& output : node.outputs) {
      if (is_float32(output)) output = made_in_half_[output] = editor_.new_name(output + "_fp16");
    }
    editor_.add(std::move(node));
    for (const std::string& output : outputs) {
      if (made_in_half_.contains(output)) cast(made_in_half_[output], output, DataType::float32);
    }
  }

 private:
  [[nodiscard]] bool is_float32(const std::string& tensor) const {
    return !tensor.empty() && editor_.element_type(tensor) == DataType::float32;
  }

  /// Only operators whose floating-point inputs and outputs all have one type.
  [[nodiscard]] bool is_half(const NodeDef& node) const {
    const auto is_known = [&](const std::string& name) {
      return name.empty() || editor_.element_type(name) != DataType::undefined;
    };
    if (!std::ranges::all_of(node.inputs, is_known) || !std::ranges::all_of(node.outputs, is_known)) return false;
    if (is_one_of(node, {"Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Split", "Expand",
                         "Concat", "Identity"})) {
      return is_float32(node.inputs[0]) && std::ranges::all_of(node.inputs, [&](const std::string& name) {
               return !is_float32(name) || made_in_half_.contains(name);
             });
    }
    const std::string label = node.label();
    if (!half_.contains(label) || wide_.contains(label) || !is_float32(node.outputs[0])) return false;
    if (is_one_of(node, {"LayerNormalization", "Softmax"})) return node.outputs.size() == 1;
    // The steps of a norm that is spelled out need the range that they have inside the engine's kernel.
    return !composite_.contains(label) &&
           is_one_of(node, {"Conv",       "ConvTranspose", "MatMul",  "Gemm",        "Add",
                            "Sub",        "Mul",           "Div",     "Relu",        "Sigmoid",
                            "Tanh",       "Erf",           "Gelu",    "HardSwish",   "HardSigmoid",
                            "LeakyRelu",  "Clip",          "MaxPool", "AveragePool", "GlobalAveragePool",
                            "ReduceMean", "Gather",        "Where"});
  }

  /// Whether it is `Where(IsNaN(x), y, x)`, which gives the same before a Cast as after it.
  [[nodiscard]] bool replaces_nans(const NodeDef& node) const {
    const NodeDef* test = is_one_of(node, {"Where"}) ? editor_.producer(node.inputs[0]) : nullptr;
    return test && is_one_of(*test, {"IsNaN"}) && test->inputs[0] == node.inputs[2];
  }

  std::string cast(const std::string& from, const std::string& to, DataType type) {
    return editor_.add("Cast", {from}, to, {{"to", static_cast<std::int64_t>(type)}});
  }

  std::string half_of(const std::string& tensor) {
    if (made_in_half_.contains(tensor)) return made_in_half_[tensor];
    std::string& name = converted_[tensor];
    if (!name.empty()) return name;
    if (const NodeDef* guard = editor_.producer(tensor); guard && replaces_nans(*guard)) {
      // PyTorch's attention has this after Softmax, and TensorRT fails to fuse it if a Cast follows.
      const std::string x = half_of(guard->inputs[2]);
      const std::string is_nan = editor_.add("IsNaN", {x}, editor_.new_name(x + "_is_nan"));
      return name = editor_.add("Where", {is_nan, half_of(guard->inputs[1]), x}, editor_.new_name(tensor + "_fp16"));
    }
    const std::optional<Tensor> value = editor_.constant(tensor);
    return name = value ? editor_.add_constant(tensor + "_fp16", value->converted(DataType::float16))
                        : cast(tensor, editor_.new_name(tensor + "_fp16"), DataType::float16);
  }

  Editor& editor_;
  std::set<std::string> half_, wide_, composite_;  // of nodes
  std::map<std::string, std::string> made_in_half_, converted_;
};

/// Quantises the operands of the products that the engine does, and the tensors that it stores as codes.
class CodeWriter {
 public:
  CodeWriter(Editor& editor, const ir::Graph& portable, DataType type) : editor_(editor), type_(type) {
    std::map<std::string, double> offsets;
    std::set<std::string> products;
    std::set<std::string> stored;
    for (const ir::Node* node : portable.nodes()) {
      if (const auto product = passes::match_quantised_product(*node)) {
        for (const std::string& source : node->sources) products_[source] = {operand_of(product->operand, *node), node};
        products.insert(node->sources.begin(), node->sources.end());
      }
      if (node->op != ir::Op::Map || node->names[0].empty()) continue;
      const auto decoded = passes::match_decoded(node->result());
      if (decoded && decoded->moves.empty() && decoded->encoding.type == type &&
          passes::match_encoded(decoded->codes)) {
        const passes::Encoding& encoding = stored_[node->names[0]] = decoded->encoding;
        stored.insert(node->names[0]);
        if (offset_of(encoding) != 0) offsets[node->names[0]] = offset_of(encoding);
      }
    }
    offsets_ = quantisation::place_offsets(editor, offsets, products, stored);
  }

  void write(NodeDef node) {
    const std::string output = node.outputs.empty() ? "" : node.outputs[0];
    if (offsets_.tensors.contains(output)) {
      round_trip(node.inputs[0], output, stored_[output].scale);
      return;
    }
    if (type_ != DataType::int8 && is_one_of(node, {"Relu"}) && editor_.element_type(output) == DataType::float32) {
      // Before the quantisation to an 8-bit float, ONNX Runtime 1.32 drops a Relu and refuses a Clip.
      node.op_type = "Max";
      node.inputs.push_back(editor_.add_constant(output + "_least", zeros(DataType::float32, {})));
    }
    const NodeDef original = node;
    std::vector<double> terms;  // for its bias
    if (is_one_of(node, {"Conv", "MatMul", "Gemm"}) && products_.contains(node.label())) {
      terms = quantise_operands(node);
    }
    if (offsets_.biases.contains(output)) {
      terms.resize(std::max<std::size_t>(terms.size(), 1));
      for (double& term : terms) term += offsets_.biases[output];
    }
    if (!terms.empty() && is_one_of(node, {"MatMul", "Gemm"})) {
      node = followed_by_sum(std::move(node), terms);
    } else if (!terms.empty()) {
      node.inputs.resize(std::max<std::size_t>(node.inputs.size(), 3));
      node.inputs[2] = quantisation::changed_bias(editor_, original, terms);
    }
    const bool is_stored = stored_.contains(output) && editor_.element_type(output) == DataType::float32 &&
                           node.op_type != "DequantizeLinear";
    const std::string real = is_stored ? node.outputs[0] = editor_.new_name(output + "_real") : "";
    editor_.add(std::move(node));
    if (is_stored) round_trip(real, output, symmetric_scale(stored_[output]));
  }

 private:
  struct Operand {
    double scale = 1;
    double offset = 0;                 // with which the scale can be 1/128 of it
    std::vector<double> factors = {};  // of SmoothQuant, by channel
  };

  static Operand operand_of(const passes::Decoded& decoded, const ir::Node& product) {
    Operand operand{symmetric_scale(decoded.encoding), passes::has_padding(product) ? 0 : offset_of(decoded.encoding)};
    ir::Expr x = decoded.codes;
    if (!x.is(ir::Scalar::cast) || passes::match_encoded(x).value_or(passes::Encoded{}).encoding == decoded.encoding) {
      return operand;
    }
    while (x.is(ir::Op::Map) && !x.is(ir::Scalar::div)) x = x->input(0);
    const Tensor* steps = x.is(ir::Scalar::div) ? passes::tensor_of(unbroadcast(x->input(1))) : nullptr;
    if (steps) operand.factors = to_doubles(*steps);
    for (double& factor : operand.factors) factor /= operand.scale;
    return operand;
  }

  /// The inputs that QuantizeLinear and DequantizeLinear take for `tensor`.
  std::vector<std::string> with_scales(const std::string& tensor, const Shape& shape,
                                       const std::vector<double>& scales) {
    return {tensor, editor_.add_constant(tensor + "_scale", make_tensor(DataType::float32, shape, scales)),
            editor_.add_constant(tensor + "_zero", zeros(type_, shape))};
  }

  std::string round_trip(const std::string& from, const std::string& to, double scale) {
    std::vector<std::string> inputs = with_scales(from, {}, {scale});
    inputs[0] = editor_.add("QuantizeLinear", inputs, editor_.new_name(from + "_codes"));
    return editor_.add("DequantizeLinear", inputs, to);
  }

  /// Returns what the bias must gain by channel, if the operand has an offset.
  std::vector<double> quantise_operands(NodeDef& node) {
    const auto& [operand, product] = products_.at(node.label());
    std::string& x = node.inputs[0];
    const NodeDef* before = editor_.producer(x);
    const NodeDef* weights_from = editor_.producer(node.inputs[1]);
    if (weights_from && weights_from->op_type == "DequantizeLinear") return {};
    const std::optional<Tensor> weights = editor_.constant(node.inputs[1]);
    const bool is_conv = node.op_type == "Conv";
    const bool channels_last = !is_conv && !has_flag(node, "transB");
    // The engine's scale is that of the operand before a factor that it moved into the weights.
    const bool is_rescaled =
        before && is_one_of(*before, {"Mul"}) && std::ranges::count(product->sources, before->label()) > 0;
    const bool fits = weights && weights->type() == DataType::float32 && (is_conv || weights->shape().size() == 2) &&
                      !is_rescaled && !has_flag(node, "transA");
    const auto codes = fits ? passes::quantise_weights(weights->converted(product->type().element), channels_last,
                                                       type_, operand.factors)
                            : std::nullopt;
    if (!codes) {
      log_at(Severity::notice, "node '{}' is exported in floating point, though the engine quantises it", node.label());
      return {};
    }
    const std::string name = node.inputs[1];
    node.inputs[1] = editor_.add(
        "DequantizeLinear",
        with_scales(editor_.add_constant(name + "_codes", codes->codes), {std::ssize(codes->scales)}, codes->scales),
        editor_.new_name(name + "_real"), {{"axis", std::int64_t{channels_last ? 1 : 0}}});

    if (offsets_.tensors.contains(x)) return response_to(offsets_.tensors[x], *codes, channels_last);
    if (stored_.contains(x) || (before && before->op_type == "DequantizeLinear")) return {};
    const bool has_variable_bias =
        is_conv && node.inputs.size() > 2 && !node.inputs[2].empty() && !editor_.constant(node.inputs[2]);
    const double offset = has_variable_bias ? 0 : operand.offset;
    std::string& rounded = operands_[{x, product, offset}];
    if (rounded.empty()) {
      const std::string prepared = offset != 0 ? lowered(x, offset) : smoothed(x, operand.factors);
      rounded = round_trip(prepared, editor_.new_name(x + "_rounded"), offset != 0 ? offset / 128 : operand.scale);
    }
    x = rounded;
    return offset != 0 ? response_to(offset, *codes, channels_last) : std::vector<double>{};
  }

  /// Writes a MatMul or a Gemm, and returns the node that adds `terms` to its sums.
  NodeDef followed_by_sum(NodeDef product, std::vector<double> terms) {
    if (const onnx::AttributeDef* alpha = product.find("alpha")) {
      for (double& term : terms) term *= std::get<double>(alpha->value);
    }
    const std::string result = product.outputs[0];
    const std::string sums = product.outputs[0] = editor_.new_name(result + "_lowered");
    editor_.add(std::move(product));
    const std::string vector =
        editor_.add_constant(result + "_terms", make_tensor(DataType::float32, {std::ssize(terms)}, terms));
    return {editor_.new_name(result + "/Add"), "Add", "", "", {sums, vector}, {result}, {}};
  }

  std::string lowered(const std::string& x, double offset) {
    const std::string number = editor_.add_constant(x + "_offset", make_tensor(DataType::float32, {}, {offset}));
    return editor_.add("Sub", {x, number}, editor_.new_name(x + "_lowered"));
  }

  std::string smoothed(const std::string& x, std::vector<double> factors) {
    if (factors.empty()) return x;
    for (double& factor : factors) factor = 1 / factor;
    const std::string vector =
        editor_.add_constant(x + "_factors", make_tensor(DataType::float32, {std::ssize(factors)}, factors));
    return editor_.add("Mul", {x, vector}, editor_.new_name(x + "_smoothed"));
  }

  Editor& editor_;
  DataType type_;
  std::map<std::string, std::pair<Operand, const ir::Node*>> products_;  // by node
  std::map<std::string, passes::Encoding> stored_;                       // by tensor
  quantisation::Offsets offsets_;
  std::map<std::tuple<std::string, const ir::Node*, double>, std::string> operands_;
};

void check_request(const onnx::ModelDef& model, const BuildOptions& options) {
  const Precision precision = options.precision;
  if (precision != Precision::fp16 && precision != Precision::int8 && precision != Precision::fp8) {
    fail(ErrorCode::invalid_argument, "the precision to export is {}; expected fp16, int8 or fp8",
         to_string(precision));
  }
  if (!options.io.empty()) fail(ErrorCode::invalid_argument, "formats of inputs and outputs cannot be exported");
  // The first with float16 in Cast's attribute, with a scale for each channel, and with 8-bit floats.
  const int needed = precision == Precision::fp16 ? 6 : precision == Precision::int8 ? 13 : 19;
  const int opset = model.opsets.contains("") ? model.opsets.at("") : 0;
  if (opset < needed) {
    fail(ErrorCode::unsupported,
         "{} in ONNX needs opset {}, but the model has {}; raise it with onnx.version_converter", to_string(precision),
         needed, opset);
  }
}

}  // namespace

void export_model(const std::string& onnx_path, const std::string& destination, const BuildOptions& options) {
  api::guarded([&] {
    const quantisation::ModelSource source(onnx_path, options);
    onnx::ModelDef model = onnx::read_model(source.content.bytes, source.folder, source.label);
    check_request(model, options);
    const formats::Durable durable = source.build(options);
    Editor editor(std::move(model));
    const auto write_nodes = [&](auto writer) {
      for (const NodeDef& node : editor.original().graph.nodes) writer.write(node);
    };
    const bool is_fp8 = options.precision == Precision::fp8;
    if (options.precision == Precision::fp16) {
      if (options.calibration.empty()) {
        log_at(Severity::notice,
               "with no samples, nothing shows which tensors overflow float16, and a file cannot widen them later");
      }
      write_nodes(CastWriter(editor, *durable.graph));
    } else {
      write_nodes(CodeWriter(editor, *durable.graph, is_fp8 ? DataType::float8e4m3fn : DataType::int8));
    }
    constexpr std::int64_t first_with_fp8 = 9;
    const std::string bytes = editor.finish(is_fp8 ? first_with_fp8 : 0);
    write_file(destination, std::as_bytes(std::span(bytes)), true);
  });
}

}  // namespace propfan
