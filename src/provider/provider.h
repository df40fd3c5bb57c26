// The execution provider of one session.
#pragma once

#include "provider/ort.h"
#include "provider/settings.h"

namespace propfan::provider {

class Provider : public OrtEp {
 public:
  /// Reads its options from the session's. `name` and `logger` outlive it.
  Provider(const char* name, Device device, const OrtSessionOptions* options, const OrtLogger* logger);

 private:
  void claim(const Ort::ConstGraph& graph, OrtEpGraphSupportInfo* claims) const;

  const char* name_;
  Ort::Logger logger_;
  Settings settings_;
};

}  // namespace propfan::provider
