// `propfan capability`
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "cli/arguments.h"
#include "cli/console.h"
#include "cli/destination.h"
#include "cli/extras.h"
#include "cli/json.h"
#include "cli/sources.h"

namespace propfan::cli {
namespace {

namespace fs = std::filesystem;

std::string file_name(const Piece& piece) {
  return fmt::format("{}supported_subgraph-nodes-{}-{}.onnx", piece.supported ? "" : "un", piece.first_node,
                     piece.last_node);
}

Table table_by_node(const std::vector<Problem>& problems) {
  Table rows = {{"Stack trace", "Operator", "Node", "Reason"}};
  for (const Problem& problem : problems) {
    std::string stack;
    for (const std::string& frame : problem.stack) stack += (stack.empty() ? "" : " -> ") + frame;
    rows.push_back({stack, problem.op_type, problem.node, problem.reason});
  }
  return rows;
}

/// Half-open, as in "[[0, 1], [2, 4]]".
std::string describe_ranges(const std::multiset<std::int64_t>& indices) {
  std::string ranges;
  for (auto next = indices.lower_bound(0); next != indices.end();) {
    const std::int64_t first = *next;
    std::int64_t end = first;
    for (; next != indices.end() && *next <= end; ++next) end = *next + 1;
    ranges += fmt::format("{}[{}, {}]", ranges.empty() ? "" : ", ", first, end);
  }
  return "[" + ranges + "]";
}

Table table_by_reason(const std::vector<Problem>& problems) {
  std::map<std::pair<std::string, std::string>, std::multiset<std::int64_t>> groups;
  for (const Problem& problem : problems) groups[{problem.op_type, problem.reason}].insert(problem.index);
  Table rows = {{"Operator", "Count", "Reason", "Nodes"}};
  for (const auto& [key, indices] : groups) {
    rows.push_back({key.first, std::to_string(indices.size()), key.second, describe_ranges(indices)});
  }
  return rows;
}

std::string summary(const Capability& report, bool by_reason) {
  std::string lines = "===== Summary =====\n";
  lines += format_table(by_reason ? table_by_reason(report.problems) : table_by_node(report.problems), " | ", 120);
  if (!report.pieces.empty()) lines += "\nThe pieces, in the order in which to run them:\n";
  for (const Piece& piece : report.pieces) lines += file_name(piece) + "\n";
  return lines;
}

/// The pieces that the folder's last report lists, and that this one does not have.
std::vector<fs::path> stale_pieces(const fs::path& folder, const std::string& text) {
  std::vector<fs::path> stale;
  std::ifstream earlier(folder / "results.txt");
  for (std::string line; std::getline(earlier, line);) {
    const bool is_piece =
        line.starts_with("supported_subgraph-nodes-") || line.starts_with("unsupported_subgraph-nodes-");
    if (is_piece && line.find('/') == std::string::npos && text.find("\n" + line + "\n") == std::string::npos &&
        !is_source(folder / line)) {
      stale.push_back(folder / line);
    }
  }
  return stale;
}

void save_all(const fs::path& folder, const Capability& report, const std::string& text) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error)
    throw Error(ErrorCode::io, fmt::format("cannot make the folder '{}': {}", folder.string(), error.message()));
  check_destination(folder / "results.txt");
  for (const Piece& piece : report.pieces) check_destination(folder / file_name(piece));
  for (const Piece& piece : report.pieces) {
    write_whole(folder / file_name(piece), {reinterpret_cast<const char*>(piece.model.data()), piece.model.size()});
  }
  // Left there, they would pass for parts of this model.
  if (!report.pieces.empty()) {
    for (const fs::path& stale : stale_pieces(folder, text)) fs::remove(stale, error);
  }
  write_whole(folder / "results.txt", text);
}

Json to_json(const Capability& report) {
  Json json = {{"supported", report.problems.empty()}, {"problems", Json::array()}, {"pieces", Json::array()}};
  for (const Problem& problem : report.problems) {
    json["problems"].push_back({{"node", problem.node},
                                {"op_type", problem.op_type},
                                {"reason", problem.reason},
                                {"stack", problem.stack},
                                {"index", problem.index}});
  }
  for (const Piece& piece : report.pieces) {
    json["pieces"].push_back({{"supported", piece.supported},
                              {"first_node", piece.first_node},
                              {"last_node", piece.last_node},
                              {"file", file_name(piece)}});
  }
  return json;
}

}  // namespace

Exit report_capability(const Arguments& arguments) {
  const std::string& path = arguments.model.path;
  if (file_kind(path) == FileKind::engine) refuse("'{}' is an engine; `capability` takes an ONNX model", path);
  const Capability report = capability(convert_if_paddle(path), {.partition = arguments.partition});
  const bool supported = report.problems.empty();
  const std::string text = supported ? "Propfan supports the whole model.\n" : summary(report, arguments.partition);
  if (arguments.json) {
    print_json(to_json(report));
  } else {
    fmt::print("{}", text);
  }
  if (supported) return Exit::success;
  const std::string folder = arguments.destination.empty() ? "propfan_capability" : arguments.destination;
  save_all(folder, report, text);
  notice("saved in '{}'", folder);
  return Exit::no;
}

}  // namespace propfan::cli
