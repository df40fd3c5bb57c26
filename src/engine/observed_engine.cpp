// Compiles an observed graph, which no engine file could hold.
#include "engine/observed_engine.h"

namespace propfan::engine {

LoadOptions for_few_runs(LoadOptions options) {
  options.tuning = Tuning::never;
  if (options.device && options.device->kind == Device::Kind::none) options.device = Device::cpu();
  return options;
}

ObservedEngine::ObservedEngine(formats::Durable durable, LoadOptions options, Observer observer)
    : context(
          std::make_shared<Engine::Impl>(formats::EngineFile{std::move(durable)}, for_few_runs(std::move(options)))) {
  context.executor.observer = std::move(observer);
}

}  // namespace propfan::engine
