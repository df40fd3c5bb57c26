// A prediction is a tenth off where a tile needs a wave more or less, and knows nothing of how a small kernel overlaps
// its neighbours. So the likeliest contenders, which are compiled and checked already, are timed among those.
#include "backends/cuda/tuning/between.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "core/log.h"

namespace propfan::cuda {
namespace {

using std::size_t;

// These bound the time that it takes.
constexpr size_t most_kinds = 6;
constexpr size_t most_candidates = 6;
constexpr size_t passes = 3;
/// In microseconds. A longer kernel's time is predicted well enough.
constexpr double longest = 40;
/// By which a predicted time may be too long.
constexpr double margin = 1.25;

/// A tactic of a layer.
struct Place {
  size_t choice = 0;
  size_t rank = 0;  // in its verdict
};

struct Candidate {
  size_t place = 0;
  double predicted = 0;
  double lag = 0;  // microseconds behind the fastest, in a chain
};

/// Layers that share all their verdicts.
class Kind {
 public:
  explicit Kind(const Layer& layer) : layer_(layer) {
    for (size_t i = 0; i < layer.size(); ++i) {
      const size_t kept = kept_of(layer, layer[i]).size();
      for (size_t rank = 0; rank < kept; ++rank) {
        places_.push_back({i, rank});
        const size_t own = places_.size() - 1;
        forecast_.add_tactic(layer[i].tactics.empty() ? "" : tactic(own).name(), layer[i].work(),
                             layer[i].samples_of(timed(own)));
      }
    }
  }

  /// In microseconds, of all its members at the largest sizes that were timed; 0 if they are not worth timing.
  [[nodiscard]] double weight() const {
    const bool is_product = is_matmul(layer_[0].core()) || is_conv(layer_[0].core());
    if (!is_product || members.size() < often || layer_.size() == 1 || std::ranges::none_of(layer_, &Choice::is_new))
      return 0;
    double most = 0;
    for (const Choice& choice : layer_) most = std::max(most, choice.verdict->front().microseconds);
    return static_cast<double>(members.size()) * most;
  }

  /// Takes the tactic that its kernel would.
  void move_to(SymbolValues sizes) {
    sizes_ = sizes;
    work_ = work_of(layer_[0].core(), sizes);
    current_ = forecast_.pick(work_, effort());
  }

  [[nodiscard]] ChainStep step(const Layer& member) const {
    return member[places_[current_].choice].step(timed(current_).tactic, sizes_);
  }

  /// Those that are worth a trial at these sizes.
  void list_candidates() {
    std::vector<Forecast::Prediction> predictions = forecast_.at(work_, effort());
    // Only a new verdict can take samples, and they would overrule any tactic that has none.
    const auto is_stored = [&](const auto& one) { return !layer_[places_[one.tactic].choice].is_new; };
    if (predictions.empty() || predictions[0].microseconds > longest || is_stored(predictions[0]) || !is_new_size())
      return;
    std::erase_if(predictions, is_stored);
    for (const Forecast::Prediction& one : predictions) {
      if (candidates_.size() == most_candidates || one.microseconds > margin * predictions[0].microseconds) break;
      candidates_.push_back({.place = one.tactic, .predicted = one.microseconds});
    }
    best_untried_ = candidates_.size() < predictions.size() ? predictions[candidates_.size()].microseconds : HUGE_VAL;
  }

  /// Times those that are not far behind, in a chain of `step`s, and takes the fastest. True if that is another one.
  bool try_candidates(const std::function<std::optional<double>()>& time_chain) {
    const auto is_in_race = [](const Candidate& one) { return one.lag < 0.15 * one.predicted; };
    if (std::ranges::count_if(candidates_, is_in_race) < 2) return false;
    const size_t before = current_;
    std::vector<Candidate*> raced;
    for (Candidate& candidate : candidates_) {
      if (!is_in_race(candidate)) continue;
      current_ = candidate.place;
      const std::optional<double> time = time_chain();
      if (!time) {
        candidates_.clear();
        current_ = before;
        return false;
      }
      candidate.lag = *time;
      raced.push_back(&candidate);
    }
    const Candidate best = **std::ranges::min_element(raced, {}, &Candidate::lag);
    for (Candidate* candidate : raced) candidate->lag -= best.lag;
    current_ = best.place;
    return current_ != before;
  }

  /// A chain shows only lags. They are added to a time that no untried tactic is predicted to beat. A sole
  /// candidate wins with no trial.
  void keep_samples() {
    if (candidates_.empty()) return;
    const double least = std::min(std::ranges::min(candidates_, {}, &Candidate::lag).predicted, 0.95 * best_untried_);
    for (const auto& [place, predicted, lag] : std::exchange(candidates_, {})) {
      const Sample sample = {least + lag, work_, tactic(place).effort(sizes_), true};
      log_at(Severity::debug, "  {:8.2f} us, predicted as {:.2f}, with {} for a result of {}", sample.microseconds,
             predicted, tactic(place).name(), to_string(evaluate(layer_[0].node->type().shape, sizes_)));
      timed(place).nearby.push_back(sample);
      forecast_.add_sample(place, sample);
    }
  }

  std::vector<size_t> members;

 private:
  struct Visit {
    double work = 0;
    double effort = 0;  // of all its tactics
  };

  /// False if it was timed at sizes that are very near, or near and with as many tiles. These then count as timed.
  bool is_new_size() {
    Visit visit = {.work = work_};
    for (size_t i = 0; i < places_.size(); ++i) visit.effort += timed(i).microseconds == 0 ? 0 : effort()(i);
    const auto serves = [&](const Visit& other) {
      return std::abs(other.work - work_) < (other.effort == visit.effort ? 0.5 : 0.06);
    };
    if (std::ranges::any_of(visits_, serves)) return false;
    visits_.push_back(visit);
    return true;
  }

  [[nodiscard]] Forecast::Effort effort() const {
    return [this](size_t place) { return tactic(place).effort(sizes_); };
  }
  [[nodiscard]] Tuner::Timed& timed(size_t place) const {
    return (*layer_[places_[place].choice].verdict)[places_[place].rank];
  }
  [[nodiscard]] const Tactic& tactic(size_t place) const {
    return *layer_[places_[place].choice].tactics[timed(place).tactic];
  }

  const Layer& layer_;
  std::vector<Place> places_;
  Forecast forecast_;  // of those
  std::vector<Visit> visits_;
  SymbolValues sizes_;
  double work_ = 0;
  size_t current_ = 0;  // a place
  std::vector<Candidate> candidates_;
  double best_untried_ = 0;  // the least time that is predicted for another
};

}  // namespace

void time_between(Tuner& tuner, std::span<const Layer> layers, std::span<const runtime::FurtherSize> further) {
  if (further.empty()) return;
  std::map<std::string, Kind> kinds;
  std::vector<Kind*> kind_of;
  for (size_t i = 0; i < layers.size(); ++i) {
    std::string key;
    for (const Choice& choice : layers[i]) key += choice.key.empty() ? text("{} ", i) : choice.key;
    kind_of.push_back(&kinds.try_emplace(key, layers[i]).first->second);
    kind_of.back()->members.push_back(i);
  }
  std::vector<Kind*> heaviest;
  for (auto& [key, kind] : kinds) {
    if (kind.weight() > 0) heaviest.push_back(&kind);
  }
  std::ranges::stable_sort(heaviest, std::greater(), &Kind::weight);
  heaviest.resize(std::min(heaviest.size(), most_kinds));
  if (heaviest.empty()) return;

  for (const runtime::FurtherSize& size : further) {
    for (auto& [key, kind] : kinds) kind.move_to(size.values);
    for (Kind* kind : heaviest) kind->list_candidates();
    const auto step = [&](size_t i) { return kind_of[i]->step(layers[i]); };
    // A kind has a second turn if another has changed its tactic since the first.
    size_t end = heaviest.size();
    for (size_t turn = 0; turn < std::min(end, 2 * heaviest.size()); ++turn) {
      Kind& kind = *heaviest[turn % heaviest.size()];
      const size_t middle = kind.members[kind.members.size() / 2];
      if (kind.try_candidates([&] { return tuner.time(neighbours(middle, layers.size(), step), size.values, passes); }))
        end = turn + heaviest.size();
    }
    for (Kind* kind : heaviest) kind->keep_samples();
  }
}

}  // namespace propfan::cuda
