// When a weight's plain copy goes and comes back, and which copies are shared.
#include "runtime/weight_store.h"

#include <cstring>
#include <numeric>

#include "engine_fixture.h"
#include "ir/rewrite.h"

namespace propfan::testing {
namespace {

using runtime::WeightStore;

Tensor ramp(double first = 1) {
  Numbers values(std::size_t{256} * 256);
  std::iota(values.begin(), values.end(), first);
  return floats({256, 256}, values);
}

ir::GraphPtr graph_of(const Tensor& tensor) {
  const auto graph = std::make_shared<ir::Graph>();
  graph->add_output("y", ir::constant(*graph, tensor));
  return graph;
}

const Tensor& read(const ir::GraphPtr& graph) { return graph->outputs()[0].value->attributes.tensor("value"); }

class Weights : public ::testing::Test {
 protected:
  WeightStore::Memory pack(const std::string& form, bool can_unpack = true) {
    const auto copy = [&] {
      ++packings;
      const auto packed = std::make_shared<Tensor>(Tensor::copy_of(plain));
      return WeightStore::Memory(packed, packed->data());
    };
    const WeightStore::Unpack unpack = [&](const void* from, void* to) { std::memcpy(to, from, plain.bytes()); };
    return store.get(plain, form, copy, can_unpack ? unpack : nullptr);
  }

  [[nodiscard]] bool has_content() const { return numbers(plain) == numbers(ramp()); }

  WeightStore store{true};
  Tensor plain = ramp();
  ir::GraphPtr graph = store.adopt(graph_of(plain));
  int packings = 0;
};

TEST_F(Weights, AReadingBringsBackOnlyWhatIsRead) {
  pack("rows");
  {
    const WeightStore::Reading reading(store);
    ir::rewrite(*graph, {});
    EXPECT_FALSE(has_content());
    EXPECT_EQ(numbers(read(graph)), numbers(ramp()));
    pack("columns");
    EXPECT_TRUE(has_content());
  }
  EXPECT_FALSE(has_content());
}

TEST_F(Weights, EachFormIsPackedOnceAndFromTheContent) {
  const WeightStore::Memory rows = pack("rows");
  const WeightStore::Memory columns = pack("columns");
  EXPECT_EQ(pack("columns").get(), columns.get());
  EXPECT_EQ(packings, 2);
  EXPECT_EQ(std::memcmp(columns.get(), ramp().data(), plain.bytes()), 0);
}

TEST_F(Weights, AWholeGraphHoldsTheContentWhileItLives) {
  pack("rows");
  ir::GraphPtr whole = store.whole(graph);
  EXPECT_TRUE(has_content());
  whole.reset();
  EXPECT_FALSE(has_content());
}

TEST_F(Weights, AFormThatCannotBeUnpackedKeepsTheContent) {
  pack("rows");
  pack("transformed", false);
  pack("columns");
  EXPECT_TRUE(has_content());
}

TEST_F(Weights, ATensorThatOverlapsAnotherKeepsItsContent) {
  const ir::GraphPtr both = graph_of(plain);
  const std::shared_ptr<void> inside(std::shared_ptr<void>(), plain.data<float>() + 5000);
  both->add_output("z", ir::constant(*both, Tensor(DataType::float32, {4}, inside)));
  const ir::GraphPtr adopted = store.adopt(both);
  pack("rows");
  EXPECT_TRUE(has_content());
}

TEST_F(Weights, AnEqualConstantBecomesTheSameWeight) {
  pack("rows");
  EXPECT_EQ(read(store.merge(graph_of(ramp()))).data(), plain.data());
  const Tensor other = ramp();
  other.data<float>()[other.size() - 1] = 0;
  EXPECT_EQ(read(store.merge(graph_of(other))).data(), other.data());
  EXPECT_FALSE(has_content());
}

class DerivedWeights : public Weights {
 protected:
  std::optional<Tensor> derive(const Tensor& source) {
    const auto make = [&] {
      ++packings;
      return Tensor::copy_of(source);
    };
    const auto restore = [](const Tensor& from, void* to) { std::memcpy(to, from.data(), from.bytes()); };
    return store.derive(source, "copy", make, restore);
  }
};

TEST_F(DerivedWeights, OneIsMadeOnceAndReplacesItsSource) {
  const Tensor derived = derive(plain).value_or(Tensor());
  EXPECT_EQ(numbers(derived), numbers(ramp()));
  EXPECT_EQ(derive(plain).value_or(Tensor()).data(), derived.data());
  EXPECT_EQ(packings, 1);
  EXPECT_FALSE(has_content());
}

TEST_F(DerivedWeights, TheSourceComesBackThroughOneThatIsPacked) {
  const Tensor derived = derive(plain).value_or(Tensor());
  const ir::GraphPtr program = store.merge(graph_of(derived));
  const auto copy = [&] { return std::make_shared<Tensor>(Tensor::copy_of(derived)); };
  store.get(derived, "rows", copy, [](const void* from, void* to) {
    const Tensor& packed = *static_cast<const Tensor*>(from);
    std::memcpy(to, packed.data(), packed.bytes());
  });
  const ir::GraphPtr whole = store.whole(graph);
  EXPECT_TRUE(has_content());
  EXPECT_NE(numbers(derived), numbers(ramp()));
}

TEST_F(DerivedWeights, NoneComesFromAConstantThatTheStoreLacks) {
  EXPECT_FALSE(derive(ramp()));
  EXPECT_EQ(packings, 0);
}

using Profiles = WithMockGpu;

TEST_F(Profiles, ThreeHoldTheirWeightsOnTheDeviceOnce) {
  const ir::Expr folded_by_each = ir::constant(*graph, ramp()) * 2;
  graph->add_output("y", ir::matmul(add_floats(*graph, "x", {-1, 256}), folded_by_each));
  formats::EngineFile file = {.durable = {.graph = graph}, .disposable = {}};
  for (const Shape& shape : {Shape{2, 256}, Shape{20, 256}, Shape{200, 256}}) {
    file.durable.profiles.push_back({{.min = shape, .opt = shape, .max = shape}});
  }
  std::vector<std::byte> bytes;
  formats::write_engine_file(file, [&](auto part) { bytes.insert(bytes.end(), part.begin(), part.end()); });
  const Engine engine = Engine::load(bytes, options);
  EXPECT_EQ(engine.info().profiles, 3U);
  EXPECT_EQ(gpu.bytes_in_use(), ramp().bytes());
}

}  // namespace
}  // namespace propfan::testing
