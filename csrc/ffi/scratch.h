// Device memory for a call that cannot use its buffers where they lie. No other call takes any.
#pragma once

#include <cuda_runtime_api.h>

#include "xla/ffi/api/ffi.h"

namespace jaxgemm {

// Lasts for the work that the call puts on `stream`, or for the graph that captures that work.
// Null if there is no room.
void* scratch_memory(xla::ffi::ScratchAllocator& pool, size_t bytes, cudaStream_t stream);

}  // namespace jaxgemm
