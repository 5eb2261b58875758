// Streams and events. Events read the virtual clock, which says nothing of a real card's speed.
#include "driver/api.h"

namespace {

constexpr u32 kDisableTiming = 2;

void query(u64 task) { require(device().finished(task), CUDA_ERROR_NOT_READY); }

template <class T>
void destroy(Handles<T>& handles, void* handle) {
  require(handles.live.erase(handle), CUDA_ERROR_INVALID_HANDLE);
}

}  // namespace

void define_stream_calls(EntryPoints& t) {
  constexpr Needs kContext = Needs::Context;
  define(t, "cuStreamCreate", kContext,
         [](void** out, u32) { *out = device().streams.add(std::make_shared<Stream>()); });
  define(t, "cuStreamCreateWithPriority", kContext,
         [](void** out, u32, int) { *out = device().streams.add(std::make_shared<Stream>()); });
  define(t, "cuStreamDestroy", kContext, [](void* stream) { destroy(device().streams, stream); });
  define(t, "cuStreamQuery", kContext, [](void* stream) { query(device().last_task(stream)); });
  define(t, "cuStreamSynchronize", kContext,
         [](void* stream) { device().wait_for(device().last_task(stream)); });
  define(t, "cuStreamWaitEvent", kContext,
         [](void* stream, void* event, u32) { device().events.at(event), device().enqueue(stream, [] {}); });

  define(t, "cuEventCreate", kContext, [](void** out, u32 flags) {
    *out = device().events.add(std::make_shared<Event>(Event{.timed = !(flags & kDisableTiming)}));
  });
  define(t, "cuEventDestroy", kContext, [](void* event) { destroy(device().events, event); });
  define(t, "cuEventRecord", kContext, [](void* handle, void* stream) {
    auto event = device().events.at(handle);
    event->task = device().enqueue(stream, [event] { event->time_ns = ++device().clock_ns; });
  });
  define(t, "cuEventQuery", kContext, [](void* event) { query(device().events.at(event)->task); });
  define(t, "cuEventSynchronize", kContext,
         [](void* event) { device().wait_for(device().events.at(event)->task); });
  define(t, "cuEventElapsedTime", kContext, [](float* milliseconds, void* from, void* to) {
    auto start = device().events.at(from), end = device().events.at(to);
    require(start->task && end->task && start->timed && end->timed, CUDA_ERROR_INVALID_HANDLE);
    query(std::max(start->task, end->task));
    *milliseconds = s64(end->time_ns - start->time_ns) * 1e-6;
  });
}
