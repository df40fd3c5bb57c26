// Describing a program's steps to the user.
#pragma once

#include "propfan/layer.h"
#include "runtime/program.h"

namespace propfan::runtime {

/// A node that has no kernel: the runtime or the evaluator runs it, or it is not compiled.
Layer describe_layer(const ir::Node& node);
Layer describe_layer(const Task& task);

/// Every step in order; the steps of an If's or a Loop's graphs follow that node.
std::vector<Layer> list_layers(const Program& program);
/// The same for a graph that is compiled for no device.
std::vector<Layer> list_layers(const ir::Graph& graph);

}  // namespace propfan::runtime
