// One table of trtexec's flags, and the syntax of their values.
#include "cli/trtexec/flags.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <ranges>
#include <set>

#include "cli/console.h"
#include "cli/options.h"

namespace propfan::cli::trtexec {
namespace {

using Text = const std::string&;

struct State : Flags {
  int profile = 0;  // the one that shapes go to
};

std::vector<std::string> split(Text text, char separator) {
  std::vector<std::string> parts(1);
  bool quoted = false;
  for (const char c : text) {
    quoted = quoted != (c == '\'');
    if (c == separator && !quoted) {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  std::erase(parts, "");
  return parts;
}

/// NAME:VALUE between commas. A name ends at its closing quote, else at the last colon. As in trtexec, the last
/// value for a name counts. Only a shape may be empty, which is a scalar's.
std::map<std::string, std::string> named(Text list, bool are_shapes = false) {
  std::map<std::string, std::string> items;
  for (Text item : split(list, ',')) {
    const std::size_t quoted = item.starts_with('\'') ? 1 : 0;
    const std::size_t end = quoted != 0 ? item.find("':", 1) : item.rfind(':');
    if (end == std::string::npos || (end + quoted + 1 == item.size() && !are_shapes)) {
      refuse("expected NAME:VALUE, got '{}'", item);
    }
    items[item.substr(quoted, end - quoted)] = item.substr(end + quoted + 1);
  }
  return items;
}

template <class T>
T number(Text text, T least, T most) {
  T value = 0;
  const auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (problem != std::errc() || end != text.data() + text.size() || !(value >= least && value <= most)) {
    refuse("expected a {}number from {} to {}", std::is_integral_v<T> ? "whole " : "", least, most);
  }
  return value;
}

/// A shell leaves a tilde after `=` alone.
std::string path(Text text) {
  const char* home = std::getenv("HOME");
  return text.starts_with("~/") && home != nullptr ? home + text.substr(1) : text;
}

void add_shapes(Shapes& shapes, Text list) {
  if (!shapes.empty()) refuse("it is given twice; start another profile with --profile=N");
  for (const auto& [name, shape] : named(list, true)) shapes[name] = shape.empty() ? Shape() : parse_shape(shape);
}

std::size_t mebibytes(Text size) {
  return parse_bytes(std::isdigit(static_cast<unsigned char>(size.back())) != 0 ? size + "M" : size, "workspace");
}

void set_pools(State& flags, Text list) {
  for (const auto& [pool, size] : named(list)) {
    if (pool == "workspace") {
      flags.workspace_bytes = mebibytes(size);
    } else if (pool.starts_with("dla") || pool == "tacticSharedMem") {
      notice("--memPoolSize: the pool {} has no meaning here", pool);
    } else {
      refuse("there is no pool '{}'; expected workspace", pool);
    }
  }
}

void set_layer_precisions(State& flags, Text list) {
  for (const auto& [name, type] : named(list)) {
    if (type == "int32" || type == "int64" || type == "bool") continue;  // such layers keep their types anyway
    flags.layer_precisions[name] = parse_precision(type);
  }
}

/// LAYOUT[+LAYOUT…] leaves the choice to the builder, which takes the plainest.
IoFormat layout_of(Text choices) {
  static const std::vector<std::pair<std::string, IoFormat>> layouts = {
      {"chw", {}},
      {"hwc", {.channels_last = true}},
      {"dhwc", {.channels_last = true}},
      {"hwc8", {.channels_last = true, .channel_block = 8}},
      {"dhwc8", {.channels_last = true, .channel_block = 8}},
      {"hwc16", {.channels_last = true, .channel_block = 16}},
      {"chw2", {.channel_block = 2}},
      {"chw4", {.channel_block = 4}},
      {"chw16", {.channel_block = 16}},
      {"chw32", {.channel_block = 32}},
      {"cdhw32", {.channel_block = 32}},
  };
  for (const auto& [name, format] : layouts) {
    if (std::ranges::count(split(choices, '+'), name) > 0) return format;
  }
  refuse("there is no layout {} here; use one of {}", choices, fmt::join(std::views::keys(layouts), ", "));
}

std::vector<IoFormat> formats(Text list) {
  std::vector<IoFormat> result;
  for (Text item : split(list, ',')) {
    const std::vector<std::string> parts = split(item, ':');
    if (parts.empty() || parts.size() > 2) refuse("expected LAYOUT or TYPE:LAYOUT, such as fp16:chw, got '{}'", item);
    IoFormat& format = result.emplace_back(layout_of(parts.back()));
    if (parts.size() == 2) format.type = IoFormat::parse(parts[0]).type;
  }
  return result;
}

/// Device 0 is trtexec's default, so it stands for ours.
void set_device(State& flags, Text device) {
  const bool is_index = std::isdigit(static_cast<unsigned char>(device[0])) != 0;
  if (device != "0") flags.device = Device::parse(is_index ? "cuda:" + device : device);
}

void set_percentiles(State& flags, Text list) {
  flags.percentiles.clear();
  for (Text item : split(list, ',')) flags.percentiles.push_back(number(item, 0.0, 100.0));
}

void set_layer_detail(State& flags, Text level) {
  flags.detailed_layers = level == "detailed" || level == "verbose";
  if (!flags.detailed_layers && level != "layer_names_only" && level != "default" && level != "none") {
    refuse("expected layer_names_only, detailed or none");
  }
}

template <auto member>
void turn_on(State& flags, Text /*value*/) {
  flags.*member = true;
}

template <auto member>
void set_path(State& flags, Text value) {
  flags.*member = path(value);
}

template <auto member>
void set_range(State& flags, Text value) {
  add_shapes(flags.profiles[flags.profile].*member, value);
}

enum class Use : std::uint8_t { once, build, repeated };

struct Flag {
  std::string_view names;  // between spaces
  std::string_view form;   // of the value; empty for a bare flag
  const char* help;
  void (*apply)(State&, Text);
  Use use = Use::once;
};

constexpr int most_profiles = 1000;
constexpr int most_streams = 256;
constexpr int largest_count = 1'000'000'000;
constexpr double a_day = 86400;

constexpr Flag flag_table[] = {
    {"--onnx", "FILE", "the model to build", set_path<&Flags::onnx>, Use::build},
    {"--loadEngine", "FILE", "a Propfan engine to load instead", set_path<&Flags::load_engine>},
    {"--saveEngine", "FILE", "where to write the engine", set_path<&Flags::save_engine>},
    {"--plugins --staticPlugins --dynamicPlugins", "FILE", "a library of Propfan's custom operators",
     [](State& flags, Text file) { flags.plugins.push_back(path(file)); }, Use::repeated},
    {"--device", "N", "the GPU, or any of Propfan's devices", set_device},
    {"--noBuilderCache", "", "neither read nor write the cache", turn_on<&Flags::no_cache>},
    {"--minShapes", "SHAPES", "as in a:1x3x224x224,b:1x128", set_range<&ProfileFlags::min>, Use::repeated},
    {"--optShapes", "SHAPES", "the shapes to tune for", set_range<&ProfileFlags::opt>, Use::repeated},
    {"--maxShapes", "SHAPES", "larger ones still run", set_range<&ProfileFlags::max>, Use::repeated},
    {"--profile", "N", "the profile that the shapes after it belong to",
     [](State& flags, Text index) { flags.profiles[flags.profile = number(index, 0, most_profiles)]; }, Use::repeated},
    {"--maxBatch", "N", "tune every dynamic first axis for this size",
     [](State& flags, Text size) { flags.max_batch = number(size, 0, largest_count); }, Use::build},
    {"--fp16", "", "half precision", turn_on<&Flags::fp16>, Use::build},
    {"--bf16", "", "bfloat16", turn_on<&Flags::bf16>, Use::build},
    {"--int8 --best", "", "8-bit products, and FP16 for the rest", turn_on<&Flags::int8>, Use::build},
    {"--fp8", "", "likewise with 8-bit floats", turn_on<&Flags::fp8>, Use::build},
    {"--noTF32", "", "keep FP32 products exact", turn_on<&Flags::no_tf32>, Use::build},
    {"--stronglyTyped", "", "keep the types in the file", turn_on<&Flags::strongly_typed>, Use::build},
    {"--calib", "FILE", "a calibration cache to read", set_path<&Flags::calibration>, Use::build},
    {"--layerPrecisions", "NAME:TYPE,...", "ONNX nodes to keep wider", set_layer_precisions, Use::build},
    {"--inputIOFormats", "[TYPE:]LAYOUT,...", "such as fp16:chw; one for each input, or one for all",
     [](State& flags, Text list) { flags.input_formats = formats(list); }, Use::build},
    {"--outputIOFormats", "[TYPE:]LAYOUT,...", "likewise for the outputs",
     [](State& flags, Text list) { flags.output_formats = formats(list); }, Use::build},
    {"--memPoolSize", "workspace:SIZE", "the most temporary memory for a tactic", set_pools, Use::build},
    {"--workspace", "MIB", "the same", [](State& flags, Text size) { flags.workspace_bytes = mebibytes(size); },
     Use::build},
    {"--skipInference --buildOnly", "", "stop after the build", turn_on<&Flags::skip_inference>},
    {"--shapes", "SHAPES", "the shapes to run", [](State& flags, Text list) { add_shapes(flags.shapes, list); }},
    {"--batch", "N", "else this size on every dynamic first axis",
     [](State& flags, Text size) { flags.batch = number(size, 0, largest_count); }},
    {"--useProfile", "N", "else the `opt` shapes of this profile",
     [](State& flags, Text index) { flags.use_profile = number(index, 0, most_profiles); }},
    {"--loadInputs", "NAME:FILE,...", "raw bytes, .npy or .pb; other inputs are made up",
     [](State& flags, Text list) {
       for (const auto& [name, file] : named(list)) flags.input_files[name] = path(file);
     }},
    {"--warmUp", "MS", "untimed runs for this long (200)",
     [](State& flags, Text time) { flags.pace.warm_up_ms = number(time, 0.0, a_day * 1000); }},
    {"--duration", "S", "timed runs for at least this long (3); -1 runs until it is stopped",
     [](State& flags, Text time) { flags.pace.seconds = time == "-1" ? -1 : number(time, 0.0, a_day); }},
    {"--iterations", "N", "and at least this many on each stream (10)",
     [](State& flags, Text count) { flags.pace.iterations = std::max(1, number(count, 0, largest_count)); }},
    {"--infStreams --streams", "N", "contexts that run at once (1)",
     [](State& flags, Text count) { flags.pace.streams = number(count, 1, most_streams); }},
    {"--includeDataTransfers", "", "also time the copies to and from a GPU",
     [](State& flags, Text) { flags.pace.transfers = true; }},
    {"--noDataTransfers", "", "the default", [](State& flags, Text) { flags.pace.transfers = false; }},
    {"--percentile", "P,...", "the percentiles to print (90,95,99)", set_percentiles},
    {"--verbose", "", "print the library's log", turn_on<&Flags::verbose>},
    {"--dumpOutput", "", "print the outputs", turn_on<&Flags::dump_output>},
    {"--dumpRawBindingsToFile", "", "write each input and output to a file", turn_on<&Flags::dump_bindings>},
    {"--dumpProfile", "", "print each layer's time", turn_on<&Flags::dump_profile>},
    {"--dumpLayerInfo", "", "print the layers", turn_on<&Flags::dump_layers>},
    {"--profilingVerbosity", "LEVEL", "`detailed` gives more than the layers' names", set_layer_detail},
    {"--exportTimes", "FILE", "each run's times, as JSON", set_path<&Flags::export_times>},
    {"--exportOutput", "FILE", "the outputs, as JSON", set_path<&Flags::export_output>},
    {"--exportProfile", "FILE", "each layer's time, as JSON", set_path<&Flags::export_profile>},
    {"--exportLayerInfo", "FILE", "the layers, as JSON", set_path<&Flags::export_layers>},
};

struct Ignored {
  std::string_view names;
  const char* reason;
};

constexpr Ignored ignored_table[] = {
    {"--explicitBatch --explicitPrecision --directIO --nvtxMode --avgRuns --separateProfileRun --timeDeserialize "
     "--exposeDMA --useManagedMemory --threads --sleepTime --idleTime --useSpinWait --noSpinWait --maxAuxStreams "
     "--allocationStrategy --persistentCacheRatio --preview --tempdir --tempfileControls --monitorMemory "
     "--asyncFileReader --pluginInstanceNorm --pi --nativeInstanceNorm --ni --setPluginsToSerialize "
     "--ignoreParsedPluginLibs --dumpOptimizationProfile "
     "--distributiveIndependence --decomposableAttentions --restricted --consistency",
     "Propfan has no such setting"},
    {"--useCudaGraph --noCudaGraph", "shapes that recur always run as CUDA graphs"},
    {"--timingCacheFile --errorOnTimingCacheMiss --noCompilationCache",
     "tuning is kept in the engine file and in $PROPFAN_CACHE_DIR"},
    {"--builderOptimizationLevel --tacticSources --maxTactics --minTiming --avgTiming --heuristic --sparsity "
     "--tilingOptimizationLevel --l2LimitForTiling",
     "the builder always times all its tactics"},
    {"--versionCompatible --vc --hardwareCompatibilityLevel --excludeLeanRuntime --useRuntime --leanDLLPath",
     "an engine loads on any device and in any later version"},
    {"--runtimePlatform", "an engine loads wherever Propfan runs, which is Linux"},
    {"--markDebug --markUnfusedTensorsAsDebugTensors", "`propfan verify --layers` compares the tensors inside a model"},
    {"--precisionConstraints --strictTypes --layerOutputTypes",
     "--layerPrecisions alone pins layers, and always holds"},
    {"--int4", "4-bit weights run as the model has them"},
    {"--minShapesCalib --optShapesCalib --maxShapesCalib --calibProfile", "calibration takes any shapes"},
    {"--refit --dumpRefit --timeRefit --stripWeights --stripAllWeights --weightless --allowWeightStreaming "
     "--weightStreamingBudget",
     "an engine holds its weights; build it again to change them"},
    {"--useDLACore --allowGPUFallback --layerDeviceTypes --uint8AsymmetricQuantizationDLA",
     "Propfan does not use a DLA"},
};

/// Going on without one of these would give a script another result than it expects.
constexpr Ignored refused_table[] = {
    {"--saveDebugTensors --saveAllDebugTensors",
     "make the tensor an output of the model, and use --dumpRawBindingsToFile"},
    {"--refitFromOnnx", "give that file as --onnx"},
    {"--getPlanVersionOnly", "`propfan inspect` says what built an engine"},
    {"--safe --safetyPlugins --dumpKernelText --remoteAutoTuningConfig", "Propfan has no safety runtime"},
    {"--buildDLAStandalone", "Propfan does not use a DLA"},
    {"--uff --uffInput --uffNHWC --model --deploy --output", "convert the model to ONNX"},
};

template <class Table>
auto find_in(const Table& table, Text name) -> decltype(&table[0]) {
  for (const auto& row : table) {
    if (std::ranges::count(split(std::string(row.names), ' '), name) > 0) return &row;
  }
  return nullptr;
}

}  // namespace

Flags parse_flags(const std::vector<std::string>& words) {
  State flags;
  std::set<std::string> seen;
  std::vector<std::string> build_flags;
  for (Text word : words) {
    const std::string name = word.substr(0, word.find('='));
    if (const Ignored* ignored = find_in(ignored_table, name)) {
      notice("{} has no effect: {}", name, ignored->reason);
      continue;
    }
    if (const Ignored* refused = find_in(refused_table, name)) refuse("{} is not supported: {}", name, refused->reason);
    const Flag* flag = find_in(flag_table, name);
    if (flag == nullptr) refuse("unknown option {}; see `propfan trtexec --help`", word);
    const std::string value = word.substr(std::min(word.size(), name.size() + 1));
    if (flag->form.empty() && word != name) refuse("{} takes no value; give it or leave it out", name);
    if (!flag->form.empty() && value.empty()) refuse("expected {}={}", name, flag->form);
    if (flag->use != Use::repeated && !seen.insert(word).second) continue;
    if (flag->use != Use::repeated && word != name && !seen.insert(name).second) refuse("{} is given twice", name);
    if (flag->use == Use::build) build_flags.push_back(name);
    try {
      flag->apply(flags, value);
    } catch (const Error& error) {
      refuse("{}: {}", word, error.what());
    }
  }
  if (flags.onnx.empty() && flags.load_engine.empty()) refuse("expected --onnx=FILE or --loadEngine=FILE");
  if (!flags.load_engine.empty()) {
    for (Text name : build_flags) notice("{} has no effect: the engine of --loadEngine is built already", name);
  }
  return flags;
}

std::string usage() {
  Table table;
  for (const Flag& flag : flag_table) {
    table.push_back({"", fmt::format("{}{}{}", flag.names, flag.form.empty() ? "" : "=", flag.form), flag.help});
  }
  return "Builds and times an engine with the flags and the output of TensorRT's trtexec.\n\n" +
         format_table(table, "  ", 34) + "\nIts other common flags have no effect, and each gets a notice.\n";
}

}  // namespace propfan::cli::trtexec
