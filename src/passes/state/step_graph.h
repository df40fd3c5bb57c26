// A decoder's step as a graph whose sizes depend on the capacity of its caches, and not on how full they are.
#pragma once

#include <optional>

#include "ir/site.h"
#include "passes/passes.h"

namespace propfan::passes {

/// An output that a context makes an input of the next run.
struct Carry {
  int output = 0;
  int input = 0;

  friend bool operator==(const Carry&, const Carry&) = default;
};

/// An input with one element that decides an If or a size. The host reads it, so a step knows it as a symbol.
struct Control {
  int input = 0;
  int symbol = 0;
};

/// Those of a portable graph. Their symbols follow the graph's own.
std::vector<Control> find_controls(const ir::Graph& graph);

/// A sequence's length, by the sum of its row of an integer input. All may share an input with one element.
struct RowSum {
  int input = 0;
  Dim length;  // a formula of `sum_symbol`

  friend bool operator==(const RowSum&, const RowSum&) = default;
};

/// The symbol for such a sum, where a step has that many sizes. It follows them and the capacity.
inline Dim sum_symbol(std::size_t sizes) { return Dim::symbol(static_cast<int>(sizes) + 1, true); }

/// How a step changes a cache [B, G, past, D]. All caches of a model have the same `batch` and `added`.
struct Growth {
  enum class Form : std::uint8_t {
    append,     // the new rows follow all the old ones: Concat
    truncate,   // they go to each sequence's own length, and zeros follow: GroupQueryAttention
    overwrite,  // they go to each sequence's own length, and the rest stays: TensorScatter
  };
  Form form = Form::append;
  Dim batch;
  Dim past;                          // rows of the input
  Dim added;                         // new rows
  Dim keys;                          // rows that attention is given
  Dim present;                       // rows of the output
  std::vector<RowSum> lengths = {};  // where the new rows go, if not at `past`; all must agree
  Dim dropped = 0;                   // old rows that the output lacks; it may have the sum of `lengths[0]`
  std::vector<int> shown = {};       // integer inputs [B, keys] that must be 1 at the new rows

  /// Whether a cache moves on through its buffer, so that each sequence has a first row beside its length.
  [[nodiscard]] bool slides() const { return dropped != 0; }
  [[nodiscard]] Dims lengths_shape() const { return slides() ? Dims{batch, 2} : Dims{batch}; }

  friend bool operator==(const Growth&, const Growth&) = default;
};

struct Cache {
  Carry ports;
  DataType stored = DataType::undefined;  // in its buffer
  ir::Site rounding = {};                 // where the model casts it to that type, if it does
  std::size_t growth = 0;                 // among the step's

  friend bool operator==(const Cache&, const Cache&) = default;
};

/// Its Dims are in the portable graph's symbols, those of the controls, and then the capacity.
struct StepGraph {
  /// It stands for the portable graph when none is 0. Without a `graph`, they say where there is no use in trying
  /// again.
  Dims guards;
  /// The portable graph's ports, where a cache is its buffer [B, G, capacity, D] and a flat input has a dense tensor at
  /// the start of a vector. More inputs follow: CachedAttention's lengths for each of `growths`, and an int64 vector
  /// for each of `sizes`.
  ir::GraphPtr graph;
  std::vector<Growth> growths;  // only one, if its form is `overwrite`
  std::vector<Cache> caches;
  /// Inputs that the step only rounds, such as an encoder's keys in float32. It takes them rounded; they have no
  /// output.
  std::vector<Cache> narrowed;
  std::vector<bool> is_flat;  // by input of the portable graph
  std::vector<Dims> sizes;
  Dim capacity;  // a symbol of its own, unless the form is `overwrite`
  Dim rows;      // the least capacity
  Dims fits;     // more guards, which also depend on the capacity

  [[nodiscard]] const Dim& batch() const { return growths[0].batch; }
  [[nodiscard]] const Dim& added() const { return growths[0].added; }
  [[nodiscard]] bool is_fixed() const { return growths[0].form == Growth::Form::overwrite; }
};

struct StepRequest {
  const ir::Graph& portable;
  std::span<const Control> controls;
  std::span<const Carry> carries;
  SymbolValues sizes;        // of a step that the model can take, with the controls
  bool widen = false;        // buffers hold float32, whatever attention's type
  NodePredicate is_guarded;  // as BackendOptions::guards
};

/// Logs why, if the result has no graph. Gives nothing if a branch cannot take these sizes.
std::optional<StepGraph> derive_step(const StepRequest& request);

/// Logs why the ordinary program has to serve. Throws the error if that is no way out, as with a lack of memory.
void do_without_step(const Error& error);

/// Casts rows for a cache's buffer, so that an overflow is taken for one of the model's own cast.
ir::Expr to_stored_type(ir::Expr rows, const Cache& cache);

/// Judging by its type.
bool may_be_cache(const ir::Port& port);

}  // namespace propfan::passes
