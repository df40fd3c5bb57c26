// Engine files whose checksums are right, but whose content no Propfan of this version writes.
#include <gmock/gmock.h>

#include "engine_fixture.h"
#include "formats/engine_schema.h"
#include "onnx/model.h"

namespace propfan::testing {
namespace {

using ir::Attributes;
using ir::Op;
using ::testing::HasSubstr;

class StoredGraph : public WithMockGpu {
 protected:
  /// The message with which an engine is refused if it has what `make` gives as its output.
  std::string refusal(const std::function<ir::Expr(ir::Expr x)>& make) {
    graph = std::make_shared<ir::Graph>();
    graph->add_output("y", make(add_floats(*graph, "x", {2, 2})));
    return message_of(ErrorCode::invalid_engine, [&] { load(); });
  }

  static std::string refusal_of(const std::string& description) {
    return message_of(ErrorCode::invalid_engine,
                      [&] { formats::decode_durable(std::as_bytes(std::span(description)), {}); });
  }

  static ir::GraphPtr identity() {
    auto inner = std::make_shared<ir::Graph>();
    inner->add_output("y", add_floats(*inner, "x", {2, 2}));
    return inner;
  }
};

TEST_F(StoredGraph, WhatALaterVersionAddsIsRefusedByName) {
  const auto product = [&](const ir::Exprs& operands, const Attributes& attributes) {
    return graph->add(Op::MatMul, operands, attributes).result();
  };
  EXPECT_THAT(refusal([&](ir::Expr x) { return product({x, x}, Attributes().set_int("transposed", 1)); }),
              HasSubstr("unknown attribute 'transposed'"));
  EXPECT_THAT(refusal([&](ir::Expr x) { return product({x, x, {}, x}, {}); }), HasSubstr("too many operands"));
  const auto host = [&](ir::Expr x) {
    return graph->add_typed(Op::Host, {x}, Attributes().set_text("name", "inverse"), {x.type()}).result();
  };
  EXPECT_THAT(refusal(host), HasSubstr("no host function 'inverse'"));
}

TEST_F(StoredGraph, SubgraphsMustFitTheirNode) {
  const auto control = [&](Op op, std::size_t operands, const std::vector<ir::GraphPtr>& graphs) {
    return refusal(
        [&](ir::Expr x) { return graph->add_typed(op, ir::Exprs(operands, x), {}, {x.type()}, graphs).result(); });
  };
  EXPECT_THAT(control(Op::If, 2, {identity()}), HasSubstr("wrong number of graphs"));
  EXPECT_THAT(control(Op::If, 1, {identity(), identity()}), HasSubstr("does not fit"));
  EXPECT_THAT(control(Op::Loop, 2, {identity()}), HasSubstr("does not fit"));
}

TEST_F(StoredGraph, SymbolsMustHaveValuesBeforeTheyAreUsed) {
  const auto iota = [&](const Dim& size) { return ir::iota(*graph, size, DataType::float32); };
  const auto read = [&](const Dim& size) {
    graph->add_typed(Op::ReadDims, {ir::scalar(*graph, DataType::int64, 3)}, Attributes().set_dim("symbols", size), {});
  };
  EXPECT_THAT(refusal([&](ir::Expr) { return iota(graph->new_symbol()); }), HasSubstr("no value yet"));
  const auto too_early = [&](ir::Expr) {
    const ir::Expr early = iota(graph->new_symbol());
    read(early.dim(0));
    return early;
  };
  EXPECT_THAT(refusal(too_early), HasSubstr("no value yet"));
  const auto of_two_kinds = [&](ir::Expr) {
    read(graph->new_symbol(true));
    return iota(Dim::symbol(0));
  };
  EXPECT_THAT(refusal(of_two_kinds), HasSubstr("with and without a sign"));
}

TEST_F(StoredGraph, AnInputsSizeIsANumberOrASymbol) {
  const auto derived = [&](ir::Expr) {
    const Dim size = graph->new_symbol();
    return graph->add_input("z", {DataType::float32, {size, size + 1}});
  };
  EXPECT_THAT(refusal(derived), HasSubstr("an input's size is a formula"));
}

TEST_F(StoredGraph, AFragmentNamesItsOutputs) {
  onnx::ModelDef fragment = {.ir_version = 10, .opsets = {{"", 21}}};
  fragment.graph.inputs = {{"x"}};
  fragment.graph.outputs = {{""}};
  fragment.graph.nodes = {{.op_type = "Relu", .inputs = {"x"}, .outputs = {"y"}}};
  const Attributes attributes =
      Attributes().set_text("model", onnx::write_model(fragment)).set_ints("static_inputs", {}).set_int("stream", 0);
  const ir::Expr x = add_floats(*graph, "x", {2});
  graph->add_output("y", graph->add_typed(Op::Deferred, {x}, attributes, {x.type()}).result());
  const auto run = [&] { load().make_context().run({{"x", floats({1, 2})}}); };
  EXPECT_THAT(message_of(ErrorCode::invalid_engine, run), HasSubstr("does not match the ONNX fragment"));
}

TEST_F(StoredGraph, ABooleanIsZeroOrOne) {
  const Tensor two(DataType::boolean, {});
  *two.data<char>() = 2;
  EXPECT_THAT(refusal([&](ir::Expr) { return ir::constant(*graph, two); }), HasSubstr("out of its type's range"));
}

TEST_F(StoredGraph, CborCannotAskForUnboundedStackOrMemory) {
  EXPECT_THAT(refusal_of(std::string(1'000'000, '\x81')), HasSubstr("less nesting"));
  EXPECT_THAT(refusal_of(std::string(1'000'000, '\x7f')), HasSubstr("indefinite"));
  EXPECT_THAT(refusal_of("\x9b" + std::string(8, '\x7f')), HasSubstr("more bytes"));
  EXPECT_THAT(refusal_of("\xa1\x65graph\xa1\x67symbols\x1a\x7f\xff\xff\xff"), HasSubstr("symbols"));
}

TEST_F(StoredGraph, HostFunctionsCheckTheirOperands) {
  for (const char* name :
       {"determinant", "sequence_at", "string_concat", "string_match", "string_normalize", "unique"}) {
    for (const std::size_t operands : {0, 2}) {
      graph = std::make_shared<ir::Graph>();
      const ir::Expr x = add_floats(*graph, "x", {2});
      const Attributes attributes = Attributes().set_text("name", name).set_text("pattern", "a");
      graph->add_output("y", graph->add_typed(Op::Host, ir::Exprs(operands, x), attributes, {x.type()}).result());
      EXPECT_THROW(load().make_context().run({{"x", floats({1, 2})}}), Error) << name;
    }
  }
}

}  // namespace
}  // namespace propfan::testing
