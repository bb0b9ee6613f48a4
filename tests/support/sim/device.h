// How torch reaches the device's streams and events.
#pragma once
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace sim {

struct Guard : c10::impl::DeviceGuardImplInterface {
  static c10::Stream named(int stream) { return c10::Stream(c10::Stream::UNSAFE, DEVICE, stream); }

  c10::DeviceType type() const override { return DEVICE_TYPE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  c10::Device getDevice() const override { return DEVICE; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }

  c10::Stream getStream(c10::Device) const override { return named(current); }
  c10::Stream getDefaultStream(c10::Device) const override { return named(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return named(new_stream()); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return named(new_stream()); }
  c10::Stream exchangeStream(c10::Stream next) const override { return named(std::exchange(current, next.id())); }
  bool queryStream(const c10::Stream& stream) const override { return Event::now(stream.id()).reached(); }
  void synchronizeStream(const c10::Stream& stream) const override { host_waits_for(stream.id()); }

  void synchronizeDevice(const c10::DeviceIndex) const override {
    host_waits++;
    for (int stream = 0; stream < STREAM_COUNT; stream++) streams[stream].drain();
  }

  // An event is null until it has been recorded.
  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex, const c10::EventFlag flag) const override {
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = (flag == c10::EventFlag::BACKEND_DEFAULT ? Event::timed : Event::now)(stream.id());
  }

  double elapsedTime(void* start, void* end, const c10::DeviceIndex) const override {
    auto between = *static_cast<Event*>(end)->reached_at - *static_cast<Event*>(start)->reached_at;
    return std::chrono::duration<double, std::milli>(between).count();
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event) static_cast<Event*>(event)->hold_up(stream.id());
  }

  void synchronizeEvent(void* event) const override {
    host_waits++;
    if (event) static_cast<Event*>(event)->wait();
  }

  bool queryEvent(void* event) const override { return !event || static_cast<Event*>(event)->reached(); }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    if (data.get_deleter() != Allocator::release) return;
    auto* block = static_cast<Block*>(data.get_context());
    block->used_by_other_streams |= block->stream != stream.id();
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }

  // FSDP frees a parameter's memory, and gets it back, by resizing its storage.
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DataPtr memory = allocator.allocate(bytes);
    if (size_t kept = std::min(bytes, storage.nbytes())) allocator.copy_data(memory.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
};

}  // namespace sim
