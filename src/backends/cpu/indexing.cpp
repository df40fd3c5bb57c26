// Scatter, and the Iota and Dims from which indices are made.
#include <cstring>

#include "backends/cpu/maps.h"
#include "backends/cpu/strided.h"
#include "core/types.h"
#include "eval/evaluate.h"
#include "ir/scalar_ops.h"

namespace propfan::cpu {
namespace {

Index element_bytes(const ir::Node& node) { return static_cast<Index>(size_of(node.type().element)); }

/// Some columns of a Scatter.
struct Updates {
  const ir::Node& node;
  std::span<const Index> rows;
  Index size;
  Index row_bytes;
  const std::byte* from;
  std::byte* to;

  /// Calls `update(target, source)` for each row, in order.
  template <class Function>
  void apply(const Function& update) const {
    const Updates own = *this;  // which no store can change
    const std::byte* source = from;
    for (const Index row : own.rows) {
      update(own.to + checked_index(node, row, own.size) * own.row_bytes, source);
      source += own.row_bytes;
    }
  }
};

template <class T, auto Combine>
void combine_elements(const Updates& updates, Index columns) {
  updates.apply([columns](std::byte* to, const std::byte* from) {
    auto* totals = reinterpret_cast<T*>(to);
    std::transform(totals, totals + columns, reinterpret_cast<const T*>(from), totals,
                   [](T a, T b) { return Combine(a, b); });
  });
}

template <class T>
auto find_combiner(ir::Scalar op) {
  return op == ir::Scalar::add   ? combine_elements<T, scalar::add<T>>
         : op == ir::Scalar::mul ? combine_elements<T, scalar::mul<T>>
         : op == ir::Scalar::min ? combine_elements<T, scalar::min<T>>
                                 : combine_elements<T, scalar::max<T>>;
}

void update_columns(const Routines& simd, const Updates& updates, Index columns) {
  const DataType type = updates.node.type().element;
  const std::optional<ir::Scalar> op = ir::find_scalar(updates.node.attributes.text("op"));
  if (!op) {
    return with_size(columns * element_bytes(updates.node), [&](auto bytes) {
      updates.apply([bytes](std::byte* to, const std::byte* from) { std::memcpy(to, from, bytes); });
    });
  }
  if (const MapFunction function = columns >= 8 ? find_map(simd, *op, type) : nullptr) {
    return updates.apply([=](std::byte* to, const std::byte* from) {
      function(std::array<const void*, 2>{to, from}.data(), to, columns);
    });
  }
  const auto combine = type == DataType::float32 ? find_combiner<float>(*op)
                       : type == DataType::int32 ? find_combiner<std::int32_t>(*op)
                                                 : find_combiner<Index>(*op);
  combine(updates, columns);
}

/// Threads take bands of columns, so that each element gets its updates in order.
LaunchPtr plan_scatter(const Resources& resources, const ir::Node& node, SymbolValues symbols) {
  const Shape shape = shape_of(node.result(), symbols);
  const Index count = node.input(1).dim(0).evaluate(symbols);
  const Index bytes = element_bytes(node);
  const Index band = round_up(divide_up(shape[1], resources.threads), 4 * line_floats);
  const Split split(resources, divide_up(shape[1], band), static_cast<double>(count * band) * 0.1);
  return make_launch([=, &resources, &node](const Arguments& arguments) {
    auto* result = static_cast<std::byte*>(arguments.outputs[0]);
    copy_all(resources, static_cast<const std::byte*>(arguments.inputs[0]), {{element_count(shape), 1}}, bytes, result);
    if (count == 0) return;
    split.run([&](Index begin, Index end, int /*slot*/) {
      const Updates updates{.node = node,
                            .rows = std::span(static_cast<const Index*>(arguments.inputs[1]), count),
                            .size = shape[0],
                            .row_bytes = shape[1] * bytes,
                            .from = static_cast<const std::byte*>(arguments.inputs[2]) + begin * band * bytes,
                            .to = result + begin * band * bytes};
      update_columns(resources.simd, updates, std::min(shape[1], end * band) - begin * band);
    });
  });
}

template <class T>
LaunchPtr plan_iota(const Resources& resources, const ir::Node& node, SymbolValues symbols) {
  const Split split(resources, node.result().dim(0).evaluate(symbols), 0.3);
  return make_launch([split](const Arguments& arguments) {
    split.run([y = static_cast<T*>(arguments.outputs[0])](Index begin, Index end, int /*slot*/) {
      for (Index at = begin; at < end; ++at) y[at] = static_cast<T>(at);
    });
  });
}

bool is_common(DataType type) {
  return type == DataType::float32 || type == DataType::int32 || type == DataType::int64;
}

}  // namespace

KernelPtr make_scatter(const Resources& resources, const ir::Node& node) {
  if (node.attributes.text("op") != "assign" && !is_common(node.type().element)) return nullptr;
  return make_kernel("copy", [&](SymbolValues symbols) { return plan_scatter(resources, node, symbols); });
}

KernelPtr make_iota(const Resources& resources, const ir::Node& node) {
  const DataType type = node.type().element;
  if (!is_common(type)) return nullptr;
  auto* plan = type == DataType::float32 ? plan_iota<float>
               : type == DataType::int32 ? plan_iota<std::int32_t>
                                         : plan_iota<Index>;
  return make_kernel("count", [&, plan](SymbolValues symbols) { return plan(resources, node, symbols); });
}

KernelPtr make_dims(const ir::Node& node) {
  return make_kernel("copy", [&](SymbolValues symbols) {
    return make_launch(
        [values = eval::evaluate(node, symbols, std::span<const Tensor>())[0]](const Arguments& arguments) {
          std::memcpy(arguments.outputs[0], values.data(), values.bytes());
        });
  });
}

}  // namespace propfan::cpu
