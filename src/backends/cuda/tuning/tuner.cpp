// Trials of tactics on made-up operands.
#include "backends/cuda/tuning/tuner.h"

#include <algorithm>
#include <cmath>

#include "backends/cuda/codegen/value_writer.h"
#include "backends/cuda/passes/fold_norms.h"
#include "backends/cuda/tactics/attention.h"
#include "backends/cuda/tactics/row_moments.h"
#include "core/files.h"
#include "core/log.h"
#include "core/types.h"
#include "ir/joined_part.h"
#include "ir/quantised_rows.h"
#include "ir/scalar_ops.h"
#include "passes/match.h"
#include "passes/quantise/float_integer_products.h"

namespace propfan::cuda {
namespace {

using std::int64_t;
using std::size_t;
using Memory = std::shared_ptr<void>;

constexpr size_t most_rivals = 4;
/// Over the best time, for a tactic that fills the GPU better at a size nearby.
constexpr double contenders_margin = 1.5;
/// In microseconds: about the noise of a chain's time.
constexpr double least_gain = 0.1;
/// In a longer one, the gain would be lost in the noise.
constexpr double longest_chain = 300;

/// On a library's time. It costs each load time and memory, and other sizes may then need the weights in a second form.
constexpr double library_handicap = 1.02;

/// Whether neighbours could make up the difference. They change a kernel's start and end, a microsecond or so.
bool is_close(double time, double best) { return best < 25 && time < best + 0.8; }

const Function& tuning_kernel(Session& session, const char* name, DataType type) {
  return session.compiler.from_file("tuning.cuh", name, text("using Type = {};", type_name(type)));
}

class BorrowedLaunch final : public runtime::Launch {
 public:
  explicit BorrowedLaunch(const Launch& launch) : launch_(launch) {}
  void run(runtime::Queue& queue, const runtime::Arguments& arguments) const override { launch_.run(queue, arguments); }

 private:
  const Launch& launch_;
};

/// As `compare_results` writes it.
struct Comparison {
  float difference = 0;  // the largest
  float largest = 0;     // of the expected magnitudes that are finite
  unsigned outliers = 0;
  unsigned most_strikes = 0;
};

/// Whether a region may turn a difference in rounding into a large one, as a threshold or a pole does.
bool can_jump(const ir::Node& node) {
  using enum ir::Scalar;
  constexpr std::array smooth = {neg,     abs,  relu, relu6, gelu, gelu_tanh, silu, hard_swish,
                                 sigmoid, tanh, add,  sub,   mul,  min,       max,  cast};
  if (node.graphs.empty()) return false;
  if (node.op == ir::Op::Product && terms_of(node).code_scale != 0) return true;
  const int first = node.op == ir::Op::Product ? ir::Product(node).finished->id + 1 : 0;
  return std::ranges::any_of(std::span(node.graphs[0]->nodes()).subspan(first), [&](const ir::Node* inner) {
    return inner->op == ir::Op::Map &&
           (std::ranges::count(smooth, inner->scalar) == 0 || !is_float(inner->type().element));
  });
}

/// One node's operands, and what can be done with them.
class Trial {
 public:
  Trial(Queue& queue, const ir::Node& node, SymbolValues typical, bool weights_are_cold)
      : queue_(queue),
        stream_(queue.stream_for_work()),
        session_(queue.session()),
        node_(node),
        core_(core_of(node) != nullptr ? *core_of(node) : node),
        typical_(typical),
        rotates_(weights_are_cold && node.inputs[1].is(ir::Op::Constant)),
        count_(product(ir::stored_shape(node)).evaluate(typical)),
        output_(session_.allocate(output_bytes())),
        expected_(session_.allocate(output_bytes())),
        largest_(session_.allocate(sizeof(Comparison))) {
    for (const ir::Expr& input : node.inputs) {
      inputs_.push_back(input ? session_.allocate(bytes_of(input)) : nullptr);
      if (input) fill(inputs_.size() - 1);
    }
    clear(expected_, ~0U, output_bytes());  // NaN in any gaps, which are then not compared
    if (node.types.size() > 1) new_moments_ = session_.allocate(bytes_of(node.result(1)));
  }

  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial() { driver().cuStreamSynchronize(stream_); }

  /// Makes it the tactic that the other calls use. False if it cannot do these sizes.
  bool select(const Tactic& tactic) {
    queue_.synchronize();
    launch_ = tactic.plan(typical_);
    if (!launch_) return false;
    if (launch_->workspace_bytes() > workspace_bytes_) {
      workspace_ = session_.allocate(launch_->workspace_bytes());
      workspace_bytes_ = launch_->workspace_bytes();
    }
    place_weights(tactic);
    return true;
  }

  /// Milliseconds for one run, which leaves the result that later ones are compared with.
  double run_as_expected() {
    return queue_.time([&] { run_into(expected_.get()); });
  }

  /// Whether the selected tactic, which is `tactic`, differs from `plainest` by more than `tolerance` only where a sum
  /// happens to lie at a jump. Those places are few and move with the operands, and a fault's stay. If 1% of 10^7
  /// elements jump, one has six strikes in eight rounds by chance in 0.03% of trials.
  bool differs_only_at_jumps(const Tactic& tactic, const Tactic& plainest, double tolerance) {
    constexpr unsigned rounds = 8;
    constexpr unsigned too_many = 6;
    const auto bytes = static_cast<size_t>(round_up(count_, 4));
    const int64_t most_outliers = (product(node_.type().shape).evaluate(typical_) / 100) + 2;
    const Memory strikes = session_.allocate(bytes);
    clear(strikes, 0, bytes);
    for (unsigned round = 1;; ++round) {
      const Comparison found = compare(tolerance, strikes.get());
      if (found.outliers > most_outliers || found.most_strikes >= too_many) return false;
      if (found.most_strikes + (rounds - round) < too_many) return true;
      for (size_t i = 0; i < inputs_.size(); ++i) {
        if (inputs_[i] && i != 1) fill(i);  // the weights are packed already
      }
      select(plainest);
      run_as_expected();
      select(tactic);
    }
  }

  /// With the expected result.
  Comparison compare(double tolerance = -1, void* strikes = nullptr) {
    clear(output_, ~0U, output_bytes());
    clear(largest_, 0, sizeof(Comparison));
    run_into(output_.get());
    const KernelCall comparison{
        &tuning_kernel(session_, "compare_results", node_.type().element),
        blocks(std::min<int64_t>(divide_up(count_, 256), 2048)),
        {Parameter::pointer(output_.get()), Parameter::pointer(expected_.get()), count_, Parameter::real(tolerance),
         Parameter::pointer(strikes), Parameter::pointer(largest_.get())}};
    comparison.run(queue_);
    Comparison found;
    queue_.copy(&found, largest_.get(), sizeof(found), runtime::Direction::to_host);
    queue_.synchronize();
    return found;
  }

  /// Microseconds for one run in a chain. `prepare` comes before each timed chain. One that is clearly slower than
  /// `best` is not timed with care.
  double time(double best, const std::function<void()>& prepare) {
    run_into(output_.get());
    const auto time_once = [&] {
      prepare();
      return 1000 * queue_.time([&] { run_into(output_.get()); });
    };
    const double rough = std::min(time_once(), time_once());
    if (rough > (2 * best) + 100) return rough;
    const auto repeats = static_cast<size_t>(std::clamp(600 / rough, 4.0, static_cast<double>(most_copies)));
    runtime::Schedule schedule(repeats);
    const auto at = [](const void* pointer) { return runtime::Address{0, reinterpret_cast<std::uintptr_t>(pointer)}; };
    for (size_t i = 0; i < repeats; ++i) {
      schedule[i].launch = std::make_unique<BorrowedLaunch>(*launch_);
      for (void* input : addresses(i)) schedule[i].inputs.push_back(at(input));
      schedule[i].outputs = {at(output_.get()), at(new_moments_.get())};
      schedule[i].workspace = at(workspace_.get());
    }
    return time_as_graph(queue_, schedule, nullptr, 3, prepare) / static_cast<double>(repeats);
  }

 private:
  static constexpr size_t most_copies = 16;

  [[nodiscard]] size_t output_bytes() const {
    return static_cast<size_t>(round_up(count_ * static_cast<int64_t>(size_of(node_.type().element)), 4));
  }

  [[nodiscard]] size_t bytes_of(ir::Expr input) const {
    return static_cast<size_t>(product(passes::without_view(input).shape()).evaluate(typical_)) *
           size_of(input.element());
  }

  void clear(const Memory& memory, unsigned word, size_t bytes) {
    check(driver().cuMemsetD32Async(address_of(memory.get()), word, bytes / 4, queue_.stream_for_work()), "clear");
  }

  /// Gives an operand new random elements.
  void fill(size_t index) {
    const ir::Expr input = node_.inputs[index];
    const int64_t count = product(passes::without_view(input).shape()).evaluate(typical_);
    const Memory& memory = inputs_[index];
    if (core_.op == ir::Op::Attention && index == 4) {
      // Most masks that differ from query to query are causal. With these spans the mask itself is not read.
      const int64_t queries = input.dim(2).evaluate(typical_);
      const int64_t keys = node_.inputs[1].dim(1).evaluate(typical_);
      std::vector<int64_t> spans;
      for (int64_t i = 0; i < count; ++i)
        spans.push_back(std::min(queries - 1 - (i % queries), keys - 1) * (int64_t{2} << 32U));
      copy_now(session_.gpu, memory.get(), spans.data(), bytes_of(input));
      return;
    }
    if (reads_moments(node_) && index == moments_input) {
      const size_t rows = ir::Product(node_).normalised_input();
      const KernelCall call = moments_call(session_, node_.inputs[rows].type(), typical_);
      const std::array<void*, 2> results = {inputs_[rows].get(), memory.get()};
      return call.run(queue_, {.inputs = {}, .outputs = results});
    }
    if (index == 1 && (ir::has_quantised_rows(core_.attributes) || reads_moments(node_))) {
      // Random bytes would be no scales, and random columns would not sum to zero.
      copy_now(session_.gpu, memory.get(), input->attributes.tensor("value").data(), bytes_of(input));
      return;
    }
    // Sums stay near 1, where a wrong bias or activation shows: either the weights or the scales see to that.
    const Shape weights = evaluate(node_.inputs[1].shape(), typical_);
    const int64_t depth = core_.op == ir::Op::Conv ? element_count(weights) / weights[0] : weights[weights.size() - 2];
    const double byte_range = 16;
    double scale = size_of(input.element()) == 1 ? byte_range : 1;
    if (core_.op != ir::Op::Attention && index == (is_8_bit_product(core_) ? ir::ProductInput::scale : 1)) {
      scale = 3 / std::sqrt(depth) / (is_8_bit_product(core_) ? byte_range * byte_range : 1);
      // Unless they are stored as codes with no further factor.
      const bool stores_int8 = is_8_bit_product(node_) && node_.type().element == DataType::int8;
      const ir::ProductTerms terms = is_8_bit_product(node_) ? terms_of(node_) : ir::ProductTerms{};
      if (terms.code_scale != 0 || (stores_int8 && terms.result_factor == 1)) scale *= byte_range;
    }
    const int64_t rounds = passes::has_plain_sums(core_) && index < 2 ? 1 : 0;
    if (rounds != 0) scale = 2;
    const KernelCall call{&tuning_kernel(session_, "fill_randomly", input.element()),
                          threads_for(count),
                          {Parameter::pointer(memory.get()), count, fills_++, Parameter::real(scale), rounds}};
    call.run(queue_);
  }

  void place_weights(const Tactic& tactic) {
    const size_t packed = tactic.packed_bytes();
    const std::string kind = packed == 0 ? "" : tactic.packed_form();
    if (weights_ && kind == packed_for_) return;
    packed_for_ = kind;
    const size_t bytes = packed != 0 ? packed : bytes_of(node_.inputs[1]);
    weight_pitch_ = static_cast<size_t>(round_up(static_cast<int64_t>(bytes) + 1, runtime::memory_alignment));
    copies_ = rotates_ ? std::clamp<size_t>((size_t{128} << 20U) / weight_pitch_, 1, most_copies) : 1;
    weights_.reset();
    weights_ = session_.allocate(weight_pitch_ * copies_);
    for (size_t copy = 0; copy < copies_; ++copy) {
      void* to = static_cast<char*>(weights_.get()) + (copy * weight_pitch_);
      if (packed != 0) {
        tactic.pack(queue_, inputs_[1].get(), to);
      } else {
        queue_.copy(to, inputs_[1].get(), bytes, runtime::Direction::within_device);
      }
    }
    // Kernels read constants before they wait for their predecessors.
    queue_.synchronize();
  }

  [[nodiscard]] std::vector<void*> addresses(size_t run) const {
    std::vector<void*> all;
    for (const Memory& input : inputs_) all.push_back(input.get());
    all[1] = static_cast<char*>(weights_.get()) + (run % copies_ * weight_pitch_);
    for (size_t i = 0; i < all.size(); ++i) {
      const ir::Expr input = node_.inputs[i];
      if (!input.is(ir::Op::View)) continue;
      all[i] = static_cast<char*>(all[i]) +
               (input->attributes.dim("offset").evaluate(typical_) * static_cast<int64_t>(size_of(input.element())));
    }
    return all;
  }

  void run_into(void* output) {
    const std::array outputs = {output, new_moments_.get()};
    launch_->run(queue_, {addresses(0), outputs, workspace_.get()});
  }

  Queue& queue_;
  CUstream stream_;
  Session& session_;
  const ir::Node& node_;
  const ir::Node& core_;
  SymbolValues typical_;
  bool rotates_;
  int64_t count_;      // of the result, with its gaps
  int64_t fills_ = 0;  // the key of the next
  Memory output_;
  Memory new_moments_;
  Memory expected_;
  Memory largest_;
  std::vector<Memory> inputs_;
  std::unique_ptr<runtime::Launch> launch_;
  Memory workspace_;
  size_t workspace_bytes_ = 0;
  Memory weights_;  // copies of input 1, packed if the tactic wants
  std::string packed_for_;
  size_t weight_pitch_ = 0;
  size_t copies_ = 1;
};

/// About two steps of the result's type at its largest magnitude.
double tolerance(const ir::Node& node, DataType type, Precision precision, double largest) {
  if (type == DataType::int8) return node.op == ir::Op::Attention ? 1 + (4e-3 * output_factor(node)) : 1;
  if (type == DataType::float8e4m3fn) return (largest / 8) + 0.002;
  // Hopper sums FP8 products with fewer bits than float32 has.
  if (type == DataType::bfloat16 || node.inputs[0].element() == DataType::float8e4m3fn) return 2e-2 * largest;
  return (type == DataType::float16 || precision == Precision::tf32 ? 4e-3 : 1e-4) * largest;
}

/// A layer's result is no more exact than its core's.
double tolerance(const ir::Node& node, Precision precision, double largest) {
  const ir::Node& core = core_of(node) != nullptr ? *core_of(node) : node;
  const DataType type = node.type().element;
  const DataType inner = node.op == ir::Op::Product ? ir::Product(node).finished.element() : core.type().element;
  const double own = is_half(type) ? tolerance(core, type, precision, largest) : 0;
  return std::max(own, tolerance(core, inner, precision, largest));
}

}  // namespace

std::vector<const Function*> Tuner::functions(Session& session, const ir::Node& node) {
  std::vector<const Function*> all = {&tuning_kernel(session, "compare_results", node.type().element)};
  for (const ir::Expr& input : node.inputs) {
    if (input) all.push_back(&tuning_kernel(session, "fill_randomly", input.element()));
  }
  return all;
}

void Tuner::sweep() {
  // Without cold weights, a short one still hides the time that the host takes to launch the graph.
  const auto bytes = static_cast<size_t>(queue_.session().gpu.cache_bytes) * 2;
  if (!sweeper_) sweeper_ = queue_.session().allocate(bytes);
  check(driver().cuMemsetD32Async(address_of(sweeper_.get()), 0, bytes / (weights_are_cold_ ? 4 : 32),
                                  queue_.stream_for_work()),
        "sweep the cache");
}

Tuner::Outcome Tuner::choose(const ir::Node& node, const Tactics& tactics, SymbolValues typical,
                             const std::function<bool(const Tactic&)>& may_win) {
  const Session& session = queue_.session();
  const bool checks_all = !environment("PROPFAN_CUDA_CHECK").empty();
  if (std::ranges::none_of(tactics, [&](const auto& tactic) { return may_win(*tactic); })) {
    return choose(node, tactics, typical, [](const Tactic&) { return true; });
  }
  Trial trial(queue_, node, typical, weights_are_cold_);
  const size_t plainest = tactics.size() - 1;
  if (!trial.select(*tactics[plainest])) return {};
  const double plainest_time = 1000 * trial.run_as_expected();

  std::vector<std::pair<double, size_t>> checked;  // with their times
  double best = HUGE_VAL;
  const auto contends = [&](size_t i, double time) {
    return time < contenders_margin * best && tactics[i]->effort(typical) != 0;
  };
  Outcome outcome{.winner = plainest};
  for (size_t i = 0; i < tactics.size(); ++i) {
    const std::string& name = tactics[i]->name();
    if (!may_win(*tactics[i])) continue;
    if (i == plainest && plainest_time > (2 * best) + 200) break;
    try {
      if (!trial.select(*tactics[i])) continue;
      double time = trial.time(best, [&] { sweep(); });
      log_at(Severity::debug, "  {:8.2f} us  {}", time, name);
      if (!tactics[i]->library_version().empty()) time *= library_handicap;
      if (time >= best && !is_close(time, best) && !contends(i, time) && !checks_all) continue;
      const Comparison found = trial.compare();
      const double allowed = tolerance(node, session.options.precision, found.largest);
      if (!(found.difference <= allowed) &&
          !(can_jump(node) && trial.differs_only_at_jumps(*tactics[i], *tactics[plainest], allowed))) {
        fail(ErrorCode::internal, "its result differs from that of '{}' by {:.2g}, among values up to {:.2g}",
             tactics[plainest]->name(), found.difference, found.largest);
      }
      if (time < best) outcome.winner = i;
      best = std::min(best, time);
      checked.emplace_back(time, i);
    } catch (const Error& error) {
      const std::string what = text("the tactic '{}' for {}", name, describe(node));
      if (checks_all || error.code() == ErrorCode::out_of_memory) rethrow_within(error, what);
      // This throws if the GPU itself has failed.
      queue_.synchronize();
      outcome.had_failure = true;
      log_at(Severity::warning, "{} is not used: {}", what, error.what());
    }
  }
  std::ranges::sort(checked);
  for (const auto& [time, i] : checked) {
    if (i != outcome.winner && is_close(time, best) && outcome.rivals.size() < most_rivals) outcome.rivals.push_back(i);
    if (contends(i, time)) outcome.contenders.push_back({i, time});
  }
  log_at(Severity::debug, "{}: {:.2f} us with {}", to_string(node), best, tactics[outcome.winner]->name());
  return outcome;
}

std::optional<double> Tuner::time(std::span<const ChainStep> steps, SymbolValues sizes, size_t passes) {
  try {
    return time_chain(queue_, steps, sizes, passes, weights_are_cold_, [&] { sweep(); });
  } catch (const Error& error) {
    // A neighbour's library may be missing, or the memory short. This throws if the GPU itself has failed.
    queue_.synchronize();
    log_at(Severity::debug, "a layer is not timed among its neighbours: {}", error.what());
    return std::nullopt;
  }
}

size_t Tuner::break_tie(const Outcome& outcome, SymbolValues sizes,
                        const std::function<std::vector<ChainStep>(size_t)>& chain_with) {
  constexpr size_t passes = 6;
  size_t winner = outcome.winner;
  const std::optional<double> first = time(chain_with(winner), sizes, passes);
  if (!first || *first > longest_chain) return winner;
  double best = *first - least_gain;
  for (const size_t rival : outcome.rivals) {
    const double own = time(chain_with(rival), sizes, passes).value_or(HUGE_VAL);
    log_at(Severity::debug, "  {:8.2f} us against {:.2f} among its neighbours, with tactic {}", own, *first, rival);
    if (own < best) winner = rival;
    best = std::min(best, own);
  }
  return winner;
}

}  // namespace propfan::cuda
