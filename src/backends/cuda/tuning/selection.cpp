// From nodes to kernels.
#include "backends/cuda/tuning/selection.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>
#include <tuple>
#include <utility>

#include "backends/cuda/tuning/timing.h"
#include "core/hash.h"
#include "core/types.h"
#include "ir/joined_part.h"
#include "ir/scalar_ops.h"
#include "runtime/weight_store.h"

namespace propfan::cuda {
namespace {

using std::size_t;

class Selection {
 public:
  Selection(Session& session, SymbolValues typical, std::span<const runtime::FurtherSize> further)
      : session_(session), typical_(typical), further_(further) {}

  void add(const ir::Node& node) {
    Layer& layer = layers_.emplace_back();
    const auto subject = std::make_shared<const Subject>(node);
    layer.emplace_back(&node, subject, typical_);
    offer_tactics(layer, layer[0]);
    const bool has_loops = subject->prologue || subject->core != subject->whole ||
                           (node.op == ir::Op::Fused && node.attributes.text("form") != "element");
    const bool tunes_further = node.op != ir::Op::Recurrence && (!layer[0].key.empty() || has_loops);
    // Above this the GPU is full many times over, and the best tactic stays the same.
    const double saturated = std::log(4e5 * session_.gpu.multiprocessors);
    for (const auto& [sizes, is_between] : further_) {
      if (!tunes_further || is_between) continue;
      const double work = work_of(*subject->core, sizes);
      const auto serves = [&](const Choice& other) {
        const bool are_both_large = subject->core->op != ir::Op::Attention && std::min(work, other.work()) > saturated;
        return are_both_large || std::abs(other.work() - work) < 0.5;
      };
      if (work != 0 && std::ranges::none_of(layer, serves)) layer.emplace_back(&node, subject, sizes);
    }
    for (Choice& choice : layer) {
      if (&choice != layer.data()) offer_tactics(layer, choice);
      choice.functions = functions_of(layer, choice);
      compilers_.add(choice.functions);
    }
  }

  std::vector<std::unique_ptr<runtime::Kernel>> finish() {
    auto choices = std::views::join(layers_);
    const bool has_gpu = session_.gpu.context != nullptr;
    const bool times = has_gpu && std::ranges::any_of(choices, &Choice::is_open);
    const auto packs = [](const Choice& one) { return !one.tactics.empty() && one.chosen().packed_bytes() != 0; };
    // Loading PTX is most of the work, and would disturb the timing.
    if (!times || session_.compiler.makes_ptx()) {
      compilers_.prepare_all([&](size_t done, size_t total) {
        if (session_.options.load.progress) session_.options.load.progress("compiling kernels", done, total);
      });
    }
    std::optional<Queue> queue;
    if (times || (has_gpu && std::ranges::any_of(choices, packs))) {
      queue.emplace(session_).begin(std::nullopt);
      queue->ignores_reports = true;
      if (times) time_choices(*queue, compilers_, layers_, further_);
    }
    for (const Choice& choice : choices) {
      compilers_.prepare(choice.functions);
      if (is_dry_run()) plan_all(choice);
    }
    std::vector<std::unique_ptr<runtime::Kernel>> kernels;
    for (Layer& layer : layers_) kernels.push_back(make_kernel(layer, queue ? &*queue : nullptr));
    if (queue) queue->synchronize();
    return kernels;
  }

 private:
  void offer_tactics(const Layer& layer, Choice& choice) const {
    const ir::Node& node = *choice.node;
    choice.tactics = choice.subject->tactics(session_, choice.sizes);
    const auto is_empty = [&](ir::Expr value) { return value && product(value.shape()).evaluate(choice.sizes) == 0; };
    // A Recurrence's are in the order of their estimated times: each would take long to compile.
    const bool is_settled = choice.tactics.size() <= 1 || node.op == ir::Op::Recurrence;
    if (is_settled || is_empty(node.result()) || std::ranges::any_of(node.inputs, is_empty)) {
      choice.verdict = std::make_shared<Verdict>(1);
      return;
    }
    choice.key = key_of(layer, choice);
    Verdict stored = read_verdict(session_.options.store->find(choice.key).value_or(""), choice.tactics);
    if (!stored.empty()) choice.verdict = std::make_shared<Verdict>(std::move(stored));
    const Tuning tuning = session_.options.load.tuning;
    if (choice.is_open() && tuning == Tuning::fail) {
      fail(ErrorCode::invalid_engine,
           "the engine is not tuned for {}; add that with `propfan build ENGINE -o FILE`, and mend what it warns of: "
           "no choice is stored for a layer with a tactic that fails",
           session_.gpu.name);
    }
    if (choice.is_open() && tuning == Tuning::never) choice.verdict = std::make_shared<Verdict>(1);
  }

  /// Those of the tactics that it keeps, or all that choosing takes.
  [[nodiscard]] std::vector<const Function*> functions_of(const Layer& layer, const Choice& choice) const {
    std::vector<const Function*> all;
    if (choice.is_open()) all = Tuner::functions(session_, *choice.node);
    const Verdict kept = kept_of(layer, choice);
    for (size_t i = 0; i < choice.tactics.size(); ++i) {
      if (choice.is_open() || std::ranges::count(kept, i, &Tuner::Timed::tactic) != 0)
        std::ranges::copy(choice.tactics[i]->functions(), std::back_inserter(all));
    }
    return all;
  }

  /// Those that were compiled, which checks them against the GPU's limits. A verdict needs their names to differ.
  static void plan_all(const Choice& choice) {
    std::set<std::string_view> names;
    for (const auto& tactic : choice.tactics) {
      if (!choice.key.empty() && !names.insert(tactic->name()).second)
        fail(ErrorCode::internal, "two tactics are named '{}'", tactic->name());
    }
    if (product(choice.node->type().shape).evaluate(choice.sizes) == 0) return;
    for (const auto& tactic : choice.tactics) {
      if (choice.is_open() || tactic.get() == &choice.chosen()) std::ignore = tactic->plan(choice.sizes);
    }
  }

  [[nodiscard]] std::string key_of(const Layer& layer, const Choice& choice) const {
    const ir::Node& node = *choice.node;
    const runtime::BackendOptions& options = session_.options;
    std::string all =
        text("{} {} {} {} {} {}", session_.gpu.name, session_.gpu.multiprocessors, session_.compiler.tag(),
             options.precision == Precision::tf32, options.workspace_bytes, to_string(node.op));
    all += to_string(node.type().element);
    all += options.guards(node) ? " guarded" : "";
    all += choice.subject->stores_moments ? " moments" : "";
    const std::vector<ir::Node*> none;
    for (const ir::Node* member :
         choice.subject->whole->graphs.empty() ? none : choice.subject->whole->graphs[0]->nodes()) {
      if (member->op == ir::Op::Map) all += to_string(member->scalar);
    }
    for (const auto& [name, value] : choice.core().attributes.items()) {
      if (name == "output_scale") continue;  // only an argument of an attention's kernel
      if (name == ir::JoinedPart::attribute) {
        all += text(" pitch={}", ir::stored_shape(node).back().constant());
        continue;
      }
      all += text(" {}={}", name, ir::Attributes().set(name, value).hash());
    }
    for (const ir::Expr& input : node.inputs) {
      all += !input ? " _"
                    : text(" {} {} {}", input.element(), to_string(evaluate(input.shape(), choice.sizes)),
                           to_string(evaluate(strides_of(input), choice.sizes)));
    }
    // What may be chosen for further sizes depends on the first choice.
    if (&choice != layer.data()) all += layer[0].key;
    for (const auto& tactic : choice.tactics) all += ";" + tactic->name();
    return "cuda-tactic-" + digest(all);
  }

  /// It takes the layer's tactics. Null if there are none.
  std::unique_ptr<runtime::Kernel> make_kernel(Layer& layer, Queue* queue) {
    if (layer[0].tactics.empty()) return nullptr;
    std::vector<TacticKernel::Tuned> tuned;
    for (Choice& choice : layer) {
      if (choice.tactics.empty()) continue;
      const bool packs = choice.chosen().packed_bytes() != 0;
      const std::shared_ptr<void> packed =
          packs && queue != nullptr ? pack(*queue, *choice.node, choice.chosen()) : nullptr;
      const bool reverses = should_walk_backwards(choice);
      const size_t winner = tuned.size();
      for (const Tuner::Timed& timed : kept_of(layer, choice)) {
        std::unique_ptr<Tactic>& tactic = choice.tactics[timed.tactic];
        if (reverses && tactic->walk_backwards()) walk_backwards_[choice.sizes.data()].insert(choice.node);
        tuned.push_back({.work = choice.work(), .samples = choice.samples_of(timed), .packed = packed});
        tuned.back().tactics.push_back(std::move(tactic));
      }
      for (auto& other : choice.tactics) {
        if (other && !packs && other->packed_bytes() == 0) tuned[winner].tactics.push_back(std::move(other));
      }
    }
    const std::shared_ptr<const ir::Node> core(layer[0].subject, &layer[0].core());
    return std::make_unique<TacticKernel>(session_, core, std::move(tuned), typical_);
  }

  /// The end of a large tensor that a kernel has just written is still in the L2 cache, so its reader starts there.
  [[nodiscard]] bool should_walk_backwards(const Choice& choice) {
    const ir::Node* latest = nullptr;
    for (ir::Expr input : choice.node->inputs) {
      while (input.is(ir::Op::View) || input.is(ir::Op::Reshape)) input = input->inputs[0];
      if (input.is(ir::Op::Join)) input = std::ranges::max(input->inputs, {}, [](ir::Expr part) { return part->id; });
      if (!input || input.is(ir::Op::Constant) || input.is(ir::Op::Input)) continue;
      const auto bytes = product(ir::stored_shape(*input.node, input.index)).evaluate(choice.sizes) *
                         static_cast<std::int64_t>(size_of(input.element()));
      if (bytes > session_.gpu.cache_bytes / 8 && (latest == nullptr || input->id > latest->id)) latest = input.node;
    }
    return latest != nullptr && !walk_backwards_[choice.sizes.data()].contains(latest);
  }

  std::shared_ptr<void> pack(Queue& queue, const ir::Node& node, const Tactic& tactic) {
    const Tensor& weights = node.inputs[1]->attributes.tensor("value");
    const std::string form =
        text("{} {} {}", to_string(node.inputs[1].type()), tactic.packed_bytes(), tactic.packed_form());
    return session_.options.weights->get(weights, form, [&] {
      if (weights.bytes() > staging_bytes_) {
        staging_ = session_.allocate(weights.bytes());
        staging_bytes_ = weights.bytes();
      }
      std::shared_ptr<void> packed = session_.allocate(tactic.packed_bytes());
      queue.copy(staging_.get(), weights.data(), weights.bytes(), runtime::Direction::to_device);
      tactic.pack(queue, staging_.get(), packed.get());
      queue.synchronize();  // another program may use it at once
      return packed;
    });
  }

  Session& session_;
  SymbolValues typical_;
  std::span<const runtime::FurtherSize> further_;
  std::vector<Layer> layers_;
  std::map<const std::int64_t*, std::set<const ir::Node*>> walk_backwards_;  // by set of sizes
  std::shared_ptr<void> staging_;                                            // weights on their way to being packed
  size_t staging_bytes_ = 0;
  CompilerThreads compilers_;
};

}  // namespace

std::vector<std::unique_ptr<runtime::Kernel>> select_kernels(Session& session, std::span<const ir::Node* const> nodes,
                                                             SymbolValues typical,
                                                             std::span<const runtime::FurtherSize> further) {
  const ContextScope scope(session.gpu.context);
  Selection selection(session, typical, further);
  for (const ir::Node* node : nodes) selection.add(*node);
  return selection.finish();
}

}  // namespace propfan::cuda
