#include "ffi/scratch.h"

#include <mutex>
#include <utility>
#include <vector>

#include "common/error.h"

namespace jaxgemm {
namespace {

constexpr size_t kAlignment = 16;  // The most that XLA lets a handler ask for.

// The memory of graphs that are gone. A graph's destructor may not call CUDA, so it waits here.
class Retired {
 public:
  static void add(void* memory) {
    const std::lock_guard lock(all().mutex_);
    all().blocks_.push_back(memory);
  }

  static std::vector<void*> take() {
    const std::lock_guard lock(all().mutex_);
    return std::exchange(all().blocks_, {});
  }

 private:
  // Never destroyed: graphs may outlive this library's statics.
  static Retired& all() {
    static Retired* const retired = new Retired;
    return *retired;
  }

  std::mutex mutex_;
  std::vector<void*> blocks_;
};

// A stream beside the one that is being captured. Unlike cudaFree, it waits for no collective.
class SideStream {
 public:
  SideStream() {
    cudaThreadExchangeStreamCaptureMode(&mode_);
    check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "making a stream");
  }

  ~SideStream() {
    cudaStreamSynchronize(stream_);
    cudaStreamDestroy(stream_);
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }

  operator cudaStream_t() const { return stream_; }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  cudaStream_t stream_ = nullptr;
};

// XLA would hand its own memory out again while the graph can still run. Nor can the graph
// allocate for itself, since XLA makes it a child of another.
void* owned_by(cudaGraph_t graph, size_t bytes) {
  const SideStream side;
  for (void* memory : Retired::take()) check_cuda(cudaFreeAsync(memory, side), "freeing memory");
  void* memory = nullptr;
  if (cudaMallocAsync(&memory, bytes, side) != cudaSuccess) {
    cudaGetLastError();
    return nullptr;
  }
  cudaUserObject_t owner;
  check_cuda(cudaUserObjectCreate(&owner, memory, Retired::add, 1, cudaUserObjectNoDestructorSync),
             "giving memory an owner");
  check_cuda(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove),
             "giving memory to a graph");
  return memory;
}

}  // namespace

void* scratch_memory(xla::ffi::ScratchAllocator& pool, size_t bytes, cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  cudaGraph_t graph = nullptr;
  check_cuda(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), "querying the stream");
  if (status == cudaStreamCaptureStatusActive) return owned_by(graph, bytes);
  return pool.Allocate(bytes, kAlignment).value_or(nullptr);
}

}  // namespace jaxgemm
