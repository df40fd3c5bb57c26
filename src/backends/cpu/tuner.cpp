// Times tactics on made-up inputs, in turns, with the caches as the rest of the program would leave them.
#include "backends/cpu/tuner.h"

#include <chrono>
#include <cmath>
#include <limits>

#include "backends/cpu/conv.h"
#include "backends/cpu/machine.h"
#include "backends/cpu/memory.h"
#include "backends/cpu/rest.h"
#include "backends/cpu/weights.h"
#include "core/log.h"
#include "ir/scalar_math.h"

namespace propfan::cpu {
namespace {

constexpr int most_rounds = 5;
constexpr double most_seconds = 0.25;  // for one node, once each tactic has run twice
/// Timing is noisy, so the tactic that is expected to win keeps its place unless another is clearly faster.
constexpr double margin = 0.93;
/// Smaller nodes are not worth timing.
constexpr Index least_results = 1024;
constexpr std::size_t most_cache_bytes = std::size_t{96} << 20;

Tensor make_input(ir::Expr x, SymbolValues symbols) {
  if (x.is(ir::Op::Constant)) return x->attributes.tensor("value");
  Tensor tensor(DataType::float32, shape_of(x, symbols));
  for (Index i = 0; i < tensor.size(); ++i) tensor.data<float>()[i] = scalar::random(x->id, i, false) - 0.5F;
  return tensor;
}

bool agree(const Tensor& a, const Tensor& b) {
  double difference = 0;
  double size = 0;
  for (Index i = 0; i < a.size(); ++i) {
    const double expected = a.data<float>()[i];
    const double error = expected - b.data<float>()[i];
    difference += error * error;
    size += expected * expected;
  }
  return difference <= 1e-9 * size;
}

struct Contender {
  const Tactic* tactic;
  KernelPtr kernel;
  LaunchPtr launch;
  Tensor result;
  double seconds = std::numeric_limits<double>::infinity();
};

}  // namespace

Tuner::Tuner(const Resources& resources, const runtime::BackendOptions& options, std::span<const ir::Node* const> nodes,
             SymbolValues typical)
    : resources_(resources), options_(options), nodes_(nodes), typical_(typical) {}

/// The number of threads is left out, so that an engine gives the same bits with any.
std::string Tuner::key_of(const ir::Node& node) const {
  std::string key = text("cpu tactic 1|{}|{}|{}", processor_, resources_.simd.name, to_string(core_of(node)->op));
  for (const ir::Expr x : {node.input(0), node.input(1), core_of(node)->result()})
    key += "|" + to_string(shape_of(x, typical_));

  return key + "|" + to_string(node.attributes.ints("strides")) + "|" + to_string(node.attributes.ints("dilations"));
}

KernelPtr Tuner::choose(const ir::Node& node, const std::vector<Tactic>& tactics) {
  if (tactics.size() == 1 || element_count(shape_before_rest(node, typical_)) < least_results)
    return tactics[0].make(resources_, node);
  if (processor_.empty()) processor_ = processor_name() + ", " + onednn_version();
  const std::string key = key_of(node);
  if (const std::optional<std::string> name = options_.store != nullptr ? options_.store->find(key) : std::nullopt) {
    if (const auto found = std::ranges::find(tactics, *name, &Tactic::name); found != tactics.end())
      return found->make(resources_, node);
  }
  if (options_.load.tuning == Tuning::never) return tactics[0].make(resources_, node);
  if (options_.load.tuning == Tuning::fail) {
    fail(ErrorCode::device, "the engine holds no tuning of {} for this processor ({}); build it here, or allow tuning",
         describe(node), processor_);
  }
  const Tactic& best = fastest(node, tactics);
  if (options_.store != nullptr) options_.store->put(key, best.name);
  return best.make(resources_, node);
}

void Tuner::read_other_weights(const ir::Node& node) const {
  std::size_t total = 0;
  for (const ir::Node* other : nodes_) {
    const bool has_weights = is_matmul_or_conv(*other) && !is_integer_product(*other);
    if (other == &node || !has_weights || !other->input(1).is(ir::Op::Constant)) continue;
    const Tensor& weights = ir::peek_value(other->input(1)->attributes);
    const auto* bytes = weights.data<const volatile char>();
    const std::size_t size = std::min(weights.bytes(), most_cache_bytes - total);
    Split(resources_, static_cast<Index>(size / 64), 2).run([&](Index begin, Index end, int /*slot*/) {
      for (Index line = begin; line < end; ++line) static_cast<void>(+bytes[line * 64]);
    });
    total += size;
  }
}

const Tactic& Tuner::fastest(const ir::Node& node, const std::vector<Tactic>& tactics) const {
  std::vector<Tensor> tensors;
  std::vector<void*> inputs;
  for (const ir::Expr x : node.inputs)
    inputs.push_back(x ? tensors.emplace_back(make_input(x, typical_)).data() : nullptr);

  runtime::WeightStore store;  // so that the losers leave nothing behind
  WeightPacker weights(store, options_.load.allocator);
  const Resources trial{resources_.simd, resources_.threads, weights, resources_.workspace_bytes};
  std::vector<Contender> contenders;
  std::size_t workspace_bytes = 0;
  for (const Tactic& tactic : tactics) {
    KernelPtr kernel = tactic.make(trial, node);
    LaunchPtr launch = kernel->plan(typical_);
    if (!contenders.empty() && launch->workspace_bytes() > options_.workspace_bytes) continue;
    workspace_bytes = std::max(workspace_bytes, launch->workspace_bytes());
    contenders.push_back(
        {&tactic, std::move(kernel), std::move(launch), Tensor(DataType::float32, shape_before_rest(node, typical_))});
  }
  const std::shared_ptr<void> workspace = allocate_memory(workspace_bytes, options_.load.allocator);

  runtime::Queue queue;
  const RunScope scope;
  double spent = 0;
  for (int round = 0; round < most_rounds && (round < 2 || spent < most_seconds); ++round) {
    for (Contender& contender : contenders) {
      read_other_weights(node);
      const std::array<void*, 1> outputs = {contender.result.data()};
      const auto start = std::chrono::steady_clock::now();
      contender.launch->run(queue, {inputs, outputs, workspace.get()});
      const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      contender.seconds = std::min(contender.seconds, seconds);
      spent += seconds;
    }
  }

  Contender* best = contenders.data();
  for (Contender& contender : contenders) {
    log_at(Severity::debug, "{}: {} takes {:.3f} ms", key_of(node), contender.tactic->name, contender.seconds * 1e3);
    const bool faster = contender.seconds < std::min(best->seconds, margin * contenders[0].seconds);
    if (faster && agree(contenders[0].result, contender.result)) best = &contender;
  }
  return *best->tactic;
}

}  // namespace propfan::cpu
