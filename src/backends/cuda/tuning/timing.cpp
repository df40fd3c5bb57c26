// First each layer alone, at all its sizes. Then ties are broken among the neighbours.
#include "backends/cuda/tuning/timing.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "core/types.h"

namespace propfan::cuda {
namespace {

using std::size_t;

/// A layer that comes so often is worth more trials away from the typical sizes.
constexpr size_t often = 4;

/// That layer with those before and after it, as they are chosen now.
std::vector<ChainStep> neighbours(std::span<Choice* const> layers, size_t middle) {
  constexpr size_t reach = 3;
  const SymbolValues sizes = layers[middle]->sizes;
  std::vector<ChainStep> steps;
  for (size_t i = middle - std::min(middle, reach); i < std::min(middle + reach + 1, layers.size()); ++i) {
    const Choice& choice = *layers[i];
    const auto is_empty = [&](const ir::Type& type) { return product(type.shape).evaluate(sizes) == 0; };
    const ir::Op op = choice.core().op;
    // These take long, or write to their operands.
    const bool is_left_out =
        op == ir::Op::Recurrence || op == ir::Op::CachedAttention || op == ir::Op::Suppress || op == ir::Op::Scatter;
    if (choice.tactics.empty() || is_left_out || std::ranges::any_of(choice.node->types, is_empty)) continue;
    steps.push_back({choice.node, &choice.chosen()});
  }
  return steps;
}

bool weights_are_cold(std::span<const Layer> layers, const Gpu& gpu) {
  size_t bytes = 0;
  for (const Layer& layer : layers) {
    const ir::Expr weights = layer[0].node->input(1);
    if (!layer[0].key.empty() && weights.is(ir::Op::Constant)) bytes += weights->attributes.tensor("value").bytes();
  }
  // Each half of the cache keeps its own copy of what its multiprocessors read.
  return bytes > static_cast<size_t>(gpu.cache_bytes) / 2;
}

class Timing {
 public:
  Timing(Queue& queue, CompilerThreads& compilers, std::span<Layer> layers,
         std::span<const runtime::FurtherSize> further)
      : session_(queue.session()),
        tuner_(queue, weights_are_cold(layers, session_.gpu)),
        compilers_(compilers),
        layers_(layers),
        further_(further) {}

  void run() {
    std::set<std::string> seen;
    // Further sizes need few further kernels, so their trials fill the time in which later layers are compiled.
    for (size_t i = 0; i < layers_.size(); ++i) {
      const Layer& layer = layers_[i];
      if (std::ranges::none_of(layer, &Choice::is_open)) continue;
      if (session_.options.load.progress) session_.options.load.progress("timing tactics", i, layers_.size());
      for (const Choice& choice : layer) {
        if (choice.is_open()) outcome_of(layer, choice);
      }
      const auto is_alike = [&](const Layer& other) { return other[0].key == layer[0].key; };
      if (!layer[0].key.empty() && seen.insert(layer[0].key).second &&
          std::cmp_greater_equal(std::ranges::count_if(layers_, is_alike), often))
        time_between(layer);
    }
    choose_together(layers_[0][0].sizes, true);
    for (const runtime::FurtherSize& size : further_) {
      if (!size.is_between) choose_together(size.values, false);
    }
  }

 private:
  /// The layer's tactic for the typical sizes, or the fastest while its ties are open.
  [[nodiscard]] const Tactic& typical_tactic(const Layer& layer) const {
    const Choice& first = layer[0];
    return first.is_open() ? *first.tactics[outcomes_.at(first.key).winner] : first.chosen();
  }

  /// Further sizes should not cost another copy of the weights. Only our kernel for small products in 16 bits, which
  /// fetches its weights early, is worth one, and only if they are few enough for that to matter.
  [[nodiscard]] bool may_win_further(const Layer& layer, const Tactic& tactic) const {
    const Tactic& typical = typical_tactic(layer);
    if (typical.packed_bytes() != 0) return tactic.packed_bytes() != 0 && tactic.packed_form() == typical.packed_form();
    constexpr size_t most_copied_bytes = size_t{32} << 20U;
    return tactic.packed_bytes() <= (is_half(layer[0].core().inputs[0].element()) ? most_copied_bytes : 0);
  }

  /// Times its tactics, unless that was done for a choice like it, and with the same ones that may win.
  Tuner::Outcome& outcome_of(const Layer& layer, const Choice& choice) {
    const bool is_typical = &choice == layer.data();
    std::string key = choice.key;
    if (!is_typical && typical_tactic(layer).packed_bytes() != 0) key += typical_tactic(layer).packed_form();
    if (!outcomes_.contains(key)) {
      compilers_.prepare(choice.functions);
      const auto may_win = [&](const Tactic& tactic) { return is_typical || may_win_further(layer, tactic); };
      outcomes_.emplace(key, tuner_.choose(*choice.node, choice.tactics, choice.sizes, may_win));
    }
    return outcomes_.at(key);
  }

  /// Predictions are a tenth off where a tile needs a wave more or less. So the likeliest of a product's contenders,
  /// which are compiled and checked already, are timed at the sizes between too.
  void time_between(const Layer& layer) {
    const ir::Node& core = layer[0].core();
    if (!is_matmul(core) && !is_conv(core)) return;
    struct Contender {
      const Tactic* tactic;
      Tuner::Timed* timed;
    };
    std::vector<Contender> contenders;
    Forecast forecast;
    std::vector<double> timed_works;
    for (const Choice& choice : layer) {
      timed_works.push_back(choice.work());
      if (!choice.is_open()) continue;
      for (Tuner::Timed& timed : outcome_of(layer, choice).contenders) {
        const Tactic& tactic = *choice.tactics[timed.tactic];
        for (const Sample& sample : choice.samples_of(timed)) forecast.add(tactic.name(), contenders.size(), sample);
        contenders.push_back({&tactic, &timed});
      }
    }
    for (const auto& [sizes, is_between] : further_) {
      const double work = work_of(core, sizes);
      const auto is_near = [&](double other) { return std::abs(other - work) < 0.1; };
      if (!is_between || work == 0 || saturates(session_.gpu, core, work) || std::ranges::any_of(timed_works, is_near))
        continue;
      timed_works.push_back(work);
      const auto predictions = forecast.at(work, [&](size_t i) { return contenders[i].tactic->effort(sizes); });
      if (predictions.size() < 2) return;
      std::vector<Tuner::Candidate> candidates;
      for (const auto& [time, i] : predictions) candidates.push_back({contenders[i].tactic, time});
      const std::vector<double> times = tuner_.time_likeliest(*layer[0].node, candidates, sizes);
      for (size_t i = 0; i < times.size(); ++i) {
        if (times[i] == 0) continue;
        const auto [tactic, timed] = contenders[predictions[i].tactic];
        timed->nearby.push_back({times[i], work, tactic->effort(sizes)});
        forecast.add(tactic->name(), predictions[i].tactic, timed->nearby.back());
      }
    }
  }

  /// For each layer, its choice for these sizes, or else the nearest that has been made.
  [[nodiscard]] std::vector<Choice*> choices_at(SymbolValues sizes) const {
    std::vector<Choice*> choices;
    for (Layer& layer : layers_) {
      choices.push_back(&*std::ranges::min_element(layer, {}, [&](const Choice& one) {
        if (one.sizes.data() == sizes.data()) return -1.0;
        return one.is_open() ? HUGE_VAL : std::abs(one.work() - work_of(one.core(), sizes));
      }));
    }
    return choices;
  }

  /// Makes the choices that are open at these sizes.
  void choose_together(SymbolValues sizes, bool are_typical) {
    struct Group {
      const Tuner::Outcome* outcome;
      std::vector<size_t> members = {};
    };
    const std::vector<Choice*> choices = choices_at(sizes);
    std::vector<Group> groups;
    for (size_t i = 0; i < choices.size(); ++i) {
      if (!choices[i]->is_open()) continue;
      const Tuner::Outcome* outcome = &outcome_of(layers_[i], *choices[i]);
      const auto found = std::ranges::find(groups, outcome, &Group::outcome);
      (found != groups.end() ? *found : groups.emplace_back(outcome)).members.push_back(i);
      choices[i]->verdict = {{.tactic = outcome->winner}};
    }
    for (const auto& [outcome, members] : groups) {
      const size_t middle = members[members.size() / 2];
      const Choice& choice = *choices[middle];
      const auto give = [&](const Verdict& verdict) {
        for (const size_t member : members) choices[member]->verdict = verdict;
      };
      size_t winner = outcome->winner;
      const bool is_worth_it = !outcome->rivals.empty() && (are_typical || members.size() >= often);
      if (is_worth_it && neighbours(choices, middle).size() > 1) {
        winner = tuner_.break_tie(*outcome, sizes, [&](size_t tactic) {
          give({{.tactic = tactic}});
          return neighbours(choices, middle);
        });
      }
      give(make_verdict(choice.tactics, winner, outcome->contenders, sizes));
      // The next build may find a library that this one missed.
      if (!outcome->had_failure) session_.options.store->put(choice.key, write_verdict(choice.verdict, choice.tactics));
    }
  }

  Session& session_;
  Tuner tuner_;
  CompilerThreads& compilers_;
  std::span<Layer> layers_;
  std::span<const runtime::FurtherSize> further_;
  std::map<std::string, Tuner::Outcome> outcomes_;
};

}  // namespace

void time_choices(Queue& queue, CompilerThreads& compilers, std::span<Layer> layers,
                  std::span<const runtime::FurtherSize> further) {
  Timing(queue, compilers, layers, further).run();
}

}  // namespace propfan::cuda
