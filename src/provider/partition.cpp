// Takes what `capability` accepts, and cuts it wherever a path leads through a node that is not taken.
#include "provider/partition.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <unordered_map>

#include "propfan/capability.h"

namespace propfan::provider {
namespace {

constexpr int outside = -1;

bool can_cross(const Ort::ConstValueInfo& value) {
  const OrtTypeInfo* found = nullptr;
  const Ort::Status has_type(Ort::GetApi().GetValueInfoTypeInfo(value, &found));
  const Ort::ConstTypeInfo type(found);
  return found != nullptr && type.GetONNXType() == ONNX_TYPE_TENSOR &&
         is_shared_type(type.GetTensorTypeAndShapeInfo().GetElementType());
}

/// A value on its way between two nodes, given by their places. A port of the graph is `outside`.
struct Edge {
  int from = outside;
  int to = outside;
  Ort::ConstValueInfo value;
};

class Partitioner {
 public:
  Partitioner(const Ort::ConstGraph& graph, const Ort::Logger& logger)
      : nodes_(graph.GetNodes()), is_taken_(nodes_.size(), true), logger_(logger) {
    std::unordered_map<std::string, int> producers;
    for (int place = 0; place < std::ssize(nodes_); ++place) {
      for (const auto& value : reads_of(nodes_[place])) {
        const auto producer = producers.find(value.GetName());
        if (value.IsConstantInitializer()) continue;
        edges_.push_back({producer != producers.end() ? producer->second : outside, place, value});
      }
      for (const auto& value : nodes_[place].GetOutputs()) {
        if (value == nullptr) continue;
        producers.emplace(value.GetName(), place);
        if (value.IsGraphOutput()) edges_.push_back({place, outside, value});
      }
    }
  }

  [[nodiscard]] const Nodes& nodes() const { return nodes_; }

  void leave(std::int64_t place, const std::string& reason) {
    if (place == outside || !is_taken_.at(place)) return;
    is_taken_[place] = false;
    const Ort::ConstNode& node = nodes_[place];
    log(logger_, ORT_LOGGING_LEVEL_INFO,
        fmt::format("Propfan leaves {} (node '{}') to others: {}", node.GetOperatorType(), node.GetName(), reason));
  }

  std::vector<Nodes> groups() {
    // Leaving a node moves the borders, so this goes on until all of them are good.
    for (bool changed = true; changed;) {
      const std::vector<bool> before = is_taken_;
      find_stages();
      for (const Edge& edge : edges_) {
        if (group_of(edge.from) == group_of(edge.to) || can_cross(edge.value)) continue;
        const std::string reason = fmt::format("'{}' is no plain tensor of numbers", edge.value.GetName());
        leave(edge.from, reason);
        leave(edge.to, reason);
      }
      changed = before != is_taken_;
    }
    // A group whose results nobody reads is not worth an engine.
    std::map<int, Nodes> by_stage;
    for (const Edge& edge : edges_) {
      if (group_of(edge.from) != outside && group_of(edge.from) != group_of(edge.to)) by_stage[group_of(edge.from)];
    }
    for (int place = 0; place < std::ssize(nodes_); ++place) {
      if (by_stage.contains(group_of(place))) by_stage[group_of(place)].push_back(nodes_[place]);
    }
    std::vector<Nodes> result;
    for (auto& [stage, nodes] : by_stage) result.push_back(std::move(nodes));
    return result;
  }

 private:
  /// A node's stage is how often a path to it can go from a taken node to another kind. So no path between two taken
  /// nodes of one stage leaves them.
  void find_stages() {
    stages_.assign(nodes_.size(), 0);
    for (const auto& [from, to, value] : edges_) {
      if (from == outside || to == outside) continue;
      stages_[to] = std::max(stages_[to], stages_[from] + (is_taken_[from] && !is_taken_[to] ? 1 : 0));
    }
  }

  [[nodiscard]] int group_of(int place) const {
    return place != outside && is_taken_[place] ? stages_[place] : outside;
  }

  Nodes nodes_;              // in an order in which they can run
  std::vector<Edge> edges_;  // those into a node come before those out of it
  std::vector<bool> is_taken_;
  std::vector<int> stages_;
  const Ort::Logger& logger_;
};

std::vector<Problem> find_problems(const Ort::ConstGraph& graph) {
  Values inputs = graph.GetInputs();
  std::erase_if(inputs, [](const auto& value) { return value.IsConstantInitializer(); });
  Values outputs = graph.GetOutputs();
  std::erase_if(outputs, [](const auto& value) { return value.IsConstantInitializer(); });
  const Model model = write_model(graph, inputs, outputs);
  return capability(std::as_bytes(std::span(model.bytes)), {.external_data_dir = model.external_data_dir}).problems;
}

}  // namespace

std::vector<Nodes> partition(const Ort::ConstGraph& graph, const std::set<std::string>& excluded,
                             const Ort::Logger& logger) {
  Partitioner partitioner(graph, logger);
  if (partitioner.nodes().empty()) return {};
  for (const Problem& problem : find_problems(graph)) partitioner.leave(problem.index, problem.reason);
  for (int place = 0; place < std::ssize(partitioner.nodes()); ++place) {
    const Ort::ConstNode& node = partitioner.nodes()[place];
    if (!node.GetEpName().empty()) partitioner.leave(place, "an earlier provider has taken it");
    if (excluded.contains(node.GetOperatorType())) partitioner.leave(place, "the options exclude it");
  }
  return partitioner.groups();
}

}  // namespace propfan::provider
