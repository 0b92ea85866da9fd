// A stand-in for the CUDA runtime, under the real CUDA build of torch: two devices in host memory, and
// streams that run their work as late as CUDA allows, so that a missing wait shows as wrong data.
#pragma once

#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <mutex>
#include <vector>

using Work = std::function<void()>;

struct CUgraph_st {
  std::vector<Work> work;
};

struct CUstream_st {
  int device = 0;
  std::deque<Work> queue;
  long issued = 0, finished = 0;
  CUgraph_st* capture = nullptr;  // While it is set, work goes there and not into the queue.

  void push(Work work);
  void run_until(long position);
  void run_all() { run_until(issued); }
};

namespace standin {

constexpr int kDevices = 2;

// Torch calls CUDA from static destructors, so nothing here is ever destroyed.
template <typename T>
T& forever() {
  return *new T();
}

// One thread at a time is inside the stand-in.
struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock();
};

// For the calls that need a context: it also opens the current device's.
struct Call : Lock {
  Call();
};

int current_device();
cudaError_t fail(cudaError_t error);  // Also keeps the error for cudaGetLastError.

CUstream_st& stream_of(cudaStream_t handle);
void run_device(int device);

// For the calls that CUDA forbids while any thread captures a graph in the global mode. Such a call also
// spoils the capture.
bool breaks_a_capture();

}  // namespace standin
