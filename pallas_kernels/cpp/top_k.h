// The k best scores of each row, best first, as `lax.top_k` orders them: ties go to the lowest
// column.
#pragma once

#include "parallel.h"
#include "simd.h"

namespace flashjax::INSTRUCTIONS {

// Integers that are ordered as the floats with these bits are.
template <class T>
INLINE T ordered(T bits) {
  return bits ^ ((bits >> 31) & 0x7FFFFFFF);
}

// The scores that may still be among the best, in the order of their columns.
class Contenders {
 public:
  explicit Contenders(int64_t k) : k_(k), keys_(2 * k + kRoom), columns_(keys_.size()) {}

  void scan(const float* scores, int64_t count) {
    size_ = 0;
    int64_t bar = INT64_MIN;  // A later score must beat the kth best so far.
    for (int64_t first = 0; first < count; first += kBlock) {
      const int64_t end = std::min(first + kBlock, count);
      int32_t best = INT32_MIN;
      for (int64_t i = first; i < end; ++i)
        best = std::max(best, ordered(load<int32_t>(scores + i)));
      if (best <= bar) continue;
      int64_t size = size_;
      for (int64_t i = first; i < end; ++i) {
        const int32_t key = ordered(load<int32_t>(scores + i));
        keys_[size] = key, columns_[size] = i;
        size += key > bar;
      }
      size_ = size;
      if (size_ + kBlock > int64_t(keys_.size())) bar = keep_the_best();
    }
    keep_the_best();
  }

  void write(float* scores, int32_t* columns) const {
    std::vector<int64_t> both(k_);
    for (int64_t i = 0; i < k_; ++i) both[i] = int64_t{~keys_[i]} * (1LL << 32) + columns_[i];
    std::sort(both.begin(), both.end());
    for (int64_t i = 0; i < k_; ++i) {
      store(scores + i, ordered<int32_t>(~(both[i] >> 32)));
      columns[i] = int32_t(both[i]);
    }
  }

 private:
  static constexpr int kRoom = 4 * kBlock;

  int32_t count_above(int32_t bar) const {
    int32_t count = 0;
    for (int64_t i = 0; i < size_; ++i) count += keys_[i] > bar;
    return count;
  }

  // Returns the kth best. Bisection finds it with no branch that depends on a score.
  int32_t keep_the_best() {
    int64_t kth = INT32_MIN;
    for (int64_t bit = 1LL << 31; bit; bit /= 2) kth += count_above(kth + bit - 1) >= k_ ? bit : 0;
    int64_t ties = k_ - count_above(kth), kept = 0;
    for (int64_t i = 0; i < size_; ++i) {
      const int32_t key = keys_[i];
      keys_[kept] = key, columns_[kept] = columns_[i];
      ties -= key == kth;
      kept += (key > kth) | ((key == kth) & (ties >= 0));
    }
    size_ = kept;
    return kth;
  }

  int64_t k_, size_ = 0;
  std::vector<int32_t> keys_, columns_;
};

inline void top_k(Threads& threads, const TopK& op) {
  parallel_for(threads, op.rows, op.rows * (op.count + 64 * op.k) * kToRead, [&](int64_t row) {
    Contenders contenders(op.k);
    contenders.scan(op.scores + row * op.count, op.count);
    contenders.write(op.best + row * op.k, op.columns + row * op.k);
  });
}

}  // namespace flashjax::INSTRUCTIONS
