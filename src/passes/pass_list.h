// Running a list of passes, with a dump after each.
#pragma once

#include <functional>
#include <initializer_list>
#include <string_view>
#include <utility>

#include "ir/graph.h"

namespace propfan::passes {

struct Pass {
  const char* name;
  std::function<ir::GraphPtr(const ir::Graph&)> run;
};

/// The pass `function(graph, arguments…)`.
template <class Function, class... Arguments>
auto with(Function function, Arguments&&... arguments) {
  return [function, ... held = std::forward<Arguments>(arguments)](const ir::Graph& graph) {
    return function(graph, held...);
  };
}

/// Holds one graph at a time, so that weights which a pass has replaced are freed. `owned` is null, or is `first`.
ir::GraphPtr run_passes(const ir::Graph& first, std::initializer_list<Pass> passes, ir::GraphPtr owned = nullptr);

/// For a pass that is in no list: returns its result, after dumping it if dumps are on.
ir::GraphPtr after(std::string_view pass, ir::GraphPtr graph);

}  // namespace propfan::passes
