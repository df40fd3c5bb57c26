// Which tactic is expected to be the fastest between the sizes that were timed.
#include "backends/cuda/tuning/forecast.h"

#include <gtest/gtest.h>

namespace propfan::cuda {
namespace {

struct Offer {
  const char* name;
  double work;
  std::vector<Sample> samples;
};

Forecast forecast_of(const std::vector<Offer>& offers) {
  Forecast forecast;
  for (const auto& [name, work, samples] : offers) forecast.add_tactic(name, work, samples);
  return forecast;
}

Offer alone(const char* name, const Sample& sample) { return {name, sample.work, {sample}}; }

double one_wave(std::size_t /*tactic*/) { return 1; }

TEST(Forecast, ATileThatSavesAWaveOvertakesTheWinner) {
  const auto predictions = forecast_of({alone("wide", {12, 10, 1}), alone("narrow", {16, 10, 2})}).at(10, one_wave);
  ASSERT_EQ(predictions.size(), 2);
  EXPECT_EQ(predictions[0].tactic, 1);
  EXPECT_DOUBLE_EQ(predictions[0].microseconds, 9);
  EXPECT_DOUBLE_EQ(predictions[1].microseconds, 12);
}

TEST(Forecast, ANearSampleOverrulesAHopefulOneOfTheSameName) {
  const auto predictions = forecast_of({alone("wide", {10, 11, 3}), alone("wide", {9, 10, 1})}).at(10, one_wave);
  ASSERT_EQ(predictions.size(), 1);
  EXPECT_EQ(predictions[0].tactic, 1);
  EXPECT_DOUBLE_EQ(predictions[0].microseconds, 9);
}

TEST(Forecast, OfTwoNearSamplesThatWithAsManyWavesCounts) {
  EXPECT_EQ(forecast_of({alone("wide", {30, 10.05, 2}), alone("wide", {9, 9.8, 1})}).pick(10, one_wave), 1);
}

TEST(Forecast, AChainedSampleOverrulesANearerOneThatWasTimedAlone) {
  Forecast forecast = forecast_of({alone("shallow", {10, 10, 1}), alone("deep", {11, 10, 1})});
  EXPECT_EQ(forecast.pick(10.01, one_wave), 0);
  forecast.add_sample(0, {19, 10.3, 1, true});
  EXPECT_EQ(forecast.pick(10.01, one_wave), 1);
}

TEST(Forecast, AnUntriedTacticMustPromiseMuchToBeatAChainedOne) {
  for (const auto& [promise, picked] : {std::pair(9.0, 0), {7.0, 1}}) {
    Forecast forecast = forecast_of({alone("tried", {10, 11, 1}), alone("untried", {promise, 10, 1})});
    forecast.add_sample(0, {10, 10.1, 1, true});
    EXPECT_EQ(forecast.pick(10.1, one_wave), picked);
  }
}

TEST(Forecast, TheTypicalSizesKeepTheirWinnerAndOthersDoUnlessANearChainBeatsIt) {
  Forecast forecast = forecast_of({alone("a", {12, 11, 1}), alone("b", {12, 10, 1}), alone("c", {9, 9.5, 1})});
  EXPECT_EQ(forecast.pick(10, one_wave), 1);
  forecast.add_sample(2, {9, 9.5, 1, true});
  EXPECT_EQ(forecast.pick(10, one_wave), 1);
  forecast.add_sample(2, {9, 10, 1, true});
  forecast.add_sample(2, {9, 11, 1, true});
  EXPECT_EQ(forecast.pick(10, one_wave), 2);
  EXPECT_EQ(forecast.pick(11, one_wave), 0);
}

TEST(Forecast, AWinnerWithoutSamplesServesTheSizesNearestToIt) {
  const Forecast forecast = forecast_of({alone("tiled", {5, 11, 1}), {"library", 10, {}}});
  EXPECT_EQ(forecast.pick(10.4, one_wave), 1);
  EXPECT_EQ(forecast.pick(10.6, one_wave), 0);
}

}  // namespace
}  // namespace propfan::cuda
