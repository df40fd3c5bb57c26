// A model's inputs and outputs in files: NumPy's .npy and .npz, ONNX's .pb, and raw bytes.
#pragma once

#include <string>
#include <vector>

#include "propfan/capability.h"
#include "propfan/engine.h"

namespace propfan {

/// The inputs of one run, and whichever of its outputs are stored with them. Both are in the model's order.
struct Sample {
  Named<Value> inputs;
  Named<Value> outputs;
};

/// Reads a .npy or a .pb, or else raw bytes of the port's type. Raw bytes have the port's `opt` shape if they fill it;
/// otherwise at most one size may be dynamic. The other formats keep their own types and shapes.
Value read_value(const std::string& path, const Port& port);

/// Reads an .npz, a folder of input_N.pb and output_N.pb, or the first run in a file of Polygraphy's saved inputs.
/// Unnamed arrays (arr_0, arr_1, … or a lone .npy or .pb) are the inputs in order, or the outputs if the signature has
/// no inputs. An unknown name is an error; a missing one is not.
Sample read_sample(const std::string& path, const Signature& signature);

/// The same, with every run of a file that holds several. There is at least one.
std::vector<Sample> read_runs(const std::string& path, const Signature& signature);

/// Writes an .npz, or a .npy or .pb of a single output, or else a folder of output_N.pb. A failed write changes
/// nothing.
void write_outputs(const std::string& path, const Named<Value>& values, const std::vector<Port>& ports);

}  // namespace propfan
