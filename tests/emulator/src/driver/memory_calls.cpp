// Allocations, copies and fills.
#include "driver/api.h"

namespace {

char* device_bytes(u64 address, u64 bytes) {
  if (!bytes) return nullptr;
  if (const Region* region = device().memory.find(address, bytes)) return region->at(address);
  throw Fault{CUDA_ERROR_INVALID_VALUE, "out of bounds",
              format("the host copies or fills %lu bytes at 0x%lx, %s", bytes, address,
                     device().memory.explain(address).c_str())};
}

bool is_page_locked(const void* host) { return device().memory.find(reinterpret_cast<u64>(host), 1); }

void release(u64 address, Region::Kind kind) {
  if (!address) return;
  device().synchronize();
  const Region* region = device().memory.find(address, 1);
  if (!region || region->base != address || region->kind != kind)
    throw Fault{CUDA_ERROR_INVALID_VALUE, "invalid free",
                format("0x%lx is not a live allocation of this kind", address)};
  device().memory.free(address);
}

void copy_now(void* to, const void* from, u64 bytes) {
  device().synchronize();
  if (bytes) memmove(to, from, bytes);
}

void copy_later(void* to, const void* from, u64 bytes, void* stream) {
  if (bytes) device().enqueue(stream, [=] { memmove(to, from, bytes); });
}

template <class T>
void fill(u64 address, T value, u64 count, void* stream) {
  require(address % sizeof(T) == 0);
  char* host = device_bytes(address, count * sizeof(T));
  if (!count) return;
  bool lazily = value == 0 && device().memory.find(address, 1)->kind == Region::Device;
  device().enqueue(stream, [=] {
    if (lazily)
      fill_zero(host, count * sizeof(T));
    else
      std::fill_n(reinterpret_cast<T*>(host), count, value);
  });
}

template <class T>
void define_fills(EntryPoints& t, const char* name, const char* async_name) {
  define(t, name, Needs::Context,
         [](u64 to, T value, u64 count) { fill(to, value, count, nullptr), device().synchronize(); });
  define(t, async_name, Needs::Context,
         [](u64 to, T value, u64 count, void* stream) { fill(to, value, count, stream); });
}

}  // namespace

void define_memory_calls(EntryPoints& t) {
  constexpr Needs kContext = Needs::Context;
  define(t, "cuMemGetInfo", kContext, [](u64* free, u64* total) {
    *total = device().settings.memory;
    *free = *total - device().bytes_in_use();
  });
  define(t, "cuMemAlloc", kContext,
         [](u64* out, u64 bytes) { *out = device().allocate(bytes, Region::Device).base; });
  define(t, "cuMemHostAlloc", kContext,
         [](u64* out, u64 bytes, u32) { *out = device().allocate(bytes, Region::Host).base; });
  define(t, "cuMemAllocHost", kContext,
         [](u64* out, u64 bytes) { *out = device().allocate(bytes, Region::Host).base; });
  define(t, "cuMemFree", kContext, [](u64 address) { release(address, Region::Device); });
  define(t, "cuMemFreeHost", kContext, [](u64 address) { release(address, Region::Host); });
  define(t, "cuMemHostGetDevicePointer", kContext,
         [](void** out, void* host, u32) { require(is_page_locked(host)), *out = host; });

  define(t, "cuMemcpyHtoD", kContext,
         [](u64 to, const void* from, u64 n) { copy_now(device_bytes(to, n), from, n); });
  define(t, "cuMemcpyDtoH", kContext,
         [](void* to, u64 from, u64 n) { copy_now(to, device_bytes(from, n), n); });
  define(t, "cuMemcpyDtoD", kContext,
         [](u64 to, u64 from, u64 n) { copy_now(device_bytes(to, n), device_bytes(from, n), n); });
  // Page-locked memory is read or written when the copy runs. Pageable memory is done with when the call
  // returns.
  define(t, "cuMemcpyHtoDAsync", kContext, [](u64 to, const char* from, u64 n, void* stream) {
    char* target = device_bytes(to, n);
    if (is_page_locked(from))
      return copy_later(target, device_bytes(reinterpret_cast<u64>(from), n), n, stream);
    device().enqueue(stream,
                     [target, staged = std::vector(from, from + n)] { std::ranges::copy(staged, target); });
  });
  define(t, "cuMemcpyDtoHAsync", kContext, [](void* to, u64 from, u64 n, void* stream) {
    bool locked = is_page_locked(to);
    copy_later(locked ? device_bytes(reinterpret_cast<u64>(to), n) : to, device_bytes(from, n), n, stream);
    if (!locked) device().synchronize();
  });
  define(t, "cuMemcpyDtoDAsync", kContext, [](u64 to, u64 from, u64 n, void* stream) {
    copy_later(device_bytes(to, n), device_bytes(from, n), n, stream);
  });
  define_fills<u8>(t, "cuMemsetD8", "cuMemsetD8Async");
  define_fills<u16>(t, "cuMemsetD16", "cuMemsetD16Async");
  define_fills<u32>(t, "cuMemsetD32", "cuMemsetD32Async");
}
