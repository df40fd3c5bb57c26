// A Product's graph means what its terms say, and the terms are found in it again.
#include "ir/product.h"

#include "eval/evaluate.h"
#include "ir/body.h"
#include "passes_support.h"

namespace propfan::passes {
namespace {

class Products : public Passes {
 protected:
  Expr numbers(DataType type, const Shape& shape, const std::vector<double>& values) {
    return constant(graph, make_tensor(type, shape, values));
  }

  /// Their product is [7, -10].
  Expr product_of(DataType type, const ProductTerms& terms) {
    return make_product(Op::MatMul, numbers(type, {1, 2}, {1, 2}), numbers(type, {2, 2}, {1, -2, 3, -4}), {}, terms);
  }

  static std::vector<double> value_of(Expr product) {
    std::vector<Tensor> operands;
    for (const Expr x : product->inputs) operands.push_back(x ? x->attributes.tensor("value") : Tensor());
    return to_doubles(eval::evaluate(*product.node, {}, operands)[0]);
  }

  Expr bias = numbers(DataType::float32, {2}, {1, 2});
  Expr scale = numbers(DataType::float32, {2}, {20, 0.5});
};

TEST_F(Products, WithNoTermsTheNodeIsBare) {
  const Expr product = product_of(DataType::float32, {});
  EXPECT_TRUE(product.is(Op::MatMul));
  EXPECT_EQ(Product(*product.node).finished, product);
  EXPECT_FALSE(terms_of(*product.node).has_epilogue());
}

TEST_F(Products, AResidualIsNoBias) {
  const Expr residual = numbers(DataType::float32, {1, 2}, {1, 4});
  const Expr product = product_of(DataType::float32, {.residual = residual, .activation = Scalar::relu});
  const ProductTerms terms = terms_of(*product.node);
  EXPECT_FALSE(terms.bias);
  EXPECT_EQ(terms.residual, residual);
  EXPECT_EQ(terms.activation, Scalar::relu);
  EXPECT_THAT(value_of(product), ElementsAre(8, 0));
}

TEST_F(Products, CodesAreScaledRoundedAndSaturated) {
  const Expr product = product_of(DataType::int8, {.scale = scale,
                                                   .bias = bias,
                                                   .residual = numbers(DataType::int8, {1, 2}, {0, 7}),
                                                   .residual_scale = 0.25,
                                                   .result_factor = 2,
                                                   .type = DataType::int8});
  const Product found(*product.node);
  EXPECT_TRUE(is_8_bit_product(*product.node));
  EXPECT_EQ(found.terms.residual_scale, 0.25);
  EXPECT_EQ(found.terms.result_factor, 2);
  EXPECT_EQ(found.terms.type, DataType::int8);
  EXPECT_FALSE(found.has_rest);
  EXPECT_THAT(value_of(product), ElementsAre(127, -2));
}

TEST_F(Products, ZeroPointsAreItsPrologue) {
  const Expr offsets = numbers(DataType::int32, {2}, {-2, 0});
  const Expr product = product_of(DataType::int8, {.zero = numbers(DataType::int8, {}, {1}),
                                                   .weight_zeros = numbers(DataType::int32, {2}, {0, 2}),
                                                   .offsets = offsets,
                                                   .scale = scale,
                                                   .bias = bias,
                                                   .result_zero = 100,
                                                   .type = DataType::uint8});
  EXPECT_TRUE(is_integer_product(*product.node));
  EXPECT_EQ(terms_of(*product.node).offsets, offsets);
  EXPECT_EQ(terms_of(*product.node).result_zero, 100);
  EXPECT_THAT(value_of(product), ElementsAre(121, 99));
}

TEST_F(Products, TheRestIsNotTakenForTerms) {
  const Expr head = product_of(DataType::int8, {.scale = scale, .bias = bias});
  BodyBuilder body(graph);
  Exprs inputs;
  for (const Expr x : head->inputs) inputs.push_back(body.take(x));
  const Expr rest = cast(copy_body(*head->graphs[0], inputs) * 2, DataType::float16);
  const Node& whole = body.finish(Op::Product, head->attributes, {rest});
  const Product found(whole);
  EXPECT_TRUE(found.has_rest);
  EXPECT_EQ(found.terms.result_factor, 1);
  EXPECT_EQ(found.finished.element(), DataType::float32);
  EXPECT_THAT(value_of(whole.result()), ElementsAre(282, -6));
}

}  // namespace
}  // namespace propfan::passes
