// Choosing the sizes to tune for, where nobody has given them.
#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"

namespace propfan::runtime {

using Requirements = std::vector<const ir::Requirement*>;

/// Whether a node other than an input defines one of the symbols.
bool depends_on_data(const ir::Graph& graph, std::span<const int> symbols);
bool depends_on_data(const ir::Graph& graph, const Dim& dim);

/// The requirements that depend on nothing but the sizes of the graph's inputs.
Requirements input_requirements(const ir::Graph& graph);

/// Null if all hold.
const ir::Requirement* first_unmet(const Requirements& requirements, SymbolValues symbols);

/// Changes the `free` symbols, one at a time, until the requirements hold. Returns whether it found such values.
bool satisfy(const Requirements& requirements, std::span<const int> free, std::span<std::int64_t> symbols);

}  // namespace propfan::runtime
