// Adding and updating nodes.
#include "backends/cuda/driver/cuda_graph.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/error.h"

namespace propfan::cuda {
namespace {

constexpr CUgraphEdgeData early_launch{.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                       .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};

/// The attributes of a library's kernel that bear on how its blocks run.
constexpr std::array kernel_attributes = {CU_LAUNCH_ATTRIBUTE_COOPERATIVE, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                          CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE};

void check_read(CUresult result) { check(result, "read a captured call"); }
void check_added(CUresult result) { check(result, "add to a graph"); }
void check_patched(CUresult result) { check(result, "patch a graph"); }

CUgraphNodeType type_of(CUgraphNode node) {
  CUgraphNodeType type{};
  check_read(driver().cuGraphNodeGetType(node, &type));
  return type;
}

/// For the same kernel in `context`.
CUDA_KERNEL_NODE_PARAMS kernel_of(CUgraphNode node, CUcontext context) {
  CUDA_KERNEL_NODE_PARAMS kernel{};
  check(driver().cuGraphKernelNodeGetParams(node, &kernel), "read a captured kernel");
  if (kernel.kern != nullptr) kernel.func = nullptr;
  kernel.ctx = context;
  return kernel;
}

CUlaunchAttributeValue attribute_of(CUgraphNode node, CUlaunchAttributeID attribute) {
  CUlaunchAttributeValue value{};
  check(driver().cuGraphKernelNodeGetAttribute(node, attribute, &value), "read an attribute of a captured kernel");
  return value;
}

CUDA_MEMSET_NODE_PARAMS memset_of(CUgraphNode node) {
  CUDA_MEMSET_NODE_PARAMS memset{};
  check_read(driver().cuGraphMemsetNodeGetParams(node, &memset));
  return memset;
}

CUDA_MEMCPY3D memcpy_of(CUgraphNode node) {
  CUDA_MEMCPY3D memcpy{};
  check_read(driver().cuGraphMemcpyNodeGetParams(node, &memcpy));
  return memcpy;
}

/// All but the root, which stands for the work before.
std::vector<CUgraphNode> nodes_after_root(CUgraph graph) {
  std::size_t count = 1;
  CUgraphNode root = nullptr;
  check_read(driver().cuGraphGetRootNodes(graph, &root, &count));
  check_read(driver().cuGraphGetNodes(graph, nullptr, &count));
  std::vector<CUgraphNode> nodes(count);
  check_read(driver().cuGraphGetNodes(graph, nodes.data(), &count));
  std::erase(nodes, root);
  return nodes;
}

}  // namespace

CudaGraph::CudaGraph(const Gpu& gpu) : gpu_(gpu) { check(driver().cuGraphCreate(graph_.put(), 0), "make a graph"); }

void CudaGraph::add_edge(CUgraphNode from, CUgraphNode to, CUgraphEdgeData kind) {
  check_added(driver().cuGraphAddDependencies(graph_.get(), &from, &to, &kind, 1));
}

void CudaGraph::follow_leaves(CUgraphNode node, CUgraphEdgeData kind) {
  std::ranges::sort(leaves);
  leaves.erase(std::ranges::unique(leaves).begin(), leaves.end());
  const auto is_kernel = [](CUgraphNode leaf) { return type_of(leaf) == CU_GRAPH_NODE_TYPE_KERNEL; };
  if (!std::ranges::all_of(leaves, is_kernel)) kind = {};
  for (CUgraphNode leaf : leaves) add_edge(leaf, node, kind);
}

void CudaGraph::put_kernel(CUfunction function, const Geometry& geometry, void** parameters) {
  const auto [x, y, z] = geometry.grid;
  const CUDA_KERNEL_NODE_PARAMS kernel{function, x, y, z, geometry.threads, 1, 1, geometry.shared_bytes, parameters};
  const std::size_t step = next_step_++;
  if (executable_.get() != nullptr) {
    return check_patched(driver().cuGraphExecKernelNodeSetParams(executable_.get(), steps_.at(step).at(0), &kernel));
  }
  CUgraphNode node = nullptr;
  check_added(driver().cuGraphAddKernelNode(&node, graph_.get(), nullptr, 0, &kernel));
  geometry.for_each_attribute([&](const CUlaunchAttribute& attribute) {
    check_added(driver().cuGraphKernelNodeSetAttribute(node, attribute.id, &attribute.value));
  });
  // Two grids whose blocks wait for each other must not each hold part of the GPU.
  if (std::exchange(takes_turn_, false) || geometry.together) {
    if (last_turn_ != nullptr) leaves.push_back(last_turn_);
    last_turn_ = node;
  }
  follow_leaves(node, gpu_.has_early_launch && !geometry.together ? early_launch : CUgraphEdgeData{});
  leaves = steps_.emplace_back(1, node);
}

CUgraphNode CudaGraph::add_copy(CUgraphNode original) {
  CUgraphNode copy = nullptr;
  const CUgraphNodeType type = type_of(original);
  if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
    const CUDA_KERNEL_NODE_PARAMS kernel = kernel_of(original, gpu_.context);
    check_added(driver().cuGraphAddKernelNode(&copy, graph_.get(), nullptr, 0, &kernel));
    for (const CUlaunchAttributeID attribute : kernel_attributes) {
      const CUlaunchAttributeValue value = attribute_of(original, attribute);
      if (std::ranges::equal(value.pad, attribute_of(copy, attribute).pad)) continue;
      check_added(driver().cuGraphKernelNodeSetAttribute(copy, attribute, &value));
    }
  } else if (type == CU_GRAPH_NODE_TYPE_MEMSET) {
    const CUDA_MEMSET_NODE_PARAMS memset = memset_of(original);
    check_added(driver().cuGraphAddMemsetNode(&copy, graph_.get(), nullptr, 0, &memset, gpu_.context));
  } else if (type == CU_GRAPH_NODE_TYPE_MEMCPY) {
    const CUDA_MEMCPY3D memcpy = memcpy_of(original);
    check_added(driver().cuGraphAddMemcpyNode(&copy, graph_.get(), nullptr, 0, &memcpy, gpu_.context));
  } else {
    fail(ErrorCode::device, "a library's call has a graph node of type {}", static_cast<int>(type));
  }
  return copy;
}

void CudaGraph::update_copy(CUgraphNode copy, CUgraphNode original) {
  const CUgraphNodeType type = type_of(original);
  if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
    const CUDA_KERNEL_NODE_PARAMS kernel = kernel_of(original, gpu_.context);
    const CUDA_KERNEL_NODE_PARAMS before = kernel_of(copy, gpu_.context);
    // Another kernel could need other attributes and edges.
    if (kernel.kern != before.kern || kernel.func != before.func) check_patched(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
    check_patched(driver().cuGraphExecKernelNodeSetParams(executable_.get(), copy, &kernel));
  } else if (type == CU_GRAPH_NODE_TYPE_MEMSET) {
    const CUDA_MEMSET_NODE_PARAMS memset = memset_of(original);
    check_patched(driver().cuGraphExecMemsetNodeSetParams(executable_.get(), copy, &memset, gpu_.context));
  } else {
    const CUDA_MEMCPY3D memcpy = memcpy_of(original);
    check_patched(driver().cuGraphExecMemcpyNodeSetParams(executable_.get(), copy, &memcpy, gpu_.context));
  }
}

void CudaGraph::put_library_call(CUgraph captured) {
  const Nodes originals = nodes_after_root(captured);
  const std::size_t step = next_step_++;
  if (executable_.get() != nullptr) {
    if (originals.size() != steps_.at(step).size()) check_patched(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
    for (std::size_t i = 0; i < originals.size(); ++i) update_copy(steps_[step][i], originals[i]);
    return;
  }
  Nodes& copies = steps_.emplace_back();
  if (originals.empty()) return;
  std::map<CUgraphNode, CUgraphNode> copy_of;
  for (CUgraphNode original : originals) copy_of[original] = copies.emplace_back(add_copy(original));

  std::size_t count = 0;
  check_read(driver().cuGraphGetEdges(captured, nullptr, nullptr, nullptr, &count));
  Nodes from(count);
  Nodes to(count);
  std::vector<CUgraphEdgeData> kinds(count);
  check_read(driver().cuGraphGetEdges(captured, from.data(), to.data(), kinds.data(), &count));
  Nodes ends = copies;
  for (std::size_t i = 0; i < count; ++i) {
    if (const auto inside = copy_of.find(from[i]); inside != copy_of.end()) {
      add_edge(inside->second, copy_of.at(to[i]), kinds[i]);
      std::erase(ends, inside->second);
    } else {
      follow_leaves(copy_of.at(to[i]), kinds[i]);
    }
  }
  leaves = std::move(ends);
}

void CudaGraph::instantiate() {
  check(driver().cuGraphInstantiate(executable_.put(), graph_.get(), 0), "instantiate a graph");
}

void CudaGraph::launch(CUstream stream) const {
  check(driver().cuGraphLaunch(executable_.get(), stream), "launch a graph");
}

}  // namespace propfan::cuda
