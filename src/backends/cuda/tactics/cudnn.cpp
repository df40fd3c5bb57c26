// Conv through cuDNN's graph API. Only its precompiled engines are used: the others take about a second for each shape.
#include <cudnn_graph.h>

#include <algorithm>
#include <array>

#include "backends/cuda/codegen/library_sums.h"
#include "backends/cuda/tactics/library_tactic.h"
#include "core/types.h"
#include "ir/build.h"
#include "passes/quantise/float_integer_products.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

// clang-format off
#define PROPFAN_CUDNN_FUNCTIONS(X) \
  X(cudnnCreate) X(cudnnDestroy) X(cudnnSetStream) X(cudnnGetVersion) X(cudnnGetErrorString) \
  X(cudnnBackendCreateDescriptor) X(cudnnBackendDestroyDescriptor) X(cudnnBackendSetAttribute) \
  X(cudnnBackendGetAttribute) X(cudnnBackendFinalize) X(cudnnBackendExecute)
// clang-format on

struct Cudnn {
  Library library{"libcudnn.so.9", "cudnn/lib"};
  PROPFAN_CUDNN_FUNCTIONS(PROPFAN_LIBRARY_FUNCTION)
};

const Cudnn& cudnn() {
  static const Cudnn functions;
  return functions;
}

void check(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS) fail(ErrorCode::device, "cuDNN failed: {}", cudnn().cudnnGetErrorString(status));
}

/// As opposed to an answer about the convolution, which would be the same next time.
bool is_fault_of_machine(cudnnStatus_t status) {
  constexpr std::array faults = {
      CUDNN_STATUS_NOT_INITIALIZED, CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH, CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED,
      CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED, CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED};
  return std::ranges::count(faults, status) != 0;
}

/// For one thread at a time: each queue has its own to run with, and the session one to plan with.
struct Handle {
  Handle() { check(cudnn().cudnnCreate(handle.put())); }
  Owned<cudnnHandle_t> handle{[](cudnnHandle_t given) { cudnn().cudnnDestroy(given); }};
  std::mutex mutex;
};

class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    check(cudnn().cudnnBackendCreateDescriptor(type, handle_.put()));
  }

  [[nodiscard]] cudnnBackendDescriptor_t get() const { return handle_.get(); }

  template <class T>
  Descriptor& set_all(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, const T& values) {
    check(cudnn().cudnnBackendSetAttribute(get(), name, type, std::ssize(values),
                                           static_cast<const void*>(values.data())));
    return *this;
  }

  template <class T>
  Descriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, T value) {
    return set_all(name, type, std::array{value});
  }

  Descriptor& link(cudnnBackendAttributeName_t name, cudnnBackendDescriptor_t other) {
    return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, other);
  }

  /// Fills `values`, which descriptors must already be created in, and cuts it to what there is.
  template <class T>
  std::vector<T> read(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, std::vector<T> values) const {
    int64_t count = 0;
    const cudnnStatus_t status = cudnn().cudnnBackendGetAttribute(get(), name, type, std::ssize(values), &count,
                                                                  static_cast<void*>(values.data()));
    values.resize(status == CUDNN_STATUS_SUCCESS ? std::min(values.size(), static_cast<std::size_t>(count)) : 0);
    return values;
  }

  /// False if cuDNN does not support what it describes.
  [[nodiscard]] bool finalize() const {
    const cudnnStatus_t status = cudnn().cudnnBackendFinalize(get());
    if (is_fault_of_machine(status)) check(status);
    return status == CUDNN_STATUS_SUCCESS;
  }

 private:
  Owned<cudnnBackendDescriptor_t> handle_{
      [](cudnnBackendDescriptor_t given) { cudnn().cudnnBackendDestroyDescriptor(given); }};
};

/// A tensor's identifier is the index of the node's input, or this.
constexpr int64_t output_id = 4;

cudnnDataType_t library_type(DataType type) {
  if (is_half(type)) return type == DataType::float16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
  return type == DataType::int8 ? CUDNN_DATA_INT8 : CUDNN_DATA_FLOAT;
}

class CudnnLaunch final : public runtime::Launch {
 public:
  bool plan(Session& session, const ir::Node& node, SymbolValues symbols, bool fused, int rank) {
    auto& planner = session.cudnn.get<Handle>();
    const std::scoped_lock lock(planner.mutex);
    const DataType type = node.inputs[0].element();
    operands_ = library_type(type);
    sums_ = library_type(library_sums_type(node));
    const std::vector<cudnnBackendDescriptor_t> operations = describe(node, symbols, fused);
    if (!is_valid_) return false;
    auto* const graph = keep(Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
                                 .set_all(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, operations)
                                 .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, planner.handle.get()));
    const bool is_exact = type == DataType::float32 && !uses_tensor_cores(node, session.options.precision);
    for (const auto mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
      if (!is_valid_) break;
      for (auto* const configuration : suggestions(graph, mode)) {
        if (is_acceptable(configuration, is_exact, passes::has_plain_sums(node)) &&
            make_plan(configuration, planner.handle.get(), session.options.workspace_bytes) && rank-- == 0) {
          return true;
        }
      }
    }
    return false;
  }

  void run(runtime::Queue& runtime_queue, const runtime::Arguments& arguments) const override {
    Queue& queue = Queue::of(runtime_queue);
    std::vector<void*> addresses;
    for (const int64_t id : ids_) {
      addresses.push_back(id == output_id ? arguments.outputs[0] : arguments.inputs[static_cast<std::size_t>(id)]);
    }
    Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.set_all(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, ids_)
        .set_all(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses)
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, arguments.workspace);
    check(cudnn().cudnnBackendFinalize(pack.get()));
    queue.call_library([&](CUstream stream) {
      cudnnHandle_t handle = queue.cudnn().get<Handle>().handle.get();
      check(cudnn().cudnnSetStream(handle, stream));
      const std::scoped_lock lock(mutex_);
      check(cudnn().cudnnBackendExecute(handle, plan_.get(), pack.get()));
    });
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }

 private:
  cudnnBackendDescriptor_t keep(Descriptor& descriptor) {
    is_valid_ = is_valid_ && descriptor.finalize();
    return parts_.emplace_back(std::move(descriptor)).get();
  }

  /// From a channels-last shape. Identifiers above the output's are intermediate results.
  cudnnBackendDescriptor_t tensor(Shape shape, int64_t id) {
    if (shape.size() == 3) shape.insert(shape.begin() + 1, 1);
    Shape strides = evaluate(dense_strides(to_dims(shape)), {});
    for (Shape* list : {&shape, &strides}) std::rotate(list->begin() + 1, list->end() - 1, list->end());
    const bool is_virtual = id > output_id;
    const cudnnDataType_t stored = id < 2 ? operands_ : sums_;
    if (!is_virtual) ids_.push_back(id);
    return keep(Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
                    .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, is_virtual ? CUDNN_DATA_FLOAT : stored)
                    .set_all(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, shape)
                    .set_all(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, strides)
                    .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
                    .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, int64_t{runtime::buffer_alignment})
                    .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, is_virtual));
  }

  cudnnBackendDescriptor_t convolution(const ir::Node& node, SymbolValues symbols) {
    const ir::Sliding sliding = ir::Sliding::of(node);
    const auto planar = [](Shape values, int64_t neutral) {
      if (values.size() == 1) values.insert(values.begin(), neutral);
      return values;
    };
    return keep(
        Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
            .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE,
                 operands_ == CUDNN_DATA_INT8 ? CUDNN_DATA_INT32 : CUDNN_DATA_FLOAT)
            .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
            .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{std::ssize(planar(sliding.strides, 1))})
            .set_all(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64,
                     planar(evaluate(sliding.before, symbols), 0))
            .set_all(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64,
                     planar(evaluate(sliding.after, symbols), 0))
            .set_all(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, planar(sliding.dilations, 1))
            .set_all(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, planar(sliding.strides, 1)));
  }

  /// The convolution, then residual, bias and ReLU: the order that the precompiled engines know.
  std::vector<cudnnBackendDescriptor_t> describe(const ir::Node& node, SymbolValues symbols, bool fused) {
    const Shape shape = evaluate(node.type().shape, symbols);
    Shape bias_shape(shape.size(), 1);
    bias_shape.back() = shape.back();
    std::vector<cudnnBackendDescriptor_t> addends;  // null stands for the ReLU
    if (fused && terms_of(node).residual) addends.push_back(tensor(shape, ir::ProductInput::residual));
    if (fused && terms_of(node).bias) addends.push_back(tensor(bias_shape, ir::ProductInput::bias));
    if (fused && terms_of(node).activation) addends.push_back(nullptr);

    auto remaining = std::ssize(addends);
    auto* result = tensor(shape, output_id + remaining);
    std::vector<cudnnBackendDescriptor_t> operations = {
        keep(Descriptor(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
                 .link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, tensor(evaluate(node.inputs[0].shape(), symbols), 0))
                 .link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, tensor(evaluate(node.inputs[1].shape(), symbols), 1))
                 .link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, result)
                 .link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, convolution(node, symbols))
                 .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, 1.0F)
                 .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, 0.0F))};
    for (auto* const addend : addends) {
      auto* const pointwise = keep(Descriptor(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
                                       .set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE,
                                            addend != nullptr ? CUDNN_POINTWISE_ADD : CUDNN_POINTWISE_RELU_FWD)
                                       .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT));
      Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
      operation.link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, pointwise)
          .link(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, result);
      if (addend != nullptr) operation.link(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, addend);
      result = tensor(shape, output_id + --remaining);
      operations.push_back(keep(operation.link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result)));
    }
    return operations;
  }

  std::vector<cudnnBackendDescriptor_t> suggestions(cudnnBackendDescriptor_t graph, cudnnBackendHeurMode_t mode) {
    Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristics.link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
    if (!heuristics.finalize()) return {};
    std::vector<cudnnBackendDescriptor_t> configurations(24);
    for (auto*& configuration : configurations)
      configuration = parts_.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).get();
    return heuristics.read(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, configurations);
  }

  /// `is_exact` rules out tensor cores, on which float32 is rounded to TF32.
  static bool is_winograd(cudnnBackendNumericalNote_t note) {
    return note == CUDNN_NUMERICAL_NOTE_WINOGRAD || note == CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4 ||
           note == CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6 || note == CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13;
  }

  static bool is_acceptable(cudnnBackendDescriptor_t configuration, bool is_exact, bool has_plain_sums) {
    const Descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    cudnnBackendDescriptor_t raw = engine.get();
    int64_t count = 0;
    check(cudnn().cudnnBackendGetAttribute(configuration, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                                           &count, static_cast<void*>(&raw)));
    const auto behaviours = engine.read(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
                                        std::vector<cudnnBackendBehaviorNote_t>(CUDNN_BEHAVIOR_NOTE_TYPE_COUNT));
    const auto notes = engine.read(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                                   std::vector<cudnnBackendNumericalNote_t>(CUDNN_NUMERICAL_NOTE_TYPE_COUNT));
    return std::ranges::count(behaviours, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) == 0 &&
           std::ranges::none_of(notes, [&](cudnnBackendNumericalNote_t note) {
             return note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC || note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
                    note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION || note == CUDNN_NUMERICAL_NOTE_FFT ||
                    (is_exact && note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE) || (has_plain_sums && is_winograd(note));
           });
  }

  bool make_plan(cudnnBackendDescriptor_t configuration, cudnnHandle_t handle, std::size_t most_workspace) {
    plan_ = Descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    plan_.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
        .link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration);
    if (!plan_.finalize()) return false;
    const Shape bytes = plan_.read(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, Shape(1));
    workspace_bytes_ = static_cast<std::size_t>(bytes.at(0));
    return workspace_bytes_ <= most_workspace;
  }

  cudnnDataType_t operands_ = CUDNN_DATA_FLOAT;
  cudnnDataType_t sums_ = CUDNN_DATA_FLOAT;  // and the bias and the residual
  bool is_valid_ = true;
  std::vector<Descriptor> parts_;
  std::vector<int64_t> ids_;
  Descriptor plan_{CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR};
  std::size_t workspace_bytes_ = 0;
  mutable std::mutex mutex_;
};

class CudnnTactic final : public LibraryTactic {
 public:
  CudnnTactic(const Site& site, const Finish& finish, int rank) : LibraryTactic("cudnn", site, finish, rank) {}

  [[nodiscard]] std::string library_version() const override { return std::to_string(cudnn().cudnnGetVersion()); }

 private:
  [[nodiscard]] std::unique_ptr<runtime::Launch> plan_call(SymbolValues symbols, bool fused, int rank) const override {
    auto launch = std::make_unique<CudnnLaunch>();
    if (!launch->plan(session(), node(), symbols, fused, rank)) return nullptr;
    return launch;
  }
};

}  // namespace

void offer_cudnn(const Site& site, Tactics& tactics) {
  const ir::Node& node = site.node;
  if (!is_conv(node) || node.inputs[0].rank() > 5) return;
  if (is_8_bit_product(node)) {
    // As with cuBLASLt, the sums' way through memory cannot beat Hopper's own kernel.
    if (node.inputs[0].element() == DataType::int8 && node.attributes.integer("groups") == 1 &&
        (tactics.empty() || !site.session.gpu.has_wgmma))
      tactics.push_back(std::make_unique<CudnnTactic>(site, Finish(site, false), 0));
    return;
  }
  if (!is_half(node.type().element) && node.type().element != DataType::float32) return;
  const ir::ProductTerms terms = terms_of(node);
  std::optional<Finish> fused;
  std::optional<Finish> apart;
  if (terms.activation.value_or(ir::Scalar::relu) == ir::Scalar::relu) fused.emplace(site, true);
  if (terms.has_epilogue()) apart.emplace(site, false);
  // Each suggestion costs tens of milliseconds to load, so there are fewer where our own kernels compete.
  const int ranks = tactics.empty() ? 4 : 2;
  for (int rank = 0; rank < ranks; ++rank) {
    if (fused) tactics.push_back(std::make_unique<CudnnTactic>(site, *fused, rank));
    if (apart && rank < ranks / 2) tactics.push_back(std::make_unique<CudnnTactic>(site, *apart, rank));
  }
}

}  // namespace propfan::cuda
