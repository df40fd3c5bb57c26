// The library's messages. It prints nothing except through the logger.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace propfan {

enum class Severity : std::uint8_t { debug, info, notice, warning, error };

using Logger = std::function<void(Severity, std::string_view message)>;

/// Sends messages of at least `least` severity to `logger`, from any thread, one at a time. An empty logger restores
/// the default, which writes to stderr from the severity that $PROPFAN_LOG names (else from `notice`).
void set_logger(Logger logger, Severity least = Severity::notice);

}  // namespace propfan
