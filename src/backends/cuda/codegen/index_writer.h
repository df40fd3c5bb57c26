// Writes a kernel's statements and its index arithmetic. An index is a Dim over the graph's symbols and the kernel's
// own variables, so splitting a position into axes and joining it again cancels by itself, and adjacent lanes show as
// such.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "backends/cuda/kernel_launch.h"
#include "core/dim.h"

namespace propfan::cuda {

/// A parameter that generated code asked for.
struct Request {
  std::string declaration;
  Parameter parameter = 0;
  std::optional<Dim> size = {};  // if set, the parameter is its value
  bool is_index = false;         // it must fit the type Index
};

class IndexWriter {
 public:
  explicit IndexWriter(int symbol_count) : first_variable_(symbol_count), scopes_(1) {}

  /// A variable of the kernel with values from 0 to `count` - 1. An `early` one is set before the kernel waits for its
  /// predecessor.
  Dim variable(const std::string& expression, const Dim& count, bool early);
  /// Opens `for (i = first; i < count; i += step) {`, and returns i. What is remembered inside is forgotten at `close`.
  Dim open_loop(const std::string& first, const Dim& count, const std::string& step, int unroll);
  void open(const std::string& head);
  void close();

  /// An expression of the type Index.
  std::string index(const Dim& dim);
  /// A value of the graph's symbols alone, as int64.
  std::string number(const Dim& dim);
  /// Whether it can be computed before the wait.
  [[nodiscard]] bool is_early(const Dim& dim) const;

  void line(const std::string& statement, bool early = false);
  /// `const type name = expression;`, or the name that this expression already has.
  std::string define(std::string_view type, const std::string& expression, bool early = false);
  /// A variable that can be assigned to.
  std::string declare(std::string_view type, const std::string& initial);
  /// Returns `name`.
  std::string request(std::string_view type, const std::string& name, Parameter parameter);

  [[nodiscard]] const std::string* recall(const std::string& key) const;
  void remember(const std::string& key, const std::string& name, bool early = false);

  [[nodiscard]] const std::vector<Request>& requests() const { return requests_; }
  /// The kernel, for a source that defines Index before it. The parameter `backwards` comes before those requested.
  [[nodiscard]] std::string source(std::string_view name, unsigned threads) const;

 private:
  [[nodiscard]] bool has_variables(const Dim& dim) const;
  std::string size_parameter(const Dim& dim, bool is_index);
  std::string atom(const Dim& dim);
  std::string sum(const Dim& dim);
  Dim add_variable(std::string name, const Dim& count, bool early);

  struct Variable {
    std::string name;
    bool early;
  };

  int first_variable_;
  std::vector<Variable> variables_;
  std::vector<std::map<std::string, std::string>> scopes_;
  std::vector<Request> requests_;
  std::string early_;
  std::string body_;
  int names_ = 0;
};

/// `position` / `size`, in the form that lets adjacent lanes share it.
Dim quotient(const Dim& position, const Dim& size);
/// `position` < `bound`, likewise.
Dim is_below(const Dim& position, const Dim& bound);
Dims split_position(const Dim& position, const Dims& shape);
Dim join_position(const Dims& position, const Dims& strides);

}  // namespace propfan::cuda
