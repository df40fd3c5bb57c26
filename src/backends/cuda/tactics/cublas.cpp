// MatMul through cuBLASLt. It is column-major, so it is given the transposed problem: out' = b' a'.
#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <limits>

#include "backends/cuda/tactics/library_tactic.h"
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
  if (is_half(type)) return type == DataType::float16 ? CUDA_R_16F : CUDA_R_16BF;
  return type == DataType::float32 ? CUDA_R_32F : CUDA_R_64F;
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
  const std::optional<ir::Scalar> activation = ir::activation_of(node);
  const bool has_bias = static_cast<bool>(node.input(2));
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
        type_(node.type().element),
        has_bias_(fused && node.input(2)),
        has_residual_(fused && node.input(3)) {}

  bool plan(const Session& session, const ir::Node& node, SymbolValues symbols, cublasLtEpilogue_t epilogue, int rank) {
    const Shape result = evaluate(node.type().shape, symbols);
    const int64_t depth = node.inputs[0].dim(-1).evaluate(symbols);
    const int64_t columns = result.back();
    const int64_t rows = node.inputs[1].rank() == 2 ? element_count(result) / columns : result[result.size() - 2];
    const int64_t batch = element_count(result) / columns / rows;
    const auto strides = [&](std::size_t input) {
      const MatrixLayout layout = matrix_layout(node, input, strides_of(node.inputs[input])).value_or(MatrixLayout{});
      return evaluate(Dims{layout.batch_stride, layout.row_stride, layout.column_stride}, symbols);
    };
    if (std::max({batch, rows, columns, depth}) > std::numeric_limits<int>::max() ||
        !a_.describe(type_, batch, rows, depth, strides(0)) || !b_.describe(type_, batch, depth, columns, strides(1)) ||
        !out_.describe(type_, batch, rows, columns, {rows * columns, columns, 1})) {
      return false;
    }
    const bool is_double = type_ == DataType::float64;
    const bool allows_tf32 = type_ == DataType::float32 && session.options.precision == Precision::tf32;
    check(cublas().cublasLtMatmulDescCreate(operation_.put(),
                                            is_double     ? CUBLAS_COMPUTE_64F
                                            : allows_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                          : CUBLAS_COMPUTE_32F,
                                            is_double ? CUDA_R_64F : CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, b_.operation);
    set(CUBLASLT_MATMUL_DESC_TRANSB, a_.operation);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
    // The suggestions depend on the bias's alignment, which they take from its address.
    if (has_bias_) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, runtime::buffer_alignment);
    return choose_algorithm(std::min<std::size_t>(session.options.workspace_bytes, 32U << 20U), rank);
  }

  void run(runtime::Queue& queue, const runtime::Arguments& arguments) const override {
    static constexpr std::array<float, 2> singles = {0, 1};
    static constexpr std::array<double, 2> doubles = {0, 1};
    const auto factor = [&](bool one) -> const void* {
      return type_ == DataType::float64 ? static_cast<const void*>(&doubles[one ? 1 : 0]) : &singles[one ? 1 : 0];
    };
    // The descriptor holds the bias's address.
    const std::scoped_lock lock(mutex_);
    if (has_bias_) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, arguments.inputs[2]);
    void* out = arguments.outputs[0];
    Queue::of(queue).call_library([&](CUstream stream) {
      check(cublas().cublasLtMatmul(
          handle_, operation_.get(), factor(true), arguments.inputs[1], b_.layout.get(), arguments.inputs[0],
          a_.layout.get(), factor(has_residual_), has_residual_ ? arguments.inputs[3] : out, out_.layout.get(), out,
          out_.layout.get(), &choice_.algo, arguments.workspace, choice_.workspaceSize, stream));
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
  DataType type_;
  bool has_bias_;
  bool has_residual_;
  Operand a_;
  Operand b_;
  Operand out_;
  Owned<cublasLtMatmulDesc_t> operation_{[](cublasLtMatmulDesc_t given) { cublas().cublasLtMatmulDescDestroy(given); }};
  cublasLtMatmulHeuristicResult_t choice_{};
  mutable std::mutex mutex_;
};

class CublasTactic final : public LibraryTactic {
 public:
  CublasTactic(const Site& site, bool fused, int rank) : LibraryTactic("cublaslt", site, fused, rank) {}

  [[nodiscard]] std::string library_version() const override { return std::to_string(cublas().cublasLtGetVersion()); }

 private:
  [[nodiscard]] std::unique_ptr<runtime::Launch> plan_call(SymbolValues symbols, bool fused, int rank) const override {
    auto launch = std::make_unique<CublasLaunch>(session(), node(), fused);
    const cublasLtEpilogue_t bare = CUBLASLT_EPILOGUE_DEFAULT;
    if (!launch->plan(session(), node(), symbols, fused ? epilogue_of(node()).value_or(bare) : bare, rank))
      return nullptr;
    return launch;
  }
};

}  // namespace

void offer_cublas(const Site& site, Tactics& tactics) {
  const ir::Node& node = site.node;
  if (node.op != ir::Op::MatMul || is_scaled_product(node) || !is_float(node.type().element) ||
      bit_width(node.type().element) < 16)
    return;
  const bool can_fuse = epilogue_of(node).has_value();
  for (int rank = 0; rank < 5; ++rank) {
    if (can_fuse) tactics.push_back(std::make_unique<CublasTactic>(site, true, rank));
    if (LibraryTactic::has_epilogue(node) && (rank == 0 || !can_fuse)) {
      tactics.push_back(std::make_unique<CublasTactic>(site, false, rank));
    }
  }
}

}  // namespace propfan::cuda
