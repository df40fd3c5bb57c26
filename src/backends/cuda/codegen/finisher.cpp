// The kernel that follows a library's product. It does the work that the library cannot, and looks for overflow.
#include "backends/cuda/codegen/generated.h"
#include "backends/cuda/codegen/library_sums.h"
#include "backends/cuda/passes/fold_norms.h"
#include "core/types.h"

namespace propfan::cuda {

std::unique_ptr<Tactic> make_finisher(const Site& site, bool is_finished) {
  const Site whole = site.whole();
  const DataType type = library_sums_type(site.node);
  const bool only_checks = is_finished && site.region == nullptr;
  if (only_checks && (!site.session.options.guards(site.node) || is_bounded(site.node))) return nullptr;

  IndexWriter code;
  ValueWriter writer(site.session, code, whole.node);
  const ElementThreads own(whole, code, vector_width(whole, product(whole.node.type().shape)));
  const std::string stored = has_sums_in_workspace(site)
                                 ? code.request_pointer(type_name(type) + "::Stored", "sums", Parameter::workspace())
                                 : writer.output();
  if (only_checks) {
    Indices offsets;
    for (std::int64_t lane = 0; lane < std::ssize(own.lanes); ++lane) offsets.push_back(own.first + lane);
    const Names results = writer.load(stored, type, offsets, std::vector<Condition>(offsets.size()), false);
    // Computing it again in float32 tells an overflow from an infinity that came in.
    code.line(text("if (!has_infinity<{}>({{{}}})) return;", results.size(), join(results)));
  } else {
    writer.read_product(stored, is_finished);
  }
  writer.store_results(own.first, own.lanes);
  return make_generated_tactic(whole, {{finish_kernel(code, "finish", own.threads, own.blocks)}});
}

}  // namespace propfan::cuda
