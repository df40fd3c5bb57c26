// The whole public API of Propfan.
#pragma once

// IWYU pragma: begin_exports
#include "propfan/allocator.h"
#include "propfan/cache.h"
#include "propfan/capability.h"
#include "propfan/context.h"
#include "propfan/custom_operator.h"
#include "propfan/data_type.h"
#include "propfan/device.h"
#include "propfan/engine.h"
#include "propfan/error.h"
#include "propfan/file_observer.h"
#include "propfan/layer.h"
#include "propfan/log.h"
#include "propfan/logging_allocator.h"
#include "propfan/network.h"
#include "propfan/options.h"
#include "propfan/printable.h"
#include "propfan/tensor.h"
#include "propfan/tensor_files.h"
#include "propfan/value.h"
// IWYU pragma: end_exports
