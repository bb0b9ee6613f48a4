// The device's memory is the host's, filled with NaNs wherever a real device would give no promise.
//
// A freed block is poisoned at its stream's next allocation, the earliest that a caching allocator could reuse it.
#pragma once
#include <c10/core/Allocator.h>

#include <cstring>

#include "streams.h"

namespace sim {

constexpr int POISON = 0xFF;
constexpr size_t QUARANTINE_BYTES = 64 << 20;

struct Block {
  void* data;
  size_t bytes;
  int stream;
  bool used_by_other_streams;  // such a block is never reused
};

class Allocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK_WITH(OutOfMemoryError, used + bytes <= limit, "sim out of memory. Tried to allocate ", bytes, " bytes");
    poison_freed_blocks();
    void* data = aligned_alloc(64, (bytes / 64 + 1) * 64);
    memset(data, POISON, bytes);
    size_t now = used += bytes;
    if (now > peak) peak = now;
    return {data, new Block{data, bytes, current, false}, release, DEVICE};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    streams[current].push([=] { memcpy(target, source, bytes); });
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    used -= block->bytes;
    std::lock_guard lock(mutex_);
    if (!block->used_by_other_streams) freed_[block->stream].push_back(*block);
  }

  static inline std::atomic<size_t> used{0}, peak{0}, limit{SIZE_MAX};

 private:
  static void poison_freed_blocks() {
    std::lock_guard lock(mutex_);
    if (freed_[current].empty()) return;
    streams[current].push([blocks = std::exchange(freed_[current], {})] {
      for (const Block& block : blocks) quarantine(block);
    });
  }

  // The host gets a block back only much later, so that a kernel that reads it too late finds the poison.
  static void quarantine(const Block& block) {
    thread_local std::deque<Block> blocks;
    thread_local size_t bytes = 0;
    memset(block.data, POISON, block.bytes);
    blocks.push_back(block);
    for (bytes += block.bytes; bytes > QUARANTINE_BYTES + block.bytes; blocks.pop_front()) {
      bytes -= blocks.front().bytes;
      free(blocks.front().data);
    }
  }

  static inline std::mutex mutex_;
  static inline std::vector<Block>* const freed_ = new std::vector<Block>[STREAM_COUNT];
};

Allocator allocator;

}  // namespace sim
