// The CPU back end's thread pool, and its reading of container limits.
#include <gtest/gtest.h>

#include <atomic>
#include <cfenv>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <thread>
#include <vector>

#include "backends/cpu/machine.h"
#include "backends/cpu/thread_pool.h"

namespace propfan::cpu {
namespace {

/// Whether each task runs once, and no slot is out of range or in use twice.
bool covers(int threads, int count) {
  std::vector<std::atomic<int>> visits(count);
  std::vector<std::atomic<bool>> busy(threads);
  std::atomic<bool> right = true;
  parallel_for(threads, count, [&](std::int64_t task, int slot) {
    if (slot >= count || busy.at(slot).exchange(true)) right = false;
    ++visits.at(task);
    busy[slot] = false;
  });
  for (const auto& visit : visits) right = right && visit == 1;
  return right;
}

/// Runs two tasks that wait for each other, so that a worker must take one.
template <class Function>
void on_two_threads(const Function& function) {
  std::atomic<int> arrived = 0;
  parallel_for(2, 2, [&](std::int64_t /*task*/, int slot) {
    for (++arrived; arrived < 2;) std::this_thread::yield();
    function(slot);
  });
}

TEST(CpuPool, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 5}) {
    for (const int count : {0, 1, 2, 7, 1000}) EXPECT_TRUE(covers(threads, count)) << threads << " " << count;
  }
}

TEST(CpuPool, ServesManyCallersAtOnce) {
  std::atomic<int> failures = 0;
  {
    std::vector<std::jthread> callers;
    callers.reserve(4);
    for (int caller = 0; caller < 4; ++caller) {
      callers.emplace_back([&] {
        const RunScope scope;
        for (int job = 0; job < 500; ++job) failures += covers(6, job % 40) ? 0 : 1;
      });
    }
  }
  EXPECT_EQ(failures, 0);
}

TEST(CpuPool, PassesAWorkersExceptionToTheCaller) {
  const auto fail_on_worker = [](int slot) {
    if (slot == 1) throw std::range_error("from a worker");
  };
  EXPECT_THROW(on_two_threads(fail_on_worker), std::range_error);
  EXPECT_TRUE(covers(2, 100));
}

#ifdef __x86_64__
TEST(CpuPool, SetsItsOwnFloatingPointModeAndRestoresTheCallers) {
  volatile float tiny = 1e-30F;
  std::fesetround(FE_UPWARD);
  std::atomic<int> right = 0;
  on_two_threads([&](int /*slot*/) { right += tiny * 1e-10F == 0 && 1 + tiny == 1 ? 1 : 0; });
  const volatile float denormal = tiny * 1e-10F;
  const volatile float rounded = 1 + tiny;
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(right, 2);
  EXPECT_TRUE(denormal > 0 && rounded > 1);
}
#endif

TEST(CpuPool, StartsNewWorkersAfterFork) {
  on_two_threads([](int /*slot*/) {});
  const auto child = [] {
    alarm(30);
    on_two_threads([](int /*slot*/) {});
    std::_Exit(0);
  };
  EXPECT_EXIT(child(), testing::ExitedWithCode(0), "");
}

TEST(CpuQuota, IsTheLeastAlongThePath) {
  std::string root = testing::TempDir() + "cgroupXXXXXX";
  ASSERT_NE(mkdtemp(root.data()), nullptr);
  std::filesystem::create_directories(root + "/a/b");
  std::filesystem::create_directories(root + "/cpu");
  std::ofstream(root + "/a/b/cpu.max") << "max 100000\n";
  EXPECT_EQ(cpu_quota(root, "0::/a/b\n"), 0);
  std::ofstream(root + "/a/cpu.max") << "350000 100000\n";
  EXPECT_EQ(cpu_quota(root, "0::/a/b\n"), 3);
  std::ofstream(root + "/cpu.max") << "50000 100000\n";
  EXPECT_EQ(cpu_quota(root, "0::/not/mounted\n"), 1);

  std::ofstream(root + "/cpu/cpu.cfs_period_us") << "100000\n";
  std::ofstream(root + "/cpu/cpu.cfs_quota_us") << "-1\n";
  EXPECT_EQ(cpu_quota(root, "4:cpu,cpuacct:/docker/1\n"), 0);
  std::ofstream(root + "/cpu/cpu.cfs_quota_us") << "400000\n";
  EXPECT_EQ(cpu_quota(root, "5:cpuset:/\n4:cpu,cpuacct:/docker/1\n"), 4);
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace propfan::cpu
