// The reference device: every node through the evaluator, exactly as the graph says.
#pragma once

#include "runtime/backend.h"

namespace propfan::reference {

std::unique_ptr<runtime::Backend> make_backend(const runtime::BackendOptions& options);

}  // namespace propfan::reference
