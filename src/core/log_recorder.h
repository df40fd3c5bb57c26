// Keeping the messages of work whose result is cached, so that a hit can repeat them.
#pragma once

#include <string>
#include <vector>

#include "propfan/log.h"

namespace propfan {

/// While it lives, it gets a copy of this thread's notices and worse, whatever the logger takes.
class LogRecorder {
 public:
  struct Message {
    Severity severity = Severity::notice;
    std::string text;
  };

  LogRecorder();
  LogRecorder(const LogRecorder&) = delete;
  LogRecorder& operator=(const LogRecorder&) = delete;
  ~LogRecorder();

  std::vector<Message> messages;

 private:
  LogRecorder* outer_;
};

}  // namespace propfan
