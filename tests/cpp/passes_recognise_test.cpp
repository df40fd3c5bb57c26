// Activations, norms and attention as models spell them, and near misses of each.
#include <cmath>
#include <limits>

#include "passes_support.h"

namespace propfan::passes {
namespace {

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();
constexpr double lowest = std::numeric_limits<float>::lowest();

TEST_F(Passes, RecognisesActivationsInAnyGrouping) {
  const auto fresh = [&] { return input({n, 4}) + 1; };
  const Expr a = fresh();
  const Expr first = (1 + map(Scalar::erf, a / std::sqrt(2.0))) * (0.5 * a);
  const Expr b = fresh();
  const Expr second = b * (0.5 + 0.5 * map(Scalar::tanh, 0.7978845608 * b * (1 + 0.044715 * b * b)));
  const Expr c = fresh();
  const Expr third = map(Scalar::sigmoid, c) * c;
  const Expr d = fresh();
  EXPECT_EQ(steps(recognise_activations(returning(first, second, third, d * map(Scalar::relu6, d + 3) / 6))),
            "add gelu add gelu_tanh add silu add hard_swish");
}

TEST_F(Passes, NearlyAnActivationIsNone) {
  const Expr x = input({n, 4});
  const Graph& before = returning(x * 0.5 * (1 + map(Scalar::erf, x * 0.707)), x * map(Scalar::sigmoid, x + 1),
                                  input({n, 4}) * map(Scalar::sigmoid, x));
  EXPECT_EQ(steps(recognise_activations(before)), steps(before));
}

Expr normalised(Expr x, Expr squared, std::int64_t axis = -1) {
  return x / map(Scalar::sqrt, reduce(squared * squared, {axis}, "mean") + 1e-5);
}

TEST_F(Passes, RecognisesLayerNormWithItsScaleAndBias) {
  const Expr x = input({n, 8});
  const Expr centred = x - reduce(x, {-1}, "mean");
  const GraphPtr result = recognise_norms(returning(weights({8}) * normalised(centred, centred) + weights({8})));
  ASSERT_EQ(steps(result), "Norm");
  EXPECT_TRUE(first_of(*result, Op::Norm)->attributes.flag("centre"));
  EXPECT_FLOAT_EQ(first_of(*result, Op::Norm)->attributes.real("epsilon"), 1e-5);
}

TEST_F(Passes, RecognisesRmsNormButNotAScaleOfRows) {
  const Expr x = input({8, 8});
  const GraphPtr result = recognise_norms(returning(normalised(x, x) * weights({8, 1})));
  ASSERT_EQ(steps(result), "Norm mul");
  EXPECT_FALSE(first_of(*result, Op::Norm)->attributes.flag("centre"));
}

TEST_F(Passes, NearlyANormIsNone) {
  const Expr x = input({8, 8});
  const Graph& before = returning(normalised(x - reduce(x, {-1}, "mean"), x), normalised(x, x, 0));
  EXPECT_EQ(steps(recognise_norms(before)), steps(before));
}

class Attending : public Passes {
 protected:
  Expr heads(std::int64_t count = 4) { return transpose(input({n, s, count, 8}), {0, 2, 1, 3}); }
  Expr scores() { return matmul(heads() * 0.5, transpose(heads(), {0, 1, 3, 2})) / 4; }
  Expr additive(Expr seen, double fill) {
    return select(seen, ir::scalar(graph, DataType::float32, 0), ir::scalar(graph, DataType::float32, fill));
  }
  Expr triangle(double shift = 0) { return iota(graph, s) <= iota_along(graph, s, 0, 2) + shift; }
  Expr padding() { return input({n, 1, 1, s}, DataType::boolean); }
  GraphPtr attend(Expr masked) {
    return optimise(returning(transpose(matmul(softmax(masked, -1), heads()), {0, 2, 1, 3})));
  }
};

TEST_F(Attending, CollectsScalesAndKeepsTheMaskSmall) {
  const GraphPtr result = attend(additive(broadcast_to(padding(), {n, 1, s, s}), lowest) + scores());
  ASSERT_EQ(steps(result), "select Attention+mask");
  EXPECT_EQ(first_of(*result, Op::Attention)->attributes.real("scale"), 0.125);
  EXPECT_THAT(first_of(*result, Op::Attention)->input(3).shape(), ElementsAre(n, 1, 1, s));
}

TEST_F(Attending, FindsACausalMask) {
  EXPECT_EQ(steps(attend(scores() + additive(triangle(), lowest))), "Attention+causal");
}

TEST_F(Attending, FindsACausalMaskCutFromAConstant) {
  std::vector<double> ones(64);
  for (int i = 0; i < 64; ++i) ones[i] = i % 8 <= i / 8 ? 1 : 0;
  const Expr seen = slice(constant(graph, make_tensor(DataType::boolean, {8, 8}, ones)), {0, 0}, {s, s}, {1, 1});
  EXPECT_EQ(steps(attend(select(seen, scores(), ir::scalar(graph, DataType::float32, -1e9)))), "Attention+causal");
}

TEST_F(Attending, AnotherDiagonalIsNotCausal) {
  EXPECT_THAT(steps(attend(scores() + additive(triangle(1), minus_infinity))), testing::EndsWith("Attention+mask"));
}

TEST_F(Attending, ASmallPenaltyIsNotCausal) {
  EXPECT_THAT(steps(attend(scores() + additive(triangle(), -100))), testing::EndsWith("Attention+mask"));
}

TEST_F(Attending, SeparatesPaddingFromAnInfiniteCausalMask) {
  const GraphPtr result = attend(scores() + additive(map(Scalar::bit_and, triangle(), padding()), minus_infinity));
  ASSERT_EQ(steps(result), "select Attention+mask+causal");
  EXPECT_THAT(first_of(*result, Op::Attention)->input(3).shape(), ElementsAre(n, 1, 1, s));
}

TEST_F(Attending, KeepsAFiniteCausalMaskWithPaddingWhole) {
  const GraphPtr result = attend(scores() + additive(map(Scalar::bit_and, triangle(), padding()), lowest));
  EXPECT_THAT(steps(result), testing::EndsWith("Attention+mask"));
}

TEST_F(Attending, ReadsGroupedHeadsOnce) {
  const auto grouped = [&] { return reshape(broadcast_to(unsqueeze(heads(2), 2), {n, 2, 2, s, 8}), {n, 4, s, 8}); };
  const Expr weights = softmax(matmul(heads(), transpose(grouped(), {0, 1, 3, 2})), -1);
  const GraphPtr result = optimise(returning(matmul(weights, grouped())));
  ASSERT_EQ(steps(result), "Attention Transpose");
  EXPECT_EQ(first_of(*result, Op::Attention)->input(1).dim(2), 2);
}

TEST_F(Attending, WeightsThatAreReturnedAreNoAttention) {
  const Expr weights = softmax(scores(), -1);
  EXPECT_FALSE(first_of(*optimise(returning(weights, matmul(weights, heads()))), Op::Attention));
}

TEST_F(Attending, SoftmaxOverQueriesIsNoAttention) {
  EXPECT_FALSE(first_of(*optimise(returning(matmul(softmax(scores(), -2), heads()))), Op::Attention));
}

TEST_F(Passes, MergesProductsThatAreSplitIntoHeads) {
  const Expr x = input({n, 8});
  const Expr q = reshape(matmul(x, weights({8, 8})) + weights({8}), {n, 2, 4});
  const Expr k = reshape(matmul(x, weights({8, 16})), {n, 4, 4});
  const Expr gate = map(Scalar::silu, matmul(x, weights({8, 8})));
  EXPECT_EQ(steps(merge_products(returning(q, k, gate))), "MatMul add Slice Slice MatMul silu");
}

TEST_F(Passes, LayersThatShareTheirWeightsShareTheMergedOnes) {
  const Expr first = weights({8, 8});
  const Expr second = weights({8, 16});
  const auto heads = [&](Expr x, Expr own) { return reshape(matmul(x, own), {n, own.dim(1).constant() / 4, 4}); };
  const Expr x = input({n, 8});
  const Expr y = input({n, 8});
  const GraphPtr merged =
      merge_products(returning(heads(x, first), heads(x, second), heads(y, first), heads(y, second)));
  EXPECT_EQ(steps(merged), "MatMul Slice Slice MatMul Slice Slice");
  EXPECT_EQ(std::ranges::count(merged->nodes(), Op::Constant, &Node::op), 1);
}

TEST_F(Passes, WeightsWithAnotherReaderAreNotMerged) {
  const Expr shared = weights({8, 8});
  const auto heads = [&](Expr x, Expr own) { return reshape(matmul(x, own), {n, own.dim(1).constant() / 4, 4}); };
  const Expr x = input({n, 8});
  const GraphPtr merged =
      merge_products(returning(heads(x, shared), heads(x, weights({8, 16})), heads(input({n, 8}), shared)));
  EXPECT_EQ(steps(merged), "MatMul MatMul MatMul");
}

}  // namespace
}  // namespace propfan::passes
