#include "pool.h"

#include <chrono>
#include <cstdint>

namespace paceline {
namespace {

constexpr auto kSpinTime = std::chrono::microseconds(200);
constexpr int kPausesPerYield = 64;

void pause_briefly() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Condition>
void Signal::wait(Condition holds) {
  const auto give_up = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < kPausesPerYield; ++i) {
      if (holds()) return;
      pause_briefly();
    }
    std::this_thread::yield();  // the thread that we wait for may need this very core
  } while (std::chrono::steady_clock::now() < give_up);

  std::unique_lock<std::mutex> lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, holds);
  --sleepers_;
}

void Signal::notify() {
  if (sleepers_ == 0) return;
  // A waiter holds the mutex from counting itself until it sleeps, so it cannot miss this wake-up.
  std::unique_lock<std::mutex>{mutex_}.unlock();
  changed_.notify_all();
}

Pool::Pool(int threads) : ranges_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { work(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  work_posted_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::launch(int tasks, const void* body, Call call) {
  if (tasks <= 1 || workers_.empty()) {
    for (int task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  body_ = body;
  call_ = call;
  unfinished_ = tasks;
  const int busy_threads = tasks < threads() ? tasks : threads();
  for (int i = 0, begin = 0; i < busy_threads; begin = ranges_[i++].end) {
    ranges_[i].end = static_cast<int>(int64_t{tasks} * (i + 1) / busy_threads);
    ranges_[i].unclaimed = ranges_[i].end - begin;
  }
  work_posted_.notify();
  drain(0);
  work_finished_.wait([this] { return unfinished_ == 0; });
}

void Pool::work(int thread) {
  while (!stopping_) {
    work_posted_.wait([&] { return ranges_[thread].unclaimed > 0 || stopping_; });
    drain(thread);
  }
}

void Pool::drain(int thread) {
  for (int offset = 0; offset < threads(); ++offset) {
    Range& range = ranges_[(thread + offset) % threads()];
    int finished = 0;
    while (range.unclaimed > 0) {
      const int left = range.unclaimed--;
      if (left <= 0) break;
      call_(body_, range.end - left, thread);
      ++finished;
    }
    if (finished > 0 && (unfinished_ -= finished) == 0) {
      work_finished_.notify();
      return;
    }
  }
}

}  // namespace paceline
