// A work-stealing thread pool. A job ends when its tasks do, even if some threads never woke up.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace paceline {

// Lets threads wait for a condition: they spin briefly, because the next job is usually
// microseconds away, and then sleep, so that an idle server uses no CPU.
class Signal {
 public:
  template <class Condition>
  void wait(Condition holds);
  void notify();

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

// Each thread starts on its own range of neighbouring tasks, which keeps its reads sequential, and
// then steals from the others' ranges. So a thread that the system has descheduled holds up only
// the one task that it has begun.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(ranges_.size()); }

  // Calls body(task, thread) for each task in [0, tasks). The caller works too, as thread 0.
  // `body` must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    launch(tasks, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  struct alignas(64) Range {
    std::atomic<int> unclaimed{0};
    int end = 0;
  };

  void launch(int tasks, const void* body, Call call);
  void work(int thread);
  void drain(int thread);
  void stop();

  // A thread reads the job only after it has claimed one of its tasks, and the job cannot end
  // until that task does. That is why a late thread needs no generation count.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::vector<Range> ranges_;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<bool> stopping_{false};
  Signal work_posted_;
  Signal work_finished_;
  std::vector<std::thread> workers_;
};

}  // namespace paceline
