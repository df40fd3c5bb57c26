// Showing text that came from a model.
#pragma once

#include <string>
#include <string_view>

namespace propfan {

/// `text` with control characters and invalid UTF-8 written out, as in "\x1b", so that a terminal does not act on them.
/// With `keep_lines`, line feeds and tabs stay. Doing it twice changes nothing more.
std::string printable(std::string_view text, bool keep_lines = false);

}  // namespace propfan
