// Convolution by oneDNN, on our thread pool. It generates code for each shape, which takes a millisecond or two, and
// fills its vectors better than the matrix kernel does where a group has few output channels.
#include <oneapi/dnnl/dnnl.hpp>
#include <oneapi/dnnl/dnnl_threadpool.hpp>

#include "backends/cpu/conv.h"
#include "backends/cpu/weights.h"
#include "ir/build.h"

namespace propfan::cpu {
namespace {

using Description = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
constexpr auto f32 = dnnl::memory::data_type::f32;

class PoolAdapter final : public dnnl::threadpool_interop::threadpool_iface {
 public:
  explicit PoolAdapter(int threads) : threads_(threads) {}

  [[nodiscard]] int get_num_threads() const override { return threads_; }
  [[nodiscard]] bool get_in_parallel() const override { return busy_; }
  [[nodiscard]] std::uint64_t get_flags() const override { return 0; }
  void wait() override {}
  void parallel_for(int count, const std::function<void(int, int)>& function) override {
    busy_ = true;
    cpu::parallel_for(threads_, count, [&](Index task, int /*slot*/) { function(static_cast<int>(task), count); });
    busy_ = false;
  }

 private:
  int threads_;
  bool busy_ = false;
};

/// Turns oneDNN's exceptions into ours.
template <class Function>
auto checked(const ir::Node& node, const Function& function) {
  try {
    return function();
  } catch (const dnnl::error& error) {
    fail(error.status == dnnl_out_of_memory ? ErrorCode::out_of_memory : ErrorCode::device, "{}: oneDNN {}",
         describe(node), error.what());
  }
}

const dnnl::engine& engine() {
  static const auto* const instance = new dnnl::engine(dnnl::engine::kind::cpu, 0);  // outlives static engines of ours
  return *instance;
}

void execute(int threads, const dnnl::primitive& primitive, const std::unordered_map<int, dnnl::memory>& arguments) {
  PoolAdapter pool(threads);
  const dnnl::stream stream = dnnl::threadpool_interop::make_stream(engine(), &pool);
  // As one task, so that what oneDNN does on the calling thread also has the pool's floating-point mode.
  parallel_for(1, 1, [&](Index /*task*/, int /*slot*/) { primitive.execute(stream, arguments); });
}

dnnl::memory wrap(const Description& description, const void* data) {
  return {description, engine(), const_cast<void*>(data)};
}

class LibraryLaunch final : public runtime::Launch {
 public:
  LibraryLaunch(const Resources& resources, const ir::Node& node, const Geometry& geometry)
      : resources_(resources),
        node_(node),
        activation_(terms_of(node).activation),
        source_({geometry.batch, geometry.input_channels, geometry.input[0], geometry.input[1]}, f32, Tag::nhwc),
        result_({geometry.batch, geometry.output_channels, geometry.output[0], geometry.output[1]}, f32, Tag::nhwc),
        bias_(terms_of(node).bias ? Description({geometry.output_channels}, f32, Tag::a) : Description()) {
    const Index groups = node.attributes.integer("groups");
    const dnnl::memory::dims weights = {groups, geometry.output_channels / groups, geometry.input_channels / groups,
                                        geometry.kernel[0], geometry.kernel[1]};
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
    dnnl_threadpool_interop_set_max_concurrency(resources.threads);  // for primitives that this thread creates
    const dnnl::convolution_forward::primitive_desc choice(
        engine(), dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct, source_,
        {weights, f32, Tag::any}, bias_, result_, geometry.strides,
        {geometry.dilations[0] - 1, geometry.dilations[1] - 1}, geometry.before, geometry.after, attributes);
    convolution_ = dnnl::convolution_forward(choice);
    scratch_ = choice.scratchpad_desc();
    pack({weights, f32, Tag::gohwi}, choice.weights_desc());
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return scratch_.get_size(); }

  void run(runtime::Queue& /*queue*/, const Arguments& arguments) const override {
    checked(node_, [&] {
      execute(resources_.threads, convolution_,
              {{DNNL_ARG_SRC, wrap(source_, floats(arguments, 0))},
               {DNNL_ARG_WEIGHTS, weights_},
               {DNNL_ARG_BIAS, wrap(bias_, floats(arguments, ir::ProductInput::bias))},
               {DNNL_ARG_DST, wrap(result_, result_floats(arguments))},
               {DNNL_ARG_SCRATCHPAD, wrap(scratch_, arguments.workspace)}});
    });
    finish(floats(arguments, ir::ProductInput::residual), result_floats(arguments));
  }

 private:
  /// The layout may depend on the shape. Plans that want the same one share a copy.
  void pack(const Description& from, const Description& to) {
    const Tensor& plain = node_.input(1)->attributes.tensor("value");
    std::string form = "onednn " + to_string(to.get_dims()) + to_string(to.get_strides());
    form += " " + to_string(to.get_inner_blks()) + " " + to_string(to.get_inner_idxs());
    packed_ = resources_.weights.get(plain, form, static_cast<Index>(to.get_size()) / float_bytes, [&](float* packed) {
      const dnnl::memory source = wrap(from, plain.data<const float>());
      const dnnl::memory target = wrap(to, packed);
      execute(resources_.threads, dnnl::reorder(source, target), {{DNNL_ARG_FROM, source}, {DNNL_ARG_TO, target}});
    });
    weights_ = wrap(to, packed_.get());
  }

  /// With our own activations, so that NaN and rounding are as in every other tactic.
  void finish(const float* residual, float* result) const {
    if (residual == nullptr && !activation_) return;
    const Split split(resources_, static_cast<Index>(result_.get_size()) / float_bytes, 0.1);
    split.run([&](Index begin, Index end, int /*slot*/) {
      const std::array<const void*, 2> operands = {result + begin, residual != nullptr ? residual + begin : nullptr};
      if (residual != nullptr) resources_.simd.find_map(ir::Scalar::add)(operands.data(), result + begin, end - begin);
      if (activation_) resources_.simd.find_map (*activation_)(operands.data(), result + begin, end - begin);
    });
  }

  const Resources& resources_;
  const ir::Node& node_;
  std::optional<ir::Scalar> activation_;
  Description source_;
  Description result_;
  Description bias_;
  Description scratch_;
  dnnl::primitive convolution_;
  Packed packed_;
  dnnl::memory weights_;
};

}  // namespace

bool suits_onednn(const Routines& simd, const ir::Node& node) {
  const ir::Expr weights = node.input(1);
  return weights.is(ir::Op::Constant) && weights.rank() <= 4 && weights.dim(-1) != 0 &&
         node.attributes.integer("groups") > 1 &&
         weights.dim(0).constant() / node.attributes.integer("groups") <= simd.lanes;
}

KernelPtr make_onednn(const Resources& resources, const ir::Node& node) {
  const auto plan = [&](SymbolValues symbols) -> LaunchPtr {
    const Geometry geometry(node, symbols, 2);
    if (element_count(geometry.input) == 0) return plan_direct(resources, node, symbols, nullptr);
    return checked(node, [&] { return std::make_unique<LibraryLaunch>(resources, node, geometry); });
  };
  return make_kernel("onednn", plan);
}

std::string onednn_version() {
  const dnnl::version_t* version = dnnl::version();
  return text("oneDNN {}.{}.{}", version->major, version->minor, version->patch);
}

}  // namespace propfan::cpu
