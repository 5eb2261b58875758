// The emulated card as the driver sees it: its settings, its resources, and the queue of work.
#pragma once

#include <condition_variable>
#include <set>

#include "machine/machine.h"

// The launcher's choices, from the environment. tests/emulator/settings.py writes them.
struct Settings {
  struct Failure {
    std::string call;
    Result result;
    u64 from;  // the first call that fails, counting from 1
  };

  std::string name, log_folder;
  u64 arch, sms, memory, l2_bytes, shared_per_sm, shared_per_block, threads_per_sm, blocks_per_sm;
  u64 clock_khz, memory_clock_khz, bus_bits;
  u64 driver_version, seed;
  bool races, profile, lines;
  std::vector<Failure> failures;

  static Settings from_environment();
};

// An error that a correct program may meet and handle. Unlike a Fault, it does not fail the run.
struct Refusal {
  Result result;
};

inline void require(bool condition, Result otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw Refusal{otherwise};
}

struct Stream {
  u64 last_task = 0;
};

struct Event {
  u64 task = 0, time_ns = 0;
  bool timed = true;
};

// Live objects by their handles, so that a stale handle is an error rather than a crash.
template <class T>
struct Handles {
  std::map<void*, std::shared_ptr<T>> live;

  void* add(std::shared_ptr<T> object) { return live.emplace(object.get(), object).first->first; }
  std::shared_ptr<T> at(void* handle) const {
    require(live.contains(handle), CUDA_ERROR_INVALID_HANDLE);
    return live.at(handle);
  }
};

// Every driver call holds `mutex`, except while it waits for the worker.
class Device {
 public:
  const Settings settings = Settings::from_environment();
  std::mutex mutex;
  bool initialised = false;
  int context_references = 0;
  Result sticky_error = CUDA_SUCCESS;  // a faulted kernel ruins the context
  GlobalMemory memory;
  Handles<Module> modules;
  Handles<Stream> streams;
  Handles<Event> events;
  std::map<std::string, u64> calls;
  u64 launches = 0, leaked_bytes = 0;
  u64 clock_ns = 1'000'000'000;  // the worker's alone

  // Work runs on one worker thread in the order it was queued, whatever its stream. Returns the task's
  // number.
  u64 enqueue(void* stream, std::function<void()> task);
  bool finished(u64 task) const { return completed_ >= task; }
  void wait_for(u64 task);  // then throws the sticky error, if there is one
  void synchronize() { wait_for(queued_); }
  u64 last_task(void* stream) const;

  u64 bytes_in_use(bool with_host = false) const;
  const Region& allocate(u64 bytes, Region::Kind kind);
  void destroy_context();
  // Throws the error that the launcher asked for, if the `count`th call of `name` is to fail.
  void inject_failure(const std::string& name, u64 count) const;

 private:
  void work();

  std::condition_variable_any changed_;
  std::deque<std::function<void()>> tasks_;
  u64 queued_ = 0, completed_ = 0;
};

Device& device();

// The log that the launcher reads: one JSON object a line, in a file for each process.
void log_fault(const Fault& fault);
void log_stall(const std::string& kernel, const std::string& waits);
void log_launch(const Kernel& kernel);  // takes the counts, and clears them
void log_totals();
