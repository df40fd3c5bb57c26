// Answers ONNX Runtime's two questions: which nodes do you take, and how do they run.
#include "provider/provider.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

#include "provider/fused_node.h"
#include "provider/partition.h"

namespace propfan::provider {
namespace {

/// ONNX Runtime keeps a provider's options among the session's, after "ep." and its name in lower case.
std::map<std::string, std::string> options_of(std::string name, const OrtSessionOptions* session) {
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  const std::string prefix = "ep." + name + ".";
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(session, &entries));
  std::map<std::string, std::string> options;
  for (const auto& [key, value] : Ort::KeyValuePairs(entries).GetKeyValuePairs()) {
    if (key.starts_with(prefix)) options.emplace(key.substr(prefix.size()), value);
  }
  return options;
}

}  // namespace

Provider::Provider(const char* name, Device device, const OrtSessionOptions* options, const OrtLogger* logger)
    : OrtEp{}, name_(name), logger_(logger), settings_(read_settings(options_of(name, options), device)) {
  if (!settings_.ignored.empty()) {
    log(logger_, ORT_LOGGING_LEVEL_INFO, fmt::format("Propfan has no use for {}", fmt::join(settings_.ignored, ", ")));
  }
  ort_version_supported = ORT_API_VERSION;
  GetName = [](const OrtEp* self) noexcept { return static_cast<const Provider*>(self)->name_; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) noexcept {
    return to_status([&] { static_cast<Provider*>(self)->claim(Ort::ConstGraph(graph), claims); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** nodes, std::size_t count,
               OrtNodeComputeInfo** results, OrtNode** /*context_nodes*/) noexcept {
    return to_status([&] {
      const Settings& settings = static_cast<Provider*>(self)->settings_;
      std::vector<std::unique_ptr<FusedNode>> made;
      for (std::size_t i = 0; i < count; ++i) {
        made.push_back(std::make_unique<FusedNode>(Ort::ConstGraph(graphs[i]), Ort::ConstNode(nodes[i]), settings));
      }
      for (std::size_t i = 0; i < count; ++i) results[i] = made[i].release();
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp* /*self*/, OrtNodeComputeInfo** nodes, std::size_t count) noexcept {
    for (std::size_t i = 0; i < count; ++i) delete static_cast<FusedNode*>(nodes[i]);
  };
}

void Provider::claim(const Ort::ConstGraph& graph, OrtEpGraphSupportInfo* claims) const {
  // An If, a Loop or a Scan is taken whole, with the graph that it is in.
  if (graph.GetParentNode() != nullptr) return;
  const OrtNodeFusionOptions fusion = {.ort_version_supported = ORT_API_VERSION, .drop_constant_initializers = true};
  for (const Nodes& group : partition(graph, settings_.excluded_operators, logger_)) {
    const std::vector<const OrtNode*> nodes(group.begin(), group.end());
    Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(claims, nodes.data(), nodes.size(), &fusion));
  }
}

}  // namespace propfan::provider
