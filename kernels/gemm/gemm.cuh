#pragma once

// Each generation pulls in only its own CUTLASS headers: they are most of a unit's fixed cost.
#if KILN_GENERATION == 90 || KILN_GENERATION == 100
#include "gemm_tma.cuh"
#else
#include "gemm_mma.cuh"
#endif
