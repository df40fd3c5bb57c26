// Each thread of a block has a stack of its own, and gives way to the next at a barrier or a shuffle.
#include "grid.h"

#include <array>
#include <cstddef>
#include <memory>
#include <mutex>

// swapcontext makes a system call for each switch, and a large launch has tens of millions.
extern "C" void switch_stack(void** from, void* to);
asm(R"(
  .pushsection .text
  .globl switch_stack
  .hidden switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace propfan::emulator {
namespace {

constexpr std::size_t most_threads = 1024;
constexpr std::size_t saved_registers = 6;

struct Fiber {
  void* top = nullptr;  // of its stack; null once it has ended
  bool has_waited = false;
  unsigned exchanges = 0;
  std::array<unsigned long long, 2> words{};  // by turns, since a thread can be one exchange ahead of its reader
  alignas(16) std::array<void*, 8192> stack;
};

struct Grid {
  Thread thread = nullptr;
  Block block;
  void* scheduler = nullptr;
  std::array<Fiber, most_threads> fibers;
};

Grid& grid() {
  static const auto one = std::make_unique_for_overwrite<Grid>();
  return *one;
}

Fiber& own_fiber() { return grid().fibers[grid().block.thread.x]; }

void meet() { switch_stack(&own_fiber().top, grid().scheduler); }

unsigned long long exchange(unsigned long long word, unsigned other) {
  const unsigned turn = own_fiber().exchanges++ % 2;
  own_fiber().words[turn] = word;
  meet();
  return grid().fibers[other].words[turn];
}

void start_fiber() {
  grid().thread(&grid().block);
  own_fiber().top = nullptr;
  void* abandoned = nullptr;
  switch_stack(&abandoned, grid().scheduler);
}

void run_block(Grid& all) {
  Block& block = all.block;
  for (unsigned i = 0; i < block.threads.x; ++i) {
    Fiber& fiber = all.fibers[i];
    // As switch_stack leaves a stack. After its `ret` the stack is aligned as after a call.
    void** const entry = &fiber.stack[fiber.stack.size() - 2];
    *entry = reinterpret_cast<void*>(start_fiber);
    fiber.top = static_cast<void*>(entry - saved_registers);
    fiber.has_waited = false;
    fiber.exchanges = 0;
  }
  for (bool any = true; any;) {
    any = false;
    for (block.thread.x = 0; block.thread.x < block.threads.x; ++block.thread.x) {
      Fiber& fiber = all.fibers[block.thread.x];
      if (fiber.top == nullptr) continue;
      block.has_waited = fiber.has_waited;
      switch_stack(&all.scheduler, fiber.top);
      fiber.has_waited = block.has_waited;
      any = any || fiber.top != nullptr;
    }
  }
}

}  // namespace

const char* run_grid(Thread thread, const Block& launch) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  Grid& all = grid();
  all.thread = thread;
  Block& block = all.block = launch;
  block.meet = meet;
  block.exchange = exchange;
  bool has_waited = false;
  for (block.block.y = 0; block.block.y < block.blocks.y; ++block.block.y) {
    for (block.block.x = 0; block.block.x < block.blocks.x && block.fault == nullptr; ++block.block.x) {
      run_block(all);
      has_waited = has_waited || all.fibers[0].has_waited;
    }
  }
  // The next kernel waits for this one alone, and relies on it to have waited for those before.
  return block.fault != nullptr || has_waited ? block.fault : "no block waits for the kernel before";
}

}  // namespace propfan::emulator
