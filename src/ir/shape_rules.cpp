// One function for each instruction: it checks the operands and gives the result's type. Kernels rely on these checks.
#include "ir/shape_rules.h"

#include <algorithm>

#include "core/dim_text.h"
#include "core/limits.h"
#include "core/types.h"
#include "ir/constant_reads.h"
#include "ir/quantised_rows.h"
#include "ir/scalar_ops.h"

namespace propfan::ir {
namespace {

using std::size_t;

constexpr std::int64_t safe_step = 1 << 14;

template <class... Args>
void check(bool condition, fmt::format_string<Args...> pattern, Args&&... arguments) {
  if (!condition) fail(ErrorCode::invalid_model, pattern, std::forward<Args>(arguments)...);
}

class Rules {
 public:
  Rules(Graph& graph, Op op, const Exprs& inputs, const Attributes& attributes)
      : graph_(graph), op_(op), inputs_(inputs), attributes_(attributes) {}

  Type constant() {
    const Tensor& value = peek_value(attributes_);
    return {value.type(), to_dims(value.shape())};
  }

  Type dims() {
    const Ints& shape = attributes_.ints("shape");
    const DataType type = attributes_.type("type");
    check(element_count(shape) == std::ssize(attributes_.dims("values")) && accepts(Scalar::bit_and, type),
          "the values do not fit the shape and type");
    return {type, to_dims(shape)};
  }

  Type map() {
    const std::optional<Scalar> op = find_scalar(attributes_.text("op"));
    if (!op) fail(ErrorCode::invalid_model, "there is no scalar operation '{}'", attributes_.text("op"));
    check(std::ssize(inputs_) == operand_count(*op), "{} takes {} operands", to_string(*op), operand_count(*op));
    const size_t first = *op == Scalar::select ? 1 : 0;
    const Expr x = input(first);
    for (size_t i = 0; i < inputs_.size(); ++i) {
      same_shape(input(i), x.shape());
      element_is(input(i), i < first ? DataType::boolean : x.element());
    }
    check(accepts(*op, x.element()), "{} is not defined for {}", to_string(*op), x.element());
    if (*op == Scalar::check_index) element_is(x, DataType::int64);
    if (*op == Scalar::bitcast) {
      check(bit_width(attributes_.type("type")) == bit_width(x.element()), "{} and {} differ in width", x.element(),
            attributes_.type("type"));
    }
    if (*op == Scalar::cast || *op == Scalar::bitcast) return {attributes_.type("type"), x.shape()};
    return {gives_boolean(*op) ? DataType::boolean : x.element(), x.shape()};
  }

  Type iota() { return {attributes_.type("type"), sizes({attributes_.dim("size")})}; }
  Type random() { return {DataType::float32, sizes(attributes_.dims("shape"))}; }
  Type view() {
    return {attributes_.has("type") ? attributes_.type("type") : input(0).element(), attributes_.dims("shape")};
  }

  Type reshape() {
    const Expr x = input(0);
    const Dims shape = sizes(attributes_.dims("shape"));
    const Dim fits = equal(product(shape), product(x.shape()));
    if (fits != 1) require_shapes(fits, "cannot reshape", x.shape(), "to", shape);
    return {x.element(), shape};
  }

  Type transpose() {
    const Expr x = input(0);
    Ints sorted = ints("permutation", x.shape().size());
    std::ranges::sort(sorted);
    for (size_t i = 0; i < sorted.size(); ++i) {
      check(std::cmp_equal(sorted[i], i), "the permutation must name each of the {} axes once", sorted.size());
    }
    Dims shape;
    for (const std::int64_t axis : attributes_.ints("permutation")) shape.push_back(x.dim(axis));
    return {x.element(), shape};
  }

  Type broadcast() {
    const Expr x = input(0);
    const Dims shape = sizes(dims("shape", x.shape().size()));
    for (size_t i = 0; i < shape.size(); ++i) {
      const Dim fits = max(equal(x.shape()[i], shape[i]), equal(x.shape()[i], 1));
      if (fits != 1) require_shapes(fits, "cannot broadcast", x.shape(), "to", shape);
    }
    return {x.element(), moderate(shape)};
  }

  Type slice() {
    const Expr x = input(0);
    const size_t rank = x.shape().size();
    const Dims shape = sizes(dims("shape", rank));
    for (size_t i = 0; i < rank; ++i) {
      const Dim& first = dims("starts", rank)[i];
      if (first == 0 && shape[i] == x.shape()[i] && ints("steps", rank)[i] == 1) continue;
      // A step that goes around 2^64 could end inside the axis.
      if (const std::int64_t step = ints("steps", rank)[i]; step > safe_step || step < -safe_step) {
        check(step >= -limits::axis_size && step <= limits::axis_size, "a slice cannot have the step {}", step);
        graph_.require(less_equal(shape[i], ceil_div(x.shape()[i], std::abs(step))),
                       "{} steps do not fit an axis of size {}", {shape[i], x.shape()[i]});
      }
      const Dim last = first + (shape[i] - 1) * ints("steps", rank)[i];
      for (const Dim& end : {first, last}) {
        for (const Dim& inside : {less_equal(0, end), less(end, x.shape()[i])}) {
          graph_.require(max(inside, equal(shape[i], 0)), "a slice reaches position {} of an axis of size {}",
                         {end, x.shape()[i]});
        }
      }
    }
    return {x.element(), shape};
  }

  Type pad() {
    Type type = input(0).type();
    element_is(input(1), type.element);
    same_shape(input(1), {});
    const Dims before = sizes(dims("before", type.shape.size()));
    const Dims after = sizes(dims("after", type.shape.size()));
    for (size_t i = 0; i < before.size(); ++i) type.shape[i] = type.shape[i] + before[i] + after[i];
    moderate(type.shape);
    return type;
  }

  Type concat() {
    Type type = input(0).type();
    const size_t along = axis();
    for (size_t part = 1; part < inputs_.size(); ++part) {
      const Expr x = input(part, input(0).rank());
      element_is(x, type.element);
      for (size_t i = 0; i < type.shape.size(); ++i) {
        const Dim& size = x.shape()[i];
        const Dim fits = i == along ? 1 : equal(size, type.shape[i]);
        if (fits != 1) require_shapes(fits, "cannot concatenate", input(0).shape(), "and", x.shape());
        if (i == along || size.is_constant()) type.shape[i] = i == along ? type.shape[i] + size : size;
      }
    }
    return type;
  }

  Type gather() {
    Type type = input(0).type();
    const Expr indices = input(1);
    if (indices.element() != DataType::int32) element_is(indices, DataType::int64);
    const auto place = type.shape.erase(type.shape.begin() + static_cast<std::ptrdiff_t>(axis()));
    type.shape.insert(place, indices.shape().begin(), indices.shape().end());
    return type;
  }

  Type scatter() {
    const Expr x = input(0, 2);
    element_is(input(1, 1), DataType::int64);
    element_is(input(2, 2), x.element());
    operation({"assign", "add", "mul", "min", "max"});
    same_shape(input(2), {input(1).dim(0), x.dim(1)});
    return x.type();
  }

  Type reduce() {
    Type type = numeric(input(0)).type();
    operation({"add", "mul", "min", "max", "mean"});
    std::int64_t previous = -1;
    for (const std::int64_t axis : attributes_.ints("axes")) {
      check(axis > previous && axis < std::ssize(type.shape), "the axes must ascend and be below the rank");
      type.shape[static_cast<size_t>(axis)] = 1;
      previous = axis;
    }
    return type;
  }

  Type arg_reduce() {
    Dims shape = numeric(input(0)).shape();
    operation({"min", "max"});
    Dim size = 1;
    std::swap(shape[axis()], size);
    graph_.require(max(less(0, size), equal(product(shape), 0)), "an empty axis has no largest or smallest element");
    return {DataType::int64, shape};
  }

  Type along_axis() {
    static_cast<void>(axis());
    if (op_ == Op::PrefixScan) operation({"add", "mul"});
    return (op_ == Op::Softmax ? floating(input(0)) : numeric(input(0))).type();
  }

  Type window() {
    const Expr x = numeric(input(0));
    check(x.rank() >= 3, "a pooled tensor needs a rank of at least 3, not {}", x.rank());
    operation({"max", "add", "mean"});
    return {x.element(), slide(x, to_dims(ints("kernel", x.shape().size() - 2)), x.dim(-1))};
  }

  Type dequantise() {
    Type type{attributes_.type("type"), input(0).shape()};
    check(!type.shape.empty() && is_float(type.element), "rows of bytes must dequantise to floats");
    type.shape.back() = quantised_columns(input(0));
    return type;
  }

  Type matmul() {
    if (has_quantised_rows(attributes_)) {
      Type type = floating(input(0)).type();
      check(type.shape.size() >= 2 && type.shape.back() == quantised_columns(input(1, 2)), "the weights do not fit");
      type.shape.back() = input(1).dim(0);
      return type;
    }
    const Expr a = numeric(input(0));
    const Expr b = input(1);
    element_is(b, a.element());
    check(a.rank() >= 2 && (b.rank() == 2 || b.rank() == a.rank()), "cannot multiply ranks {} and {}", a.rank(),
          b.rank());
    Dim fits = equal(a.dim(-1), b.dim(-2));
    for (int i = 0; i < b.rank() - 2; ++i) fits = fits * equal(a.dim(i), b.dim(i));
    if (fits != 1) require_shapes(fits, "cannot multiply", a.shape(), "by", b.shape());
    Type type = a.type();
    type.shape.back() = b.dim(-1);
    return as_sums(type);
  }

  Type conv() {
    const Expr x = numeric(input(0));
    const Expr weights = input(1, x.rank());
    check(x.rank() >= 3, "a convolved tensor needs a rank of at least 3, not {}", x.rank());
    element_is(weights, x.element());
    const std::int64_t groups = attributes_.integer("groups");
    check(groups > 0, "the number of groups must be positive, not {}", groups);
    graph_.require(equal(x.dim(-1), weights.dim(-1) * groups), "the input has {} channels, but the weights expect {}",
                   {x.dim(-1), weights.dim(-1) * groups});
    graph_.require(equal(floor_mod(weights.dim(0), groups), 0), "{} output channels do not divide into {} groups",
                   {weights.dim(0), groups});
    const Dims kernel(weights.shape().begin() + 1, weights.shape().end() - 1);
    return as_sums({x.element(), slide(x, kernel, weights.dim(0))});
  }

  std::vector<Type> sort() {
    Type type = numeric(input(0)).type();
    check(!type.shape.empty(), "cannot sort a scalar");
    const Dim count = sizes({attributes_.dim("count")})[0];
    graph_.require(less_equal(count, type.shape.back()), "cannot take the top {} of {} elements",
                   {count, type.shape.back()});
    type.shape.back() = count;
    return {type, {DataType::int64, type.shape}};
  }

  Type suppress() {
    const Expr valid = input(1, 2);
    element_is(input(0), DataType::float32);
    element_is(valid, DataType::boolean);
    element_is(input(2, 0), DataType::float32);
    same_shape(input(0), {valid.dim(0), valid.dim(1), 4});
    return valid.type();
  }

  Type norm() {
    const Expr x = floating(input(0));
    check(x.rank() > 0, "cannot normalise a scalar");
    for (size_t i = 1; i < inputs_.size(); ++i) {
      if (inputs_[i]) same_shape(floating(inputs_[i]), {x.dim(-1)});
    }
    // A device's lowering may give it the cast that follows.
    return {attributes_.has("type") ? attributes_.type("type") : x.element(), x.shape()};
  }

  Type attention() {
    const Expr q = floating(input(0, 4));
    const Expr k = input(1, 4);
    const Expr v = input(2, 4);
    element_is(k, q.element());
    element_is(v, q.element());
    same_shape(k, {q.dim(0), k.dim(1), k.dim(2), q.dim(3)});
    same_shape(v, {q.dim(0), k.dim(1), k.dim(2), v.dim(3)});
    graph_.require(equal(floor_div(q.dim(2), k.dim(2)) * k.dim(2), q.dim(2)),
                   "{} query heads do not divide among {} key heads", {q.dim(2), k.dim(2)});
    check_mask(3, {q.dim(0), q.dim(2), q.dim(1), k.dim(1)});
    // A device's lowering may have it store codes.
    const DataType type = attributes_.has("type") ? attributes_.type("type") : q.element();
    return {type, {q.dim(0), q.dim(1), q.dim(2), v.dim(3)}};
  }

  Type cached_attention() {
    const Expr q = floating(input(0, 4));
    const Expr keys = input(3, 4);
    const Dim width = input(4, 4).dim(3);
    for (const size_t i : {1, 2, 3, 4}) element_is(input(i), q.element());
    same_shape(input(1), {q.dim(0), q.dim(1), keys.dim(1), q.dim(3)});
    same_shape(input(2), {q.dim(0), q.dim(1), keys.dim(1), width});
    same_shape(keys, {q.dim(0), keys.dim(1), keys.dim(2), q.dim(3)});
    same_shape(input(4), {q.dim(0), keys.dim(1), keys.dim(2), width});
    element_is(input(5), DataType::int64);
    same_shape(input(5), input(5).rank() == 1 ? Dims{q.dim(0)} : Dims{q.dim(0), 2});
    if (inputs_.size() > 7 && inputs_[7]) {
      element_is(input(7), DataType::float32);
      same_shape(input(7), {q.dim(2)});
    }
    check_mask(6, {q.dim(0), q.dim(2), q.dim(1), keys.dim(2)});
    return {q.element(), {q.dim(0), q.dim(1), q.dim(2), width}};
  }

 private:
  void check_mask(size_t index, Dims shape) {
    if (inputs_.size() <= index || !inputs_[index]) return;
    const Expr mask = floating(input(index, 4));
    for (size_t i = 0; i < shape.size(); ++i) {
      if (mask.shape()[i] == 1) shape[i] = 1;
    }
    same_shape(mask, shape);
  }

  std::int64_t quantised_columns(Expr bytes) {
    const QuantisedRows rows = QuantisedRows::read(attributes_);
    element_is(bytes, DataType::uint8);
    check(bytes.dim(-1) == rows.row_bytes(), "a quantised row of {} columns takes {} bytes", rows.columns,
          rows.row_bytes());
    return rows.columns;
  }

  [[nodiscard]] Expr input(size_t index, int rank = -1) const {
    check(index < inputs_.size() && inputs_[index], "{} lacks operand {}", to_string(op_), index);
    const Expr x = inputs_[index];
    if (rank < 0 || x.rank() == rank) return x;
    fail(ErrorCode::invalid_model, "expected rank {}, but got the shape {}", rank, to_string(x.shape()));
  }

  [[nodiscard]] size_t axis() const {
    const std::int64_t axis = attributes_.integer("axis");
    check(axis >= 0 && axis < input(0).rank(), "axis {} is out of range for rank {}", axis, input(0).rank());
    return static_cast<size_t>(axis);
  }

  [[nodiscard]] const Ints& ints(const char* name, size_t count) const {
    const Ints& list = attributes_.ints(name);
    check(list.size() == count, "'{}' needs {} values, not {}", name, count, list.size());
    return list;
  }

  [[nodiscard]] const Dims& dims(const char* name, size_t count) const {
    const Dims& list = attributes_.dims(name);
    check(list.size() == count, "'{}' needs {} values, not {}", name, count, list.size());
    return list;
  }

  void operation(std::initializer_list<std::string_view> names) const {
    const std::string& name = attributes_.text("op");
    check(std::ranges::find(names, name) != names.end(), "{} cannot apply '{}'", to_string(op_), name);
  }

  static void element_is(Expr x, DataType type) {
    check(x.element() == type, "expected {}, but got {}", type, x.element());
  }

  static Expr numeric(Expr x) {
    check(x.element() != DataType::string, "expected numbers, but got strings");
    return x;
  }

  static Expr floating(Expr x) {
    check(is_float(x.element()), "expected a floating-point type, but got {}", x.element());
    return x;
  }

  Dims sizes(Dims shape) {
    for (const Dim& size : shape) {
      if (size.lower() > limits::axis_size) {
        fail(ErrorCode::invalid_model, "a size would be {}; the limit is 2^48", brief(size));
      }
      if (size.lower() < 0) graph_.require(less_equal(0, size), "a size would be {}", {size});
    }
    return shape;
  }

  /// For a result that may never be in memory, and whose sizes an input's values can make as large as they like.
  Dims moderate(Dims shape) {
    std::vector<int> symbols;
    for (const Dim& size : shape) size.collect_symbols(symbols);
    const auto is_read = [&](int symbol) {
      return graph_.definer(symbol) != nullptr && graph_.definer(symbol)->op == Op::ReadDims;
    };
    if (std::ranges::none_of(symbols, is_read)) return shape;
    Dim count = 1;
    for (const Dim& size : shape) count = count * max(size, 1);
    graph_.require(less_equal(count, limits::elements), "a tensor would have over 2^56 elements");
    return shape;
  }

  void require_shapes(const Dim& condition, const char* verb, Dims a, const char* link, const Dims& b) {
    const auto blanks = [](const Dims& shape) { return join(std::vector<std::string>(shape.size(), "{}")); };
    const std::string message = text("{} [{}] {} [{}]", verb, blanks(a), link, blanks(b));
    a.insert(a.end(), b.begin(), b.end());
    graph_.require(condition, message, std::move(a));
  }

  void same_shape(Expr x, const Dims& shape) {
    for (size_t i = 0; i < std::max(shape.size(), x.shape().size()); ++i) {
      const Dim fits = x.shape().size() == shape.size() ? equal(x.shape()[i], shape[i]) : 0;
      if (fits != 1) require_shapes(fits, "expected the shape", shape, "but got", x.shape());
    }
  }

  Dims slide(Expr x, const Dims& kernel, const Dim& channels) {
    const size_t count = kernel.size();
    Dims shape = {x.dim(0)};
    for (size_t i = 0; i < count; ++i) {
      const std::int64_t stride = ints("strides", count)[i];
      const std::int64_t dilation = ints("dilations", count)[i];
      check(stride > 0 && dilation > 0 && kernel[i].upper() > 0,
            "kernel sizes, strides and dilations must be positive");
      check(std::max({stride, dilation, kernel[i].lower()}) <= limits::window,
            "kernel sizes, strides and dilations must be at most 2^31");
      const Dim reach = (kernel[i] - 1) * dilation + 1;
      const Dims padding = {dims("before", count)[i], dims("after", count)[i]};
      const Dim& size = x.shape()[i + 1];
      if (op_ == Op::ConvTranspose) {
        for (const Dim& crop : padding) {
          check(crop.upper() >= -limits::axis_size && crop.lower() <= limits::axis_size, "a crop is beyond 2^48");
        }
        shape.push_back(sizes({(size - 1) * stride + reach - padding[0] - padding[1]})[0]);
        continue;
      }
      sizes(padding);
      const Dim padded = size + padding[0] + padding[1];
      shape.push_back(floor_div(padded - reach, stride) + 1);
      graph_.require(less_equal(op_ == Op::Conv ? 1 : 0, shape.back()),
                     "a kernel that spans {} does not fit into a padded size of {}", {reach, padded});
    }
    shape.push_back(channels);
    return shape;
  }

  [[nodiscard]] Type as_sums(Type type) const {
    if (attributes_.has("sum_type")) type.element = attributes_.type("sum_type");
    return type;
  }

  Graph& graph_;
  Op op_;
  const Exprs& inputs_;
  const Attributes& attributes_;
};

}  // namespace

std::vector<Type> infer_types(Graph& graph, Op op, const Exprs& inputs, const Attributes& attributes) {
  for (const Expr& input : inputs) {
    check(!input || input.type().is_tensor(), "{} takes tensors of known rank", to_string(op));
  }
  Rules rules(graph, op, inputs, attributes);
  // clang-format off
  switch (op) {
    case Op::Constant: return {rules.constant()};
    case Op::Dims: return {rules.dims()};
    case Op::Map: return {rules.map()};
    case Op::Iota: return {rules.iota()};
    case Op::Random: return {rules.random()};
    case Op::Reshape: return {rules.reshape()};
    case Op::Transpose: return {rules.transpose()};
    case Op::Broadcast: return {rules.broadcast()};
    case Op::Slice: return {rules.slice()};
    case Op::Pad: return {rules.pad()};
    case Op::Concat: return {rules.concat()};
    case Op::Gather: return {rules.gather()};
    case Op::Scatter: return {rules.scatter()};
    case Op::Reduce: return {rules.reduce()};
    case Op::ArgReduce: return {rules.arg_reduce()};
    case Op::PrefixScan: case Op::Softmax: return {rules.along_axis()};
    case Op::Window: return {rules.window()};
    case Op::MatMul: return {rules.matmul()};
    case Op::Conv: case Op::ConvTranspose: return {rules.conv()};
    case Op::Sort: return rules.sort();
    case Op::Suppress: return {rules.suppress()};
    case Op::Norm: return {rules.norm()};
    case Op::Attention: return {rules.attention()};
    case Op::Dequantise: return {rules.dequantise()};
    case Op::CachedAttention: return {rules.cached_attention()};
    case Op::View: case Op::Join: return {rules.view()};
    default: fail(ErrorCode::internal, "the types of {} are stated, not inferred", to_string(op));
  }
  // clang-format on
}

}  // namespace propfan::ir
