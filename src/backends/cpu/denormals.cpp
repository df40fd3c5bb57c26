// Flushing moves a value by less than 2e-38. This follows each value back from the readers that can notice that.
#include "backends/cpu/denormals.h"

#include <cmath>

#include "backends/cpu/float_mode.h"
#include "core/types.h"
#include "ir/build.h"
#include "ir/product.h"

namespace propfan::cpu {
namespace {

using ir::Expr;
using ir::Op;
using ir::Scalar;

/// What becomes of a denormal number in a value.
enum class Fate : std::uint8_t {
  lost,       // in the rounding of a sum
  seen,       // as it is, or by its sign; a matrix product is not held to that, as its rounding decides as much
  magnified,  // to an ordinary size: by a logarithm, a root, a division or a huge factor
};

/// A denormal number that is added to one of this size is lost.
constexpr double absorbing = 1e-30;
/// No result of note comes from a denormal number and a constant factor below this.
constexpr double huge_factor = 1e6;

class Tracer {
 public:
  /// `outer` has the operands of the Fused node whose body it is.
  Tracer(const ir::Graph& graph, Fate of_outputs, ir::Exprs outer = {})
      : outer_(std::move(outer)), fates_(graph.nodes().size(), Fate::lost) {
    keepers.resize(fates_.size());
    keeping_rests.resize(fates_.size());
    for (const ir::Port& output : graph.outputs()) raise(output.value, of_outputs);
    for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
      keepers[(*node)->id] = visit(**node, fates_[(*node)->id]);
    }
  }

  std::vector<bool> keepers;
  std::vector<bool> keeping_rests;

 private:
  void raise(Expr x, Fate fate) {
    if (x && is_float(x.element())) fates_[x->id] = std::max(fates_[x->id], fate);
  }

  bool pass_on(const ir::Node& node, Fate fate) {
    for (const Expr x : node.inputs) raise(x, fate);
    return fate != Fate::lost;
  }

  /// Whether it is a constant whose elements all have a magnitude within the bounds.
  [[nodiscard]] bool lies_between(Expr x, double low, double high) const {
    while (x && (x.is(Op::Broadcast) || x.is(Op::Reshape))) x = x->input(0);
    if (x && x.is(Op::Input) && !outer_.empty()) x = outer_[x->attributes.integer("index")];
    constexpr Index most_elements = 1 << 16;  // of a vector by channel; reading more would slow a load
    if (!x || !x.is(Op::Constant) || !is_float(x.element())) return false;
    if (product(x.shape()).constant() > most_elements) return false;
    const auto within = [&](double number) { return std::abs(number) >= low && std::abs(number) <= high; };
    return std::ranges::all_of(to_doubles(x->attributes.tensor("value")), within);
  }
  [[nodiscard]] bool absorbs(Expr x) const { return lies_between(x, absorbing, HUGE_VAL); }

  /// Passes the fate of a node's results on to its operands, and says whether the node must keep denormals.
  bool visit(const ir::Node& node, Fate fate) {
    switch (node.op) {
      case Op::Input:
      case Op::Constant:
        return false;
      case Op::Map:
        return visit_map(node, fate);
      case Op::Fused:
        return visit_region(node, fate);
      case Op::MatMul:
      case Op::Conv:
      case Op::Product:
        return is_integer_product(node) ? visit_region(node, fate) : visit_product(node, fate);
      case Op::Attention:
      case Op::CachedAttention:
        return fate == Fate::magnified && pass_on(node, fate);
      case Op::Recurrence: {
        const Tracer step(*node.graphs[0], Fate::lost);
        return std::max(fate, std::ranges::max(step.fates_)) == Fate::magnified && pass_on(node, Fate::magnified);
      }
      case Op::Norm:
        return node.attributes.real("epsilon") < absorbing && pass_on(node, Fate::magnified);
      case Op::Softmax:
        return fate == Fate::magnified && !node.attributes.flag("log");
      case Op::ArgReduce:
      case Op::Sort:
      case Op::Suppress:
        return pass_on(node, std::max(fate, Fate::seen));
      default:
        if (!ir::is_dynamic(node.op)) return pass_on(node, fate);
        for (const ir::GraphPtr& inner : node.graphs) fate = std::max(fate, Tracer(*inner, fate).of_inputs(*inner));
        return pass_on(node, std::max(fate, Fate::seen));
    }
  }

  [[nodiscard]] Fate of_inputs(const ir::Graph& graph) const {
    Fate most = Fate::lost;
    for (const ir::Port& input : graph.inputs()) most = std::max(most, fates_[input.value->id]);
    return most;
  }

  bool visit_region(const ir::Node& node, Fate fate) {
    const ir::Graph& graph = *node.graphs[0];
    const Tracer body(graph, fate, node.inputs);
    for (std::size_t i = 0; i < node.inputs.size(); ++i)
      raise(node.inputs[i], body.fates_[graph.inputs()[i].value->id]);
    return std::ranges::count(body.keepers, true) > 0;
  }

  bool visit_product(const ir::Node& node, Fate fate) {
    const ir::Product product(node);
    if (product.has_rest) {
      const ir::Graph& graph = *node.graphs[0];
      const Tracer body(graph, fate, node.inputs);
      for (std::size_t i = ir::ProductInput::extras; i < node.inputs.size(); ++i)
        raise(node.inputs[i], body.fates_[graph.inputs()[i].value->id]);
      keeping_rests[node.id] = std::ranges::count(body.keepers, true) > 0;
      fate = body.fates_[product.finished->id];
    }
    return fate == Fate::magnified && !absorbs(product.terms.bias) && pass_on(node, fate);
  }

  bool visit_map(const ir::Node& node, Fate fate) {
    const Expr a = node.input(0);
    const Expr b = node.input(1);
    if (!is_float(node.inputs.back().element())) return fate != Fate::lost;
    switch (node.scalar) {
      case Scalar::log:
      case Scalar::sqrt:
      case Scalar::rsqrt:
      case Scalar::pow:
      case Scalar::mod:
      case Scalar::fmod:
        return pass_on(node, Fate::magnified);
      case Scalar::div:
        return pass_on(node, lies_between(b, 1 / huge_factor, HUGE_VAL) ? fate : Fate::magnified);
      case Scalar::mul: {
        const bool is_huge = lies_between(a, huge_factor, HUGE_VAL) || lies_between(b, huge_factor, HUGE_VAL);
        return pass_on(node, is_huge ? Fate::magnified : fate);
      }
      case Scalar::add:
      case Scalar::sub:
        return fate != Fate::lost && !absorbs(a) && !absorbs(b) && pass_on(node, fate);
      case Scalar::max:  // log(max(x, 1e-10)); with a negative bound, x stays
        return ir::uniform_value(a).value_or(0) < absorbing && ir::uniform_value(b).value_or(0) < absorbing &&
               pass_on(node, fate);
      case Scalar::exp:
      case Scalar::cos:
      case Scalar::cosh:
      case Scalar::sigmoid:
      case Scalar::softplus:
        return fate != Fate::lost;  // these are flat enough at 0
      case Scalar::equal:
      case Scalar::less:
      case Scalar::less_equal:
        return !absorbs(a) && !absorbs(b) && pass_on(node, Fate::seen);
      case Scalar::sign:
      case Scalar::floor:
      case Scalar::ceil:
      case Scalar::bitcast:
        return pass_on(node, Fate::seen);
      default:
        return pass_on(node,
                       node.result().is(Scalar::cast) && node.type().element == DataType::boolean ? Fate::seen : fate);
    }
  }

  ir::Exprs outer_;
  std::vector<Fate> fates_;  // by node
};

class KeepingKernel final : public runtime::Kernel {
 public:
  explicit KeepingKernel(KernelPtr kernel) : kernel_(std::move(kernel)) {}

  [[nodiscard]] LaunchPtr plan(SymbolValues symbols) const override {
    return std::make_unique<KeepingLaunch>(kernel_->plan(symbols));
  }
  [[nodiscard]] std::string tactic() const override { return kernel_->tactic(); }
  [[nodiscard]] bool reads_input(std::size_t index) const override { return kernel_->reads_input(index); }

 private:
  class KeepingLaunch final : public runtime::Launch {
   public:
    explicit KeepingLaunch(LaunchPtr launch) : launch_(std::move(launch)) {}

    void run(runtime::Queue& queue, const Arguments& arguments) const override {
      const FloatMode mode(true);
      launch_->run(queue, arguments);
    }
    [[nodiscard]] std::size_t workspace_bytes() const override { return launch_->workspace_bytes(); }

   private:
    LaunchPtr launch_;
  };

  KernelPtr kernel_;
};

}  // namespace

DenormalKeepers find_denormal_keepers(const ir::Graph& graph) {
  Tracer tracer(graph, Fate::seen);
  return {.kernels = std::move(tracer.keepers), .rests = std::move(tracer.keeping_rests)};
}

KernelPtr keep_denormals(KernelPtr kernel) { return std::make_unique<KeepingKernel>(std::move(kernel)); }

}  // namespace propfan::cpu
