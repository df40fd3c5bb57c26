// A way to compute a node on the GPU, and the functions that offer them.
#pragma once

#include "backends/cuda/driver/kernel_launch.h"
#include "ir/product.h"

namespace propfan::cuda {

struct NormPrologue;

/// Cheap to make: it compiles nothing and opens no library until it is asked to plan.
class Tactic {
 public:
  explicit Tactic(std::string name) : name_(std::move(name)) {}
  virtual ~Tactic() = default;

  /// Unique among one node's tactics. Engine files store it.
  [[nodiscard]] const std::string& name() const { return name_; }
  /// The kernels that it will need at the typical sizes, so that all can be compiled side by side.
  [[nodiscard]] virtual std::vector<const Function*> functions() const { return {}; }
  /// Null if it cannot do these sizes.
  [[nodiscard]] virtual std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const = 0;
  /// For a tactic with tiles, a number that its time grows with from one size to another; see Gpu::waves. Else 0.
  /// A product's verdicts store it, so a new formula needs new keys.
  [[nodiscard]] virtual double effort(SymbolValues /*symbols*/) const { return 0; }
  /// The version of the library that it calls, if any: its name means something else in another.
  [[nodiscard]] virtual std::string library_version() const { return ""; }

  /// A tactic that packs input 1, a constant, gets the packed copy as that input, and must do all sizes.
  [[nodiscard]] virtual std::size_t packed_bytes() const { return 0; }
  /// Equal for tactics that pack weights of one shape alike.
  [[nodiscard]] virtual std::string packed_form() const { return name_.substr(0, name_.find(' ')); }
  virtual void pack(Queue& /*queue*/, const void* /*weights*/, void* /*packed*/) const {}

  /// As Kernel::reads_input.
  [[nodiscard]] virtual bool reads_input(std::size_t index) const { return index != 1 || packed_bytes() == 0; }

  /// Whether it does its Site's `norm` and `stores_moments` itself. Otherwise it gets a kernel before and after it.
  [[nodiscard]] virtual bool uses_moments() const { return false; }

  /// Asks it to go through its tensors from the end, and says whether it will.
  virtual bool walk_backwards() { return false; }

 private:
  std::string name_;
};

/// For kernels that take the direction as a parameter.
class ReversibleTactic : public Tactic {
 public:
  using Tactic::Tactic;
  bool walk_backwards() final {
    backwards_ = 1;
    return true;
  }

 protected:
  [[nodiscard]] int backwards() const { return backwards_; }

 private:
  int backwards_ = 0;
};

/// Another tactic with one more kernel before or after it.
class WrappedTactic : public Tactic {
 public:
  WrappedTactic(std::string_view step, const Function& function, std::unique_ptr<Tactic> inner);

  [[nodiscard]] std::vector<const Function*> functions() const override;
  [[nodiscard]] double effort(SymbolValues symbols) const override { return inner_->effort(symbols); }
  [[nodiscard]] std::string library_version() const override { return inner_->library_version(); }
  [[nodiscard]] std::size_t packed_bytes() const override { return inner_->packed_bytes(); }
  [[nodiscard]] std::string packed_form() const override { return inner_->packed_form(); }
  void pack(Queue& queue, const void* weights, void* packed) const override { inner_->pack(queue, weights, packed); }

 protected:
  [[nodiscard]] const Tactic& inner() const { return *inner_; }

 private:
  const Function& function_;
  std::unique_ptr<Tactic> inner_;
};

using Tactics = std::vector<std::unique_ptr<Tactic>>;

/// A node that needs a kernel.
struct Site {
  Session& session;
  const ir::Node& node;
  SymbolValues typical;  // valid only while tactics are being offered
  /// If `node` is only part of a layer, namely a Product as far as its terms go or the attention in a Fused node: that
  /// layer, all of which a tactic must compute.
  const ir::Node* region = nullptr;
  // `node` and `region` lack these two, which are for passes/fold_norms.h.
  const NormPrologue* norm = nullptr;  // one that comes with the moments of its rows
  bool stores_moments = false;         // of the result's rows, as a second result

  [[nodiscard]] Site whole() const { return {session, region != nullptr ? *region : node, typical}; }
};

/// A tactic with a fixed list of kernels, planned by a function.
std::unique_ptr<Tactic> make_tactic(std::string name, std::vector<const Function*> functions,
                                    std::function<std::unique_ptr<runtime::Launch>(SymbolValues)> plan);

// Each of these appends the tactics that it has for the node, if any, likeliest first. subject.cpp lists them,
// with those that headers in tactics/ declare.
void offer_depthwise(const Site& site, Tactics& tactics);
void offer_excitation(const Site& site, Tactics& tactics);
void offer_cublas(const Site& site, Tactics& tactics);
void offer_exact_product(const Site& site, Tactics& tactics);
void offer_cudnn(const Site& site, Tactics& tactics);
void offer_hopper_attention(const Site& site, Tactics& tactics);
void offer_attention(const Site& site, Tactics& tactics);
void offer_scans(const Site& site, Tactics& tactics);
void offer_recurrence(const Site& site, Tactics& tactics);
void offer_sorting(const Site& site, Tactics& tactics);
/// Fused nodes, and the MatMul and Conv that work for any type and size.
void offer_generated(const Site& site, Tactics& tactics);

/// What has to follow a library's MatMul or Conv; null if nothing has to. That `is_finished` if it has its terms.
/// It lies in the output, or for a region at the start of the workspace.
std::unique_ptr<Tactic> make_finisher(const Site& site, bool is_finished);

/// Whether a MatMul's or Conv's operands are of a type that tensor cores may multiply, on a GPU that `multiplies` it.
bool uses_tensor_cores(const ir::Node& node, Precision precision);

/// Defines Input<number, T> of kernels/early_launch.cuh for a kernel of this node.
std::string input_definition(const ir::Node& node);

/// The strides of a kernel's input, in elements.
Dims strides_of(ir::Expr input);

/// A matrix operand as a library sees it.
struct MatrixLayout {
  Dim batch_stride;
  Dim row_stride;
  Dim column_stride;
};
/// Empty if the batch axes of that operand of a MatMul, or the rows that they fold into, are not evenly spaced.
std::optional<MatrixLayout> matrix_layout(const ir::Node& node, std::size_t input, const Dims& strides);

}  // namespace propfan::cuda
