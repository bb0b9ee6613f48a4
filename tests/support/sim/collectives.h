// "simccl": collectives that behave as ProcessGroupNCCL's do. The bytes travel over Gloo.
//
// A communicator has a stream of its own, and its collectives pair in the order of their launch. Where NCCL would
// hang or corrupt, a wrong pair ends the process. A dead peer leaves the kernel spinning until `abort`.
#pragma once
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "kernels.h"

namespace sim {

using Handle = c10::intrusive_ptr<c10d::Work>;

// Every collective that this process has launched: its communicator's number, and what it is.
std::vector<std::pair<int, std::string>> launches;
std::mutex launches_mutex;

// `wait` makes the current stream wait, and never blocks the host.
struct Launched : c10d::Work {
  Event end;
  std::vector<Tensor> held;
  c10::intrusive_ptr<c10::ivalue::Future> future;

  bool isCompleted() override { return end.reached(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }

  bool wait(std::chrono::milliseconds) override {
    end.hold_up(current);
    held.clear();
    return true;
  }
};

// What a communicator's kernels use. It is never freed, since they may outlast the communicator.
struct Wire {
  c10::intrusive_ptr<c10d::Backend> gloo;
  std::atomic<bool> aborted{false};

  bool finish(Handle work) {
    while (!aborted && !(work->isCompleted() && work->isSuccess()))
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    return !aborted;
  }

  bool peers_do_the_same(const std::string& what) {
    constexpr int LENGTH = 64;
    Tensor own = at::zeros(LENGTH, at::kByte), all = at::zeros(LENGTH * gloo->getSize(), at::kByte);
    what.copy(static_cast<char*>(own.data_ptr()), LENGTH - 1);
    if (aborted || !finish(gloo->_allgather_base(all, own))) return false;
    for (int rank = 0; rank < gloo->getSize(); rank++) {
      const char* theirs = static_cast<char*>(all.data_ptr()) + rank * LENGTH;
      if (what == theirs) continue;
      fprintf(stderr, "simccl: this rank's %s met a peer's %s\n", what.c_str(), theirs);
      _exit(71);
    }
    return true;
  }

  // On a copy, since Gloo may go on writing after an abort.
  void all_reduce(Tensor target, c10d::ReduceOp op) {
    bool averages = op == c10d::ReduceOp::AVG;
    std::vector<Tensor> sum{target.clone()};
    if (!finish(gloo->allreduce(sum, {averages ? c10d::ReduceOp(c10d::ReduceOp::SUM) : op}))) return;
    target.copy_(averages ? sum[0].div_(gloo->getSize()) : sum[0]);
  }

  void reduce_scatter(Tensor own, Tensor all, c10d::ReduceOp op) {
    Tensor sum = all.clone();
    all_reduce(sum, op);
    if (!aborted) own.copy_(sum.view({gloo->getSize(), -1})[gloo->getRank()].view_as(own));
  }

  void scatter(Tensor own, const std::vector<Tensor>& rows, int64_t root) {
    Tensor all = rows.empty() ? own.flatten().repeat(gloo->getSize()) : at::stack(rows).flatten();
    broadcast(all, root);
    if (!aborted) own.copy_(all.view({gloo->getSize(), own.numel()})[gloo->getRank()].view_as(own));
  }

  void broadcast(Tensor target, int64_t root) {
    std::vector<Tensor> copy{target.clone()};
    if (finish(gloo->broadcast(copy, {root}))) target.copy_(copy[0]);
  }

  void all_gather(const std::vector<Tensor>& rows, Tensor own) {
    Tensor sent = own.flatten().clone(), all = sent.repeat(gloo->getSize());
    if (!finish(gloo->_allgather_base(all, sent))) return;
    for (size_t rank = 0; rank < rows.size(); rank++)
      rows[rank].copy_(all.narrow(0, rank * sent.numel(), sent.numel()).view_as(rows[rank]));
  }

  void all_to_all(Tensor output, Tensor input, std::vector<int64_t> coming, std::vector<int64_t> going) {
    Tensor sent = input.clone(), received = at::empty_like(output);
    if (finish(gloo->alltoall_base(received, sent, coming, going))) output.copy_(received);
  }
};

class Communicator : public c10d::Backend {
 public:
  explicit Communicator(c10::intrusive_ptr<c10d::Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), wire_(new Wire{gloo}) {}

  ~Communicator() override { wire_->aborted = true; }
  const std::string getBackendName() const override { return "simccl"; }

  // As NCCL's does, it returns when its kernels have ended. They may be queued behind another communicator's.
  void abort() override {
    wire_->aborted = true;
    streams[stream_].drain();
  }

  uint64_t getSequenceNumberForGroup() override { return launched_; }

  // Collective, as NCCL's is: it returns when all ranks have called it, or have gone.
  void shutdown() override {
    streams[stream_].drain();
    if (wire_->aborted || !launched_) return;
    for (Handle work = wire_->gloo->barrier(); !work->isCompleted();)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }

  Handle allreduce(std::vector<Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    return launch("all-reduce", tensors, tensors[0],
                  [target = as_host(tensors[0]), op = options.reduceOp](Wire& wire) { wire.all_reduce(target, op); });
  }

  Handle broadcast(std::vector<Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    return launch("broadcast", tensors, tensors[0],
                  [target = as_host(tensors[0]), root = options.rootRank](Wire& wire) { wire.broadcast(target, root); });
  }

  Handle allgather(std::vector<std::vector<Tensor>>& outputs, std::vector<Tensor>& inputs,
                   const c10d::AllgatherOptions&) override {
    return launch("all-gather into a list", outputs[0], inputs[0],
                  [rows = c10::fmap(outputs[0], as_host), own = as_host(inputs[0])](Wire& wire) {
                    wire.all_gather(rows, own);
                  });
  }

  Handle _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions&) override {
    return launch("all-gather", {output}, input, [all = as_host(output), own = as_host(input)](Wire& wire) {
      wire.all_gather(all.view({wire.gloo->getSize(), -1}).unbind(), own);
    });
  }

  // DTensor calls this one, for a single tensor.
  Handle allgather_into_tensor_coalesced(std::vector<Tensor>& outputs, std::vector<Tensor>& inputs,
                                         const c10d::AllgatherOptions& options) override {
    TORCH_CHECK(inputs.size() == 1, "simccl does not coalesce");
    return _allgather_base(outputs[0], inputs[0], options);
  }

  Handle _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override {
    auto kernel = [own = as_host(output), all = as_host(input), op = options.reduceOp](Wire& wire) {
      wire.reduce_scatter(own, all, op);
    };
    return launch("reduce-scatter", {output}, input, kernel);
  }

  Handle scatter(std::vector<Tensor>& outputs, std::vector<std::vector<Tensor>>& inputs,
                 const c10d::ScatterOptions& options) override {
    std::vector<Tensor> rows = inputs.empty() ? std::vector<Tensor>() : inputs[0];
    auto kernel = [held = rows, rows = c10::fmap(rows, as_host), own = as_host(outputs[0]),
                   root = options.rootRank](Wire& wire) { wire.scatter(own, rows, root); };
    return launch("scatter", outputs, outputs[0], kernel);
  }

  Handle alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& coming, std::vector<int64_t>& going,
                       const c10d::AllToAllOptions&) override {
    auto kernel = [into = as_host(output), sent = as_host(input), coming, going](Wire& wire) {
      wire.all_to_all(into, sent, coming, going);
    };
    return launch("all-to-all", {output}, input, kernel, /*has_one_size=*/false);
  }

 private:
  Handle launch(const char* kind, std::vector<Tensor> outputs, Tensor input, std::function<void(Wire&)> kernel,
                bool has_one_size = true) {
    TORCH_CHECK(!wire_->aborted, "simccl communicator was aborted");
    TORCH_CHECK(input.is_non_overlapping_and_dense(), "Tensors must be non-overlapping and dense");
    std::string what = has_one_size ? c10::str(kind, " of ", input.nbytes(), " bytes") : kind;
    {
      std::lock_guard lock(launches_mutex);
      launches.emplace_back(number_, what);
    }
    launched_++;
    kernels_launched++;
    Event::now(current).hold_up(stream_);
    streams[stream_].push([wire = wire_, what, kernel] {
      if (wire->peers_do_the_same(what)) kernel(*wire);
    });

    auto work = c10::make_intrusive<Launched>();
    work->end = Event::now(stream_);
    work->held = outputs;
    work->held.push_back(input);
    // NCCL's watchdog holds the tensors until the end, if nobody waits.
    streams[stream_].push([held = c10::fmap(work->held, [](const Tensor& tensor) { return tensor.tensor_data(); })] {});
    work->future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{DEVICE});
    int callers = std::exchange(current, stream_);
    work->future->markCompleted(outputs);
    current = callers;
    return work;
  }

  static inline std::atomic<int> made_{0};
  Wire* const wire_;
  const int number_ = made_++, stream_ = new_stream();
  std::atomic<uint64_t> launched_{0};
};

}  // namespace sim
