// A kernel leaves the new q, k and v in the workspace. The evaluator then attends, one sequence at a time.
#include "cached_attention.h"

#include <cstring>

#include "backends/cuda/codegen/inline_function.h"
#include "backends/cuda/codegen/value_writer.h"
#include "core/types.h"
#include "eval/evaluate.h"
#include "host_compiler.h"
#include "ir/build.h"
#include "operands.h"

namespace propfan::emulator {
namespace {

using std::int64_t;

/// A block for each eight elements of one operand.
constexpr const char* kernel_source = R"(
extern "C" __global__ void store_rows(Late<Stored> late_out, int operand, int queries, int heads,
                                      int pieces GENERATED_PARAMETERS) {
  const Waited waited = await_predecessor();
  GENERATED_FUNCTION;
  const int row = blockIdx.x / pieces;
  float elements[8];
  new_rows(operand, row / heads / queries, row / heads % queries, row % heads, blockIdx.x % pieces, elements);
  store_elements<Type, 8>(late_out.after(waited) + 8 * blockIdx.x, elements);
}
)";

/// Makes a sink a first key and value of zeros, which every causal query sees, and puts its score into the mask.
void add_sinks(std::vector<Tensor>& tensors, const float* sinks) {
  const int64_t queries = tensors[0].shape()[1];
  const int64_t heads = tensors[0].shape()[2];
  const int64_t keys = tensors[1].shape()[1];
  const Shape own = tensors.size() > 3 ? tensors[3].shape() : Shape(4, 1);
  const std::vector<double> terms = tensors.size() > 3 ? to_doubles(tensors[3]) : std::vector{0.0};
  std::vector<double> mask;
  for (int64_t row = 0; row < heads * queries; ++row) {
    mask.push_back(sinks[row / queries]);
    const int64_t start = ((row / queries % own[1] * own[2]) + (row % own[2])) * own[3];
    for (int64_t key = 0; key < keys; ++key) mask.push_back(terms[start + (key % own[3])]);
  }
  tensors.resize(3);
  tensors.push_back(make_tensor(DataType::float32, {1, heads, queries, keys + 1}, mask));
  for (const std::size_t operand : {1, 2}) {
    Shape shape = tensors[operand].shape();
    std::vector<double> rows = to_doubles(tensors[operand]);
    rows.insert(rows.begin(), shape[2] * shape[3], 0);
    ++shape[1];
    tensors[operand] = make_tensor(tensors[operand].type(), shape, rows);
  }
}

class Launch final : public runtime::Launch {
 public:
  Launch(const cuda::Site& site, const cuda::InlineFunction& new_rows, SymbolValues symbols)
      : site_(site), symbols_(symbols.begin(), symbols.end()), type_(site.node.type().element) {
    const std::string source = text("{}using Type = {};\nusing Stored = Type::Stored;{}", new_rows.definitions(symbols),
                                    cuda::type_name(type_), kernel_source);
    thread_ = compile_for_host({{"store_rows", source}})[0];
    new_rows.add_parameters(call_, symbols);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return start_of(3); }

  void run(runtime::Queue& queue, const runtime::Arguments& arguments) const override {
    for (std::size_t operand = 0; operand < 3; ++operand) make_rows(queue, arguments, operand);
    for (int64_t sequence = 0; sequence < shape_of(0)[0]; ++sequence) attend(arguments, sequence);
  }

 private:
  [[nodiscard]] Shape shape_of(std::size_t input) const { return evaluate(site_.node.inputs[input].shape(), symbols_); }
  [[nodiscard]] int64_t bytes(int64_t count) const { return count * static_cast<int64_t>(size_of(type_)); }
  [[nodiscard]] int64_t start_of(std::size_t operand) const {
    return operand == 0 ? 0 : start_of(operand - 1) + bytes(element_count(shape_of(operand - 1)));
  }

  void make_rows(runtime::Queue& queue, const runtime::Arguments& arguments, std::size_t operand) const {
    const std::vector<Extent> extents = extents_of(site_.whole().node, symbols_, arguments, workspace_bytes());
    const Shape shape = shape_of(operand);
    const ir::RandomKeys random_keys = queue.random_keys();
    cuda::Reports reports;
    std::vector<long long> words = {reinterpret_cast<long long>(arguments.workspace) + start_of(operand),
                                    static_cast<long long>(operand), shape[1], shape[2], shape[3] / 8};
    for (const cuda::Parameter& each : call_.parameters)
      words.push_back(each.resolve(arguments, &reports, &random_keys));
    const Block launch{.threads = {1, 1},
                       .blocks = {static_cast<unsigned>(element_count(shape) / 8), 1},
                       .extents = extents.data(),
                       .extents_end = extents.data() + extents.size(),
                       .parameters = words.data()};
    if (const char* fault = run_grid(thread_, launch)) {
      fail(ErrorCode::internal, "{} in the new rows of {}", fault, describe(site_.node));
    }
    site_.session.deliver(reports, queue);
  }

  /// Writes the new rows into the cache, and gives all its rows as [1, length, G, D].
  [[nodiscard]] Tensor append(const runtime::Arguments& arguments, std::size_t operand, int64_t sequence, int64_t past,
                              int64_t first) const {
    const Shape shape = shape_of(operand);
    const auto [added, groups, depth] = std::tuple(shape[1], shape[2], shape[3]);
    const int64_t capacity = shape_of(3)[2];
    const char* from = static_cast<char*>(arguments.workspace) + start_of(operand);
    char* cache = static_cast<char*>(const_cast<void*>(arguments.inputs[operand + 2]));
    cache += bytes(((sequence * groups * capacity) + first) * depth);
    for (int64_t row = 0; row < added * groups; ++row) {
      std::memcpy(cache + bytes(((row % groups * capacity) + past + (row / groups)) * depth),
                  from + bytes(((sequence * added * groups) + row) * depth), bytes(depth));
    }
    return Tensor::copy_of({cache, type_, {1, past + added, groups, depth}, {0, depth, capacity * depth, 1}});
  }

  void attend(const runtime::Arguments& arguments, int64_t sequence) const {
    const bool slides = shape_of(5).size() == 2;
    const int64_t* lengths = static_cast<const int64_t*>(arguments.inputs[5]) + (slides ? 2 * sequence : sequence);
    const int64_t past = lengths[0];
    const int64_t first = slides ? lengths[1] : 0;
    PROPFAN_ASSERT(first + past + shape_of(0)[1] <= shape_of(3)[2]);
    Shape shape = shape_of(0);
    shape[0] = 1;
    char* queries = static_cast<char*>(arguments.workspace) + bytes(sequence * element_count(shape));
    std::vector<Tensor> tensors = {Tensor::copy_of({queries, type_, shape}),
                                   append(arguments, 1, sequence, past, first),
                                   append(arguments, 2, sequence, past, first)};
    if (const ir::Expr mask = site_.node.input(6)) {
      const Shape whole = shape_of(6);
      const Shape strides = evaluate(cuda::strides_of(mask), symbols_);
      const int64_t start = sequence % whole[0] * strides[0] * static_cast<int64_t>(size_of(mask.element()));
      const Shape own = {1, whole[1], whole[2], std::min(whole[3], past + shape[1])};
      tensors.push_back(Tensor::copy_of(
          {const_cast<char*>(static_cast<const char*>(arguments.inputs[6])) + start, mask.element(), own, strides}));
    }
    if (site_.node.input(7)) add_sinks(tensors, static_cast<const float*>(arguments.inputs[7]));
    ir::Graph graph;
    ir::Exprs operands;
    std::vector<const void*> inputs;
    for (const Tensor& tensor : tensors) {
      operands.push_back(graph.add_input("", {tensor.type(), to_dims(tensor.shape())}));
      inputs.push_back(tensor.data());
    }
    const ir::Node& attention = graph.add(ir::Op::Attention, operands, site_.node.attributes);
    const int64_t count = product(attention.type().shape).constant();
    const std::array<void*, 1> outputs = {static_cast<char*>(arguments.outputs[0]) + bytes(sequence * count)};
    eval::evaluate(attention, {}, inputs, outputs, {});
  }

  const cuda::Site& site_;
  std::vector<int64_t> symbols_;
  DataType type_;
  Thread thread_ = nullptr;
  cuda::KernelCall call_;
};

class Kernel final : public runtime::Kernel {
 public:
  explicit Kernel(const cuda::Site& site) : site_(site), new_rows_(cuda::InlineFunction::new_rows(site)) {}

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const override {
    return std::make_unique<Launch>(site_, new_rows_, symbols);
  }
  [[nodiscard]] std::string tactic() const override { return "emulated cached"; }

 private:
  cuda::Site site_;
  cuda::InlineFunction new_rows_;
};

}  // namespace

std::unique_ptr<runtime::Kernel> make_cached_attention(cuda::Session& session, const ir::Node& node) {
  return std::make_unique<Kernel>(cuda::Site{session, *core_of(node), {}, core_of(node) != &node ? &node : nullptr});
}

}  // namespace propfan::emulator
