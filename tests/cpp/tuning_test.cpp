// The choice of a device, and how its tuning is kept in engine files and in the cache.
#include <filesystem>
#include <fstream>

#include "engine_fixture.h"
#include "formats/disk_cache.h"

namespace propfan::testing {
namespace {

namespace fs = std::filesystem;
using Devices = WithMockGpu;

class Tunings : public WithMockGpu {
 protected:
  Tunings() { options.cache_dir = text("{}propfan-cache-{}", ::testing::TempDir(), ::getpid()); }
  ~Tunings() override { fs::remove_all(options.cache_dir); }

  int compilations_in(const std::function<void()>& work) {
    gpu.counts = {};
    work();
    return gpu.counts.compilations;
  }
};

TEST_F(Devices, AutomaticTakesAUsableGpuAndSaysWhyNotOtherwise) {
  options.device = Device{Device::Kind::automatic};
  EXPECT_EQ(load_chain().device(), Device::cuda());
  gpu.problem = "its driver is too old";
  EXPECT_EQ(load().device(), Device::cpu());
  EXPECT_EQ(log, std::vector<std::string>{"not using cuda:0 (Mock GPU): its driver is too old"});
  options.device = Device::cuda();
  EXPECT_EQ(message_of(ErrorCode::device, [&] { load(); }), gpu.problem);
}

TEST_F(Tunings, AFileKeepsTheTuningOfEveryDeviceThatSavedIt) {
  std::vector<std::byte> bytes = load_chain().to_bytes();
  const auto load_and_save = [&] { bytes = Engine::load(bytes, options).to_bytes(); };
  EXPECT_EQ(compilations_in(load_and_save), 0);
  gpu.name = "Another GPU";
  EXPECT_EQ(compilations_in(load_and_save), 3);
  options.device = Device{Device::Kind::none};
  load_and_save();
  options.device = Device::cuda();
  EXPECT_EQ(compilations_in(load_and_save), 0);
  gpu.name = "Mock GPU";
  EXPECT_EQ(compilations_in(load_and_save), 0);
  EXPECT_FALSE(fs::exists(options.cache_dir));
}

TEST_F(Tunings, EntriesThatTheDeviceNoLongerUsesAreDropped) {
  formats::EngineFile file = formats::read_engine_file(load_chain().to_bytes(), "");
  file.disposable.at("Mock GPU")["from an older library"] = "kernel";
  std::vector<std::byte> bytes;
  formats::write_engine_file(file, [&](auto part) { bytes.insert(bytes.end(), part.begin(), part.end()); });
  // Three kernels, and the range that they were tuned for.
  EXPECT_EQ(formats::read_engine_file(Engine::load(bytes, options).to_bytes(), "").disposable.at("Mock GPU").size(),
            4U);
}

TEST_F(Tunings, DamagedTuningIsMadeAgain) {
  std::vector<std::byte> bytes = load_chain().to_bytes();
  bytes.back() ^= std::byte{1};
  EXPECT_EQ(compilations_in([&] { Engine::load(bytes, options); }), 3);
  ASSERT_EQ(log.size(), 1U);
  EXPECT_NE(log[0].find("damaged"), std::string::npos);
}

TEST_F(Tunings, StoredKernelsCanBeLeftUnread) {
  std::vector<std::byte> bytes = load_chain().to_bytes();
  options.stored_kernels = false;
  EXPECT_EQ(compilations_in([&] { Engine::load(bytes, options); }), 3);
  options.device = Device{Device::Kind::none};
  bytes.back() ^= std::byte{1};
  EXPECT_TRUE(Engine::load(bytes, options).info().tuned_for.empty());
  EXPECT_TRUE(log.empty());
}

TEST_F(Tunings, TheCacheServesLaterBuildsAndADamagedEntryIsAMiss) {
  options.cache = true;
  EXPECT_EQ(compilations_in([&] { load_chain(); }), 3);
  std::vector<std::byte> bytes;
  EXPECT_EQ(compilations_in([&] { bytes = load().to_bytes(); }), 0);
  std::ofstream(fs::directory_iterator(options.cache_dir)->path(), std::ios::app) << "x";
  EXPECT_EQ(compilations_in([&] { load(); }), 1);
  EXPECT_EQ(compilations_in([&] { load(); }), 0);
  options.cache = false;
  EXPECT_EQ(compilations_in([&] { load(); }), 3);
  EXPECT_EQ(compilations_in([&] { Engine::load(bytes, options); }), 0);
}

TEST_F(Tunings, PruningRemovesTheOldestEntriesAndNothingElse) {
  formats::DiskCache cache(options.cache_dir);
  for (const char* key : {"a", "b", "c"}) cache.put(key, std::string(92, '.'));
  for (const fs::directory_entry& file : fs::directory_iterator(options.cache_dir)) {
    fs::last_write_time(file, file.last_write_time() - std::chrono::hours(1));
  }
  std::ofstream(options.cache_dir + "/notes.entry") << "someone else's";
  EXPECT_TRUE(cache.find("b"));
  EXPECT_EQ(cache_info(options.cache_dir).bytes, 300U);
  EXPECT_EQ(prune_cache(150, options.cache_dir).entries, 1U);
  EXPECT_TRUE(cache.find("b"));
  EXPECT_EQ(prune_cache(0, options.cache_dir).entries, 0U);
  EXPECT_FALSE(cache.find("b"));
  EXPECT_TRUE(fs::exists(options.cache_dir + "/notes.entry"));
}

TEST_F(Tunings, ACacheThatCannotBeWrittenIsNoError) {
  std::ofstream(options.cache_dir) << "a file, where a folder should be";
  options.cache = true;
  EXPECT_EQ(numbers(load_chain().make_context().run({{"x", floats({1, 2})}}).at("y")), Numbers({4, 10}));
  EXPECT_EQ(log, std::vector<std::string>());
}

}  // namespace
}  // namespace propfan::testing
