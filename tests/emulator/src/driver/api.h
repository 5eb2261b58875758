// Makes driver entry points from lambdas. A lambda returns nothing on success, and throws otherwise.
#pragma once

#include "driver/device.h"

enum class Needs { Nothing, Init, Context };

using EntryPoints = std::map<std::string, void*, std::less<>>;

// Counts the call, checks what it needs, runs `body`, and turns what it throws into a result.
Result call_driver(const char* name, Needs needs, const std::function<void()>& body);

template <class F, class... A>
void define(EntryPoints& table, const char* name, Needs needs, void (F::*)(A...) const) {
  static const char* const kName = name;
  static const Needs kNeeds = needs;
  Result (*entry)(A...) = [](A... arguments) {
    return call_driver(kName, kNeeds, [&] { F{}(arguments...); });
  };
  table[name] = reinterpret_cast<void*>(entry);
}

template <class F>
void define(EntryPoints& table, const char* name, Needs needs, F) {
  define(table, name, needs, &F::operator());
}

// The calling thread's stack of current contexts.
std::vector<void*>& context_stack();

void define_device_calls(EntryPoints& table);
void define_memory_calls(EntryPoints& table);
void define_stream_calls(EntryPoints& table);
void define_module_calls(EntryPoints& table);
void define_launch_calls(EntryPoints& table);

Kernel& kernel_at(void* handle);
// How many blocks of a kernel fit on one SM.
u32 occupancy(const Kernel& kernel, u64 threads, u64 dynamic_shared_bytes);
u32 max_threads(const Kernel& kernel);
