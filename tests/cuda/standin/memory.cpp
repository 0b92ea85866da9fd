// Device memory, pinned memory, and copies.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "state.h"

namespace standin {
namespace {

struct Block {
  const char* end;
  int device;
  bool is_pinned_host;
};

auto& blocks = forever<std::map<const char*, Block>>();

const Block* block_at(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  auto after = blocks.upper_bound(byte);
  if (after == blocks.begin()) return nullptr;
  const Block& block = std::prev(after)->second;
  return byte < block.end ? &block : nullptr;
}

bool leaves_its_block(const void* address, size_t size) {
  const Block* block = block_at(address);
  return block && static_cast<const char*>(address) + size > block->end;
}

void add_block(void* address, size_t size, bool is_pinned_host) {
  const auto* start = static_cast<const char*>(address);
  blocks[start] = {start + size, current_device(), is_pinned_host};
}

cudaError_t allocate(void** address, size_t size, bool is_pinned_host) {
  Call call;
  if (breaks_a_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  *address = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*address == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  add_block(*address, size, is_pinned_host);
  return cudaSuccess;
}

// As on a GPU, giving memory back waits for all work.
cudaError_t release(void* address, bool unmap) {
  Call call;
  if (!address) return cudaSuccess;
  if (breaks_a_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  const auto found = blocks.find(static_cast<char*>(address));
  if (found == blocks.end()) return fail(cudaErrorInvalidValue);
  for (int device = 0; device < kDevices; ++device) run_device(device);
  if (unmap) munmap(address, found->second.end - found->first + 1);
  blocks.erase(found);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) { return allocate(address, size, false); }
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) { return allocate(address, size, true); }
cudaError_t cudaFree(void* address) { return release(address, true); }
cudaError_t cudaFreeHost(void* address) { return release(address, true); }
cudaError_t cudaHostUnregister(void* address) { return release(address, false); }

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  Call call;
  if (breaks_a_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  if (!address) return fail(cudaErrorInvalidValue);
  if (block_at(address)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  add_block(address, size, true);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  Call call;
  *attributes = {};
  attributes->type = cudaMemoryTypeUnregistered;
  if (const Block* block = block_at(address)) {
    attributes->type = block->is_pinned_host ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = block->device;
    attributes->devicePointer = const_cast<void*>(address);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  Call call;
  if (leaves_its_block(to, size) || leaves_its_block(from, size)) return fail(cudaErrorInvalidValue);
  stream_of(stream).push([=] { std::memmove(to, from, size); });
  if (!block_at(to) || !block_at(from)) {  // CUDA has done with pageable memory when the call returns.
    stream_of(stream).run_all();
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  Call call;
  stream_of(stream).push([=] { std::memset(to, value, size); });
  return cudaSuccess;
}

}  // extern "C"
}  // namespace standin
