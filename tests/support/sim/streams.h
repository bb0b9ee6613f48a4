// Streams and events. Each stream is a thread that runs its kernels in order, later than the host that gave them.
#pragma once
#include <c10/core/Stream.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>

namespace sim {

constexpr auto DEVICE_TYPE = c10::DeviceType::PrivateUse1;
const c10::Device DEVICE(DEVICE_TYPE, 0);

class Stream {
 public:
  void push(std::function<void()> kernel) {
    std::lock_guard lock(mutex_);
    if (!given_++) std::thread([this] { serve(); }).detach();
    queue_.push_back(std::move(kernel));
    changed_.notify_all();
  }

  // A ticket stands for all the kernels that the stream has been given so far.
  long ticket() {
    std::lock_guard lock(mutex_);
    return given_;
  }

  bool reached(long ticket) {
    std::lock_guard lock(mutex_);
    return done_ >= ticket;
  }

  void wait(long ticket) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return done_ >= ticket; });
  }

  void drain() { wait(ticket()); }

 private:
  void serve() {
    for (;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return !queue_.empty(); });
      auto kernel = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      try {
        kernel();
      } catch (std::exception& error) {
        fprintf(stderr, "sim: a kernel failed: %.400s\n", error.what());
        _exit(70);
      }
      kernel = nullptr;
      lock.lock();
      done_++;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  long given_ = 0, done_ = 0;
};

constexpr int STREAM_COUNT = 32;
Stream* const streams = new Stream[STREAM_COUNT];  // never destroyed, since their threads outlive `main`
thread_local int current = 0;
std::atomic<long> host_waits{0}, kernels_launched{0};

// As in torch's pool for CUDA, the numbers come round again.
int new_stream() {
  static std::atomic<long> made{0};
  return 1 + made++ % (STREAM_COUNT - 1);
}

void host_waits_for(int stream) {
  host_waits++;
  streams[stream].drain();
}

struct Event {
  int stream;
  long ticket;
  std::shared_ptr<std::chrono::steady_clock::time_point> reached_at;  // if it is timed

  static Event now(int stream) { return {stream, streams[stream].ticket()}; }

  static Event timed(int stream) {
    auto time = std::make_shared<std::chrono::steady_clock::time_point>();
    streams[stream].push([time] { *time = std::chrono::steady_clock::now(); });
    return {stream, streams[stream].ticket(), time};
  }

  bool reached() const { return streams[stream].reached(ticket); }
  void wait() const { streams[stream].wait(ticket); }
  void hold_up(int waiting) const { streams[waiting].push([event = *this] { event.wait(); }); }
};

}  // namespace sim
