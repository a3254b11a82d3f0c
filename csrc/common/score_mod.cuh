// Score modifications: all that lies between a product q.k and a score. Scores are in units of log 2.
// attn_ops/_backends/cuda/score_mod.py mirrors the two structs, and sets the config's flags.
#pragma once
#include "ptx/basics.cuh"

struct ScoreModTensors {
  const float* alibi_slopes;
};

struct ScoreModLayout {
  i64 slope_seq_stride, slope_head_stride;
  float scale;  // takes q.k to tanh's argument under a softcap, and else to a score
  float cap;
};

// For one query row. Keys are given as `first_key + ahead`, where `ahead` is known at compile time.
template <class Config> struct ScoreMod {
  float row_scale, slope;
  int position;

  // `seq` and `head` exist. `fp8_scale` is what the row's products are short of, if the keys are fp8.
  INLINE void begin_row(const ScoreModTensors& tensors, const ScoreModLayout& layout, int seq, int head,
                        int row_position, float fp8_scale) {
    position = row_position, row_scale = layout.scale * fp8_scale;
    if constexpr (Config::ALIBI) {
      slope = tensors.alibi_slopes[seq * layout.slope_seq_stride + head * layout.slope_head_stride] * LOG2_E;
      if (Config::FOLDED) slope = __fdividef(slope, pending_scale(layout));
    }
  }

  // The general form. A new modification goes here.
  template <bool FAST_TANH>
  INLINE float score(const ScoreModLayout& layout, float product, int first_key, int ahead) const {
    float score = product * scale(layout);
    if constexpr (Config::SOFTCAP) score = (FAST_TANH ? tanh_fast(score) : tanhf(score)) * layout.cap;
    if constexpr (Config::ALIBI) score = fmaf(-slope, fabsf(float(position - first_key) - ahead), score);
    return score;
  }

  // Of a score by `product * scale`, in natural units. A modification that is not a mere bias needs a factor here.
  // It must not be negative: the backward kernel marks dropped weights by their sign.
  INLINE float derivative(const ScoreModLayout& layout, float product) const {
    float derivative = 1;
    if constexpr (Config::SOFTCAP) {
      float capped = tanh_fast(product * scale(layout));
      derivative = fmaf(-capped, capped, 1);
    }
    return derivative;
  }

  // The folded form, for where each instruction shows in the time: a score is (folded + offset) * pending_scale, and
  // the exponential takes the last two for free. Without FOLDED it is the general form.
  INLINE float folded(const ScoreModLayout& layout, float product, int first_key, int ahead) const {
    if constexpr (!Config::FOLDED) return score<true>(layout, product, first_key, ahead);
    if constexpr (Config::SOFTCAP) product = tanh_fast(product * scale(layout));
    return Config::ALIBI ? fmaf(slope, ahead, product) : product;  // no visible key lies past the row's position
  }
  INLINE float offset(int first_key) const { return HAS_OFFSET ? -slope * float(position - first_key) : 0; }
  static constexpr bool HAS_OFFSET = Config::FOLDED && Config::ALIBI;

  // Always positive, so that it keeps the order of scores and their -inf.
  INLINE float pending_scale(const ScoreModLayout& layout) const {
    if (!Config::FOLDED) return 1;
    if (Config::SOFTCAP) return layout.cap;
    return Config::FP8 && row_scale < 1e-30f ? 1e-30f : scale(layout);
  }

  INLINE float scale(const ScoreModLayout& layout) const { return Config::FP8 ? row_scale : layout.scale; }
};
