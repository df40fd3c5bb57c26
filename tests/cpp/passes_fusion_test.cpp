// Epilogues, views and regions.
#include "passes/fuse/regions.h"
#include "passes_support.h"

namespace propfan::passes {
namespace {

GraphPtr regions_of(const Graph& graph) {
  return fuse_regions(*decompose_composites(graph, [](const Node&) { return false; }), {.fusible = any_node});
}

TEST_F(Passes, FindsAnEpilogueThroughReshapesInEitherOrder) {
  const Expr x = input({n, s, 8});
  const Expr product = reshape(matmul(reshape(x, {n * s, 8}), weights({8, 8})), {n, s, 8});
  const Graph& before = returning(map(Scalar::relu, weights({8}) + (x + product)));
  EXPECT_EQ(steps(fuse_epilogues(before, any_node)), "MatMul+bias+residual+relu");
  EXPECT_EQ(steps(fuse_epilogues(before, [](const Node&) { return false; })), steps(before));
}

TEST_F(Passes, OfTwoProductsOneIsTheResidual) {
  const Expr x = input({n, 8});
  const Expr first = matmul(x, weights({8, 8})) + weights({8});
  EXPECT_EQ(steps(fuse_epilogues(returning(first + matmul(x, weights({8, 8}))), any_node)),
            "MatMul+bias MatMul+residual");
}

TEST_F(Passes, AnEpilogueEndsAtAnOutputOrAVectorOfRows) {
  const Expr x = input({8, 8});
  const Expr shown = matmul(x, weights({8, 8})) + weights({8});
  const Expr activated = map(Scalar::relu, shown);
  const Expr by_row = matmul(x, weights({8, 8})) + weights({8, 1});
  EXPECT_EQ(steps(fuse_epilogues(returning(shown, activated, by_row), any_node)), "MatMul+bias relu MatMul add");
}

TEST_F(Passes, AViewHasTheStridesOfItsChain) {
  const Expr keys = transpose(reshape(slice_axis(input({n, s, 96}), 2, 32, 32), {n, s, 4, 8}), {0, 2, 3, 1});
  const Graph& before = returning(matmul(input({n, 4, 5, 8}), keys));
  const GraphPtr result = make_views(before, [](auto&&...) { return true; });
  ASSERT_EQ(steps(result), "View MatMul");
  EXPECT_THAT(first_of(*result, Op::View)->attributes.dims("strides"), ElementsAre(s * 96, 8, 1, 96));
  EXPECT_EQ(first_of(*result, Op::View)->attributes.dim("offset"), 32);
  EXPECT_EQ(steps(make_views(before, [](auto&&...) { return false; })), steps(before));
}

TEST_F(Passes, NormAndSoftmaxAreRowRegionsWithWhatIsAroundThem) {
  const Expr y = softmax(norm(input({n, 8}) * input({n, 8}), {}, {}, 1e-5), -1);
  EXPECT_EQ(steps(regions_of(returning(-y))),
            "row[mul Reduce sub mul Reduce add rsqrt mul Reduce sub exp Reduce div neg]");
}

TEST_F(Passes, ATransposedSoftmaxIsStoredFirst) {
  EXPECT_EQ(steps(regions_of(returning(transpose(softmax(input({n, 8}), -1), {1, 0})))),
            "row[Reduce sub exp Reduce div] element[Transpose]");
}

TEST_F(Passes, OtherReductionsHaveTheirOwnForm) {
  const Expr x = input({n, 8});
  EXPECT_EQ(steps(regions_of(returning(x - map(Scalar::sqrt, reduce(x * x, {0}, "add"))))),
            "reduce[mul Reduce sqrt] element[sub]");
}

TEST_F(Passes, ReducesCanBeLeftAlone) {
  const Graph& before = returning(-reduce(-input({n, 8}), {1}, "add"));
  EXPECT_EQ(steps(fuse_regions(before, {.fusible = any_node, .fuse_reductions = false})),
            "element[neg] row[Reduce] element[neg]");
}

TEST_F(Passes, CostlyValuesAreComputedOnce) {
  const Expr x = input({n, 8});
  const Expr shared = map(Scalar::exp, x);
  const Expr first = -shared;
  const Expr second = shared * map(Scalar::tanh, input({8}));
  EXPECT_EQ(steps(regions_of(returning(first, second))), "element[exp] element[neg] element[tanh] element[mul]");
}

TEST_F(Passes, MovementIsRepeatedAndOutputsSurvive) {
  const Expr moved = transpose(input({n, 8}), {1, 0});
  const Expr shown = -moved;
  const Expr after = shown * moved;
  EXPECT_EQ(steps(regions_of(returning(shown, after))), "element[Transpose neg] element[Transpose mul]");
}

TEST_F(Passes, RegionsAreBounded) {
  Exprs parts;
  Expr total = input({n, 8});
  for (int i = 0; i < 700; ++i) total = total + parts.emplace_back(input({n, 8}));
  const GraphPtr result = regions_of(returning(total, concat(parts, 1)));
  for (const Node* node : result->nodes()) {
    EXPECT_TRUE(node->op == Op::Input || node->op == Op::Fused);
    EXPECT_LE(node->inputs.size(), most_region_inputs);
  }
}

TEST_F(Passes, EqualRegionsPrintEqually) {
  const auto layer = [&](Expr x) { return matmul(norm(x, weights({8}), weights({8}), 1e-5), weights({8, 8})); };
  const GraphPtr result = regions_of(returning(layer(layer(input({n, 8})))));
  std::vector<std::string> bodies;
  for (const Node* node : result->nodes()) {
    if (node->op == Op::Fused) bodies.push_back(to_string(*node->graphs[0]));
  }
  ASSERT_EQ(bodies.size(), 2);
  EXPECT_EQ(bodies[0], bodies[1]);
}

}  // namespace
}  // namespace propfan::passes
