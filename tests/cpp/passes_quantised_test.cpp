// What int8 and fp8 write into a graph, and the 8-bit nodes that it becomes.
#include <cmath>

#include "eval/evaluate.h"
#include "passes/fuse/fuse_quantised.h"
#include "passes/precision/precision.h"
#include "passes_support.h"

namespace propfan::passes {
namespace {

Expr named(Expr x, const std::string& name) {
  x.node->names[0] = name;
  return x;
}

std::vector<double> run(const Graph& graph, const Tensor& input) {
  std::vector<Tensor> values;
  for (const Node* node : graph.nodes()) {
    std::vector<Tensor> operands;
    for (const Expr x : node->inputs) operands.push_back(x ? values[x->id] : Tensor());
    values.push_back(node->op == Op::Input ? input : eval::evaluate(*node, {}, operands)[0]);
  }
  return to_doubles(values[graph.outputs()[0].value->id]);
}

class Quantised : public Passes {
 protected:
  Expr centred(const Shape& shape, double scale) { return weights(shape, scale) - 0.75 * scale; }

  Expr layer(Expr x) { return conv(x, centred({8, 3, 3, 8}, 0.5), {{1, 1}, {1, 1}, {1, 1}, {1, 1}}, 1) + weights({8}); }

  /// A convolution, max pooling and a residual block.
  GraphPtr block(Precision precision) {
    const Expr stem = named(map(Scalar::relu, layer(input({1, 8, 8, 8}))), "stem");
    const Expr pooled = window(stem, "max", {2, 2}, {{2, 2}, {1, 1}, {0, 0}, {0, 0}});
    const Expr inner = named(map(Scalar::relu, layer(pooled)), "inner");
    const Calibration ranges = {{"x0", {0, 1.25}}, {"stem", {0, 6}}, {"inner", {0, 12}}};
    return optimise(*make_portable(returning(map(Scalar::relu, layer(inner) + pooled)), {precision, {}, ranges}, {}));
  }

  /// As the importer lowers QuantizeLinear and DequantizeLinear.
  static Expr through_uint8(Expr x, double scale, double zero) {
    const Expr steps = map(Scalar::round, x / scale) + zero;
    const Expr codes = cast(map(Scalar::min, map(Scalar::max, steps, 0), 255), DataType::uint8);
    return (cast(codes, DataType::float32) - zero) * scale;
  }

  double difference(const Graph& a, const Graph& b) {
    const Tensor x = weights({1, 8, 8, 8})->attributes.tensor("value");
    const std::vector<double> left = run(a, x);
    const std::vector<double> right = run(b, x);
    double error = 0;
    double size = 0;
    for (std::size_t i = 0; i < left.size(); ++i) {
      error += std::pow(left[i] - right[i], 2);
      size += std::pow(left[i], 2);
    }
    return std::sqrt(error / size);
  }
};

TEST_F(Quantised, ActivationsStayInt8BetweenLayers) {
  const GraphPtr wide = block(Precision::int8);
  const GraphPtr fused = fuse_quantised(*wide, any_node);
  EXPECT_THAT(steps(fused),
              testing::EndsWith("cast Conv+bias+relu Window Conv+bias+relu Conv+bias+residual+relu cast"));
  EXPECT_EQ(first_of(*fused, Op::Window).element(), DataType::int8);
  EXPECT_LT(difference(*wide, *fused), 1e-2);
}

TEST_F(Quantised, ActivationsStayFp8BetweenLayers) {
  const GraphPtr wide = block(Precision::fp8);
  const GraphPtr fused = fuse_quantised(*wide, any_node);
  EXPECT_THAT(steps(fused),
              testing::EndsWith("cast Conv+bias+relu Window Conv+bias+relu Conv+bias+residual+relu cast"));
  EXPECT_EQ(first_of(*fused, Op::Product).element(), DataType::float8e4m3fn);
  EXPECT_LT(difference(*wide, *fused), 2e-2);
}

TEST_F(Quantised, RefusedProductsStayWide) {
  const GraphPtr wide = block(Precision::int8);
  const GraphPtr refused = fuse_quantised(*wide, [](const Node&) { return false; });
  EXPECT_EQ(first_of(*refused, Op::Conv)->input(1).element(), DataType::float16);
  EXPECT_TRUE(first_of(*refused, Op::Conv)->input(1).is(Op::Constant));
  EXPECT_EQ(difference(*wide, *refused), 0);
}

TEST_F(Quantised, ARefusedEpilogueLeavesTheProductIn8Bits) {
  const GraphPtr wide = block(Precision::int8);
  const GraphPtr fused = fuse_quantised(*wide, [](const Node& node) { return is_float(node.type().element); });
  EXPECT_TRUE(is_8_bit_product(*first_of(*fused, Op::Product).node));
  EXPECT_EQ(first_of(*fused, Op::Window).element(), DataType::float32);
  EXPECT_LT(difference(*wide, *fused), 1e-2);
}

TEST_F(Quantised, ZeroPointsFoldIntoTheBias) {
  const auto convolve_codes = [&](Expr x) {
    const Expr codes = cast(map(Scalar::round, centred({8, 3, 3, 8}, 180)), DataType::int8);
    const Expr kernel = cast(codes, DataType::float32) * 0.003;
    return conv(x, kernel, {{1, 1}, {1, 1}, {1, 1}, {1, 1}}, 1) + weights({8});
  };
  const Expr x = through_uint8(input({1, 8, 8, 8}), 0.01, 77);
  const Expr inner = through_uint8(map(Scalar::relu, convolve_codes(x)), 0.02, 0);
  const Graph& model = returning(through_uint8(convolve_codes(inner) + x, 0.05, 101));
  const GraphPtr fused = fuse_quantised(*optimise(*make_portable(model, Precision::model, {})), any_node);
  EXPECT_THAT(steps(fused), testing::HasSubstr("Pad Conv+bias Pad Conv+bias+residual"));
  EXPECT_LT(difference(model, *fused), 2e-3);
}

TEST(Patterns, AStarIsAnyText) {
  EXPECT_TRUE(matches_pattern("*", ""));
  EXPECT_TRUE(matches_pattern("/layer*/conv*", "/layer1/block/conv2"));
  EXPECT_TRUE(matches_pattern("*a*a", "aa"));
  EXPECT_FALSE(matches_pattern("a*a", "a"));
  EXPECT_FALSE(matches_pattern("conv", "conv1"));
}

}  // namespace
}  // namespace propfan::passes
