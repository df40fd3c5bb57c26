// A library's call, and the kernel that may follow it.
#include "backends/cuda/tactics/library_tactic.h"

namespace propfan::cuda {
namespace {

class FinishedLaunch final : public runtime::Launch {
 public:
  FinishedLaunch(std::unique_ptr<Launch> call, std::unique_ptr<Launch> finish)
      : call_(std::move(call)), finish_(std::move(finish)) {}

  void run(runtime::Queue& queue, const runtime::Arguments& arguments) const override {
    call_->run(queue, arguments);
    finish_->run(queue, arguments);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return call_->workspace_bytes(); }

 private:
  std::unique_ptr<Launch> call_;
  std::unique_ptr<Launch> finish_;
};

}  // namespace

LibraryTactic::LibraryTactic(const char* library, const Site& site, bool fused, int rank)
    : Tactic(text("{} {}{}", library, rank, fused ? "" : ", then epilogue")),
      session_(site.session),
      node_(site.node),
      fused_(fused),
      rank_(rank),
      typical_shapes_(operand_shapes(site.typical)),
      finisher_(fused ? nullptr : make_finisher(site)) {}

bool LibraryTactic::has_epilogue(const ir::Node& node) {
  return node.inputs.size() > 2 || node.attributes.has("activation");
}

std::vector<Shape> LibraryTactic::operand_shapes(SymbolValues symbols) const {
  return {evaluate(node_.inputs[0].shape(), symbols), evaluate(node_.inputs[1].shape(), symbols)};
}

std::vector<const Function*> LibraryTactic::functions() const {
  std::vector<const Function*> all = finisher_ ? finisher_->functions() : std::vector<const Function*>{};
  all.push_back(&LibraryCapture::empty_kernel(session_.compiler));
  return all;
}

std::unique_ptr<runtime::Launch> LibraryTactic::plan(SymbolValues symbols) const {
  const std::vector<Shape> shapes = operand_shapes(symbols);
  if (element_count(shapes[0]) == 0 || element_count(shapes[1]) == 0) return nullptr;
  std::unique_ptr<runtime::Launch> call = plan_call(symbols, fused_, shapes == typical_shapes_ ? rank_ : 0);
  if (!call || !finisher_) return call;
  return std::make_unique<FinishedLaunch>(std::move(call), finisher_->plan(symbols));
}

}  // namespace propfan::cuda
