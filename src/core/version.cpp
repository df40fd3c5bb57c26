// The library's version, which the build defines.
#include "propfan/engine.h"

namespace propfan {

const char* version() { return PROPFAN_VERSION; }

}  // namespace propfan
