// The tactics for a Recurrence: one for each team that can run it, and the stepwise one.
#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "backends/cuda/codegen/recurrence_kernel.h"
#include "backends/cuda/tactics/stepwise.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

std::string name_of(const Team& team) {
  constexpr std::array kinds = {"block", "cluster", "grid"};
  return text("recurrence {} {}x{}x{}{}", kinds.at(static_cast<std::size_t>(team.kind)), team.blocks, team.units,
              team.cells, team.tensor_cores ? " mma" : "");
}

class RecurrenceTactic final : public Tactic {
 public:
  RecurrenceTactic(const Site& site, Team team)
      : Tactic(name_of(team)), session_(site.session), recurrence_(site.node), team_(std::move(team)) {}

  [[nodiscard]] std::vector<const Function*> functions() const override {
    std::call_once(generated_, [&] {
      kernel_ = generate_recurrence_kernel({session_, recurrence_.node, {}}, team_);
      functions_ = {&session_.compiler.function(kernel_.name, kernel_.source)};
      if (team_.kind == Team::Kind::grid)
        functions_.push_back(&session_.compiler.from_file("board.cuh", "clear_board"));
    });
    return functions_;
  }

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    const Function& function = *functions()[0];
    Team team = team_;
    if (team.kind == Team::Kind::cluster && session_.gpu.context != nullptr) team.at_once = count_clusters(function);
    if (team.at_once == 0) return nullptr;
    const int64_t batch = recurrence_.batch.evaluate(symbols);
    const auto chains = static_cast<int64_t>(recurrence_.chains);
    const int64_t rows = team.rows_for(batch, chains);
    const int64_t jobs = chains * divide_up(batch, rows);

    KernelCall call = call_of(kernel_, function, 0, symbols);
    call.geometry = geometry(jobs);
    call.parameters[1] = rows;
    if (team.kind != Team::Kind::grid) return make_launch({call});

    // Blocks that wait for each other must all be running, so each launch has no more than fit.
    const int64_t job_pieces = recurrence_.steps.evaluate(symbols) * std::ssize(team.products) * rows * team.row_pieces;
    std::vector<KernelCall> calls;
    for (int64_t first = 0; first < jobs; first += team.at_once) {
      const int64_t count = std::min(jobs - first, team.at_once);
      calls.push_back({functions_[1], threads_for(count * job_pieces), {Parameter::workspace(), count * job_pieces}});
      call.geometry = geometry(count);
      call.parameters[2] = first;
      calls.push_back(call);
    }
    return make_launch(std::move(calls), 16 * std::min(jobs, team.at_once) * job_pieces);
  }

 private:
  [[nodiscard]] Geometry geometry(int64_t jobs) const {
    Geometry geometry = blocks(jobs * team_.blocks, Team::threads);
    geometry.shared_bytes = static_cast<unsigned>(16 * team_.shared_pieces);
    geometry.cluster = team_.kind == Team::Kind::cluster ? static_cast<unsigned>(team_.blocks) : 1;
    geometry.together = team_.kind == Team::Kind::grid;
    return geometry;
  }

  /// How many run at once, with a multiprocessor for each block. A slice of a GPU may have no room for a large one.
  [[nodiscard]] int64_t count_clusters(const Function& function) const {
    check(driver().cuFuncSetAttribute(function.handle(), CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
          "allow large clusters");
    const auto size = static_cast<unsigned>(team_.blocks);
    CUlaunchAttribute cluster{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION};
    cluster.value.clusterDim = {size, 1, 1};
    const auto shared_bytes = static_cast<unsigned>(session_.gpu.shared_bytes);
    const CUlaunchConfig config{size, 1, 1, Team::threads, 1, 1, shared_bytes, nullptr, &cluster, 1};
    int count = 0;
    return driver().cuOccupancyMaxActiveClusters(&count, function.handle(), &config) == CUDA_SUCCESS ? count : 0;
  }

  Session& session_;
  ir::Recurrence recurrence_;
  Team team_;
  mutable std::once_flag generated_;
  mutable GeneratedKernel kernel_;
  mutable std::vector<const Function*> functions_;
};

}  // namespace

void offer_recurrence(const Site& site, Tactics& tactics) {
  if (site.node.op != ir::Op::Recurrence) return;
  const ir::Recurrence recurrence(site.node);
  const int64_t batch = std::max<int64_t>(recurrence.batch.evaluate(site.typical), 1);
  std::multimap<double, std::unique_ptr<Tactic>> by_cycles;
  by_cycles.emplace(estimate_stepwise_cycles(site, batch), make_stepwise(site));
  for (Team& team : find_teams(recurrence, site.session.gpu, site.session.options.precision)) {
    const double cycles = team.estimate_cycles(batch, static_cast<int64_t>(recurrence.chains));
    by_cycles.emplace(cycles, std::make_unique<RecurrenceTactic>(site, std::move(team)));
  }
  for (auto& entry : by_cycles) tactics.push_back(std::move(entry.second));
}

}  // namespace propfan::cuda
