// What happens between two passes.
#include "passes/pass_list.h"

#include "core/log.h"

namespace propfan::passes {

ir::GraphPtr run_passes(const ir::Graph& first, std::initializer_list<Pass> passes, ir::GraphPtr owned) {
  for (const Pass& pass : passes) {
    try {
      owned = after(pass.name, pass.run(owned ? *owned : first));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::internal) throw;
      rethrow_within(error, pass.name);
    }
  }
  return owned;
}

ir::GraphPtr after(std::string_view pass, ir::GraphPtr graph) {
  log_at(Severity::debug, "{}: {} nodes", pass, graph->nodes().size());
  if (dump_enabled()) dump(text("{}.txt", pass), to_string(*graph));
  return graph;
}

}  // namespace propfan::passes
