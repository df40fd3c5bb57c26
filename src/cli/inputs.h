// Inputs for a run: read from files and fitted to the model, or made up.
#pragma once

#include <propfan/propfan.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cli/arguments.h"

namespace propfan::cli {

using Inputs = std::map<std::string, Value>;

/// Checks that the values are complete and of the right shapes, and converts their types where nothing is lost.
Inputs fit_inputs(const Named<Value>& values, const std::vector<Port>& ports);

/// What --inputs and --input name; nothing if neither was given.
std::optional<Sample> read_given(const Arguments& arguments, const Signature& signature);

/// Makes sources of the files that the command line names, so that a refusal to replace one comes before the build.
void add_named_sources(const Arguments& arguments);

/// Reads the entries of a folder one at a time, or the runs in a file. `visit` also gets how many came before, and how
/// many there are.
void read_samples(const std::string& place, const Signature& signature,
                  const std::function<void(const Inputs&, std::size_t done, std::size_t total)>& visit);

/// The same values on every call, at the ports' `opt` shapes.
Inputs seeded_inputs(const std::vector<Port>& ports, unsigned seed = 0);
/// Those of the engine's ports, with a notice. Where nobody gave the sizes and a run refuses them, it tries others, and
/// at last throws an error that says which options to give.
Inputs seeded_inputs(const Engine& engine, const Arguments& arguments);

struct Session {
  Engine engine;
  Inputs inputs;
};

/// The command's engine, and the inputs that it names or else seeded ones.
Session open_session(const Arguments& arguments);

/// With the command's --timeout and --seed.
Context make_context(const Engine& engine, const Arguments& arguments);

/// Throws if an input is not a tensor.
Bindings bindings_of(const Inputs& inputs);

}  // namespace propfan::cli
