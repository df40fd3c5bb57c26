// Makes, writes and reads a Verdict.
#include "backends/cuda/tuning/verdict.h"

#include <algorithm>
#include <sstream>

namespace propfan::cuda {
namespace {

bool share_weights(const Tactic& one, const Tactic& other) {
  return one.packed_bytes() == other.packed_bytes() && one.packed_form() == other.packed_form();
}

}  // namespace

Verdict make_verdict(const Tactics& tactics, std::size_t winner, std::span<const Tuner::Timed> contenders) {
  if (std::ranges::count(contenders, winner, &Tuner::Timed::tactic) == 0) return {{.tactic = winner}};
  // If it won only among its neighbours, it will at the sizes nearby too.
  Verdict verdict = {{.tactic = winner, .microseconds = 0.99 * contenders[0].microseconds}};
  for (const Tuner::Timed& contender : contenders) {
    if (contender.tactic != winner && share_weights(*tactics[contender.tactic], *tactics[winner]))
      verdict.push_back(contender);
  }
  return verdict;
}

Verdict thin_out(const Verdict& verdict, const Tactics& tactics, SymbolValues sizes) {
  constexpr std::size_t most = 6;
  Verdict kept;
  for (const Tuner::Timed& timed : verdict) {
    const auto is_alike = [&](const Tuner::Timed& other) {
      return tactics[other.tactic]->effort(sizes) == tactics[timed.tactic]->effort(sizes);
    };
    if (!timed.nearby.empty() || (kept.size() < most && std::ranges::none_of(kept, is_alike))) kept.push_back(timed);
  }
  return kept;
}

std::string write_verdict(const Verdict& verdict, const Tactics& tactics) {
  std::string lines;
  for (const auto& [tactic, time, nearby] : verdict) {
    lines += text("{}\t{}\t{}\t", time, tactics[tactic]->name(), tactics[tactic]->library_version());
    for (const Sample& sample : nearby) lines += text(" {} {} {}", sample.microseconds, sample.work, sample.effort);
    lines += '\n';
  }
  return lines;
}

Verdict read_verdict(const std::string& stored, const Tactics& tactics) {
  Verdict verdict;
  std::istringstream lines(stored);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream fields(line);
    fields.imbue(std::locale::classic());
    double time = 0;
    std::string name;
    std::string version;
    std::getline((fields >> time).ignore(), name, '\t');
    std::getline(fields, version, '\t');
    const auto found = std::ranges::find_if(
        tactics, [&](const auto& one) { return one->name() == name && one->library_version() == version; });
    if (found == tactics.end()) return {};
    const auto index = static_cast<std::size_t>(found - tactics.begin());
    if (std::ranges::count(verdict, index, &Tuner::Timed::tactic) != 0) return {};
    verdict.push_back({index, time});
    if (!share_weights(**found, *tactics[verdict[0].tactic])) return {};
    for (Sample sample{.is_chained = true}; fields >> sample.microseconds >> sample.work >> sample.effort;)
      verdict.back().nearby.push_back(sample);
  }
  return verdict;
}

}  // namespace propfan::cuda
