// The file that Polygraphy's --save-inputs writes: a JSON list of runs, or one run, each from a name to a .npy file in
// base64.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "formats/zip.h"

namespace propfan::formats {

bool looks_like_json(std::span<const std::byte> bytes);

/// For each run, the entries that an .npz of it would have. Throws ErrorCode::invalid_input, also for no runs.
std::vector<std::vector<ZipEntry>> parse_polygraphy_inputs(std::span<const std::byte> bytes);

}  // namespace propfan::formats
