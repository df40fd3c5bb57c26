// The inputs for which a model has values of its own.
#pragma once

#include <map>
#include <set>
#include <string>

#include "propfan/tensor.h"

namespace propfan::ir {

struct Defaults {
  std::map<std::string, Tensor> values;  // of those that are inputs of the graph
  std::set<std::string> built_in;        // the others are constants; their names serve an error message
};

}  // namespace propfan::ir
