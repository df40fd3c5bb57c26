// The grammar of the command line. This is the only file that includes CLI11, which is slow to compile.
#include "cli/arguments.h"

#include <propfan/custom_operator.h>
#include <propfan/engine.h>
#include <propfan/error.h>

#include <CLI/CLI.hpp>
#include <limits>
#include <map>

#include "cli/inputs.h"

namespace propfan::cli {
namespace {

constexpr const char* build_group = "Build options (ONNX only)";

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", std::string("propfan ") + version());
    app_.require_subcommand(0, 1);
    app_.footer("MODEL is an ONNX file or an engine file. Exit status: 0 success, 1 \"no\", 2 bad input or usage.");

    CLI::App& building = model_command("build", "Compile a model and save the engine", build);
    text(building, "-o,--output", "FILE", arguments_.destination, "The engine file to write")->required();

    CLI::App& running = model_command("run", "Run a model once", run);
    add_inputs(running);
    text(running, "--outputs", "PATH", arguments_.outputs, "An .npz, or a folder for output_N.pb");

    CLI::App& verifying = model_command("verify", "Compare with stored outputs, else with FP32", verify);
    verifying.add_option("DATA", arguments_.data, "Each an .npz or ONNX test folder with inputs and any outputs")
        ->type_name("");
    add_inputs(verifying);
    text(verifying, "--outputs", "PATH", arguments_.outputs, "The expected outputs for --inputs");
    verifying
        .add_option("--rtol", arguments_.relative_tolerance, "Relative tolerance; the default suits the precision")
        ->type_name("X");
    verifying.add_option("--atol", arguments_.absolute_tolerance, "Absolute tolerance; the default suits the values")
        ->type_name("X");
    verifying.add_option("--max-l2", arguments_.max_l2, "Judge whole outputs by relative L2 error, as for 8 bits")
        ->type_name("X");
    verifying.add_option("--min-cosine", arguments_.min_cosine, "Judge whole outputs by cosine similarity")
        ->type_name("X");
    text(verifying, "--reference", "NAME", arguments_.reference, "onnxruntime: compare with its outputs");
    verifying.add_flag("--layers", arguments_.layers, "Also rank the layers by the error that they add");

    CLI::App& calibrating = model_command("calibrate", "Measure the ranges of a model's tensors", calibrate);
    text(calibrating, "-o,--output", "FILE", arguments_.destination, "A TensorRT cache, or a .json file")->required();

    CLI::App& exporting = model_command("export", "Write a model as ONNX with its casts or Q/DQ nodes", export_onnx);
    text(exporting, "-o,--output", "FILE", arguments_.destination, "The file to write")->required();
    exporting.add_flag("--tensorrt-plan", arguments_.tensorrt_plan, "Write a plan for TensorRT for RTX instead");

    CLI::App& timing = model_command("bench", "Measure latency and throughput", bench);
    add_inputs(timing);
    count(timing, "--runs", arguments_.runs, "Timed runs; the default is about a second's worth");
    add_json(timing);

    CLI::App& profiling = model_command("profile", "Measure the time of each layer", profile);
    add_inputs(profiling);
    count(profiling, "--runs", arguments_.runs, "Timed runs; the default is 10");
    count(profiling, "--top", arguments_.top, "Only the N layers that lose most time against the device's limits");
    text(profiling, "--trace", "FILE", arguments_.destination, "Also write a trace for Perfetto");
    text(profiling, "--html", "FILE", arguments_.html, "Also write a page with the times and the memory plan");
    add_json(profiling);

    CLI::App& inspecting = model_command("inspect", "Show inputs, outputs and layers", inspect);
    inspecting.add_flag("--layers", arguments_.layers, "List the layers that run on the device");
    add_json(inspecting);
    inspecting.add_flag("--triton", arguments_.triton, "Print the inputs and outputs for Triton's config.pbtxt")
        ->excludes("--json", "--layers");

    CLI::App* deploying = app_.add_subcommand("deploy", "Write what a server needs to serve a model");
    deploying->require_subcommand(1);
    CLI::App& serving = model_command("triton", "Add a model to a repository of Triton's", deploy_triton, deploying);
    text(serving, "-o,--output", "REPO", arguments_.destination, "The model repository; it may exist")->required();
    text(serving, "--name", "NAME", arguments_.name, "What clients call the model; its file's name by default");
    count(serving, "--instances", arguments_.instances, "Batches that run at once, on each GPU or on the CPU");
    serving.get_option("--max-batch-size")
        ->group(serving.get_option("--name")->get_group())  // it applies to an engine too
        ->description("The most rows in a batch of requests");

    app_.add_subcommand("trtexec", "Build and time an engine with the flags and output of TensorRT's trtexec");

    CLI::App& caching = command("cache", "Show or shrink the cache of tactics and kernels", manage_cache);
    text(caching, "ACTION", "", arguments_.cache_action, "list, clear, or prune SIZE")->required();
    text(caching, "SIZE", "", arguments_.cache_size, "How much `prune` keeps, such as 512M");

    CLI::App& checking = command("capability", "List the nodes that keep a model from being built", report_capability);
    text(checking, "MODEL", "", arguments_.model.path, "An ONNX file")->required();
    checking.add_flag("--with-partitioning", arguments_.partition,
                      "Save supported and unsupported pieces as ONNX files");
    text(checking, "-o,--output", "DIR", arguments_.destination,
         "The folder to write to; propfan_capability by default");
    add_plugins(checking);
    add_json(checking);

    command("devices", "List the CPU and the GPUs", list_devices);
  }

  Exit run_command(int word_count, char** words) {
    try {
      app_.parse(word_count, words);
    } catch (const CLI::Success& request) {
      app_.exit(request);
      return Exit::success;
    } catch (const CLI::ParseError& error) {
      std::string name;
      for (const CLI::App* level : chosen_commands()) name += level->get_name() + " ";
      throw Error(ErrorCode::invalid_argument, std::string(error.what()) + "; see `propfan " + name + "--help`");
    }
    if (app_.get_subcommands().empty()) {
      std::cerr << app_.help();
      return Exit::error;
    }
    const CLI::App* chosen = chosen_commands().back();
    for (const CLI::Option* option : chosen->get_options()) {
      if (option->count() > 0 && option->get_group() == build_group) {
        arguments_.model.build_flags.push_back(option->get_name());
      }
    }
    add_named_sources(arguments_);
    for (const std::string& plugin : arguments_.plugins) load_plugin(plugin);
    return actions_.at(chosen)(arguments_);
  }

 private:
  using Action = Exit (*)(const Arguments&);

  /// From the outermost in.
  [[nodiscard]] std::vector<const CLI::App*> chosen_commands() const {
    std::vector<const CLI::App*> levels;
    for (const CLI::App* app = &app_; !app->get_subcommands().empty();) {
      levels.push_back(app = app->get_subcommands()[0]);
    }
    return levels;
  }

  // An empty value usually comes from an unset shell variable, and must not pass for "not given".
  static CLI::Option* text(CLI::App& app, const char* name, const char* form, std::string& value, const char* help) {
    const auto filled = [](const std::string& given) { return std::string(given.empty() ? "the value is empty" : ""); };
    return app.add_option(name, value, help)->type_name(form)->check(filled);
  }

  static CLI::Option* repeated(CLI::App& app, const char* name, const char* form, std::vector<std::string>& values,
                               const char* help) {
    return app.add_option(name, values, help)->type_name(form)->allow_extra_args(false);
  }

  template <class Integer>
  static CLI::Option* count(CLI::App& app, const char* name, Integer& value, const char* help) {
    const CLI::Validator positive = CLI::Range(1, std::numeric_limits<int>::max()).description("");
    return app.add_option(name, value, help)->type_name("N")->check(positive);
  }

  CLI::App& command(const char* name, const char* help, Action action, CLI::App* parent = nullptr) {
    CLI::App* app = (parent != nullptr ? *parent : app_).add_subcommand(name, help);
    actions_[app] = action;
    return *app;
  }

  CLI::App& model_command(const char* name, const char* help, Action action, CLI::App* parent = nullptr) {
    CLI::App& app = command(name, help, action, parent);
    ModelArguments& model = arguments_.model;
    text(app, "MODEL", "", model.path, "An ONNX file or an engine file")->required();
    text(app, "--device", "DEVICE", model.device, "auto, cpu, cuda[:N], reference or none");
    count(app, "--threads", model.threads, "Threads on the CPU");
    app.add_flag("--no-cache", model.no_cache, "Neither read nor write the cache of tactics and kernels");
    app.add_flag("--no-stored-kernels", model.no_stored_kernels, "Do not use the compiled code in an engine file");
    add_plugins(app);
    for (CLI::Option* option : {
             text(app, "--precision", "NAME", model.precision,
                  "model (the default), fp32, tf32, fp16, bf16, int8 or fp8"),
             repeated(app, "--pin", "PATTERN=PRECISION", model.pins,
                      "Keep the nodes of that name wider; * is any text"),
             text(app, "--calibration-cache", "FILE", model.calibration_cache,
                  "Ranges of tensors; written from --samples if it does not exist"),
             text(app, "--calibration-method", "NAME", model.calibration_method,
                  "For --samples: minmax (the default), percentile or entropy"),
             text(app, "--max-error", "E", model.max_error,
                  "Widen layers until the relative L2 error on --samples is at most E"),
             repeated(app, "--shape", "NAME=MIN:OPT:MAX", model.shapes,
                      "Shapes to tune an input for, or one shape; a comma starts the next profile"),
             repeated(app, "--dim", "NAME=MIN:OPT:MAX", model.dims, "Likewise for a named dimension"),
             repeated(app, "--values", "NAME=MIN:OPT:MAX", model.values,
                      "Values to tune for, of an input that holds sizes"),
             count(app, "--max-batch-size", model.max_batch_size, "Tune every dynamic first axis for this size"),
             text(app, "--samples", "PATH", model.samples,
                  "Inputs to tune and to calibrate for: a folder, or Polygraphy's JSON"),
             repeated(app, "--io", "NAME=FORMAT", model.io,
                      "Such as float16, or uint8,layout:nhwc,order:bgr,scale:1/255,mean:M,std:S,pitch:N"),
             text(app, "--workspace", "SIZE", model.workspace, "The most temporary memory for a tactic, such as 512M"),
         }) {
      option->group(build_group);
    }
    return app;
  }

  void add_inputs(CLI::App& app) {
    text(app, "--inputs", "PATH", arguments_.inputs, "An .npz, a folder of input_N.pb or Polygraphy's JSON");
    repeated(app, "--input", "NAME=FILE", arguments_.named_inputs, "One input from .npy, .pb or raw bytes");
    app.add_flag("--strict-shapes", arguments_.model.strict_shapes, "Refuse shapes outside the engine's ranges");
    app.add_option("--seed", arguments_.seed, "Make the draws of random operators repeat")->type_name("N");
    app.add_option("--timeout", arguments_.timeout, "Stop a run that takes longer")
        ->type_name("SECONDS")
        ->check(CLI::PositiveNumber.description(""));
  }

  void add_plugins(CLI::App& app) {
    repeated(app, "--plugin", "FILE", arguments_.plugins, "A shared library with custom operators");
  }

  void add_json(CLI::App& app) { app.add_flag("--json", arguments_.json, "Print JSON"); }

  CLI::App app_{"Propfan compiles ONNX models into tuned engines and runs them.", "propfan"};
  Arguments arguments_;
  std::map<const CLI::App*, Action> actions_;
};

}  // namespace

Exit dispatch(int count, char** words) {
  if (count > 1 && words[1] == std::string_view("trtexec")) return run_trtexec({words + 2, words + count});
  return Parser().run_command(count, words);
}

}  // namespace propfan::cli
