// What an engine can say of its inputs and outputs without a run.
#pragma once

#include "engine/engine_impl.h"

namespace propfan::engine {

std::vector<Port> describe_ports(const std::vector<ir::Port>& ports, const std::map<std::string, IoFormat>& io);
/// The symbols for inputs of these shapes, which are checked as a run would check them.
std::vector<std::int64_t> symbols_for(const Engine::Impl& engine, std::map<std::string, Shape> shapes);
/// As Engine::output_shapes.
Named<std::optional<Shape>> output_shapes(const Engine::Impl& engine, const std::map<std::string, Shape>& inputs);

}  // namespace propfan::engine
