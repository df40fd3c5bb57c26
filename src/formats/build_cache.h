// Keeping the result of a build, so that the next one of the same model is only a load.
#pragma once

#include <functional>

#include "formats/engine_file.h"

namespace propfan::formats {

/// What the cache that the options name has for this model, with its external data in `folder`. Else what `build`
/// gives, which is then stored with the messages that it has logged.
Durable find_or_build(std::span<const std::byte> model, const std::string& folder, const BuildOptions& options,
                      const std::function<Durable()>& build);

}  // namespace propfan::formats
