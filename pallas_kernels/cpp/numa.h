// A thread pool whose threads stay on their NUMA nodes, and moving pages to those nodes.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "kernels.h"

#ifdef __linux__
#include <sched.h>
#include <sys/syscall.h>
#endif

namespace flashjax {

struct Node {
  int id;
  std::vector<int> cpus;
};

// A thread for each CPU. The caller of `run` is one of them, and only one may call it at a time.
class NodeThreads final : public Threads {
 public:
  explicit NodeThreads(std::vector<Node> nodes) : nodes_(std::move(nodes)), left_(nodes_.size()) {
    try {
      for (size_t node = 0; node < nodes_.size(); ++node) {
        for (size_t i = node == 0; i < nodes_[node].cpus.size(); ++i)
          workers_.emplace_back([this, node] { serve(node); });
      }
    } catch (...) {
      stop();
      throw;
    }
  }

  ~NodeThreads() { stop(); }

  int count() const override { return workers_.size() + 1; }
  int nodes() const override { return nodes_.size(); }
  int id_of(int node) const { return nodes_[node].id; }

  void run(int64_t tasks, const std::function<void(int64_t)>& task) override {
    task_ = &task, tasks_ = tasks, done_ = 0, failed_ = false;
    for (int node = 0; node < nodes(); ++node) left_[node].count = start(node + 1) - start(node);
    if (sleepers_ > 0) wake();
    work(node_of_caller());
    while (done_ < tasks) std::this_thread::yield();
    if (failed_) throw std::bad_alloc();
  }

 private:
  // Longer than the device's part of a layer, as waking many threads would take as long again.
  static constexpr std::chrono::microseconds kAwake{1000};

  struct alignas(64) Left {
    std::atomic<int64_t> count{0};
  };

  int64_t start(int node) const { return tasks_ * node / nodes(); }

  // Does its own node's tasks, and then helps the others. A run is read only once a task of it has
  // been taken, and `run` cannot return before that task is done.
  bool work(int own) {
    bool worked = false;
    for (int step = 0; step < nodes(); ++step) {
      const int node = (own + step) % nodes();
      for (int64_t left; left_[node].count > 0 && (left = left_[node].count--) > 0; ++done_) {
        try {
          (*task_)(start(node + 1) - left);
        } catch (const std::bad_alloc&) {
          failed_ = true;
        }
        worked = true;
      }
    }
    return worked;
  }

  void serve(int node) {
    stay_on(node);
    using Clock = std::chrono::steady_clock;
    for (auto latest = Clock::now(); !stopping_; std::this_thread::yield()) {
      if (work(node)) {
        latest = Clock::now();
      } else if (Clock::now() - latest > kAwake) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        if (!stopping_ && !has_tasks()) woken_.wait(lock);
        --sleepers_;
        latest = Clock::now();
      }
    }
  }

  bool has_tasks() const {
    return std::any_of(left_.begin(), left_.end(), [](const Left& left) { return left.count > 0; });
  }

  void wake() {
    const std::lock_guard lock(mutex_);
    woken_.notify_all();
  }

  void stop() {
    stopping_ = true;
    wake();
    for (std::thread& worker : workers_) worker.join();
  }

  void stay_on(int node) const {
#ifdef __linux__
    if (nodes() == 1) return;
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    for (int cpu : nodes_[node].cpus) CPU_SET(cpu, &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
#endif
  }

  int node_of_caller() const {
#ifdef __linux__
    for (int node = 1; node < nodes(); ++node) {
      const std::vector<int>& cpus = nodes_[node].cpus;
      if (std::count(cpus.begin(), cpus.end(), sched_getcpu())) return node;
    }
#endif
    return 0;
  }

  const std::vector<Node> nodes_;
  std::vector<Left> left_;  // By node: the tasks that no thread has taken.
  const std::function<void(int64_t)>* task_ = nullptr;
  int64_t tasks_ = 0;
  std::atomic<int64_t> done_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> failed_{false}, stopping_{false};
  std::mutex mutex_;
  std::condition_variable woken_;
  std::vector<std::thread> workers_;
};

// Reads the pages that start in these bytes, and moves them to a node. Returns how many of the
// bytes are elsewhere still: another process may have them mapped, or a container forbid it.
inline int64_t move_to_node(const uint8_t* bytes, int64_t size, int node) {
  static const int64_t page = sysconf(_SC_PAGESIZE);
  std::vector<const volatile uint8_t*> pages;
  for (int64_t at = -reinterpret_cast<uintptr_t>(bytes) % page; at < size; at += page) {
    pages.push_back(bytes + at);
    static_cast<void>(*pages.back() + 0);
  }
  std::vector<int> found(pages.size(), -1);
#ifdef __linux__
  constexpr int kOwnPages = 1 << 1;  // MPOL_MF_MOVE. A mapped file ignores the policy of mbind.
  const std::vector<int> wanted(pages.size(), node);
  syscall(SYS_move_pages, 0, pages.size(), pages.data(), wanted.data(), found.data(), kOwnPages);
  syscall(SYS_move_pages, 0, pages.size(), pages.data(), nullptr, found.data(), 0);
#endif
  return page * (pages.size() - std::count(found.begin(), found.end(), node));
}

}  // namespace flashjax
