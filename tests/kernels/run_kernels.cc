// Runs each kernel on seeded operands, with every instruction set of the processor, and prints the
// results. test_cpp_arm.py compares an emulated Arm processor's with this one's.
#include <cmath>
#include <cstdio>
#include <random>

#include "instruction_sets.h"

using namespace flashjax;

struct OneThread : Threads {
  int count() const override { return 1; }
  void run(int64_t tasks, const std::function<void(int64_t)>& task) override {
    for (int64_t i = 0; i < tasks; ++i) task(i);
  }
};

class Run {
 public:
  explicit Run(const InstructionSet& set) : set_(set), kernels_(*set.kernels) {}

  void all() {
    for (bool rounds : {false, true}) {
      for (int tokens : {1, 5, 101}) matmuls(tokens, rounds);
    }
    attention(), indexer(), hyper_connection();
  }

 private:
  template <class T, class F>
  T* filled(int64_t count, F element) {
    T* values = reinterpret_cast<T*>(memory_.emplace_back(count * sizeof(T)).data());
    for (int64_t i = 0; i < count; ++i) values[i] = element(i);
    return values;
  }

  float* floats(int64_t count, float size = 1) {
    return filled<float>(count,
                         [&](int64_t) { return int32_t(random_()) * 0x1p-31f * size; });
  }

  int32_t* ids(int64_t count, int end) {
    return filled<int32_t>(count, [&](int64_t) { return int(random_() % (end + 1)) - 1; });
  }

  // With outliers, blocks of zeros, and blocks whose elements are all alike.
  float* tokens(int64_t count) {
    float* x = floats(count);
    for (int64_t i = 0; i < count; ++i) {
      const int kind = i / kBlock % 7;
      x[i] = kind == 1 ? 0 : kind == 3 ? -1 : i % 501 ? x[i] : 100 * x[i];
    }
    return x;
  }

  Matrix matrix(Format format, int64_t rows, int64_t width, int least_scale, int scales = 3) {
    const int mask = format == Format::kMxfp4 || format == Format::kFp4By16 ? 0xFF : 0xBB;
    return {
        format, filled<uint8_t>(2 * rows * width, [&](int64_t) { return random_() & mask; }),
        filled<uint8_t>(rows * width, [&](int64_t) { return least_scale + random_() % scales; }),
        rows, width};
  }

  void print(const char* name, const float* values, int64_t count) {
    std::printf("%s %s", set_.name.data(), name);
    for (int64_t i = 0; i < count; ++i) std::printf(" %.9g", values[i]);
    std::puts("");
  }

  void matmuls(int count, bool rounds) {
    const Choice choose = [&](Format format, int tokens) -> const Arithmetic& {
      return set_.choose(format, tokens, rounds);
    };
    const int rows = count > 5 ? 70 : 230, width = 1184;
    float* out = floats(count * width);
    for (Matrix weight : {matrix(Format::kFp8Tiles, rows, width, 120),
                          matrix(Format::kFp8Tiles, rows, width, 30, 190),
                          matrix(Format::kBfloat16, rows, width, 0)}) {
      if (rounds) {
        const Matrix repacked = matrix(Format::kInt8Rows, rows, width, 0);
        kernels_.repack(threads_,
                        {weight, const_cast<uint8_t*>(repacked.data), (uint16_t*)repacked.scale});
        weight = repacked;
      }
      kernels_.dense(threads_, choose, {tokens(count * width), count, 1, weight, out});
      print(rounds ? "int8-dense" : "dense", out, count * rows);
    }
    const auto expert = [&] {
      return Expert{matrix(Format::kMxfp4, 96, 288, 120), matrix(Format::kMxfp4, 96, 288, 120),
                    matrix(Format::kMxfp4, 288, 96, 30, 190)};
    };
    const Expert both[] = {expert(), expert()};
    const int32_t* chosen =
        filled<int32_t>(2 * count, [](int64_t i) { return i % 3 - (i % 3 > 1) * 3; });
    kernels_.experts(threads_, choose,
                     {tokens(count * 288), chosen, floats(2 * count), count, 2,
                      [&](int id) { return both[id]; }, 7, false, out});
    print(rounds ? "int8-experts" : "experts", out, count * 288);
  }

  void attention() {
    const int count = 3, heads = 20, width = 64;
    const Attention op = {floats(count * heads * width),
                          floats(count * 8),
                          floats(count * 8),
                          floats(heads),
                          count,
                          heads,
                          8,
                          matrix(Format::kFp8Rows, 40, width, 127),
                          matrix(Format::kFp8Rows, count, width, 127),
                          matrix(Format::kFp4By16, 99, width, 0x2A),
                          ids(count * 30, 43),
                          ids(count * 120, 99),
                          30,
                          120,
                          floats(count * heads * width)};
    kernels_.attention(threads_, op);
    print("attention", op.out, count * heads * width);
  }

  void indexer() {
    const int rows = 3, heads = 9, span = 300, k = 20;
    const int32_t visible[] = {span, span, span};
    const auto locate = [](int64_t, int64_t first, int count, int64_t* keys, int32_t* groups) {
      for (int i = 0; i < count; ++i) keys[i] = groups[i] = first + i;
    };
    const IndexScores op = {floats(rows * heads * 64),
                            floats(rows * heads),
                            rows,
                            heads,
                            span,
                            matrix(Format::kMxfp4, span, 64, 125),
                            visible,
                            [](int64_t a, int64_t) { return a == 0; },
                            locate,
                            floats(rows * span)};
    kernels_.index_scores(threads_, op);
    print("scores", op.out, rows * span);
    const TopK best = {floats(rows * span), rows, span, k, floats(rows * k), ids(rows * k, 1)};
    kernels_.top_k(threads_, best);
    print("top-k", filled<float>(rows * k, [&](int i) { return best.columns[i] + best.best[i]; }),
          rows * k);
  }

  void hyper_connection() {
    const int count = 3, copies = 4, hidden = 96, width = copies * hidden;
    const bool valid[] = {true, false, true};
    const Matrix fn = {Format::kFloat32, (uint8_t*)floats(24 * width, 0.1), nullptr, 24, width};
    const HyperConnection op = {floats(count * width),
                                floats(count * hidden),
                                fn,
                                floats(24),
                                floats(3),
                                floats(hidden),
                                valid,
                                count,
                                copies,
                                20,
                                1e-6,
                                1e-6,
                                1e-6,
                                floats(count * width),
                                floats(count * copies),
                                floats(count * hidden)};
    kernels_.hyper_connection(threads_, op);
    print("residual", op.written, count * width), print("input", op.input, count * hidden);
  }

  const InstructionSet& set_;
  const Kernels& kernels_;
  OneThread threads_;
  std::mt19937 random_;
  std::vector<std::vector<char>> memory_;
};

int main() {
  for (const InstructionSet& set : instruction_sets()) Run(set).all();
}
