// Which values are half precision, and which sizes specialisation takes for granted.
#include "passes_support.h"

namespace propfan::passes {
namespace {

GraphPtr in_half(const Graph& graph) { return make_portable(graph, Precision::fp16, {}); }

TEST_F(Passes, HalfSpreadsThroughTameOperations) {
  const Expr hidden = map(Scalar::gelu, matmul(input({n, 8}), weights({8, 8})) + weights({8}));
  const GraphPtr result = in_half(returning(matmul(hidden + hidden * map(Scalar::tanh, hidden), weights({8, 8}))));
  EXPECT_EQ(steps(result), "cast MatMul add gelu tanh mul add MatMul cast");
  EXPECT_EQ(result->outputs()[0].value.element(), DataType::float32);
}

TEST_F(Passes, WhatCanOverflowIsFloat32) {
  const Expr x = matmul(input({n, 8}), weights({8, 8}));
  EXPECT_EQ(steps(in_half(returning(matmul(x * x * reduce(x, {1}, "add"), weights({8, 8}))))).substr(0, 16),
            "cast MatMul cast");
}

TEST_F(Passes, HugeAndTinyConstantsAreFloat32) {
  const Expr x = map(Scalar::relu, matmul(input({n, 8}), weights({8, 8})));
  const Expr masked = x + -1e9;
  const GraphPtr result = in_half(returning(masked, map(Scalar::max, x, 1e-12)));
  EXPECT_EQ(steps(result), "cast MatMul relu cast add max");
}

TEST_F(Passes, WeightsBeyondHalfKeepTheirProductInFloat32) {
  EXPECT_EQ(steps(in_half(returning(matmul(input({n, 8}), weights({8, 8}, 1e6))))), "MatMul");
}

TEST_F(Passes, PositionsTimesFrequenciesStayFloat32) {
  const Expr positions = cast(input({s, 1}, DataType::int64), DataType::float32);
  EXPECT_EQ(steps(in_half(returning(matmul(positions, weights({1, 8}))))), "cast mul");
}

TEST_F(Passes, OnlyTablesThatFeedAProductAreHalf) {
  const Expr ids = input({s}, DataType::int64);
  const Expr embedded = matmul(gather(weights({256, 8}), ids, 0), weights({8, 8}));
  EXPECT_EQ(steps(in_half(returning(embedded, gather(weights({256, 8}), ids, 0)))), "Gather MatMul Gather cast");
}

TEST_F(Passes, AttentionKeepsItsScaleUnrounded) {
  const Expr x = matmul(input({n, 2, s, 8}), weights({8, 8}));
  const Expr scores = matmul(x * 0.3, transpose(x, {0, 1, 3, 2}) * 0.7) / 1.1;
  const GraphPtr result = optimise(*in_half(returning(matmul(softmax(scores, -1), x))));
  EXPECT_EQ(steps(result).find("mul"), std::string::npos) << steps(result);
  EXPECT_FLOAT_EQ(first_of(*result, Op::Attention)->attributes.real("scale"), 0.3 * 0.7 / 1.1);
}

TEST_F(Passes, HalfPortsNeedNoCasts) {
  const Graph& before = returning(matmul(input({n, 8}), weights({8, 8})));
  EXPECT_EQ(steps(make_portable(before, Precision::fp16, {{"x0", DataType::float16}, {"y0", DataType::float16}})),
            "MatMul");
  EXPECT_THAT([&] { convert_ports(before, {{"z", DataType::float16}}); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("'x0', 'y0'")));
}

TEST_F(Passes, Float32WidensAHalfModelButNotItsPorts) {
  const Expr x = input({n, 8}, DataType::float16);
  const GraphPtr result =
      make_portable(returning(matmul(x, cast(weights({8, 8}), DataType::float16))), Precision::fp32, {});
  EXPECT_EQ(steps(result), "cast MatMul cast");
  EXPECT_EQ(first_of(*result, Op::MatMul).element(), DataType::float32);
}

bool all_hold(const Dims& guards, const Shape& values) {
  return std::ranges::all_of(guards, [&](const Dim& guard) { return guard.evaluate(values) != 0; });
}

TEST_F(Passes, SizesThatMeetInABroadcastAreTakenToBeEqual) {
  const Specialised result = specialise(returning(input({n}) + input({s})), Shape{1, 1});
  EXPECT_FALSE(first_of(*result.graph, Op::Broadcast));
  EXPECT_TRUE(all_hold(result.guards, {7, 7}));
  EXPECT_FALSE(all_hold(result.guards, {7, 1}));
}

TEST_F(Passes, SizesWithOneNameAreTakenToBeEqual) {
  const Expr a = input({n}, DataType::float32, {"batch"});
  const Specialised result = specialise(returning(a, input({s}, DataType::float32, {"batch"})), Shape{4, 4});
  EXPECT_THAT(result.guards, ElementsAre(equal(n, s)));
}

TEST_F(Passes, ACoincidenceOfSizesIsNoAssumption) {
  const Expr x = input({n, s}, DataType::float32, {"batch", "sequence"});
  EXPECT_THAT(specialise(returning(x + 1), Shape{8, 8}).guards, IsEmpty());
}

TEST_F(Passes, ASliceIsTakenToBeUnclampedOnlyIfTheModelNeedsThat) {
  const Expr x = input({n, s});
  const Expr positions = slice_axis(weights({128}), 0, 0, min(s, 128));
  const Specialised result = specialise(returning(x + positions, slice_axis(x, 0, 0, min(n, 4))), Shape{1, 128});
  EXPECT_THAT(result.graph->outputs()[0].value.shape(), ElementsAre(n, s));
  for (const Shape& sizes : {Shape{1, 1}, Shape{64, 17}, Shape{0, 128}}) EXPECT_TRUE(all_hold(result.guards, sizes));
  EXPECT_FALSE(all_hold(result.guards, {1, 129}));
}

}  // namespace
}  // namespace propfan::passes
