// The page that `propfan profile --html` writes.
#pragma once

#include <string_view>

namespace propfan::cli {

/// page.html with its style and script, and "{{data}}" where the profile goes.
extern const std::string_view page_template;

}  // namespace propfan::cli
