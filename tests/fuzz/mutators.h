// Changes to a model or an engine that keep its syntax, so that most inputs get past the parser.
#pragma once

#include <optional>
#include <string>

namespace propfan::fuzz {

/// Both give nothing for input that does not parse.
std::optional<std::string> mutate_model(const std::string& bytes, unsigned seed);
std::optional<std::string> mutate_description(const std::string& bytes, unsigned seed);

}  // namespace propfan::fuzz
