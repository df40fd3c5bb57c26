// What the tactics of all main loops share: the host's side of kernels/product/{params,scheduler,epilogue}.cuh.
#pragma once

#include <limits>

#include "backends/cuda/codegen/inline_function.h"
#include "backends/cuda/kernels/product/params.cuh"
#include "backends/cuda/tactics/definitions.h"
#include "backends/cuda/tactics/prepared_operands.h"
#include "backends/cuda/tactics/product_problem.h"

namespace propfan::cuda {

/// What all the tactics of a node have in common. The node `suits_product_kernel`.
struct ProductJob {
  explicit ProductJob(const Site& site);

  /// The shared memory through which a warp with so many columns stores ragged rows.
  [[nodiscard]] std::int64_t staged_bytes(std::int64_t columns) const;

  Session& session;
  const ir::Node& node;
  const ir::Node* region;
  ir::ProductTerms terms;
  ProductProblem problem;
  InlineFunction epilogue;
  DataType result;
  bool gated;  // then a warp's columns must be a multiple of 64
  int guard;
  const NormPrologue* norm;
  bool stores_moments;
};

/// A main loop with all its constants.
struct ProductKernel {
  const char* file;
  std::string definitions;  // apart from the generated epilogue's
  const Function* typical;
};

class ProductTactic : public ReversibleTactic {
 public:
  /// How the depth of each column is packed.
  struct Packing {
    std::int64_t taps;  // equal parts, each of which starts a new row
    std::int64_t rows;  // of 128 bytes
  };

  /// A band of an ungrouped product's columns, whose weights are packed by themselves. The last may be narrower.
  struct Band {
    static constexpr std::int64_t step = 3840;  // which all tiles divide

    std::int64_t first = 0;
    std::int64_t width = 0;  // as packed
  };

  [[nodiscard]] std::unique_ptr<runtime::Launch> plan(SymbolValues symbols) const final {
    return plan_band(symbols, {0, packed_width()});
  }
  [[nodiscard]] virtual std::unique_ptr<runtime::Launch> plan_band(SymbolValues symbols, Band band) const = 0;

  [[nodiscard]] std::int64_t packed_width() const;
  [[nodiscard]] std::size_t band_bytes(std::int64_t width) const;

  [[nodiscard]] bool uses_moments() const final { return job_->norm != nullptr || job_->stores_moments; }
  [[nodiscard]] std::size_t packed_bytes() const final { return band_bytes(packed_width()); }
  [[nodiscard]] std::string packed_form() const final;
  void pack(Queue& queue, const void* weights, void* packed) const final;

 protected:
  static constexpr std::int64_t most_rows = std::numeric_limits<int>::max() - 1024;

  /// A tile, as the scheduler and the epilogue see it.
  struct TileShape {
    std::int64_t rows;
    std::int64_t columns;
    std::int64_t warp_slabs;  // of 16 rows
    std::int64_t warp_columns;
    std::int64_t spare_bytes;  // of a thread's registers, for what the epilogue loads early
  };

  ProductTactic(std::string name, const Site& site, std::shared_ptr<const ProductJob> job, std::int64_t warp_columns,
                const Packing& packing);

  [[nodiscard]] const ProductJob& job() const { return *job_; }
  [[nodiscard]] const Function& packer() const { return packer_; }

  /// `own` are the main loop's definitions.
  [[nodiscard]] ProductKernel make_kernel(const char* file, Definitions own, const TileShape& tile,
                                          SymbolValues typical) const;
  [[nodiscard]] std::int64_t tiles_across(Band band, std::int64_t columns) const;
  /// All that does not depend on the tile.
  [[nodiscard]] ProductParams common_params(std::span<const PlaneAxis> axes, Band band, SymbolValues symbols) const;
  /// Adds how many tiles of so many `columns` there are.
  static void set_tiles(ProductParams& params, std::int64_t down, std::int64_t across, std::int64_t columns);
  /// With no geometry yet. The main loop's `own` parameters follow ProductParams, and the common ones follow them.
  [[nodiscard]] KernelCall make_call(const ProductKernel& kernel, std::shared_ptr<const ProductParams> params,
                                     std::vector<Parameter> own, SymbolValues symbols) const;

 private:
  [[nodiscard]] const Function& compile(const ProductKernel& kernel, SymbolValues symbols) const;

  std::shared_ptr<const ProductJob> job_;
  Packing packing_;
  std::int64_t adjacent_;
  bool is_narrow_;  // whether the epilogue has 32-bit indices at the typical sizes
  const Function& packer_;
};

}  // namespace propfan::cuda
