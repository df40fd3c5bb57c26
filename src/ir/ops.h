// The instruction set. Engine files store these names and attribute names, so neither may change its meaning.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace propfan::ir {

/// Each comment gives (inputs) {attributes}. `x?` may be null or missing. Axes are never negative. Operands have one
/// element type unless noted, and nothing broadcasts by itself.
enum class Op : std::uint8_t {
  Input,     // {index}
  Constant,  // {value: tensor}
  Dims,      // {values: dims, shape: ints, type}: a small integer or boolean tensor that depends on shapes alone

  Map,     // (operands of one shape) {op: a Scalar's name}
  Iota,    // {size: dim, type}: 0, 1, 2, …
  Random,  // {shape: dims, normal: 0|1, stream: int}: float32; scalar::random(its key + stream, index, normal)

  Reshape,    // (x) {shape: dims}
  Transpose,  // (x) {permutation: ints}: axis i of the result is axis permutation[i] of x
  Broadcast,  // (x) {shape: dims}: same rank; each size of x is the new size or 1, which may show only at run time
  Slice,      // (x) {starts: dims, shape: dims, steps: ints}: element i of an axis is x's start + i * step
  Pad,        // (x, fill of rank 0) {before: dims, after: dims}, none negative
  Concat,     // (parts…) {axis}

  Gather,   // (x, int32|int64 indices) {axis}: as in ONNX; negative indices wrap, others out of range are an error.
            // On a GPU {windows: stride, dilation} says that they are the places of a convolution's taps
  Scatter,  // (x [R, C], int64 rows [N], updates [N, C]) {op: assign|add|mul|min|max}: in order; rows wrap as Gather's

  Reduce,      // (x) {axes: ascending ints, op: add|mul|min|max|mean}: reduced axes stay, with size 1; sums are wide
  ArgReduce,   // (x) {axis, op: min|max, last: 0|1}: int64, the axis stays; NaN wins
  PrefixScan,  // (x) {axis, op: add|mul}: inclusive
  Window,      // (x [N, spatial…, C]) {op: max|add|mean, kernel, strides, dilations: ints, before, after: dims}:
               // padding takes no part, not even in the count of `mean`

  // Both sum in at least FP32.
  MatMul,  // (a [batch…, M, K], b [batch…, K, N] or [K, N])
  Conv,    // (x [N, spatial…, C], w [O, kernel…, C / groups])
           // {strides, dilations: ints, before, after: dims not negative, groups}
  // A device's program also has both on int8 or float8e4m3fn operands, with a result of {sum_type}. And it has a
  // MatMul with quantised weights: b is the operand [N, bytes] of a Dequantise, whose attributes it takes.

  Sort,      // (x) {count: dim, descending: 0|1} -> the first values and int64 indices along the last axis; stable;
             // NaN is largest
  Suppress,  // (float32 boxes [G, N, 4] as low y, low x, high y, high x; boolean valid [G, N]; float32 limit, rank 0)
             // -> boolean [G, N]: valid, and no earlier kept box has an intersection over union above the limit.
             // {wanted: dim?, margin: real?}: a group's results after its first `wanted` kept boxes may be false; the
             // margin is added to the sides of a box for its area

  // Composites: a back end claims one whole or gets its decomposition (ir/decompose.h).
  Norm,       // (x, scale [C]?, bias [C]?) {epsilon: real, centre: 0|1}: LayerNorm or RMSNorm on the last axis;
              // scale and bias may be of another float type. On a GPU {type} is the result's, in a product's prologue
  Softmax,    // (x) {axis, log: 0|1}
  Attention,  // (q [B, Sq, H, D], k [B, Sk, G, D], v [B, Sk, G, E], mask?) -> [B, Sq, H, E]; G divides H, and head h
              // reads group h / (H / G). The mask, of any float type, is added to the scaled scores; each of its sizes
              // is that of [B, H, Sq, Sk] or the constant 1. {scale: real, causal: 0|1 (key j <= query i + Sk - Sq),
              // zero_empty_rows: 0|1 (a row whose scores are all -inf gives 0 rather than NaN)}. A device's own:
              // {zero_nan_rows: 1 (so does any row with a NaN), replacing: real (a mask this low replaces its score),
              // cap: real (a scaled score becomes cap * tanh(score / cap))}, and the spans of
              // cuda/passes/mask_spans.cpp
  ConvTranspose,  // (x [N, spatial…, C], w [O, kernel…, C / groups]) {strides, dilations, before, after, groups}: input
                  // i and tap k add to output i * stride + k * dilation - before; the crops may be negative
  Dequantise,     // (uint8 rows [R…, bytes]) {columns, bits, block, scale_type, zero_points: 0|1, type,
                  // accuracy_level?} -> [R…, columns] of `type`; see ir/quantised_rows.h

  // The runtime runs these. Their result types are stated, not inferred, and may define symbols (Node::symbols).
  ReadDims,  // (integer x with a static shape) -> nothing; defines one symbol per element, with its value
  If,        // (boolean with one element, captures…); graphs: then and else, each with the captures as inputs
  Loop,      // (int64 trip count?, boolean condition?, carried…, captures…) {carried: count} -> carried…, stacked…;
             // graph: (int64 iteration of rank 0, carried…, captures…) -> (condition, carried…, items to stack…)
  Host,      // (any values) {name, …}: a function from eval/host_ops.h, for strings, sequences and rare operators
  Deferred,  // (any values) {model: text, static_inputs: ints}: an ONNX fragment that is lowered when its inputs' types
             // and ranks, and the values of the static inputs, are known; passes/precision/fragments.h adds its
             // precision
  Custom,    // (tensors) {domain, name, …}: a registered operator

  // Only in a device's program, never in an engine file.
  View,  // (dense x) {shape, strides: dims, offset: dim}, in elements: no copy; feeds only nodes that accept strides.
         // One of a Constant may have a wider {type}, for a product that packs its weights
  Join,  // (parts…) {shape}: the buffer that these are placed in (joined_part.h), with no copy. Its other columns are
         // undefined
  CachedAttention,  // (q [B, S, H, D], k [B, S, G, D], v [B, S, G, E], keys [B, G, C, D], values [B, G, C, E],
                    // int64 lengths [B], mask?, float32 sinks [H]?) {as Attention's}: writes k and v into the caches
                    // from position lengths[b] on, and attends to their first lengths[b] + S positions, of which the
                    // queries are the last. The caches are dense inputs of the program. The mask is Attention's, with C
                    // for Sk. With lengths [B, 2], positions count from the row in the second column. A sink is one
                    // more score, with no value.
  Fused,    // (inputs…) {form: element|row|reduce, and on a GPU norm|attention}; graph: its results, in the symbols
            // of the graph around it
  Product,  // (a, weights, extras…) {its core's}; graph: a prologue, a MatMul or Conv and an epilogue; see ir/product.h
  Recurrence,  // (inputs…) {steps: dim, states: count}: a counted Loop as one kernel; see ir/recurrence.h
};

const char* to_string(Op op);
std::optional<Op> find_op(std::string_view name);

/// Reshape, Transpose, Broadcast, Slice, Pad and Concat.
constexpr bool is_movement(Op op) { return op >= Op::Reshape && op <= Op::Concat; }
/// Dims, Map, Iota, Random, movement and Gather: each element follows from its position and a few loads.
constexpr bool is_per_element(Op op) { return op >= Op::Dims && op <= Op::Gather; }
constexpr bool is_composite(Op op) { return op >= Op::Norm && op <= Op::Dequantise; }
constexpr bool is_dynamic(Op op) { return op >= Op::ReadDims && op <= Op::Custom; }
/// Whether its graph is the code of one kernel, in the symbols of the graph around it.
constexpr bool has_inline_body(Op op) { return op >= Op::Fused && op <= Op::Recurrence; }
constexpr bool is_device_only(Op op) { return op >= Op::View; }

/// A run's keys for Random nodes.
struct RandomKeys {
  std::uint64_t unseeded = 0;
  std::uint64_t seeded = 0;  // for a negative stream, which stands for a seed in the model
};

}  // namespace propfan::ir
