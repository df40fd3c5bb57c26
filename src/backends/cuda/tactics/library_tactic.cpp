// A library's call, and the kernel that may follow it.
#include "backends/cuda/tactics/library_tactic.h"

#include "backends/cuda/codegen/library_sums.h"
#include "core/types.h"

namespace propfan::cuda {
namespace {

class FinishedLaunch final : public runtime::Launch {
 public:
  /// Unless `sums_bytes` is 0, the call's result takes so many at the start of the workspace.
  FinishedLaunch(std::unique_ptr<Launch> call, std::unique_ptr<Launch> finish, std::size_t sums_bytes)
      : call_(std::move(call)), finish_(std::move(finish)), sums_bytes_(sums_bytes) {}

  void run(runtime::Queue& queue, const runtime::Arguments& arguments) const override {
    const std::array sums = {sums_bytes_ != 0 ? arguments.workspace : arguments.outputs[0]};
    call_->run(queue, {arguments.inputs, sums, static_cast<char*>(arguments.workspace) + sums_bytes_});
    finish_->run(queue, arguments);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return sums_bytes_ + call_->workspace_bytes(); }

 private:
  std::unique_ptr<Launch> call_;
  std::unique_ptr<Launch> finish_;
  std::size_t sums_bytes_;
};

}  // namespace

LibraryTactic::LibraryTactic(const char* library, const Site& site, const Finish& finish, int rank)
    : Tactic(text("{} {}{}", library, rank, finish.fused ? "" : ", then epilogue")),
      session_(site.session),
      node_(site.node),
      finish_(finish),
      has_sums_in_workspace_(has_sums_in_workspace(site)),
      rank_(rank),
      typical_shapes_(operand_shapes(site.typical)) {}

std::vector<Shape> LibraryTactic::operand_shapes(SymbolValues symbols) const {
  return {evaluate(node_.inputs[0].shape(), symbols), evaluate(node_.inputs[1].shape(), symbols)};
}

std::vector<const Function*> LibraryTactic::functions() const {
  std::vector<const Function*> all = finish_.kernel ? finish_.kernel->functions() : std::vector<const Function*>{};
  all.push_back(&LibraryCapture::empty_kernel(session_.compiler));
  return all;
}

std::unique_ptr<runtime::Launch> LibraryTactic::plan(SymbolValues symbols) const {
  const std::vector<Shape> shapes = operand_shapes(symbols);
  if (session_.gpu.context == nullptr || element_count(shapes[0]) == 0 || element_count(shapes[1]) == 0) return nullptr;
  std::unique_ptr<runtime::Launch> call = plan_call(symbols, finish_.fused, shapes == typical_shapes_ ? rank_ : 0);
  if (!call || !finish_.kernel) return call;
  const std::int64_t sums = has_sums_in_workspace_ ? product(node_.type().shape).evaluate(symbols) : 0;
  const std::int64_t bytes =
      round_up(sums * static_cast<std::int64_t>(size_of(library_sums_type(node_))), runtime::memory_alignment);
  return std::make_unique<FinishedLaunch>(std::move(call), finish_.kernel->plan(symbols),
                                          static_cast<std::size_t>(bytes));
}

}  // namespace propfan::cuda
