// What tuning found for one layer at one set of sizes, and the text in which it is stored.
#pragma once

#include "backends/cuda/tuning/tuner.h"

namespace propfan::cuda {

/// The chosen tactic, then some that may suit the sizes nearby better. A time of 0 is unknown.
using Verdict = std::vector<Tuner::Timed>;

/// Of the `contenders`, it has those that share the winner's packed weights.
Verdict make_verdict(const Tactics& tactics, std::size_t winner, std::span<const Tuner::Timed> contenders);
/// Keeps the winner, those that were timed nearby, and a few with other tiles.
Verdict thin_out(const Verdict& verdict, const Tactics& tactics, SymbolValues sizes);

/// A line for each tactic, with its time, its name, its library's version and its samples. The version is not in the
/// key, so that an engine that calls no library never opens one.
std::string write_verdict(const Verdict& verdict, const Tactics& tactics);
/// Empty if it names a tactic that is not among these, or one twice, or one that packs weights unlike the winner.
Verdict read_verdict(const std::string& stored, const Tactics& tactics);

}  // namespace propfan::cuda
