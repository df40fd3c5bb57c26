// From an ONNX model to the durable part of an engine.
#pragma once

#include "formats/engine_file.h"

namespace propfan::compile {

/// Where the caller keeps a model.
enum class Origin : std::uint8_t { memory, file };

/// Through the cache, as the options allow: a model from memory goes only into one that they name. External data is in
/// `folder`; `label` names the model in messages.
formats::Durable build_durable(std::span<const std::byte> model, const std::string& folder, const std::string& label,
                               const BuildOptions& options, Origin origin = Origin::memory);

inline void report(const LoadOptions& options, std::string_view stage) {
  if (options.progress) options.progress(stage, 0, 0);
}

}  // namespace propfan::compile
