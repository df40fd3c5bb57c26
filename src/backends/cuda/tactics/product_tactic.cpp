// Packing a product's weights, and the definitions and parameters that every main loop takes.
#include "backends/cuda/tactics/product_tactic.h"

#include <algorithm>

#include "backends/cuda/passes/fold_norms.h"
#include "backends/cuda/tactics/terms.h"
#include "ir/joined_part.h"
#include "passes/fuse/absorb_regions.h"

namespace propfan::cuda {
namespace {

using std::int64_t;

/// Of the region's inputs that are most likely read in the order of its result: those of that size, those with an
/// element for each column, and a few numbers.
std::string prefetches(const ir::Node* region) {
  std::string calls;
  for (std::size_t i = ir::ProductInput::extras; region != nullptr && i < region->inputs.size(); ++i) {
    const Dim count = product(region->inputs[i].shape());
    if (region->inputs[i].is(ir::Op::View)) continue;
    if (count == product(region->type().shape)) {
      calls += text(" ending.prefetch(in{});", i);
    } else if (count == region->type().shape.back()) {
      calls += text(" ending.prefetch_columns(in{});", i);
    } else if (count.lower() > 0 && count.upper() <= 16) {
      calls += text(" prefetch_line(in{});", i);
    }
  }
  return calls;
}

}  // namespace

ProductJob::ProductJob(const Site& site)
    : session(site.session),
      node(site.node),
      region(site.region),
      terms(terms_of(site.node)),
      problem(ProductProblem::of(site.node).value_or(ProductProblem{})),
      epilogue(InlineFunction::epilogue(site)),
      result(site.whole().node.type().element),
      gated(region != nullptr && passes::is_gate(*region)),
      guard(session.register_guard(site.whole().node)),
      norm(problem.groups == 1 ? site.norm : nullptr),
      stores_moments(problem.groups == 1 && site.stores_moments) {}

int64_t ProductJob::staged_bytes(int64_t columns) const {
  // A warp's eight short rows are nearly adjacent as they are.
  return problem.is_ragged() && problem.width > 8 ? 8 * (columns + 8) * static_cast<int64_t>(size_of(result)) : 0;
}

ProductTactic::ProductTactic(std::string name, const Site& site, std::shared_ptr<const ProductJob> job,
                             int64_t warp_columns, const Packing& packing)
    : ReversibleTactic(std::move(name)),
      job_(std::move(job)),
      packing_(packing),
      adjacent_(size_of(job_->result) == 1 && job_->problem.width % 16 == 0 && warp_columns % 64 == 0 ? 16 : 8),
      is_narrow_(job_->epilogue.fits_32_bits(site.typical)),
      packer_(site.session.compiler.from_file("pack.cuh", "pack_for_tensor_cores",
                                              text("using Type = {};", type_name(job_->problem.type)))) {}

int64_t ProductTactic::packed_width() const {
  return job_->problem.groups * round_up(job_->problem.group_width(), 4 * adjacent_);
}

// The last tile of the last row reads past the last column.
std::size_t ProductTactic::band_bytes(int64_t width) const {
  return static_cast<std::size_t>(((packing_.rows * width) + 256) * 128);
}

std::string ProductTactic::packed_form() const {
  return text("product {} {} {} {} {}", to_string(core_of(job_->node)->op), job_->problem.groups, packing_.taps,
              adjacent_, job_->gated);
}

void ProductTactic::pack(Queue& queue, const void* weights, void* packed) const {
  const ProductProblem& problem = job_->problem;
  const auto count = static_cast<int64_t>(packed_bytes() / 16);
  const int64_t depth = problem.taps * problem.channels;
  const bool by_filters = is_conv(job_->node);
  const KernelCall call{&packer_,
                        threads_for(count),
                        {Parameter::pointer(weights), Parameter::pointer(packed), count, packed_width(), problem.width,
                         packing_.taps, depth / packing_.taps, by_filters ? depth : 1, by_filters ? 1 : problem.width,
                         adjacent_, problem.groups, job_->gated ? 1 : 0}};
  call.run(queue);
}

ProductKernel ProductTactic::make_kernel(const char* file, Definitions own, const TileShape& tile,
                                         SymbolValues typical) const {
  const ir::Node& node = job_->node;
  const ir::ProductTerms& terms = job_->terms;
  const auto type_of = [&](ir::Expr term) { return term ? term.element() : job_->result; };
  const int64_t residual_bytes =
      tile.warp_slabs * tile.warp_columns / 2 * static_cast<int64_t>(size_of(type_of(terms.residual)));
  const NormPrologue* const norm = job_->norm;
  const int64_t slots = norm != nullptr ? norm->norm->type().shape.back().constant() / moment_columns : 0;
  int64_t spare_bytes = tile.spare_bytes;
  const auto reserve = [&](int64_t bytes) {
    const bool fits = bytes <= spare_bytes;
    spare_bytes -= fits ? bytes : 0;
    return fits;
  };
  own.type("Type", job_->result);
  own.type("BiasType", norm != nullptr ? job_->problem.type : type_of(terms.bias));
  own.type("ResidualType", type_of(terms.residual));
  own.line(text("using Sum = {};", wide_name(job_->problem.type)));
  own.number("tile_rows", tile.rows);
  own.number("tile_columns", tile.columns);
  own.number("slabs", tile.warp_slabs);
  own.number("columns", tile.warp_columns);
  own.number("adjacent", adjacent_);
  own.flag("grouped", job_->problem.groups > 1);
  own.flag("ragged", job_->problem.is_ragged());
  own.flag("staging", job_->staged_bytes(tile.warp_columns) != 0);
  define_terms(own, node);
  own.flag("early_columns", norm != nullptr && reserve(tile.warp_columns / 2));
  own.flag("early_residual", terms.residual && reserve(residual_bytes));
  // A small tile's loop is over soon, and starts with a wait.
  own.flag("holds_moments", norm != nullptr && tile.rows > 64 && reserve(16 * tile.warp_slabs * divide_up(slots, 4)));
  own.flag("stores_moments", job_->stores_moments);
  own.flag("norms_operand", norm != nullptr && norm->input == 0);
  own.flag("norms_residual", norm != nullptr && norm->input != 0);
  own.number("norm_slots", std::max<int64_t>(slots, 1));
  own.flag("centre", norm != nullptr && norm->norm->attributes.flag("centre"));
  own.real("epsilon", norm != nullptr ? norm->norm->attributes.real("epsilon") : 0);
  own.flag("has_activation", terms.activation.has_value());
  own.flag("has_epilogue", job_->region != nullptr);
  own.flag("gated", job_->gated);
  own.flag("guarded", job_->guard != 0);
  own.line("#define PREFETCH_EXTRAS(ending)" + prefetches(job_->region));
  ProductKernel kernel{.file = file, .definitions = input_definition(node) + own.source(), .typical = nullptr};
  kernel.typical = &compile(kernel, typical);
  return kernel;
}

const Function& ProductTactic::compile(const ProductKernel& kernel, SymbolValues symbols) const {
  return job_->session.compiler.from_file(kernel.file, "product",
                                          kernel.definitions + job_->epilogue.definitions(symbols));
}

int64_t ProductTactic::tiles_across(Band band, int64_t columns) const {
  return std::min(job_->problem.tiles_across(columns) - (band.first / columns),
                  job_->problem.groups * divide_up(band.width / job_->problem.groups, columns));
}

ProductParams ProductTactic::common_params(std::span<const PlaneAxis> axes, Band band, SymbolValues symbols) const {
  const ProductProblem& problem = job_->problem;
  const auto value = [&](const Dim& dim) { return static_cast<int>(dim.evaluate(symbols)); };
  const auto axis = [&](std::size_t i) -> ProductParams::Axis {
    if (i >= axes.size()) return {};
    return {.positions = value(axes[i].output),
            .taps = value(axes[i].kernel),
            .stride = value(axes[i].stride),
            .padding = value(axes[i].before),
            .dilation = value(axes[i].dilation),
            .by_positions = Divisor::of(value(axes[i].output)),
            .by_taps = Divisor::of(axes[i].kernel)};
  };
  const std::optional<ir::JoinedPart> part = ir::JoinedPart::of(job_->node);
  return {.height = value(problem.height),
          .width = value(problem.width),
          .result_pitch = value(part ? part->pitch : problem.width / (job_->gated ? 2 : 1)),
          .residual_pitch = value(pitch_of(job_->terms.residual, problem.width)),
          .first_column = value(band.first),
          .packed_width = value(band.width),
          .group_width = value(problem.group_width()),
          .packed_group_width = value(packed_width() / problem.groups),
          .group_channels = value(problem.channels),
          .x = axis(0),
          .y = axis(1),
          .z = axis(2),
          .backwards = backwards(),
          .terms = code_terms(job_->terms),
          .guard = job_->guard};
}

void ProductTactic::set_tiles(ProductParams& params, int64_t down, int64_t across, int64_t columns) {
  params.tiles_down = static_cast<int>(down);
  params.tiles_across = static_cast<int>(across);
  const bool down_first = params.width > params.height;
  params.by_line = Divisor::of(down_first ? down : across);
  params.by_last_band = Divisor::of((down_first ? across : down) % ProductParams::band);
  params.by_group_tiles = Divisor::of(divide_up(params.group_width, columns));
}

KernelCall ProductTactic::make_call(const ProductKernel& kernel, std::shared_ptr<const ProductParams> params,
                                    std::vector<Parameter> own, SymbolValues symbols) const {
  own.insert(own.end(),
             {Parameter::input(1), Parameter::input(ir::ProductInput::bias),
              Parameter::input(ir::ProductInput::residual), Parameter::input(ir::ProductInput::scale),
              Parameter::output(), Parameter::input(moments_input), job_->norm != nullptr ? job_->norm->gain() : 0,
              job_->stores_moments ? Parameter::output(1) : 0, Parameter::reports()});
  KernelCall call{
      .function = !is_narrow_ || job_->epilogue.fits_32_bits(symbols) ? kernel.typical : &compile(kernel, symbols),
      .geometry = {},
      .parameters = std::move(own),
      .structure = std::move(params)};
  job_->epilogue.add_parameters(call, symbols);
  return call;
}

}  // namespace propfan::cuda
