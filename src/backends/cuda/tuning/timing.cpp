// First each layer alone, at all its sizes. Then ties are broken among the neighbours, and the sizes in between are
// sampled.
#include "backends/cuda/tuning/timing.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "backends/cuda/tuning/between.h"
#include "core/types.h"

namespace propfan::cuda {
namespace {

using std::size_t;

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
    // Further sizes need few further kernels, so their trials fill the time in which later layers are compiled.
    for (size_t i = 0; i < layers_.size(); ++i) {
      for (const Choice& choice : layers_[i]) {
        if (!choice.is_open()) continue;
        if (session_.options.load.progress) session_.options.load.progress("timing tactics", i, layers_.size());
        outcome_of(layers_[i], choice);
      }
    }
    choose_together(layers_[0][0].sizes, true);
    for (const runtime::FurtherSize& size : further_) {
      if (!size.is_between) choose_together(size.values, false);
    }
    time_between(tuner_, layers_, further_);
    for (const auto& [key, made] : made_) {
      const auto& [choice, had_failure] = made;
      *choice->verdict = thin_out(*choice->verdict, choice->tactics, choice->sizes);
      // The next build may find a library that this one missed.
      if (!had_failure) session_.options.store->put(key, write_verdict(*choice->verdict, choice->tactics));
    }
  }

 private:
  /// One of the choices that share a new verdict.
  struct Made {
    const Choice* choice = nullptr;
    bool had_failure = false;
  };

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
  const Tuner::Outcome& outcome_of(const Layer& layer, const Choice& choice) {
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
      std::shared_ptr<Verdict> verdict = {};
    };
    const std::vector<Choice*> choices = choices_at(sizes);
    std::vector<Group> groups;
    for (size_t i = 0; i < choices.size(); ++i) {
      if (!choices[i]->is_open()) continue;
      choices[i]->is_new = true;
      // Another layer may have had this shape at other sizes. Only one verdict can be stored for both.
      if (const auto made = made_.find(choices[i]->key); made != made_.end()) {
        choices[i]->verdict = made->second.choice->verdict;
        continue;
      }
      const Tuner::Outcome* outcome = &outcome_of(layers_[i], *choices[i]);
      const auto found = std::ranges::find(groups, outcome, &Group::outcome);
      Group& group = found != groups.end() ? *found : groups.emplace_back(outcome);
      if (!group.verdict) group.verdict = std::make_shared<Verdict>(1, Tuner::Timed{.tactic = outcome->winner});
      group.members.push_back(i);
      choices[i]->verdict = group.verdict;
    }
    for (const Group& group : groups) {
      const Tuner::Outcome& outcome = *group.outcome;
      const size_t middle = group.members[group.members.size() / 2];
      const auto chain_with = [&](size_t tactic) {
        group.verdict->front().tactic = tactic;
        return neighbours(middle, choices.size(),
                          [&](size_t i) { return choices[i]->step(choices[i]->winner(), sizes); });
      };
      const bool breaks_tie = !outcome.rivals.empty() && (are_typical || group.members.size() >= often) &&
                              chain_with(outcome.winner).size() > 1;
      const size_t winner = breaks_tie ? tuner_.break_tie(outcome, sizes, chain_with) : outcome.winner;
      *group.verdict = make_verdict(choices[middle]->tactics, winner, outcome.contenders);
      made_[choices[middle]->key] = {choices[middle], outcome.had_failure};
    }
  }

  Session& session_;
  Tuner tuner_;
  CompilerThreads& compilers_;
  std::span<Layer> layers_;
  std::span<const runtime::FurtherSize> further_;
  std::map<std::string, Tuner::Outcome> outcomes_;
  std::map<std::string, Made> made_;  // by key
};

}  // namespace

void time_choices(Queue& queue, CompilerThreads& compilers, std::span<Layer> layers,
                  std::span<const runtime::FurtherSize> further) {
  Timing(queue, compilers, layers, further).run();
}

}  // namespace propfan::cuda
