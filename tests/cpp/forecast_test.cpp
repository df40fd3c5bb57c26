// Which tactic is expected to be the fastest between the sizes that were timed.
#include "backends/cuda/tuning/forecast.h"

#include <gtest/gtest.h>

namespace propfan::cuda {
namespace {

TEST(Forecast, ATileThatSavesAWaveOvertakesTheWinner) {
  Forecast forecast;
  forecast.add("wide", 0, {.microseconds = 12, .work = 10, .effort = 1});
  forecast.add("narrow", 1, {.microseconds = 16, .work = 10, .effort = 2});
  const auto predictions = forecast.at(10, [](std::size_t) { return 1.0; });
  ASSERT_EQ(predictions.size(), 2);
  EXPECT_EQ(predictions[0].tactic, 1);
  EXPECT_DOUBLE_EQ(predictions[0].microseconds, 9);
  EXPECT_DOUBLE_EQ(predictions[1].microseconds, 12);
}

TEST(Forecast, ANearSampleOverrulesAHopefulOneOfTheSameName) {
  Forecast forecast;
  forecast.add("wide", 0, {.microseconds = 10, .work = 11, .effort = 3});
  forecast.add("wide", 1, {.microseconds = 9, .work = 10, .effort = 1});
  const auto predictions = forecast.at(10, [](std::size_t) { return 1.0; });
  ASSERT_EQ(predictions.size(), 1);
  EXPECT_EQ(predictions[0].tactic, 1);
  EXPECT_DOUBLE_EQ(predictions[0].microseconds, 9);
}

TEST(Forecast, OfTwoNearSamplesThatWithAsManyWavesCounts) {
  Forecast forecast;
  forecast.add("wide", 0, {.microseconds = 30, .work = 10.05, .effort = 2});
  forecast.add("wide", 1, {.microseconds = 9, .work = 9.8, .effort = 1});
  EXPECT_EQ(forecast.at(10, [](std::size_t) { return 1.0; })[0].tactic, 1);
}

}  // namespace
}  // namespace propfan::cuda
