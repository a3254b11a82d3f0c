// The rotary embedding of a thread's 8 columns: pair (a, b) becomes (a cos - b sin, b cos + a sin).
#pragma once
#include "write_cache/columns.cuh"

constexpr Dtype ANGLE = Config::ANGLE;

struct RotaryTensors {
  const Bits<ANGLE>*cos, *sin;
};

struct RotaryLayout {
  i64 cos_row, cos_pair, sin_row, sin_pair;  // strides, in elements
  i64 rows;
  int pairs;  // 0 without tables
};

template <Dtype TYPE> struct RealOf {
  using Type = float;
};
template <> struct RealOf<Dtype::float64> {
  using Type = double;
};
using Real = RealOf<ELEMENT>::Type;

template <Dtype TYPE, int COUNT> INLINE Real real_of(const Vector<TYPE, COUNT>& x, int i) {
  if constexpr (TYPE == Dtype::float64) return __longlong_as_double(x.bits[i]);
  else return x.get(i);
}

// Where they are ALIGNED, all 8 columns turn or none does, and they lie in one half.
template <bool ALIGNED, bool INTERLEAVED> struct Rotation {
  static constexpr int ANGLES = INTERLEAVED ? 4 : 8;
  const RotaryTensors& tensors;
  const RotaryLayout& layout;
  int first;
  Words<ELEMENT, 8> partner_words;  // unless INTERLEAVED, where they are among its own columns
  Words<ANGLE, ANGLES> cos_words, sin_words;
  bool in_table;

  INLINE bool turns(int i) const { return first + (ALIGNED ? 0 : i) < 2 * layout.pairs; }
  INLINE bool is_second(int i) const { return INTERLEAVED ? i % 2 : first + (ALIGNED ? 0 : i) >= layout.pairs; }
  INLINE int pair(int i) const { return INTERLEAVED ? (first + i) / 2 : first + i - is_second(i) * layout.pairs; }

  template <class Row> INLINE void read_partners(const Row& row) {
    auto partner = [&](int i) { return row.from + (pair(i) + !is_second(i) * layout.pairs) * row.layout.source_dim; };
    if (INTERLEAVED || !turns(0)) return;
    if constexpr (ALIGNED) {
      partner_words.load(partner(0));
    } else {
      Vector<ELEMENT, 8> partners = {};
      UNROLL for (int i = 0; i < 8; ++i)
        if (turns(i)) partners.bits[i] = *partner(i);
      partner_words.pack(partners);
    }
  }

  INLINE void read_angles(i64 position) {
    in_table = u64(position) < layout.rows;
    if (!in_table || !turns(0)) return;
    const Bits<ANGLE>* cos_row = tensors.cos + position * layout.cos_row;
    const Bits<ANGLE>* sin_row = tensors.sin + position * layout.sin_row;
    if constexpr (ALIGNED) {
      cos_words.load(cos_row + pair(0)), sin_words.load(sin_row + pair(0));
    } else {
      Vector<ANGLE, ANGLES> cos, sin;
      UNROLL for (int angle = 0; angle < ANGLES; ++angle) {
        int j = min(pair(angle * 8 / ANGLES), layout.pairs - 1);
        cos.bits[angle] = cos_row[j * layout.cos_pair], sin.bits[angle] = sin_row[j * layout.sin_pair];
      }
      cos_words.pack(cos), sin_words.pack(sin);
    }
  }

  // A position that the tables lack gives NaN.
  template <Dtype TYPE> INLINE void apply(Words<TYPE, 8>& words) const {
    if (!turns(0)) return;
    Vector<TYPE, 8> x = words.unpacked(), partners = INTERLEAVED ? x : partner_words.unpacked();
    Vector<ANGLE, ANGLES> cos = cos_words.unpacked(), sin = sin_words.unpacked();
    UNROLL for (int i = 0; i < 8; ++i) {
      if (!turns(i)) break;
      Real along = real_of(x, i) * real_of(cos, i * ANGLES / 8);
      Real across = real_of(partners, i ^ INTERLEAVED) * real_of(sin, i * ANGLES / 8);
      Real turned = !in_table ? __int_as_float(0x7fc00000) : is_second(i) ? along + across : along - across;
      if constexpr (TYPE == Dtype::float64) x.bits[i] = __double_as_longlong(turned);
      else x.set(i, turned);
    }
    words.pack(x);
  }
};
