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

  [[nodiscard]] std::vector<Shape> within(const Shape& low, const Shape& typical, const Shape& high,
                                          bool are_between = false) const {
    std::vector<Shape> some;
    for (const FurtherSize& size : further_sizes(graph, {.typical = typical, .low = low, .high = high})) {
      if (size.is_between == are_between) some.push_back(size.values);
    }
    return some;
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
  EXPECT_THAT(within({1, 10}, {1, 90}, {1, 90}, true),
              ElementsAre(Shape{1, 70}, Shape{1, 60}, Shape{1, 50}, Shape{1, 40}, Shape{1, 20}));
}

TEST_F(FurtherSizes, OtherAxesShrinkWhereTheFirstHasNoValuesBetween) {
  std::vector<Shape> sizes = within({1, 1}, {3, 100}, {3, 100}, true);
  sizes.resize(4);
  EXPECT_THAT(sizes, ElementsAre(Shape{3, 80}, Shape{2, 97}, Shape{2, 78}, Shape{2, 62}));
}

TEST_F(FurtherSizes, ThoseBetweenStayInTheRangeAndComeOnce) {
  EXPECT_THAT(within({1, 64}, {3, 64}, {10, 64}, true),
              ElementsAre(Shape{2, 64}, Shape{4, 64}, Shape{5, 64}, Shape{7, 64}, Shape{8, 64}));
}

}  // namespace
}  // namespace propfan::runtime
