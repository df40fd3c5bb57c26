// The names of the instructions.
#include "ir/ops.h"

#include <array>

namespace propfan::ir {
namespace {

constexpr std::array names = {"Input",     "Constant",      "Dims",       "Map",       "Iota",       "Random",
                              "Reshape",   "Transpose",     "Broadcast",  "Slice",     "Pad",        "Concat",
                              "Gather",    "Scatter",       "Reduce",     "ArgReduce", "PrefixScan", "Window",
                              "MatMul",    "Conv",          "Sort",       "Suppress",  "Norm",       "Softmax",
                              "Attention", "ConvTranspose", "Dequantise", "ReadDims",  "If",         "Loop",
                              "Host",      "Deferred",      "Custom",     "View",      "Join",       "CachedAttention",
                              "Fused",     "Product",       "Recurrence"};
static_assert(names.size() == static_cast<std::size_t>(Op::Recurrence) + 1);

}  // namespace

const char* to_string(Op op) { return names.at(static_cast<std::size_t>(op)); }

std::optional<Op> find_op(std::string_view name) {
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (name == names[i]) return static_cast<Op>(i);
  }
  return std::nullopt;
}

}  // namespace propfan::ir
