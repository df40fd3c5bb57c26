// Writes a kernel's statements and its index arithmetic, and keeps the proof of that arithmetic's range.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "backends/cuda/codegen/index.h"
#include "backends/cuda/codegen/range_proof.h"
#include "backends/cuda/driver/kernel_launch.h"
#include "ir/graph.h"

namespace propfan::cuda {

/// A parameter that generated code asked for.
struct Request {
  std::string declaration;
  Parameter parameter = 0;
  std::optional<Dim> size = {};  // if set, the parameter is its value
  bool is_divisor = false;       // as a Divisor

  [[nodiscard]] Parameter at(SymbolValues symbols) const;
};

class IndexWriter {
 public:
  IndexWriter() : scopes_(1) {}
  IndexWriter(const IndexWriter&) = delete;
  IndexWriter& operator=(const IndexWriter&) = delete;

  /// A variable of the kernel with values from 0 to `count` - 1. An `early` one is set before the kernel waits for its
  /// predecessor. The proof does not follow `expression`, so it must do no arithmetic that could overflow.
  Index variable(const std::string& expression, const Dim& count, bool early);
  /// The block's number along x, in the order in which the kernel walks, and the thread's in its block.
  Index block(const Dim& blocks) { return variable("block_index(backwards)", blocks, true); }
  Index thread(unsigned threads) { return variable("threadIdx.x", threads, true); }
  /// The same value, for the threads in which it is below `count`. The others end here.
  Index return_unless_below(const Index& position, const Dim& count);
  /// The same value, or `count` - 1 if that is less.
  Index clamp(const Index& position, const Dim& count);

  /// Opens `for (i = first; i < count; i += step) {`, and returns i. What is remembered inside is forgotten at `close`.
  Index open_loop(const Index& first, const Dim& count, std::int64_t step, int unroll);
  void open(const std::string& head);
  void close();

  /// An expression of the type Index.
  std::string index(const Index& position) { return computed(position).name; }
  /// An expression that is 1 or 0.
  std::string holds(const Condition& condition);
  /// A value of the graph's symbols alone, as int64.
  std::string number(const Dim& dim);

  void line(const std::string& statement, bool early = false);
  /// For a declaration that all of the body can use.
  void line_after_wait(const std::string& statement) { pointers_ += "  " + statement + '\n'; }
  /// `const type name = expression;`, or the name that this expression already has.
  std::string define(std::string_view type, const std::string& expression, bool early = false);
  /// A variable that can be assigned to.
  std::string declare(std::string_view type, const std::string& initial);
  /// For a number. Returns `name`.
  std::string request(std::string_view type, const std::string& name, Parameter parameter);
  /// For a pointer to `type`, whose name exists only after the wait.
  std::string request_pointer(std::string_view type, const std::string& name, Parameter parameter);
  /// For the pointer to that input of a node, whose name exists before the wait too if the input is a constant.
  std::string request_input(const ir::Node& node, std::size_t input, std::string_view type);

  [[nodiscard]] const std::string* recall(const std::string& key) const;
  void remember(const std::string& key, const std::string& name, bool early = false);

  [[nodiscard]] const std::vector<Request>& requests() const { return requests_; }
  [[nodiscard]] const RangeProof& proof() const { return proof_; }
  /// The kernel, for a source that defines Index before it. The parameter `backwards` comes before those requested.
  [[nodiscard]] std::string source(std::string_view name, unsigned threads) const;

  /// Instead of a kernel, a function inside a hand-written one. It defines the macros GENERATED_PARAMETERS, which ends
  /// that kernel's parameters, and GENERATED_FUNCTION, a statement for after its wait, which declares a lambda.
  [[nodiscard]] std::string inline_source(std::string_view name, std::string_view parameters) const;

 private:
  struct Computed {
    std::string name;
    RangeProof::Value range = 0;
  };

  /// False if it was there already.
  bool add_request(const std::string& declaration, Parameter parameter);
  std::string size_parameter(std::string_view type, const Dim& dim);
  Computed uniform(const Dim& dim);
  Computed computed(const Index& position);
  Computed sum(const Index& position);
  Computed atom(const Index::Atom& atom);
  Computed quotient(const Computed& dividend, const Dim& divisor, const Index::Atom& digit);
  Computed keep(const std::string& key, const Computed& expression, bool early);

  Atoms atoms_;
  RangeProof proof_;
  std::map<std::string, RangeProof::Value> ranges_;  // by name
  std::vector<std::map<std::string, std::string>> scopes_;
  std::vector<Request> requests_;
  std::string early_;
  std::string pointers_;  // between the wait and the body
  std::string body_;
  int names_ = 0;
};

}  // namespace propfan::cuda
