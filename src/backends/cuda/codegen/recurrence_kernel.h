// The kernel of a Recurrence, around the Products of kernels/recurrence.cuh.
#pragma once

#include "backends/cuda/codegen/generated.h"
#include "backends/cuda/tactics/teams.h"

namespace propfan::cuda {

/// A job is some rows of one chain, and takes a team. The first two requests are for the launch to fill in: the rows
/// of a job and the number of the launch's first job. A grid team's workspace starts blank, with room for each of the
/// launch's jobs, steps and products in turn.
GeneratedKernel generate_recurrence_kernel(const Site& site, const Team& team);

}  // namespace propfan::cuda
