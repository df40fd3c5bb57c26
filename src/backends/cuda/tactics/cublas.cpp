// Products through cuBLASLt. It is column-major, so it is given the transposed problem: out' = b' a'.
#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <limits>

#include "backends/cuda/codegen/library_sums.h"
#include "backends/cuda/codegen/value_writer.h"
#include "backends/cuda/tactics/library_tactic.h"
#include "backends/cuda/tactics/product_problem.h"
#include "core/types.h"
#include "ir/build.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

// clang-format off
#define PROPFAN_CUBLAS_FUNCTIONS(X) \
  X(cublasLtCreate) X(cublasLtDestroy) X(cublasLtGetVersion) X(cublasLtGetStatusString) X(cublasLtMatmul) \
  X(cublasLtMatmulDescCreate) X(cublasLtMatmulDescDestroy) X(cublasLtMatmulDescSetAttribute) \
  X(cublasLtMatrixLayoutCreate) X(cublasLtMatrixLayoutDestroy) X(cublasLtMatrixLayoutSetAttribute) \
  X(cublasLtMatmulPreferenceCreate) X(cublasLtMatmulPreferenceDestroy) X(cublasLtMatmulPreferenceSetAttribute) \
  X(cublasLtMatmulAlgoGetHeuristic)
// clang-format on

struct Cublas {
  Library library{"libcublasLt.so.13", "cu13/lib"};
  PROPFAN_CUBLAS_FUNCTIONS(PROPFAN_LIBRARY_FUNCTION)
};

const Cublas& cublas() {
  static const Cublas functions;
  return functions;
}

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorCode::out_of_memory : ErrorCode::device, "cuBLASLt failed: {}",
       cublas().cublasLtGetStatusString(status));
}

/// One serves all threads.
struct Handle {
  Handle() { check(cublas().cublasLtCreate(handle.put())); }
  Owned<cublasLtHandle_t> handle{[](cublasLtHandle_t given) { cublas().cublasLtDestroy(given); }};
};

cudaDataType_t library_type(DataType type) {
  switch (type) {
    case DataType::int8:
      return CUDA_R_8I;
    case DataType::int32:
      return CUDA_R_32I;
    case DataType::float8e4m3fn:
      return CUDA_R_8F_E4M3;
    case DataType::float16:
      return CUDA_R_16F;
    case DataType::bfloat16:
      return CUDA_R_16BF;
    case DataType::float32:
      return CUDA_R_32F;
    default:
      return CUDA_R_64F;
  }
}

cublasComputeType_t compute_type(DataType operands, bool on_tensor_cores) {
  if (operands == DataType::int8) return CUBLAS_COMPUTE_32I;
  if (operands == DataType::float64) return CUBLAS_COMPUTE_64F;
  return operands == DataType::float32 && on_tensor_cores ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

/// The address of a 0 or a 1.
template <class T>
const void* factor_of(bool one) {
  static constexpr std::array<T, 2> factors = {0, 1};
  return &factors.at(one ? 1 : 0);
}

/// The sizes of a call. Strides are those of the batch, the rows and the columns.
struct Sizes {
  int64_t batch;
  int64_t rows;
  int64_t depth;
  int64_t columns;
  Shape a_strides;
  Shape b_strides;
};

Sizes sizes_of(const ir::Node& matmul, SymbolValues symbols) {
  const Shape result = evaluate(matmul.type().shape, symbols);
  const int64_t columns = result.back();
  const int64_t rows = matmul.inputs[1].rank() == 2 ? element_count(result) / columns : result[result.size() - 2];
  const auto strides = [&](std::size_t input) {
    const MatrixLayout layout = matrix_layout(matmul, input, strides_of(matmul.inputs[input])).value_or(MatrixLayout{});
    return evaluate(Dims{layout.batch_stride, layout.row_stride, layout.column_stride}, symbols);
  };
  return {.batch = element_count(result) / columns / rows,
          .rows = rows,
          .depth = matmul.inputs[0].dim(-1).evaluate(symbols),
          .columns = columns,
          .a_strides = strides(0),
          .b_strides = strides(1)};
}

/// A row-major matrix, as the library sees its transpose.
struct Operand {
  Owned<cublasLtMatrixLayout_t> layout{
      [](cublasLtMatrixLayout_t given) { cublas().cublasLtMatrixLayoutDestroy(given); }};
  cublasOperation_t operation = CUBLAS_OP_N;

  /// False if its strides do not suit the library.
  bool describe(DataType type, int64_t batch, int64_t rows, int64_t columns, const Shape& strides) {
    const bool by_rows = (strides[2] == 1 || columns == 1) && (strides[1] >= columns || rows == 1);
    if (!by_rows && !((strides[1] == 1 || rows == 1) && (strides[2] >= rows || columns == 1))) return false;
    operation = by_rows ? CUBLAS_OP_N : CUBLAS_OP_T;
    const int64_t length = by_rows ? columns : rows;
    check(cublas().cublasLtMatrixLayoutCreate(layout.put(), library_type(type), static_cast<std::uint64_t>(length),
                                              static_cast<std::uint64_t>(by_rows ? rows : columns),
                                              std::max(length, strides[by_rows ? 1 : 2])));
    if (batch == 1) return true;
    const auto count = static_cast<std::int32_t>(batch);
    check(cublas().cublasLtMatrixLayoutSetAttribute(layout.get(), CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count,
                                                    sizeof(count)));
    check(cublas().cublasLtMatrixLayoutSetAttribute(layout.get(), CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                                    strides.data(), sizeof(int64_t)));
    return true;
  }
};

/// Empty if the library cannot do all that follows the node's product.
std::optional<cublasLtEpilogue_t> epilogue_of(const ir::Node& node) {
  const std::optional<ir::Scalar> activation = terms_of(node).activation;
  const bool has_bias = static_cast<bool>(terms_of(node).bias);
  if (!activation) return has_bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  // Its GELU is the tanh form, and it is only as accurate as 16 bits need.
  if (is_half(node.type().element) && (activation == ir::Scalar::gelu || activation == ir::Scalar::gelu_tanh)) {
    return has_bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
  }
  if (activation == ir::Scalar::relu) return has_bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
  return std::nullopt;
}

class CublasLaunch final : public runtime::Launch {
 public:
  CublasLaunch(Session& session, const ir::Node& node, bool fused)
      : handle_(session.cublas.get<Handle>().handle.get()),
        type_(node.inputs[0].element()),
        sums_type_(library_sums_type(node)),
        compute_type_(compute_type(type_, uses_tensor_cores(node, session.options.precision))),
        has_bias_(fused && terms_of(node).bias),
        has_residual_(fused && terms_of(node).residual) {}

  bool plan(const Session& session, const Sizes& sizes, cublasLtEpilogue_t epilogue, int rank) {
    const auto& [batch, rows, depth, columns, a_strides, b_strides] = sizes;
    if (std::max({batch, rows, columns, depth}) > std::numeric_limits<int>::max() ||
        !a_.describe(type_, batch, rows, depth, a_strides) || !b_.describe(type_, batch, depth, columns, b_strides) ||
        !out_.describe(sums_type_, batch, rows, columns, {rows * columns, columns, 1})) {
      return false;
    }
    check(cublas().cublasLtMatmulDescCreate(operation_.put(), compute_type_,
                                            library_type(is_half(sums_type_) ? DataType::float32 : sums_type_)));
    set(CUBLASLT_MATMUL_DESC_TRANSA, b_.operation);
    set(CUBLASLT_MATMUL_DESC_TRANSB, a_.operation);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
    // The suggestions depend on the bias's alignment, which they take from its address.
    if (has_bias_) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, runtime::buffer_alignment);
    return choose_algorithm(std::min<std::size_t>(session.options.workspace_bytes, 32U << 20U), rank);
  }

  void run(runtime::Queue& queue, const runtime::Arguments& arguments) const override {
    const auto factor = [&](bool one) {
      if (sums_type_ == DataType::int32) return factor_of<int>(one);
      return sums_type_ == DataType::float64 ? factor_of<double>(one) : factor_of<float>(one);
    };
    // The descriptor holds the bias's address.
    const std::scoped_lock lock(mutex_);
    if (has_bias_) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, arguments.inputs[ir::ProductInput::bias]);
    void* out = arguments.outputs[0];
    Queue::of(queue).call_library([&](CUstream stream) {
      check(cublas().cublasLtMatmul(handle_, operation_.get(), factor(true), arguments.inputs[1], b_.layout.get(),
                                    arguments.inputs[0], a_.layout.get(), factor(has_residual_),
                                    has_residual_ ? arguments.inputs[ir::ProductInput::residual] : out,
                                    out_.layout.get(), out, out_.layout.get(), &choice_.algo, arguments.workspace,
                                    choice_.workspaceSize, stream));
    });
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return choice_.workspaceSize; }

 private:
  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) const {
    check(cublas().cublasLtMatmulDescSetAttribute(operation_.get(), attribute, static_cast<const void*>(&value),
                                                  sizeof(T)));
  }

  bool choose_algorithm(std::size_t workspace, int rank) {
    Owned<cublasLtMatmulPreference_t> preference(
        [](cublasLtMatmulPreference_t given) { cublas().cublasLtMatmulPreferenceDestroy(given); });
    check(cublas().cublasLtMatmulPreferenceCreate(preference.put()));
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublas().cublasLtMatmulPreferenceSetAttribute(preference.get(), attribute, &value, sizeof(value)));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace);
    // The other ways to join a split depth round to the result's type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto operand :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(operand, std::uint32_t{runtime::buffer_alignment});
    }
    std::vector<cublasLtMatmulHeuristicResult_t> results(static_cast<std::size_t>(rank) + 1);
    int count = 0;
    const cublasStatus_t status = cublas().cublasLtMatmulAlgoGetHeuristic(
        handle_, operation_.get(), b_.layout.get(), a_.layout.get(), out_.layout.get(), out_.layout.get(),
        preference.get(), rank + 1, results.data(), &count);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE) check(status);
    choice_ = results.back();
    return status == CUBLAS_STATUS_SUCCESS && count > rank && choice_.state == CUBLAS_STATUS_SUCCESS;
  }

  cublasLtHandle_t handle_;
  DataType type_;  // of the operands
  DataType sums_type_;
  cublasComputeType_t compute_type_;
  bool has_bias_;
  bool has_residual_;
  Operand a_;
  Operand b_;
  Operand out_;
  Owned<cublasLtMatmulDesc_t> operation_{[](cublasLtMatmulDesc_t given) { cublas().cublasLtMatmulDescDestroy(given); }};
  cublasLtMatmulHeuristicResult_t choice_{};
  mutable std::mutex mutex_;
};

class CublasTactic : public LibraryTactic {
 public:
  CublasTactic(const Site& site, const Finish& finish, int rank) : LibraryTactic("cublaslt", site, finish, rank) {}

  [[nodiscard]] std::string library_version() const final { return std::to_string(cublas().cublasLtGetVersion()); }

 private:
  [[nodiscard]] std::unique_ptr<runtime::Launch> plan_call(SymbolValues symbols, bool fused, int rank) const override {
    auto launch = std::make_unique<CublasLaunch>(session(), node(), fused);
    const cublasLtEpilogue_t bare = CUBLASLT_EPILOGUE_DEFAULT;
    if (!launch->plan(session(), sizes_of(node(), symbols), fused ? epilogue_of(node()).value_or(bare) : bare, rank))
      return nullptr;
    return launch;
  }
};

/// The library wants each column's weights in a row.
class EightBitTactic final : public CublasTactic {
 public:
  EightBitTactic(const Site& site, const Finish& finish, ProductProblem problem, int rank)
      : CublasTactic(site, finish, rank),
        problem_(std::move(problem)),
        packer_(site.session.compiler.from_file("pack.cuh", "pack_transposed",
                                                text("using Type = {};", type_name(problem_.type)))) {}

  [[nodiscard]] std::vector<const Function*> functions() const override {
    std::vector<const Function*> all = CublasTactic::functions();
    all.push_back(&packer_);
    return all;
  }

  [[nodiscard]] std::size_t packed_bytes() const override {
    return static_cast<std::size_t>(problem_.channels * problem_.width);
  }

  void pack(Queue& queue, const void* weights, void* packed) const override {
    const KernelCall call{
        .function = &packer_,
        .geometry = threads_for(problem_.channels * problem_.width),
        .parameters = {Parameter::pointer(weights), Parameter::pointer(packed), problem_.channels, problem_.width}};
    call.run(queue);
  }

 private:
  [[nodiscard]] std::unique_ptr<runtime::Launch> plan_call(SymbolValues symbols, bool /*fused*/,
                                                           int rank) const override {
    const Sizes sizes{.batch = 1,
                      .rows = problem_.height.evaluate(symbols),
                      .depth = problem_.channels,
                      .columns = problem_.width,
                      .a_strides = {0, problem_.row_stride.evaluate(symbols), 1},
                      .b_strides = {0, 1, problem_.channels}};
    auto launch = std::make_unique<CublasLaunch>(session(), node(), false);
    if (!launch->plan(session(), sizes, CUBLASLT_EPILOGUE_DEFAULT, rank)) return nullptr;
    return launch;
  }

  ProductProblem problem_;
  const Function& packer_;
};

void offer_8_bits(const Site& site, Tactics& tactics) {
  // The sums pass through memory in 32 bits, which cannot beat a kernel of ours that has the GPU's full rate.
  if (site.session.gpu.has_wgmma) return;
  const std::optional<ProductProblem> problem = ProductProblem::of(site.node);
  if (!problem || problem->width % 16 != 0 || problem->channels % 16 != 0) return;
  const Finish apart(site, false);
  for (int rank = 0; rank < 3; ++rank) tactics.push_back(std::make_unique<EightBitTactic>(site, apart, *problem, rank));
}

}  // namespace

void offer_cublas(const Site& site, Tactics& tactics) {
  const ir::Node& node = site.node;
  if (!is_matmul(node)) return;
  if (is_8_bit_product(node)) return offer_8_bits(site, tactics);
  if (!is_float(node.type().element) || bit_width(node.type().element) < 16) return;
  std::optional<Finish> fused;
  std::optional<Finish> apart;
  if (epilogue_of(node)) fused.emplace(site, true);
  if (terms_of(node).has_epilogue()) apart.emplace(site, false);
  for (int rank = 0; rank < 5; ++rank) {
    if (fused) tactics.push_back(std::make_unique<CublasTactic>(site, *fused, rank));
    if (apart && (rank == 0 || !fused)) tactics.push_back(std::make_unique<CublasTactic>(site, *apart, rank));
  }
}

}  // namespace propfan::cuda
