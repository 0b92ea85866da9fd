// Streams and events. Queued work runs only when something waits for it.
#include <cstdint>

#include "state.h"

struct CUevent_st {
  CUstream_st* stream = nullptr;
  long position = 0;

  bool is_reached() const { return !stream || stream->finished >= position; }
  void reach() const {
    if (stream) stream->run_until(position);
  }
};

void CUstream_st::push(Work work) {
  if (capture) return capture->work.push_back(std::move(work));
  queue.push_back(std::move(work));
  ++issued;
}

void CUstream_st::run_until(long position) {
  while (finished < position && !queue.empty()) {
    const Work work = std::move(queue.front());
    queue.pop_front();
    work();
    ++finished;
  }
}

namespace standin {
namespace {

// The first are the devices' default streams.
auto& streams = *new std::vector{new CUstream_st{.device = 0}, new CUstream_st{.device = 1}};
thread_local cudaStream_t stream_of_launch;

}  // namespace

CUstream_st& stream_of(cudaStream_t handle) {
  const bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return is_default ? *streams[current_device()] : *handle;
}

void run_device(int device) {
  for (CUstream_st* stream : streams)
    if (stream->device == device) stream->run_all();
}

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  Call call;
  streams.push_back(*stream = new CUstream_st{.device = current_device()});
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Call call;
  if (breaks_a_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  stream_of(stream).run_all();
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  Call call;
  return stream_of(stream).queue.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaDeviceSynchronize() {
  Call call;
  if (breaks_a_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  run_device(current_device());
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  Call call;
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Call call;
  *event = {&stream_of(stream), stream_of(stream).issued};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock;
  if (breaks_a_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  return event->is_reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock;
  if (breaks_a_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  event->reach();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Call call;
  if (event->stream != &stream_of(stream)) stream_of(stream).push([recorded = *event] { recorded.reach(); });
  return cudaSuccess;
}

// Kernels that compute are replaced in standin_kernels.py. One that gets here, such as that of
// torch.cuda._sleep, only takes its place in the queue.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  Call call;
  stream_of(stream).push([] {});
  return cudaSuccess;
}

// What nvcc makes of kernel<<<...>>>().

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  stream_of_launch = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = stream_of_launch;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

}  // extern "C"
}  // namespace standin
