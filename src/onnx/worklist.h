// The nodes of one graph that are still to be lowered, and what becomes of those after a rank that is not known.
#pragma once

#include <deque>
#include <list>

#include "onnx/rank_cases.h"

namespace propfan::onnx {

/// A rank with a few cases is followed through the later nodes, in each case, until only one case fits them or all have
/// the same ranks again. What depends on any other unknown rank is held back, and deferred as one graph.
class Worklist {
 public:
  Worklist(Scope& scope, const GraphDef& definition);
  void lower_all();

 private:
  using Nodes = std::vector<const NodeDef*>;
  using Names = std::unordered_set<std::string>;

  /// Lowers nodes one by one into a graph that is thrown away, which shows their faults and the types of their results.
  class Rehearsal {
   public:
    explicit Rehearsal(const Scope& outer);
    void bind(const Initializer& constant);
    void lower(const NodeDef& node);
    [[nodiscard]] const ir::Type& type(const std::string& name) const { return scope_.find(name).type(); }

   private:
    const Scope& outer_;
    ir::Graph graph_;
    Scope scope_;
  };

  struct Trial {
    Trial(RankCase one, const Scope& scope) : rank_case(std::move(one)), rehearsal(scope) {}
    RankCase rank_case;
    Rehearsal rehearsal;
  };

  /// A node with several cases, and the nodes that have been tried after it.
  struct Fork {
    const NodeDef& node;
    std::list<Trial> trials = {};               // of the cases that fit so far
    std::vector<ir::Requirement> misfits = {};  // rule out the others
    Nodes followers = {};
    Names results = {};       // of the node and its followers
    std::size_t horizon = 0;  // the place of the last node that reads a result on whose rank the cases differ
  };

  /// Whether it was lowered.
  bool lower_or_hold(const NodeDef& node);
  void defer_held();

  void follow(const NodeDef& node, const std::vector<RankCase>& cases);
  /// False if no case fits the node, or it hides a rank of its own.
  bool try_in_each_case(Fork& fork, const NodeDef* follower);
  void lower_followed(const Fork& fork);
  void lower_as_if(std::span<const RankCase> cases, const Nodes& followers, const std::vector<std::string>& outputs);
  void put_back(const Nodes& nodes);

  [[nodiscard]] std::size_t place_of(const NodeDef& node) const;
  /// For each name that a node reads or defines: the place of the last such node.
  const std::unordered_map<std::string, std::size_t>& last_uses();
  std::string unused_name(std::string name);

  Scope& scope_;
  const GraphDef& definition_;
  std::deque<const NodeDef*> pending_;
  Nodes held_;
  Names held_results_;
  std::unordered_map<std::string, std::size_t> last_uses_;  // made on first need
};

}  // namespace propfan::onnx
