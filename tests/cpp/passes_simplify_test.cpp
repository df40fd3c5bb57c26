// Folding, identities and the sinking of Transposes.
#include "passes_support.h"

namespace propfan::passes {
namespace {

TEST_F(Passes, FoldsChainsOfConstants) {
  const Expr table = constant(graph, make_tensor(DataType::float32, {2, 2}, {1, 2, 3, 4}));
  const GraphPtr folded = fold_constants(returning(input({2, 2}) + transpose(table * 10, {1, 0})));
  EXPECT_EQ(steps(folded), "add");
  EXPECT_THAT(to_doubles(first_of(*folded, Op::Constant)->attributes.tensor("value")), ElementsAre(10, 30, 20, 40));
}

TEST_F(Passes, DoesNotFoldIntoSomethingHuge) {
  EXPECT_EQ(steps(fold_constants(returning(weights({4096, 1}) * weights({4096})))), "mul");
}

TEST_F(Passes, QuantisedWeightsAreStoredSmallAndWidenedForTheDevice) {
  const Expr widened = cast(constant(graph, zeros(DataType::int8, {128, 128})), DataType::float32) * weights({128});
  const GraphPtr stored = make_portable(returning(matmul(input({n, 128}), widened)), Precision::model, {});
  EXPECT_EQ(steps(stored), "cast mul MatMul");
  EXPECT_EQ(steps(optimise(*stored)), "MatMul");
}

TEST_F(Passes, LeavesABadConstantIndexForRunTime) {
  const Expr picked = gather(weights({4}) * 2, dims_tensor(graph, {1, 9}), 0);
  EXPECT_EQ(steps(fold_constants(returning(picked))), "Gather");
}

TEST_F(Passes, DoesNotFoldRandomNumbers) {
  EXPECT_EQ(steps(fold_constants(returning(random(graph, {3}, true, 0) * 2))), "Random mul");
}

TEST_F(Passes, SimplifiesPowersAndClips) {
  const Expr x = input({n});
  const Expr clipped = map(Scalar::max, map(Scalar::min, x, 6), 0);
  const Expr root = map(Scalar::pow, map(Scalar::pow, x, 2), 0.5);
  EXPECT_EQ(steps(simplify(returning(clipped, root, map(Scalar::pow, x, 0.5)))), "relu6 mul sqrt pow");
}

TEST_F(Passes, ReshapeTransposeReshapeIsOneTranspose) {
  const Expr keys = transpose(input({n, s, 4, 8}), {0, 2, 1, 3});
  const GraphPtr result =
      simplify(returning(reshape(transpose(reshape(keys, {n * 4, s, 8}), {0, 2, 1}), {n, 4, 8, s})));
  EXPECT_EQ(steps(result), "Transpose");
  EXPECT_THAT(result->outputs()[0].value->attributes.ints("permutation"), ElementsAre(0, 2, 3, 1));
}

TEST_F(Passes, GatherOfAllPositionsIsAReshape) {
  const Expr flat = reshape(input({n, s}), {n * s});
  const Expr places = iota_along(graph, n, 0, 2) * dim_scalar(graph, s) + iota(graph, s);
  EXPECT_EQ(steps(simplify(returning(gather(flat, places, 0)))), "");
}

TEST_F(Passes, GatherThatMayBeOutOfRangeStays) {
  input({s});
  const Expr table = weights({16, 2});
  const Expr unchecked = gather(table, iota(graph, s), 0);
  const GraphPtr result = simplify(returning(unchecked, gather(table, iota(graph, min(s, 16)), 0)));
  EXPECT_EQ(steps(result), "Iota Gather Slice");
}

TEST_F(Passes, DecidesComparisonsOfPositions) {
  const Expr mask = input({s}, DataType::boolean);
  const auto masked = [&](double least) { return map(Scalar::bit_and, mask, iota(graph, s) >= least); };
  EXPECT_EQ(steps(simplify(returning(masked(0), masked(1)))), "Iota less_equal bit_and");
}

TEST_F(Passes, TransposesBetweenConvolutionsCancel) {
  const Expr x = map(Scalar::relu, convolve(input({n, 3, 8, 8}), 4) + weights({4, 1, 1}));
  const Expr gated = x * map(Scalar::sigmoid, reduce(x, {2, 3}, "mean"));
  const Expr wide = pad(slice_axis(concat({gated, x}, 1), 2, 1, 6), {0, 0, 1, 0}, {0, 0, 1, 2});
  const GraphPtr result = fold_constants(*sink_transposes(returning(convolve(wide, 4))));
  EXPECT_EQ(steps(result), "Transpose Conv add relu Reduce sigmoid mul Concat Slice Pad Conv Transpose");
  EXPECT_THAT(first_of(*result, Op::Reduce)->attributes.ints("axes"), ElementsAre(1, 2));
}

TEST_F(Passes, TransposeStaysWhereSinkingGainsNothing) {
  const Expr x = input({4, 6});
  EXPECT_EQ(steps(sink_transposes(returning(input({6, 4}) + transpose(x, {1, 0})))), "Transpose add");
}

TEST_F(Passes, FoldsBatchNormIntoWeights) {
  const Expr y = (convolve(input({n, 3, 8, 8}), 4) - weights({4, 1, 1})) / weights({4, 1, 1}) + weights({4, 1, 1});
  EXPECT_EQ(steps(make_portable(returning(y), Precision::model, {})), "Transpose Conv add Transpose");
}

TEST_F(Passes, DoesNotFoldAScaleOfRowsOrOfAnOutput) {
  const Expr x = input({4, 4});
  const Expr shown = matmul(x, weights({4, 4}));
  const Expr by_row = matmul(x, weights({4, 4})) * weights({4, 1});
  EXPECT_EQ(steps(fold_scales(returning(shown, shown * weights({4}), by_row))), "MatMul MatMul mul mul");
}

TEST_F(Passes, TransposesCancelAcrossUpsampling) {
  const Expr spaced = reshape(convolve(input({n, 3, s, 5}), 4), {n, 4, s, 1, 5, 1});
  const Expr doubled = reshape(broadcast_to(spaced, {n, 4, s, 2, 5, 2}), {n, 4, s * 2, 10});
  EXPECT_EQ(steps(make_portable(returning(convolve(doubled, 4)), Precision::model, {})),
            "Transpose Conv Conv Transpose");
}

TEST_F(Passes, OnlyZerosArePaddingOfAConvolution) {
  const auto padded = [&](double fill) {
    const Expr x = pad(input({n, 5, 2}), {0, 0, 0}, {0, 1, 0}, ir::scalar(graph, DataType::float32, fill));
    return conv(x, weights({2, 3, 2}), {{2}, {1}, {1}, {1}}, 1);
  };
  const Expr zeros = padded(0);
  const GraphPtr result = fold_padding(returning(zeros, padded(1)));
  EXPECT_EQ(steps(result), "Conv Pad Conv");
  EXPECT_THAT(first_of(*result, Op::Conv)->attributes.dims("after"), ElementsAre(2));
}

TEST_F(Passes, DropsReshapesAroundASoftmaxOfTheSameRows) {
  const Expr x = input({n, 4, 6});
  const auto flattened = [&](const Dims& shape) { return reshape(softmax(reshape(x, shape), 1), x.shape()); };
  const GraphPtr result = simplify(returning(flattened({n * 4, 6}), flattened({n, 24})));
  EXPECT_TRUE(result->outputs()[0].value.is(Op::Softmax));
  EXPECT_TRUE(result->outputs()[1].value.is(Op::Reshape));
}

TEST_F(Passes, ComputesOnlyTheRowThatIsRead) {
  const Expr x = input({n, s, 8});
  const Expr y = norm(x + matmul(x, weights({8, 8})), {}, {}, 1e-5);
  const GraphPtr result = hoist_slices(returning(slice_axis(y, 1, s - 1, 1)));
  EXPECT_EQ(steps(result), "Slice MatMul add Norm");
  EXPECT_THAT(first_of(*result, Op::MatMul).shape(), ElementsAre(n, 1, 8));
}

TEST_F(Passes, ComputesAllRowsThatOneDependsOn) {
  const Expr q = input({n, s, 2, 8});
  const Expr first = slice_axis(attention(q, q, q, {}, 1, true, false), 1, 0, 1);
  const Graph& before = returning(first, slice_axis(softmax(q, 1), 1, 0, 1));
  EXPECT_EQ(steps(hoist_slices(before)), steps(before));
}

TEST_F(Passes, AdjacentSlicesInAConcatAreJoined) {
  const Expr x = input({n, 12});
  const auto part = [&](int start) { return slice_axis(x, 1, start, 4); };
  EXPECT_EQ(steps(simplify(returning(concat({part(0), part(4), part(8), x + x}, 1)))), "add Concat");
}

TEST_F(Passes, SlicesOutOfOrderAreNot) {
  const Expr x = input({n, 12});
  const auto part = [&](int start) { return slice_axis(x, 1, start, 4); };
  EXPECT_EQ(steps(simplify(returning(concat({part(4), part(0), part(8)}, 1)))), "Slice Slice Slice Concat");
}

}  // namespace
}  // namespace propfan::passes
