// Makes, writes and reads a Verdict.
#include "backends/cuda/tuning/verdict.h"

#include <algorithm>
#include <sstream>

namespace propfan::cuda {

Verdict make_verdict(const Tactics& tactics, std::size_t winner, std::span<const Tuner::Timed> contenders,
                     SymbolValues sizes) {
  constexpr std::size_t most = 6;
  const auto own = std::ranges::find(contenders, winner, &Tuner::Timed::tactic);
  if (own == contenders.end()) return {{.tactic = winner}};
  Verdict verdict = {*own};
  for (const Tuner::Timed& contender : contenders) {
    const Tactic& tactic = *tactics[contender.tactic];
    const auto is_alike = [&](const Tuner::Timed& kept) {
      return tactics[kept.tactic]->effort(sizes) == tactic.effort(sizes);
    };
    const bool shares_weights = tactic.packed_bytes() == tactics[winner]->packed_bytes() &&
                                tactic.packed_form() == tactics[winner]->packed_form();
    if (verdict.size() < most && shares_weights && std::ranges::none_of(verdict, is_alike))
      verdict.push_back(contender);
  }
  return verdict;
}

std::string write_verdict(const Verdict& verdict, const Tactics& tactics) {
  std::string lines;
  for (const auto& [tactic, time] : verdict)
    lines += text("{}\t{}\t{}\n", time, tactics[tactic]->name(), tactics[tactic]->library_version());
  return lines;
}

Verdict read_verdict(const std::string& stored, const Tactics& tactics) {
  Verdict verdict;
  std::istringstream lines(stored);
  lines.imbue(std::locale::classic());
  double time = 0;
  for (std::string name, version;
       lines >> time && std::getline(lines.ignore(), name, '\t') && std::getline(lines, version);) {
    const auto found = std::ranges::find_if(
        tactics, [&](const auto& one) { return one->name() == name && one->library_version() == version; });
    if (found == tactics.end()) return {};
    verdict.push_back({static_cast<std::size_t>(found - tactics.begin()), time});
  }
  return verdict;
}

}  // namespace propfan::cuda
