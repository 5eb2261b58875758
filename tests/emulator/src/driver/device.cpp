#include "driver/device.h"

#include <sstream>
#include <thread>

Settings Settings::from_environment() {
  auto text = [](const std::string& key) -> std::string {
    if (const char* value = getenv(("CUDA_EMULATOR_" + key).c_str())) return value;
    fprintf(stderr, "emulator: CUDA_EMULATOR_%s is not set; run under python -m tests.emulator\n",
            key.c_str());
    abort();
  };
  auto number = [&](const char* key) -> u64 { return std::stoull(text(key)); };
  Settings s{.name = text("NAME"),
             .log_folder = text("LOG"),
             .arch = number("ARCH"),
             .sms = number("SMS"),
             .memory = number("MEMORY"),
             .l2_bytes = number("L2_BYTES"),
             .shared_per_sm = number("SHARED_PER_SM"),
             .shared_per_block = number("SHARED_PER_BLOCK"),
             .threads_per_sm = number("THREADS_PER_SM"),
             .blocks_per_sm = number("BLOCKS_PER_SM"),
             .clock_khz = number("CLOCK_KHZ"),
             .memory_clock_khz = number("MEMORY_CLOCK_KHZ"),
             .bus_bits = number("BUS_BITS"),
             .driver_version = number("DRIVER_VERSION"),
             .seed = number("SEED"),
             .races = number("RACES") != 0,
             .profile = number("PROFILE") != 0,
             .lines = number("LINES") != 0};
  std::istringstream failures(text("FAILURES"));
  Failure failure;
  for (int code; failures >> failure.call >> code >> failure.from; s.failures.push_back(failure))
    failure.result = Result(code);
  return s;
}

// Never destroyed: the worker may still be running when the process exits.
Device& device() {
  static Device* instance = new Device;
  return *instance;
}

namespace {

// NULL, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.
bool is_default_stream(void* stream) { return reinterpret_cast<u64>(stream) <= 2; }

}  // namespace

u64 Device::enqueue(void* stream, std::function<void()> task) {
  if (!is_default_stream(stream)) streams.at(stream)->last_task = queued_ + 1;
  if (queued_++ == 0) std::thread([this] { work(); }).detach();
  tasks_.push_back(std::move(task));
  changed_.notify_all();
  return queued_;
}

u64 Device::last_task(void* stream) const {
  return is_default_stream(stream) ? queued_ : streams.at(stream)->last_task;
}

void Device::wait_for(u64 task) {
  changed_.wait(mutex, [&] { return finished(task); });
  require(sticky_error == CUDA_SUCCESS, sticky_error);
}

void Device::work() {
  for (std::unique_lock lock(mutex);; ++completed_, changed_.notify_all()) {
    changed_.wait(lock, [&] { return !tasks_.empty(); });
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    if (sticky_error) continue;
    Result result = CUDA_SUCCESS;
    lock.unlock();
    try {
      task();
    } catch (const Fault& fault) {
      log_fault(fault);
      result = fault.result;
    } catch (const Refusal& refusal) {
      result = refusal.result;
    }
    lock.lock();
    sticky_error = result;
  }
}

u64 Device::bytes_in_use(bool with_host) const {
  u64 total = 0;
  for (const Region* region : memory.regions())
    if (region->kind == Region::Device || (with_host && region->kind == Region::Host)) total += region->size;
  return total;
}

const Region& Device::allocate(u64 bytes, Region::Kind kind) {
  require(bytes > 0);
  require(kind != Region::Device || bytes <= settings.memory - bytes_in_use(), CUDA_ERROR_OUT_OF_MEMORY);
  const Region* region = memory.allocate(bytes, kind);
  require(region, CUDA_ERROR_OUT_OF_MEMORY);
  return *region;
}

void Device::destroy_context() {
  changed_.wait(mutex, [&] { return finished(queued_); });
  if (!sticky_error) leaked_bytes += bytes_in_use(true);  // after a fault, nothing else can free them
  for (const Region* region : memory.regions()) memory.free(region->base);
  modules = {}, streams = {}, events = {};
  sticky_error = CUDA_SUCCESS;
}

void Device::inject_failure(const std::string& name, u64 count) const {
  for (const Settings::Failure& failure : settings.failures)
    require(failure.call != name || count < failure.from, failure.result);
}
