// Global memory through which running blocks hand each other operands. Each word is written once, so its value says
// whether it has come, and no fence is needed.
#pragma once

/// What a word holds until it is written: a NaN that `post` never stores.
constexpr unsigned blank = ~0U;

INLINE bool is_blank(const uint4& piece) { return max(max(piece.x, piece.y), max(piece.z, piece.w)) == blank; }

INLINE void post(uint4* to, const uint4& piece) {
  const auto word = [](unsigned bits) { return min(bits, blank - 1); };
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(word(piece.x)), "r"(word(piece.y)),
               "r"(word(piece.z)), "r"(word(piece.w))
               : "memory");
}

INLINE uint4 look(const uint4* from) {
  uint4 piece;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w)
               : "l"(from)
               : "memory");
  return piece;
}

#ifdef KERNEL_clear_board
extern "C" __global__ void clear_board(Late<uint4> late_board, int64 count) {
  const Waited waited = begin_kernel();
  auto* board = late_board.after(waited);
  if (thread_index() < count) board[thread_index()] = {blank, blank, blank, blank};
}
#endif
