// From nodes to kernels.
#include "backends/cuda/tuning/selection.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>
#include <tuple>
#include <utility>

#include "backends/cuda/driver/compiler_threads.h"
#include "backends/cuda/passes/fold_norms.h"
#include "backends/cuda/passes/join_in_place.h"
#include "backends/cuda/tactics/cached_attention.h"
#include "backends/cuda/tactics/product.h"
#include "backends/cuda/tactics/row_moments.h"
#include "backends/cuda/tactics/streaming_product.h"
#include "backends/cuda/tuning/tactic_kernel.h"
#include "backends/cuda/tuning/verdict.h"
#include "core/files.h"
#include "core/hash.h"
#include "core/types.h"
#include "ir/joined_part.h"
#include "ir/scalar_ops.h"
#include "runtime/weight_store.h"

namespace propfan::cuda {
namespace {

using std::size_t;

constexpr std::array offers = {offer_tiled_products, offer_depthwise,        offer_cublas,     offer_exact_product,
                               offer_cudnn,          offer_hopper_attention, offer_attention,  offer_cached_attention,
                               offer_scans,          offer_sorting,          offer_recurrence, offer_excitation,
                               offer_generated};

/// What hand-written kernels see of a node with generated work, on the node's own operands: a Product as far as its
/// terms go, or the attention in a Fused node. Any other node is itself.
std::shared_ptr<const ir::Node> core_in_place(const ir::Node& node) {
  if (node.op == ir::Op::Product && ir::Product(node).has_rest) {
    const auto head = std::make_shared<ir::Node>(*ir::Product(node).finished.node);
    head->op = node.op;
    head->attributes = node.attributes;
    head->graphs = node.graphs;
    head->inputs.assign(node.inputs.begin(), node.inputs.begin() + ir::ProductInput::extras);
    return head;
  }
  const ir::Node* inner = node.op == ir::Op::Fused ? core_of(node) : nullptr;
  if (inner == nullptr) return {std::shared_ptr<void>(), &node};
  const auto core = std::make_shared<ir::Node>(*inner);
  for (size_t i = 0; i < core->inputs.size(); ++i) {
    if (node.inputs[i]) core->inputs[i] = node.inputs[i];
  }
  return core;
}

void offer_all(const Site& site, Tactics& tactics) {
  if (is_matmul(site.node) && ir::has_quantised_rows(site.node.attributes)) {
    offer_dequantising(site, tactics);
    offer_generated(site, tactics);
    return;
  }
  if (has_gaps(site.node)) {
    offer_tiled_products(site, tactics);
    offer_generated(site, tactics);
    return;
  }
  for (const auto offer : offers) offer(site, tactics);
}

/// A node as its tactics see it, with a norm's prologue and its result's moments set apart.
struct Subject {
  explicit Subject(const ir::Node& node)
      : stores_moments(node.op == ir::Op::Product && node.types.size() > 1),
        single(stores_moments ? without_moments(node)
                              : std::shared_ptr<const ir::Node>(std::shared_ptr<void>(), &node)),
        prologue(NormPrologue::of(*single)),
        whole(prologue ? prologue->product() : single),
        core(core_in_place(*whole)) {}

  [[nodiscard]] Tactics tactics(Session& session, SymbolValues sizes) const {
    Site site{session, *core, sizes, core != whole ? whole.get() : nullptr};
    const bool norms_operand = prologue && prologue->input == 0;
    Tactics all;
    offer_streaming(site, norms_operand ? &*prologue : nullptr, all);
    const size_t with_norm = norms_operand ? all.size() : 0;
    site.norm = prologue && single->input(moments_input) ? &*prologue : nullptr;
    site.stores_moments = stores_moments;
    offer_all(site, all);
    for (size_t i = 0; i < all.size(); ++i) {
      const bool uses_moments = all[i]->uses_moments();
      if (prologue && i >= with_norm && !(uses_moments && site.norm != nullptr))
        all[i] = after_norm(site, *prologue, std::move(all[i]));
      if (stores_moments && !uses_moments) all[i] = then_moments(site, std::move(all[i]));
    }
    return all;
  }

  bool stores_moments;
  std::shared_ptr<const ir::Node> single;
  std::optional<NormPrologue> prologue;
  std::shared_ptr<const ir::Node> whole;
  std::shared_ptr<const ir::Node> core;
};

/// $PROPFAN_CUDA_TACTIC has starts of names, with `|` between them.
bool is_wanted(const Tactic& tactic) {
  const std::string wanted = environment("PROPFAN_CUDA_TACTIC");
  return std::ranges::any_of(std::views::split(wanted, '|'), [&](const auto& start) {
    return tactic.name().starts_with(std::string_view(start.begin(), start.end()));
  });
}

/// Of one node at one set of sizes.
struct Choice {
  const ir::Node* node = nullptr;
  std::shared_ptr<const Subject> subject;
  std::shared_ptr<const ir::Node> core;  // which keeps the subject alive
  SymbolValues sizes;
  size_t first = 0;  // the node's choice for the typical sizes
  Tactics tactics;
  std::vector<const Function*> functions;
  std::string key;  // equal for nodes that would tune alike
  std::optional<size_t> chosen;
  Verdict verdict;  // empty unless it was timed
};

class Selection {
 public:
  Selection(Session& session, SymbolValues typical, std::span<const std::vector<std::int64_t>> further)
      : session_(session), all_sizes_{typical} {
    all_sizes_.insert(all_sizes_.end(), further.begin(), further.end());
  }

  void add(const ir::Node& node) {
    const size_t first = choices_.size();
    const auto subject = std::make_shared<const Subject>(node);
    const std::shared_ptr<const ir::Node> core(subject, subject->core.get());
    begin(choices_.emplace_back(&node, subject, core, all_sizes_[0], first));
    const bool has_loops = subject->prologue || subject->core != subject->whole ||
                           (node.op == ir::Op::Fused && node.attributes.text("form") != "element");
    if (node.op == ir::Op::Recurrence || (choices_[first].key.empty() && !has_loops)) return;
    // Above this the GPU is full many times over, and the best tactic stays the same.
    const double saturated = std::log(4e5 * session_.gpu.multiprocessors);
    for (const SymbolValues sizes : std::span(all_sizes_).subspan(1)) {
      const double work = work_of(*core, sizes);
      const auto serves = [&](const Choice& other) {
        const double its_work = work_of(*core, other.sizes);
        const bool are_both_large = core->op != ir::Op::Attention && std::min(work, its_work) > saturated;
        return are_both_large || std::abs(its_work - work) < 0.5;
      };
      if (work == 0 || std::ranges::any_of(std::span(choices_).subspan(first), serves)) continue;
      begin(choices_.emplace_back(&node, subject, core, sizes, first));
    }
  }

  void begin(Choice& choice) {
    offer_tactics(choice);
    choice.functions = functions_of(choice);
    compilers_.add(choice.functions);
  }

  void offer_tactics(Choice& choice) const {
    const ir::Node& node = *choice.node;
    choice.tactics = choice.subject->tactics(session_, choice.sizes);
    const auto is_other = [&](const auto& tactic) { return !is_wanted(*tactic); };
    if (!std::ranges::all_of(choice.tactics, is_other)) std::erase_if(choice.tactics, is_other);
    const auto is_empty = [&](ir::Expr value) { return value && product(value.shape()).evaluate(choice.sizes) == 0; };
    // A Recurrence's are in the order of their estimated times: each would take long to compile.
    const bool is_settled = choice.tactics.size() <= 1 || node.op == ir::Op::Recurrence;
    if (is_settled || is_empty(node.result()) || std::ranges::any_of(node.inputs, is_empty)) {
      choice.chosen = 0;
      return;
    }
    choice.key = key_of(choice);
    choice.verdict = read_verdict(session_.options.store->find(choice.key).value_or(""), choice.tactics);
    if (!choice.verdict.empty()) choice.chosen = choice.verdict[0].tactic;
    const Tuning tuning = session_.options.load.tuning;
    if (!choice.chosen && tuning == Tuning::fail) {
      fail(ErrorCode::invalid_engine,
           "the engine is not tuned for {}; add that with `propfan build ENGINE -o FILE`, and mend what it warns of: "
           "no choice is stored for a layer with a tactic that fails",
           session_.gpu.name);
    }
    if (!choice.chosen && tuning == Tuning::never) choice.chosen = 0;
  }

  std::vector<std::unique_ptr<runtime::Kernel>> finish() {
    const auto needs_gpu = [](const Choice& choice) {
      return !choice.chosen || (!choice.tactics.empty() && choice.tactics[*choice.chosen]->packed_bytes() != 0);
    };
    // Loading PTX is most of the work, and would disturb the timing.
    const bool compiles_first =
        session_.gpu.context == nullptr || session_.compiler.makes_ptx() ||
        std::ranges::all_of(choices_, [](const Choice& choice) { return choice.chosen.has_value(); });
    if (compiles_first)
      compilers_.prepare_all([&](size_t done, size_t total) { report("compiling kernels", done, total); });
    std::optional<Queue> queue;
    if (session_.gpu.context != nullptr && std::ranges::any_of(choices_, needs_gpu)) {
      queue.emplace(session_).begin(std::nullopt);
      queue->ignores_reports = true;
      tune(*queue);
    }
    for (const Choice& choice : choices_) compilers_.prepare(choice.functions);
    if (is_dry_run()) plan_all();
    std::vector<std::unique_ptr<runtime::Kernel>> kernels;
    std::vector<TacticKernel::Tuned> tuned;
    for (size_t i = 0; i < choices_.size(); ++i) {
      Choice& choice = choices_[i];
      Tactics& tactics = choice.tactics;
      if (tactics.empty()) {
        kernels.emplace_back();
        continue;
      }
      const Tactic& winner = *tactics[choice.chosen.value_or(0)];
      const bool packs = winner.packed_bytes() != 0;
      const std::shared_ptr<void> packed = packs && queue ? pack(*queue, *choice.node, winner) : nullptr;
      const size_t place = tuned.size();
      for (const auto& [index, time] : kept_of(choice)) {
        choose_direction(choice, *tactics[index]);
        tuned.push_back({.work = work_of(*choice.core, choice.sizes),
                         .microseconds = time,
                         .effort = tactics[index]->effort(choice.sizes),
                         .packed = packed});
        tuned.back().tactics.push_back(std::move(tactics[index]));
      }
      for (auto& other : tactics) {
        if (other && !packs && other->packed_bytes() == 0) tuned[place].tactics.push_back(std::move(other));
      }
      if (i + 1 < choices_.size() && choices_[i + 1].first == choice.first) continue;
      kernels.push_back(std::make_unique<TacticKernel>(session_, choice.core, std::exchange(tuned, {}),
                                                       choices_[choice.first].sizes));
    }
    if (queue) queue->synchronize();
    return kernels;
  }

 private:
  void report(std::string_view stage, size_t done, size_t total) const {
    if (session_.options.load.progress) session_.options.load.progress(stage, done, total);
  }

  [[nodiscard]] bool is_typical(const Choice& choice) const { return &choice == &choices_[choice.first]; }

  /// The chosen tactic, or else the likeliest. A node with a range of sizes keeps the runners-up too.
  [[nodiscard]] Verdict kept_of(const Choice& choice) const {
    if (choice.verdict.empty()) return {{.tactic = choice.chosen.value_or(0)}};
    const bool has_range = choice.first + 1 < choices_.size() && choices_[choice.first + 1].first == choice.first;
    return has_range ? choice.verdict : Verdict{choice.verdict[0]};
  }

  /// Those of the tactics that it keeps, or all that choosing takes.
  [[nodiscard]] std::vector<const Function*> functions_of(const Choice& choice) const {
    std::vector<const Function*> all;
    if (!choice.chosen) all = Tuner::functions(session_, *choice.node);
    const Verdict kept = kept_of(choice);
    for (size_t i = 0; i < choice.tactics.size(); ++i) {
      if (!choice.chosen || std::ranges::count(kept, i, &Tuner::Timed::tactic) != 0)
        std::ranges::copy(choice.tactics[i]->functions(), std::back_inserter(all));
    }
    return all;
  }

  /// Those that were compiled, which checks them against the GPU's limits.
  void plan_all() const {
    for (const Choice& choice : choices_) {
      if (product(choice.node->type().shape).evaluate(choice.sizes) == 0) continue;
      for (size_t i = 0; i < choice.tactics.size(); ++i) {
        if (choice.chosen.value_or(i) == i) std::ignore = choice.tactics[i]->plan(choice.sizes);
      }
    }
  }

  [[nodiscard]] std::string key_of(const Choice& choice) const {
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
    for (const auto& [name, value] : choice.core->attributes.items()) {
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
    if (!is_typical(choice)) all += choices_[choice.first].key;
    for (const auto& tactic : choice.tactics) all += ";" + tactic->name();
    return "cuda-tactic-" + digest(all);
  }

  /// For a choice at further sizes: the node's tactic for the typical ones, or the fastest while its ties are open.
  [[nodiscard]] const Tactic& typical_tactic(const Choice& choice) const {
    const Choice& first = choices_[choice.first];
    return *first.tactics[first.chosen ? *first.chosen : outcomes_.at(first.key).winner];
  }

  /// Further sizes should not cost another copy of the weights. Only our kernel for small products in 16 bits, which
  /// fetches its weights early, is worth one, and only if they are few enough for that to matter.
  [[nodiscard]] bool may_win(const Choice& choice, const Tactic& tactic) const {
    if (is_typical(choice)) return true;
    const Tactic& typical = typical_tactic(choice);
    if (typical.packed_bytes() != 0) return tactic.packed_bytes() != 0 && tactic.packed_form() == typical.packed_form();
    constexpr size_t most_copied_bytes = size_t{32} << 20U;
    return tactic.packed_bytes() <= (is_half(choice.core->inputs[0].element()) ? most_copied_bytes : 0);
  }

  void tune(Queue& queue) {
    size_t weight_bytes = 0;
    for (const Choice& choice : choices_) {
      const ir::Expr weights = choice.node->input(1);
      if (!choice.key.empty() && is_typical(choice) && weights.is(ir::Op::Constant))
        weight_bytes += weights->attributes.tensor("value").bytes();
    }
    // Each half of the cache keeps its own copy of what its multiprocessors read.
    Tuner tuner(queue, weight_bytes > static_cast<size_t>(session_.gpu.cache_bytes) / 2);
    // Further sizes need few further kernels, so their trials fill the time in which later layers are compiled.
    for (size_t i = 0; i < choices_.size(); ++i) {
      if (choices_[i].chosen) continue;
      report("timing tactics", i, choices_.size());
      outcome_of(choices_[i], tuner);
    }
    for (const SymbolValues sizes : all_sizes_) choose_together(tuner, layers_at(sizes));
  }

  /// Times its tactics, unless that was done for a choice like it, and with the same ones that may win.
  const Tuner::Outcome& outcome_of(const Choice& choice, Tuner& tuner) {
    std::string key = choice.key;
    if (!is_typical(choice) && typical_tactic(choice).packed_bytes() != 0) key += typical_tactic(choice).packed_form();
    if (!outcomes_.contains(key)) {
      compilers_.prepare(choice.functions);
      const auto may = [&](const Tactic& tactic) { return may_win(choice, tactic); };
      outcomes_.emplace(key, tuner.choose(*choice.node, choice.tactics, choice.sizes, may));
    }
    return outcomes_.at(key);
  }

  /// For each layer, its choice for these sizes, or else the nearest that has been made.
  [[nodiscard]] std::vector<Choice*> layers_at(SymbolValues sizes) {
    std::vector<Choice*> layers;
    for (Choice& choice : choices_) {
      const auto distance = [&](const Choice& one) {
        if (one.sizes.data() == sizes.data()) return -1.0;
        return one.chosen ? std::abs(work_of(*one.core, one.sizes) - work_of(*one.core, sizes)) : HUGE_VAL;
      };
      if (is_typical(choice)) layers.push_back(&choice);
      if (distance(choice) < distance(*layers.back())) layers.back() = &choice;
    }
    return layers;
  }

  /// Makes the choices that are open among those of all layers.
  void choose_together(Tuner& tuner, std::span<Choice* const> some) {
    struct Group {
      Tuner::Outcome outcome;
      std::vector<size_t> members;
    };
    std::vector<Group> groups;
    std::map<std::string, size_t> by_key;
    for (size_t i = 0; i < some.size(); ++i) {
      Choice& choice = *some[i];
      if (choice.chosen) continue;
      const auto [place, is_new] = by_key.try_emplace(choice.key, groups.size());
      if (is_new) groups.push_back({outcome_of(choice, tuner), {}});
      groups[place->second].members.push_back(i);
      choice.chosen = groups[place->second].outcome.winner;
    }
    for (const auto& [outcome, members] : groups) {
      const size_t middle = members[members.size() / 2];
      const Choice& choice = *some[middle];
      const auto take = [&](size_t tactic) {
        for (const size_t member : members) some[member]->chosen = tactic;
      };
      // At further sizes, only for a layer that is repeated.
      const bool is_worth_it = !outcome.rivals.empty() && (is_typical(choice) || members.size() >= 4);
      if (is_worth_it && neighbours(some, middle).size() > 1) {
        take(tuner.break_tie(outcome, choice.sizes, [&](size_t tactic) {
          take(tactic);
          return neighbours(some, middle);
        }));
      }
      const Verdict verdict = make_verdict(choice.tactics, choice.chosen.value_or(0), outcome.contenders, choice.sizes);
      for (const size_t member : members) some[member]->verdict = verdict;
      // The next build may find a library that this one missed.
      if (!outcome.had_failure) session_.options.store->put(choice.key, write_verdict(verdict, choice.tactics));
    }
  }

  /// That layer with those before and after it, as they are chosen now.
  static std::vector<ChainStep> neighbours(std::span<Choice* const> layers, size_t middle) {
    constexpr size_t reach = 3;
    const SymbolValues sizes = layers[middle]->sizes;
    std::vector<ChainStep> steps;
    for (size_t i = middle - std::min(middle, reach); i < std::min(middle + reach + 1, layers.size()); ++i) {
      const Choice& choice = *layers[i];
      const auto is_empty = [&](const ir::Type& type) { return product(type.shape).evaluate(sizes) == 0; };
      const ir::Op op = choice.core->op;
      // These take long, or write to their operands.
      const bool is_left_out =
          op == ir::Op::Recurrence || op == ir::Op::CachedAttention || op == ir::Op::Suppress || op == ir::Op::Scatter;
      if (choice.tactics.empty() || is_left_out || std::ranges::any_of(choice.node->types, is_empty)) continue;
      steps.push_back({choice.node, choice.tactics[choice.chosen.value_or(0)].get()});
    }
    return steps;
  }

  /// The end of a large tensor that a kernel has just written is still in the L2 cache, so its reader starts there.
  void choose_direction(const Choice& choice, Tactic& tactic) {
    std::set<const ir::Node*>& backwards = walk_backwards_[choice.sizes.data()];
    const ir::Node* latest = nullptr;
    for (ir::Expr input : choice.node->inputs) {
      while (input.is(ir::Op::View) || input.is(ir::Op::Reshape)) input = input->inputs[0];
      if (input.is(ir::Op::Join)) input = std::ranges::max(input->inputs, {}, [](ir::Expr part) { return part->id; });
      if (!input || input.is(ir::Op::Constant) || input.is(ir::Op::Input)) continue;
      const auto bytes = product(ir::stored_shape(*input.node, input.index)).evaluate(choice.sizes) *
                         static_cast<std::int64_t>(size_of(input.element()));
      if (bytes > session_.gpu.cache_bytes / 8 && (latest == nullptr || input->id > latest->id)) latest = input.node;
    }
    if (latest != nullptr && !backwards.contains(latest) && tactic.walk_backwards()) backwards.insert(choice.node);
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
  std::vector<SymbolValues> all_sizes_;  // the typical ones, and the further
  std::vector<Choice> choices_;
  std::map<std::string, Tuner::Outcome> outcomes_;
  std::map<const std::int64_t*, std::set<const ir::Node*>> walk_backwards_;  // by set of sizes
  std::shared_ptr<void> staging_;                                            // weights on their way to being packed
  size_t staging_bytes_ = 0;
  CompilerThreads compilers_;
};

}  // namespace

std::vector<std::unique_ptr<runtime::Kernel>> select_kernels(Session& session, std::span<const ir::Node* const> nodes,
                                                             SymbolValues typical,
                                                             std::span<const std::vector<std::int64_t>> further) {
  const ContextScope scope(session.gpu.context);
  Selection selection(session, typical, further);
  for (const ir::Node* node : nodes) selection.add(*node);
  return selection.finish();
}

}  // namespace propfan::cuda
