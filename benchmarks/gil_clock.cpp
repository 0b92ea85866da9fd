// Preloaded into Python, this adds up the CPU time that threads spend without the GIL.
#include <dlfcn.h>
#include <time.h>

#include <atomic>
#include <cstdint>

namespace {

std::atomic<int64_t> released_total;
thread_local int64_t released_at;

int64_t thread_nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

template <typename Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

extern "C" void* PyEval_SaveThread() {
  static auto save = original<void*()>("PyEval_SaveThread");
  released_at = thread_nanoseconds();
  return save();
}

extern "C" void PyEval_RestoreThread(void* state) {
  static auto restore = original<void(void*)>("PyEval_RestoreThread");
  restore(state);
  if (released_at) released_total += thread_nanoseconds() - released_at;
  released_at = 0;
}

extern "C" double released_seconds() { return released_total * 1e-9; }
