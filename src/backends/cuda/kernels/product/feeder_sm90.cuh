// What the feeding thread of mainloop_sm90.cuh copies into each stage, one block of the depth after another.
#pragma once

#include "product/ring_sm90.cuh"
#include "product/scheduler.cuh"

/// A tile's columns of the packed weights.
class WeightFeeder {
 public:
  /// Of a pair, each `member` fetches half for both.
  INLINE WeightFeeder(const TmaParams& p, const char* packed, const Corner& at, int block, int member)
      : p_(p), member_(member), part_(block) {
    if constexpr (halo_taps > 1) {
      const int lines = quotient(block, p.by_depth_per_tap);
      part_ -= lines * p.depth_per_tap;
      block += lines * (halo_taps - 1) * p.depth_per_tap;
    }
    from_ = packed + (static_cast<int64>(block) * p.packed_width + at.packed_x) * 128 + member * (weight_bytes / 2);
  }

  /// Also tells the stage's barrier of the input that will come.
  INLINE void feed(const Cursor& cursor) {
    const int64 block_bytes = static_cast<int64>(p_.packed_width) * 128;
    barrier_expect(cursor.full(), input_bytes + halo_taps * weight_bytes);
#pragma unroll
    for (int tap = 0; tap < halo_taps; ++tap) {
      const unsigned to = cursor.data() + weight_offset + tap * weight_bytes;
      const char* const from = from_ + tap * p_.depth_per_tap * block_bytes;
      if (can_pair && p_.pair > 1) {
        copy_bytes_to_pair(to + member_ * (weight_bytes / 2), from, weight_bytes / 2, cursor.full());
      } else {
        copy_bytes(to, from, weight_bytes, cursor.full());
      }
    }
    from_ += block_bytes;
    if (halo_taps > 1 && ++part_ == p_.depth_per_tap) {
      part_ = 0;
      from_ += (halo_taps - 1) * p_.depth_per_tap * block_bytes;
    }
  }

 private:
  const TmaParams& p_;
  int member_;
  int part_;  // of a tap's blocks
  const char* from_;
};

/// The first row that a tile fetches. TMA takes longer to fill in rows past the end than to copy real ones, so the last
/// tile moves up. It does not store the rows that it then shares with the one before.
INLINE int top_of(const TmaParams& p, const Corner& at) { return halo_taps > 1 ? at.y : min(at.y, p.last_top); }

/// A tile's rows of a matrix, or its windows of an image.
class InputFeeder {
 public:
  INLINE InputFeeder(const TmaParams& p, const TensorMap& map, const Corner& at, int block)
      : p_(p), map_(map), image_(top_of(p, at)), channel_(block * block_depth) {
    if constexpr (axes == 0) return;
    int tap = quotient(block, p.by_depth_per_tap);
    first_channel_ = groups_apart ? 0 : at.group * p.group_channels;
    channel_ = first_channel_ + (block - tap * p.depth_per_tap) * block_depth;
    const auto take = [&](const ProductParams::Axis& axis) {
      const int later_images = quotient(image_, axis.by_positions);
      const int later_taps = quotient(tap, axis.by_taps);
      const Axis own = {(image_ - later_images * axis.positions) * axis.stride - axis.padding,
                        (tap - later_taps * axis.taps) * axis.dilation};
      image_ = later_images;
      tap = later_taps;
      return own;
    };
    x_ = take(p.x);
    y_ = take(p.y);
    if constexpr (axes == 3) z_ = take(p.z);
    if constexpr (groups_apart) image_ = at.group;
  }

  INLINE void feed(Waited waited, const Cursor& cursor) {
    if constexpr (axes == 0) {
      copy_tile(waited, cursor.data(), map_, channel_, image_, cursor.full());
    } else if constexpr (axes == 2) {
      copy_pixels(waited, cursor.data(), map_, channel_, x_.start, y_.start, image_, x_.tap, y_.tap, cursor.full());
    } else {
      copy_voxels(waited, cursor.data(), map_, channel_, x_.start, y_.start, z_.start, image_, x_.tap, y_.tap, z_.tap,
                  cursor.full());
    }
    channel_ += block_depth;
    if constexpr (axes == 0) return;
    bool carries = channel_ == first_channel_ + p_.depth_per_tap * block_depth;
    channel_ = carries ? first_channel_ : channel_;
    const auto step = [&](Axis& own, const ProductParams::Axis& axis, bool is_last) {
      own.tap += carries ? axis.dilation : 0;
      carries = !is_last && own.tap == axis.taps * axis.dilation;
      own.tap = carries ? 0 : own.tap;
    };
    step(x_, p_.x, false);
    step(y_, p_.y, axes == 2);
    if constexpr (axes == 3) step(z_, p_.z, true);
  }

 private:
  /// In pixels.
  struct Axis {
    int start;  // of the first window
    int tap;
  };

  const TmaParams& p_;
  const TensorMap& map_;
  int image_;  // or a matrix's row
  int channel_;
  int first_channel_ = 0;
  Axis x_ = {};
  Axis y_ = {};
  Axis z_ = {};
};
