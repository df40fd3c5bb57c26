// Matches the contents of tensor files to a model's inputs and outputs.
#include "propfan/tensor_files.h"

#include <algorithm>
#include <charconv>
#include <deque>
#include <filesystem>

#include "core/error.h"
#include "core/files.h"
#include "core/guard.h"
#include "core/log.h"
#include "formats/npy.h"
#include "formats/polygraphy.h"
#include "formats/zip.h"
#include "onnx/identify.h"
#include "onnx/tensor_proto.h"
#include "propfan/printable.h"

namespace propfan {
namespace {

namespace fs = std::filesystem;

/// Values by the position of their port.
using Found = std::map<std::size_t, Value>;

std::span<const std::byte> bytes_of(const std::string& content) { return std::as_bytes(std::span(content)); }

template <class Work>
auto within(const std::string& context, Work work) {
  try {
    return work();
  } catch (const Error& error) {
    rethrow_within(error, context);
  }
}

SharedBytes open_data(const std::string& path) {
  SharedBytes file = map_file(path);
  if (const auto failure = onnx::explain_failed_download(file.bytes)) {
    fail(ErrorCode::invalid_input, "'{}' {}", path, *failure);
  }
  return file;
}

std::string list_names(const std::vector<Port>& ports) {
  std::vector<std::string> names;
  names.reserve(ports.size());
  for (const Port& port : ports) names.push_back(text("'{}'", port.name));
  return names.empty() ? "none" : join(names);
}

/// The N of `prefix`N`suffix`.
std::optional<std::size_t> number_in(std::string_view name, std::string_view prefix, std::string_view suffix) {
  if (!name.starts_with(prefix)) return std::nullopt;
  std::size_t number = 0;
  const char* last = name.data() + name.size();
  const auto [end, problem] = std::from_chars(name.data() + prefix.size(), last, number);
  return problem == std::errc() && std::string_view(end, last) == suffix ? std::optional(number) : std::nullopt;
}

std::optional<std::size_t> position_of(const std::string& name, const std::vector<Port>& ports) {
  const auto port = std::ranges::find(ports, name, &Port::name);
  return port == ports.end() ? std::nullopt : std::optional<std::size_t>(port - ports.begin());
}

/// What an .npz calls a tensor: its name, unless unpacking that could leave the folder or listing it steer a terminal.
std::string array_name(const std::string& name) {
  std::string path = "/" + name;
  std::ranges::replace(path, '\\', '/');
  const bool is_absolute = path.starts_with("//") || path.find(":/") == 2;
  if (!is_absolute && path.find("/../") == std::string::npos && printable(name) == name) return name;
  std::string encoded;
  for (const unsigned char byte : name) {
    const bool is_plain = byte >= ' ' && byte <= '~' && byte != '/' && byte != '\\' && byte != '%';
    encoded += is_plain ? std::string(1, static_cast<char>(byte)) : text("%{:02X}", byte);
  }
  return encoded;
}

std::optional<std::size_t> position_of_array(const std::string& name, const std::vector<Port>& ports) {
  if (const auto position = position_of(name, ports)) return position;
  const auto port = std::ranges::find(ports, name, [](const Port& each) { return array_name(each.name); });
  return port == ports.end() ? std::nullopt : std::optional<std::size_t>(port - ports.begin());
}

void add(Found& found, std::size_t position, const Value& value, const std::vector<Port>& ports) {
  if (!found.try_emplace(position, value).second)
    fail(ErrorCode::invalid_input, "'{}' is there twice", ports[position].name);
}

Named<Value> named(const Found& found, const std::vector<Port>& ports) {
  Named<Value> values;
  for (const auto& [position, value] : found) values.emplace_back(ports[position].name, value);
  return values;
}

Shape raw_shape(std::size_t bytes, const Port& port) {
  const auto element_bytes = static_cast<std::int64_t>(size_of(port.type));
  const auto size = static_cast<std::int64_t>(bytes);
  if (!port.range.opt.empty() && size % element_bytes == 0 && element_count(port.range.opt) == size / element_bytes) {
    return port.range.opt;
  }
  if (!port.shape || std::ranges::count(*port.shape, -1) > 1) {
    fail(ErrorCode::invalid_input, "{} raw bytes do not tell the shape of '{}'; state it, or use a .npy file", bytes,
         port.name);
  }
  Shape shape = *port.shape;
  const auto dynamic = std::ranges::find(shape, -1);
  if (dynamic != shape.end()) *dynamic = 1;
  const std::int64_t unit = element_count({element_count(shape), element_bytes});
  if (dynamic == shape.end() || unit == 0 ? size != unit : size % unit != 0) {
    fail(ErrorCode::invalid_input, "expected {}{} raw bytes for '{}' ({} {}), got {}",
         dynamic == shape.end() ? "" : "a multiple of ", unit, port.name, port.type, to_string(shape), bytes);
  }
  if (dynamic != shape.end() && unit > 0) *dynamic = size / unit;
  return shape;
}

Tensor parse_raw(std::span<const std::byte> bytes, const Port& port) {
  if (port.kind != Value::Kind::tensor || port.type == DataType::string || port.type == DataType::undefined) {
    fail(ErrorCode::invalid_input, "'{}' cannot be read from raw bytes; use a .pb file", port.name);
  }
  Tensor tensor(port.type, raw_shape(bytes.size(), port));
  std::ranges::copy(bytes, tensor.data<std::byte>());
  formats::normalise_narrow_elements(tensor);
  return tensor;
}

/// The ports that values without a name go to.
const std::vector<Port>& default_ports(const Signature& signature) {
  return signature.inputs.empty() ? signature.outputs : signature.inputs;
}

Sample parse_arrays(const std::vector<formats::ZipEntry>& entries, const Signature& signature) {
  Found inputs;
  Found outputs;
  for (const formats::ZipEntry& entry : entries) {
    constexpr std::string_view suffix = ".npy";
    if (!entry.name.ends_with(suffix)) {
      fail(ErrorCode::invalid_input, "expected an .npz, got {}",
           entry.name.ends_with("data.pkl") ? "a PyTorch file; write the tensors with numpy.savez"
                                            : text("an archive that holds '{}'", entry.name));
    }
    const std::string name = entry.name.substr(0, entry.name.size() - suffix.size());
    const auto read_into = [&](Found& found, std::size_t position, const std::vector<Port>& ports) {
      const auto parse = [&] { return formats::parse_npy(bytes_of(entry.content), ports[position].type); };
      add(found, position, within(text("array '{}'", name), parse), ports);
    };
    const std::vector<Port>& ports = default_ports(signature);
    if (const auto input = position_of_array(name, signature.inputs)) {
      read_into(inputs, *input, signature.inputs);
    } else if (const auto output = position_of_array(name, signature.outputs)) {
      read_into(outputs, *output, signature.outputs);
    } else if (const auto number = number_in(name, "arr_", ""); number && *number < ports.size()) {
      read_into(signature.inputs.empty() ? outputs : inputs, *number, ports);
    } else {
      const char* role = signature.inputs.empty() ? "output" : "input";
      fail(ErrorCode::invalid_input, "the model has no {0} '{1}'; its {0}s are {2}", role, name, list_names(ports));
    }
  }
  return {named(inputs, signature.inputs), named(outputs, signature.outputs)};
}

Named<Value> read_folder(const std::string& folder, const std::string& role, const std::vector<Port>& ports) {
  Found found;
  std::error_code problem;
  for (const fs::path& path : fs::directory_iterator(folder, problem)) {
    const std::optional<std::size_t> number = number_in(path.filename().string(), role + "_", ".pb");
    if (!number || ports.empty()) continue;
    const SharedBytes file = open_data(path);
    within(path, [&] {
      if (*number >= ports.size())
        fail(ErrorCode::invalid_input, "one file too many; the model's {}s are {}", role, list_names(ports));
      const auto [name, value] = onnx::parse_value(file.bytes, ports[*number].kind, ports[*number].optional);
      // Some tools number the files in another order than the model's, and name the values.
      add(found, position_of(name, ports).value_or(*number), value, ports);
    });
  }
  if (problem) fail(ErrorCode::io, "cannot read the folder '{}': {}", folder, problem.message());
  return named(found, ports);
}

/// The files 0.json, 1.json and so on, in which Polygraphy saves one run each.
std::map<std::size_t, std::string> numbered_runs(const std::string& folder) {
  std::map<std::size_t, std::string> paths;
  std::error_code unreadable;  // read_folder says so
  for (const auto& entry : fs::directory_iterator(folder, unreadable)) {
    const std::optional<std::size_t> number = number_in(entry.path().filename().string(), "", ".json");
    if (number && !entry.is_directory()) paths.emplace(*number, entry.path());
  }
  return paths;
}

Value parse_value(const std::string& path, std::span<const std::byte> bytes, const Port& port) {
  if (formats::is_npy(bytes) || path.ends_with(".npy")) return formats::parse_npy(bytes, port.type);
  if (path.ends_with(".pb")) return onnx::parse_value(bytes, port.kind, port.optional).value;
  if (!path.ends_with(".npz")) return parse_raw(bytes, port);
  fail(ErrorCode::invalid_input, "expected one array for '{}' (.npy, .pb or raw bytes), got an .npz of named ones",
       port.name);
}

Sample parse_lone_value(const std::string& path, std::span<const std::byte> bytes, const Signature& signature) {
  const std::vector<Port>& ports = default_ports(signature);
  if (ports.size() != 1)
    fail(ErrorCode::invalid_input, "expected a value for each of {}, got one with no name", list_names(ports));
  Sample sample;
  (signature.inputs.empty() ? sample.outputs : sample.inputs)
      .emplace_back(ports[0].name, parse_value(path, bytes, ports[0]));
  return sample;
}

std::string serialize_array(const std::string& name, const Value& value) {
  if (value.kind() != Value::Kind::tensor) {
    fail(ErrorCode::invalid_argument, "output '{}' is not a tensor, so NumPy cannot hold it; write to a folder instead",
         name);
  }
  return within(text("output '{}'", name), [&] { return formats::serialize_npy(value.tensor().to(Device::cpu())); });
}

std::string serialize_arrays(const Named<Value>& values) {
  std::vector<formats::ZipEntry> entries;
  std::map<std::string, std::string> owners;
  for (const auto& [name, value] : values) {
    if (value.kind() == Value::Kind::none) continue;
    const std::string array = array_name(name);
    const auto [owner, is_new] = owners.try_emplace(array, name);
    if (owner->second != name) {
      fail(ErrorCode::invalid_argument, "an .npz would call both '{}' and '{}' '{}'; write to a folder instead",
           owner->second, name, array);
    }
    if (!is_new) continue;  // a model may list an output twice
    if (array != name) log_at(Severity::notice, "output '{}' is called '{}' in the .npz", name, array);
    entries.push_back({array + ".npy", serialize_array(name, value)});
  }
  return formats::serialize_zip(entries);
}

std::string serialize_proto(const Named<Value>& values, const Port& port) {
  return onnx::serialize_value(values.at(port.name), port.name, port.optional);
}

void write_folder(const std::string& folder, const Named<Value>& values, const std::vector<Port>& ports) {
  constexpr std::size_t most_open = 64;  // a process often has only 1,024 file handles
  std::error_code problem;
  const bool created = fs::create_directory(folder, problem);
  if (problem) fail(ErrorCode::io, "cannot create the folder '{}': {}", folder, problem.message());
  try {
    std::deque<AtomicFile> files;
    for (std::size_t i = 0; i < ports.size(); ++i) {
      files.emplace_back(text("{}/output_{}.pb", folder, i)).write(bytes_of(serialize_proto(values, ports[i])));
      if (files.size() > most_open) files.back().close();
    }
    for (AtomicFile& file : files) file.commit(false);
  } catch (...) {
    if (created) fs::remove(folder, problem);
    throw;
  }
}

std::vector<Sample> runs_in(const std::string& path, const Signature& signature) {
  if (std::error_code ignored; fs::is_directory(path, ignored)) {
    std::vector<Sample> runs;
    for (const auto& [number, file] : numbered_runs(path)) {
      std::ranges::move(runs_in(file, signature), std::back_inserter(runs));
    }
    if (!runs.empty()) return runs;
    Sample sample = {read_folder(path, "input", signature.inputs), read_folder(path, "output", signature.outputs)};
    if (sample.inputs.empty() && sample.outputs.empty() && !signature.inputs.empty()) {
      fail(ErrorCode::invalid_input, "expected input_0.pb in the folder '{}', or Polygraphy's saved inputs", path);
    }
    return {sample};
  }
  const SharedBytes file = open_data(path);
  return within(path, [&]() -> std::vector<Sample> {
    if (formats::is_zip(file.bytes)) return {parse_arrays(formats::parse_zip(file.bytes), signature)};
    if (formats::is_npy(file.bytes) || path.ends_with(".pb")) return {parse_lone_value(path, file.bytes, signature)};
    if (!formats::looks_like_json(file.bytes)) {
      fail(ErrorCode::invalid_input,
           "expected an .npz, as numpy.savez writes it, a folder of input_N.pb, or Polygraphy's saved inputs");
    }
    std::vector<Sample> runs;
    for (const auto& arrays : formats::parse_polygraphy_inputs(file.bytes)) {
      runs.push_back(within(text("run {}", runs.size()), [&] { return parse_arrays(arrays, signature); }));
    }
    return runs;
  });
}

}  // namespace

Value read_value(const std::string& path, const Port& port) {
  return api::guarded([&] {
    const SharedBytes file = open_data(path);
    return within(path, [&] { return parse_value(path, file.bytes, port); });
  });
}

Sample read_sample(const std::string& path, const Signature& signature) {
  return std::move(read_runs(path, signature).front());
}

std::vector<Sample> read_runs(const std::string& path, const Signature& signature) {
  return api::guarded([&] { return runs_in(path, signature); });
}

void write_outputs(const std::string& path, const Named<Value>& values, const std::vector<Port>& ports) {
  api::guarded([&] {
    if (path.ends_with(".npz")) {
      write_file(path, bytes_of(serialize_arrays(values)));
    } else if (path.ends_with(".npy") || path.ends_with(".pb")) {
      if (ports.size() != 1) {
        fail(ErrorCode::invalid_argument, "'{}' can hold one output, but there are {}; write an .npz or a folder", path,
             ports.size());
      }
      const Port& port = ports[0];
      write_file(path, bytes_of(path.ends_with(".pb") ? serialize_proto(values, port)
                                                      : serialize_array(port.name, values.at(port.name))));
    } else {
      write_folder(path, values, ports);
    }
  });
}

}  // namespace propfan
