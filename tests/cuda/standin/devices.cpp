// Devices, their contexts, and errors.
#include <pthread.h>

#include <cstring>

#include "state.h"

namespace standin {
namespace {

auto& mutex = forever<std::recursive_mutex>();
bool has_context[kDevices];
bool forked_after_use = false;
thread_local int device_of_thread = 0;
thread_local cudaError_t last_error = cudaSuccess;

void start_driver() {
  static std::once_flag once;
  std::call_once(once, [] { pthread_atfork(nullptr, nullptr, [] { forked_after_use = true; }); });
}

}  // namespace

Lock::Lock() : lock_guard(mutex) {}

Call::Call() {
  start_driver();
  has_context[device_of_thread] = true;
}

int current_device() { return device_of_thread; }
cudaError_t fail(cudaError_t error) { return last_error = error; }

extern "C" {

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = has_context[device];
  return 0;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (forked_after_use) return fail(cudaErrorInitializationError);
  start_driver();
  *count = kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  if (forked_after_use) return fail(cudaErrorInitializationError);
  *device = device_of_thread;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (forked_after_use) return fail(cudaErrorInitializationError);
  if (device < 0 || device >= kDevices) return fail(cudaErrorInvalidDevice);
  device_of_thread = device;
  Call opens_its_context;
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, "stand-in");
  properties->major = 9;
  properties->totalGlobalMem = 80ul << 30;
  properties->multiProcessorCount = 8;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = 80ul << 30;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

}  // extern "C"
}  // namespace standin
