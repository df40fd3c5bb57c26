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
  bool operator==(const Place&) const = default;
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
      for (size_t rank = 0; rank < layer[i].verdict->size(); ++rank) {
        for (const Sample& sample : layer[i].samples_of(timed({i, rank})))
          forecast_.add(tactic({i, rank}).name(), places_.size(), sample);
        places_.push_back({i, rank});
      }
      timed_works_.push_back(layer[i].work());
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
    const auto nearest = std::ranges::min_element(layer_, {}, [&](auto& one) { return std::abs(one.work() - work_); });
    current_ = {.choice = static_cast<size_t>(nearest - layer_.begin())};
    predictions_.clear();
    if (layer_.size() == 1 || work_ == 0 || timed(current_).microseconds == 0) return;
    predictions_ = forecast_.at(work_, [&](size_t i) { return tactic(places_[i]).effort(sizes); });
    current_ = places_[predictions_[0].tactic];
  }

  [[nodiscard]] ChainStep step(const Layer& member) const {
    return member[current_.choice].step(timed(current_).tactic, sizes_);
  }

  /// Those that are worth a trial at these sizes.
  void list_candidates() {
    const auto is_near = [&](double other) { return std::abs(other - work_) < 0.1; };
    std::erase_if(predictions_, [&](const auto& one) { return !layer_[places_[one.tactic].choice].is_new; });
    if (predictions_.size() < 2 || predictions_[0].microseconds > longest || std::ranges::any_of(timed_works_, is_near))
      return;
    timed_works_.push_back(work_);
    for (const auto& [predicted, place] : predictions_) {
      if (candidates_.size() == most_candidates || predicted > margin * predictions_[0].microseconds) break;
      candidates_.push_back({.place = place, .predicted = predicted});
    }
    if (candidates_.size() == 1) candidates_.clear();
  }

  /// Times those that are not far behind, in a chain of `step`s, and takes the fastest. True if that is another one.
  bool try_candidates(const std::function<std::optional<double>()>& time_chain) {
    const auto is_in_race = [](const Candidate& one) { return one.lag < 0.15 * one.predicted; };
    if (std::ranges::count_if(candidates_, is_in_race) < 2) return false;
    const Place before = current_;
    std::vector<Candidate*> raced;
    for (Candidate& candidate : candidates_) {
      if (!is_in_race(candidate)) continue;
      current_ = places_[candidate.place];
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
    current_ = places_[best.place];
    return current_ != before;
  }

  /// A chain shows only lags. They are added to a time that no untried tactic is predicted to beat.
  void keep_samples() {
    if (candidates_.empty()) return;
    double least = std::ranges::min(candidates_, {}, &Candidate::lag).predicted;
    if (candidates_.size() < predictions_.size())
      least = std::min(least, 0.95 * predictions_[candidates_.size()].microseconds);
    for (const auto& [place, predicted, lag] : std::exchange(candidates_, {})) {
      const Tactic& tried = tactic(places_[place]);
      const Sample sample = {least + lag, work_, tried.effort(sizes_)};
      log_at(Severity::debug, "  {:8.2f} us, predicted as {:.2f}, with {} for a result of {}", sample.microseconds,
             predicted, tried.name(), to_string(evaluate(layer_[0].node->type().shape, sizes_)));
      timed(places_[place]).nearby.push_back(sample);
      forecast_.add(tried.name(), place, sample);
    }
  }

  std::vector<size_t> members;

 private:
  [[nodiscard]] Tuner::Timed& timed(Place place) const { return (*layer_[place.choice].verdict)[place.rank]; }
  [[nodiscard]] const Tactic& tactic(Place place) const { return *layer_[place.choice].tactics[timed(place).tactic]; }

  const Layer& layer_;
  std::vector<Place> places_;
  Forecast forecast_;  // of those
  std::vector<double> timed_works_;
  SymbolValues sizes_;
  double work_ = 0;
  std::vector<Forecast::Prediction> predictions_;
  std::vector<Candidate> candidates_;  // the first of those
  Place current_;
};

}  // namespace

void time_between(Tuner& tuner, std::span<const Layer> layers, std::span<const runtime::FurtherSize> further) {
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

  for (const runtime::FurtherSize& size : further) {
    if (!size.is_between || heaviest.empty()) continue;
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
