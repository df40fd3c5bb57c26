// The sizes within a range that a GPU is tuned for.
#include "runtime/further_sizes.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace propfan::runtime {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class FurtherSizes : public testing::Test {
 protected:
  FurtherSizes() { graph.add_output("y", graph.add_input("x", {DataType::float32, {batch, length, 8}})); }

  [[nodiscard]] std::vector<Shape> within(const Shape& low, const Shape& typical, const Shape& high) const {
    return further_sizes(graph, {.typical = typical, .low = low, .high = high});
  }

  ir::Graph graph;
  Dim batch = graph.new_symbol();
  Dim length = graph.new_symbol();
};

TEST_F(FurtherSizes, OneShapeHasNone) { EXPECT_THAT(within({4, 100}, {4, 100}, {4, 100}), IsEmpty()); }

TEST_F(FurtherSizes, TheFirstAxisChangesFirst) {
  EXPECT_THAT(within({1, 10}, {9, 90}, {27, 90}),
              ElementsAre(Shape{3, 90}, Shape{1, 90}, Shape{1, 30}, Shape{1, 10}, Shape{27, 90}));
}

TEST_F(FurtherSizes, AHugeRangeHasFewAndNoneIsEmpty) {
  const std::vector<Shape> sizes = within({0, 0}, {1 << 20, 1}, {1 << 30, 1 << 20});
  EXPECT_EQ(sizes.size(), 10);
  for (const Shape& each : sizes) EXPECT_GT(each[0] * each[1], 0);
}

TEST_F(FurtherSizes, WhatTheModelCannotTakeIsLeftOut) {
  graph.require(less_equal(20, length), "too short");
  EXPECT_THAT(within({1, 10}, {1, 90}, {1, 90}), ElementsAre(Shape{1, 30}));
}

}  // namespace
}  // namespace propfan::runtime
