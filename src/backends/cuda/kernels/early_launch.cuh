// A kernel may start while the one before it still runs, and must then touch nothing but constants until it has waited.
// The types here make that a matter for the compiler: no kernel takes a bare pointer, and only a constant's address
// can be had without the proof of a wait.
#pragma once

/// The proof that the kernel before has ended.
class Waited {
  friend class Predecessor;
  INLINE Waited() {}
};

/// For a kernel that waits in a loop, or wherever it first has to.
class Predecessor {
 public:
  INLINE Waited await() {
    if (!has_ended_) wait_for_predecessor();
    has_ended_ = true;
    return Waited();
  }

 private:
  bool has_ended_ = false;
};

INLINE Waited await_predecessor() { return Predecessor().await(); }

INLINE Waited begin_kernel() {
  release_successor();
  return await_predecessor();
}

/// A parameter that points to memory which earlier kernels may still be using.
template <class T>
class Late {
 public:
  INLINE T* after(Waited) const { return address_; }
  INLINE T* as_soon_as_safe(Predecessor& predecessor) const { return after(predecessor.await()); }
  /// Into the L2 cache, which every later write reaches, so it is safe at any time.
  INLINE void prefetch(int64 index) const { prefetch_into_l2(address_ + index); }

 private:
  T* address_;
};

/// A parameter that points to a node's input. Only the host says whether that is a constant: it defines Input<number,
/// T> from the node, for the kernels that want to read early.
template <bool IsConstant, class T>
class InputOf : public Late<const T> {};

template <class T>
class InputOf<true, T> {
 public:
  INLINE const T* early() const { return address_; }
  INLINE const T* as_soon_as_safe(Predecessor&) const { return address_; }

 private:
  const T* address_;
};

/// A parameter that points to an input of a decoder's step. A copy from the host starts each step, so no kernel of an
/// earlier one is still running.
template <class T>
class StepInput {
 public:
  /// For what this step does not write.
  INLINE const T* early() const { return address_; }
  INLINE T* after(Waited) const { return address_; }

 private:
  T* address_;
};

template <class T>
constexpr bool is_pointer = false;
template <class T>
constexpr bool is_pointer<T*> = true;

/// Each kernel is compiled with an assertion of this.
template <class Kernel>
constexpr bool takes_no_bare_pointer = false;
template <class... Parameters>
constexpr bool takes_no_bare_pointer<void(Parameters...)> = !(is_pointer<Parameters> || ...);
