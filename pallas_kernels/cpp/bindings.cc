// The kernels as XLA custom calls. Nothing is read before its shape and its ids have been checked.
#include <algorithm>
#include <atomic>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "instruction_sets.h"
#include "xla/ffi/api/ffi.h"

namespace flashjax {
namespace {

namespace ffi = xla::ffi;
using ffi::AnyBuffer;
using Floats = ffi::Buffer<ffi::F32>;
using Ids = ffi::Buffer<ffi::S32>;
using Shape = std::initializer_list<int64_t>;

// The caller works too, and waits for tasks and not for workers, so a busy pool cannot stall it.
class XlaThreads final : public Threads {
 public:
  explicit XlaThreads(ffi::ThreadPool& pool)
      : pool_(pool), count_(std::max<int64_t>(pool.num_threads(), 1)) {}

  int count() const override { return count_; }

  void run(int64_t tasks, const std::function<void(int64_t)>& task) override {
    struct Progress {
      std::atomic<int64_t> taken{0}, done{0};
      std::atomic<bool> failed{false};
    };
    const auto progress = std::make_shared<Progress>();  // A worker may start after we return.
    const auto work = [progress, tasks, &task] {
      for (int64_t i; (i = progress->taken++) < tasks; ++progress->done) {
        try {
          task(i);
        } catch (const std::bad_alloc&) {
          progress->failed = true;
        }
      }
    };
    for (int64_t i = 1; i < std::min<int64_t>(count_, tasks); ++i)
      pool_.Schedule([work] { work(); });
    work();
    while (progress->done < tasks) std::this_thread::yield();
    if (progress->failed) throw std::bad_alloc();
  }

 private:
  ffi::ThreadPool& pool_;
  int count_;
};

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// Runs body(instruction set, threads), and converts what it throws to an error for XLA.
template <class Body>
ffi::Error guarded(ffi::ThreadPool& pool, std::string_view instructions, Body body) {
  try {
    const auto& sets = instruction_sets();
    const auto set = std::find_if(sets.begin(), sets.end(),
                                  [&](const auto& set) { return set.name == instructions; });
    require(set != sets.end(), "this CPU lacks the instructions that were asked for");
    XlaThreads threads(pool);
    body(*set, threads);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "a C++ kernel ran out of memory");
  }
}

template <class Buffer>
int64_t size_of(const Buffer& buffer, size_t axis, size_t rank) {
  require(buffer.dimensions().size() == rank, "an operand has the wrong number of axes");
  return buffer.dimensions()[axis];
}

template <class Buffer>
bool has_shape(const Buffer& buffer, Shape shape) {
  const auto actual = buffer.dimensions();
  return std::equal(actual.begin(), actual.end(), shape.begin(), shape.end());
}

bool all_within(const Ids& ids, int64_t least, int64_t end) {
  return std::all_of(ids.typed_data(), ids.typed_data() + ids.element_count(),
                     [&](int32_t id) { return least <= id && id < end; });
}

// All the rows of `data`, whatever its leading axes. If it is not float, it is in format `packed`.
Matrix matrix_of(const AnyBuffer& data, const AnyBuffer& scale, Format packed) {
  const bool fp4 = packed == Format::kMxfp4 || packed == Format::kFp4By16;
  require(data.dimensions().size() >= 2 && data.dimensions().back() > 0, "a matrix is empty");
  const int64_t last = data.dimensions().back(), rows = data.element_count() / last;
  Matrix matrix = {packed, static_cast<const uint8_t*>(data.untyped_data()),
                   static_cast<const uint8_t*>(scale.untyped_data()), rows, last};
  if (data.element_type() == ffi::F32) {
    matrix.format = Format::kFloat32;
  } else if (data.element_type() == ffi::BF16 && packed == Format::kFp8Tiles) {
    matrix.format = Format::kBfloat16;
  } else if (scale.element_type() == ffi::BF16 && packed == Format::kFp8Tiles) {
    matrix.format = Format::kInt8Rows;
    require(data.element_type() == ffi::U8, "packed data has the wrong type");
    require(scale.element_count() * kBlock == data.element_count(),
            "the scales do not match their data");
  } else {
    require(data.element_type() == (fp4 ? ffi::U32 : ffi::U8), "packed data has the wrong type");
    matrix.width *= fp4 ? 8 : 1;
    const int64_t across = matrix.width / (packed == Format::kFp4By16 ? 16 : kBlock);
    const int64_t down = packed == Format::kFp8Tiles ? (rows + kBlock - 1) / kBlock : rows;
    require(scale.element_type() == ffi::U8 && int64_t(scale.element_count()) == down * across,
            "the scales do not match their data");
  }
  require(matrix.width % kBlock == 0, "a width is not a multiple of 32");
  return matrix;
}

ffi::Error repack(ffi::ThreadPool pool, std::string_view instructions, AnyBuffer data,
                  AnyBuffer scale, ffi::Result<ffi::Buffer<ffi::U8>> new_data,
                  ffi::Result<ffi::Buffer<ffi::BF16>> new_scale) {
  return guarded(pool, instructions, [&](const InstructionSet& set, Threads& threads) {
    const Matrix weight = matrix_of(data, scale, Format::kFp8Tiles);
    require(weight.format != Format::kInt8Rows, "the weight has been repacked already");
    require(has_shape(*new_data, {weight.rows, weight.width}) &&
                has_shape(*new_scale, {weight.rows, weight.width / kBlock}),
            "the result has the wrong shape");
    set.kernels->repack(threads, {weight, new_data->typed_data(), new_scale->typed_data()});
  });
}

ffi::Error dense(ffi::ThreadPool pool, std::string_view instructions, Floats x, AnyBuffer data,
                 AnyBuffer scale, bool rounds, ffi::Result<Floats> out) {
  return guarded(pool, instructions, [&](const InstructionSet& set, Threads& threads) {
    const Matrix weight = matrix_of(data, scale, Format::kFp8Tiles);
    const int64_t tokens = size_of(x, 0, 3), groups = size_of(x, 1, 3);
    require(size_of(x, 2, 3) == weight.width, "the input is not as wide as the weight");
    const int64_t tile = groups == 1 || weight.format == Format::kInt8Rows ? 1 : kBlock;
    require(weight.rows > 0 && groups > 0 && weight.rows % (groups * tile) == 0,
            "the groups are not whole tiles of the weight");
    require(has_shape(*out, {tokens, weight.rows}), "the result has the wrong shape");
    set.kernels->dense(threads, choice_of(set, rounds),
                       {x.typed_data(), tokens, groups, weight, out->typed_data()});
  });
}

Experts routing(const Floats& x, const Ids& topk_ids, const Floats& topk_weights, int64_t count,
                float limit, Floats& out) {
  const int64_t tokens = size_of(x, 0, 2), top_k = size_of(topk_ids, 1, 2);
  require(has_shape(topk_ids, {tokens, top_k}) && has_shape(topk_weights, {tokens, top_k}),
          "there is not one row of top-k ids and weights for each token");
  require(has_shape(out, {tokens, size_of(x, 1, 2)}), "the result has the wrong shape");
  require(count > 0 && all_within(topk_ids, -1, count), "an expert id is out of range");
  Experts op = {x.typed_data(), topk_ids.typed_data(), topk_weights.typed_data(), tokens, top_k};
  op.limit = limit;
  op.out = out.typed_data();
  return op;
}

ffi::Error experts(ffi::ThreadPool pool, std::string_view instructions, Floats x, Ids topk_ids,
                   Floats topk_weights, AnyBuffer gate, AnyBuffer gate_scale, AnyBuffer up,
                   AnyBuffer up_scale, AnyBuffer down, AnyBuffer down_scale, float limit,
                   bool rounds, ffi::Result<Floats> out) {
  return guarded(pool, instructions, [&](const InstructionSet& set, Threads& threads) {
    const int64_t count = size_of(gate, 0, 3), width = size_of(gate, 1, 3),
                  hidden = size_of(x, 1, 2);
    const auto stack = [&](const AnyBuffer& data, const AnyBuffer& scale, int64_t rows,
                           int64_t inner) {
      const Matrix all = matrix_of(data, scale, Format::kMxfp4);
      require(all.format == Format::kMxfp4 && all.width == inner &&
                  has_shape(data, {count, rows, inner / 8}),
              "the experts' weights do not match the input and one another");
      return [=](int64_t id) -> Matrix {
        const int64_t skipped = id * rows * inner;
        return {all.format, all.data + skipped / 2, all.scale + skipped / kBlock, rows, inner};
      };
    };
    const auto gates = stack(gate, gate_scale, width, hidden),
               ups = stack(up, up_scale, width, hidden),
               downs = stack(down, down_scale, hidden, width);
    Experts op = routing(x, topk_ids, topk_weights, count, limit, *out);
    op.expert = [&](int id) { return Expert{gates(id), ups(id), downs(id)}; };
    set.kernels->experts(threads, choice_of(set, rounds), op);
  });
}

// `places` is [experts, 3 matrices, data and scales, row and column of `files`].
ffi::Error mapped_experts(ffi::ThreadPool pool, std::string_view instructions, Floats x,
                          Ids topk_ids, Floats topk_weights, ffi::Buffer<ffi::U8> files, Ids places,
                          int64_t width, float limit, bool rounds, ffi::Result<Floats> out) {
  return guarded(pool, instructions, [&](const InstructionSet& set, Threads& threads) {
    const int64_t count = size_of(places, 0, 4), hidden = size_of(x, 1, 2),
                  row = size_of(files, 1, 2);
    require(has_shape(places, {count, 3, 2, 2}), "the table of places has the wrong shape");
    require(width > 0 && hidden > 0 && width % kBlock == 0 && hidden % kBlock == 0,
            "a width is not a multiple of 32");
    const auto offset = [&](int64_t i) {
      return places.typed_data()[2 * i] * row + places.typed_data()[2 * i + 1];
    };
    for (int64_t i = 0; i < count * 6; ++i) {
      const int64_t size = width * hidden / (i % 2 ? kBlock : 2);
      require(offset(i) >= 0 && offset(i) + size <= int64_t(files.element_count()),
              "an expert lies outside the mapped files");
    }
    Experts op = routing(x, topk_ids, topk_weights, count, limit, *out);
    op.expert = [&](int id) {
      const auto matrix = [&](int which, int64_t rows, int64_t inner) -> Matrix {
        const int64_t i = 6 * id + 2 * which;
        return {Format::kMxfp4, files.typed_data() + offset(i), files.typed_data() + offset(i + 1),
                rows, inner};
      };
      return Expert{matrix(0, width, hidden), matrix(1, width, hidden), matrix(2, hidden, width)};
    };
    set.kernels->experts(threads, choice_of(set, rounds), op);
  });
}

ffi::Error attention(ffi::ThreadPool pool, std::string_view instructions, Floats queries,
                     Floats cos, Floats sin, Floats sink, Ids recent, Ids selected, AnyBuffer ring,
                     AnyBuffer ring_scale, AnyBuffer own, AnyBuffer own_scale, AnyBuffer groups,
                     AnyBuffer groups_scale, ffi::Result<Floats> out) {
  return guarded(pool, instructions, [&](const InstructionSet& set, Threads& threads) {
    const int64_t tokens = size_of(queries, 0, 2), heads = size_of(sink, 0, 1);
    Attention op = {queries.typed_data(), cos.typed_data(), sin.typed_data(), sink.typed_data()};
    op.tokens = tokens;
    op.heads = heads;
    op.pairs = size_of(cos, 1, 2);
    op.ring = matrix_of(ring, ring_scale, Format::kFp8Rows);
    op.own = matrix_of(own, own_scale, Format::kFp8Rows);
    op.pool = matrix_of(groups, groups_scale, Format::kFp4By16);
    op.recent = recent.typed_data();
    op.selected = selected.typed_data();
    op.window = size_of(recent, 1, 2);
    op.topk = size_of(selected, 1, 2);
    op.out = out->typed_data();
    const int64_t width = op.own.width;
    require(op.ring.width == width && op.pool.width == width, "KV cache rows differ in width");
    require(has_shape(cos, {tokens, op.pairs}) && has_shape(sin, {tokens, op.pairs}) &&
                2 * op.pairs <= width,
            "the RoPE angles do not match the queries");
    require(has_shape(queries, {tokens, heads * width}) && has_shape(recent, {tokens, op.window}) &&
                has_shape(selected, {tokens, op.topk}) && has_shape(*out, {tokens, heads * width}),
            "the operands of attention do not match the queries");
    require(all_within(recent, -1, op.ring.rows + op.own.rows) &&
                all_within(selected, -1, op.pool.rows),
            "a row of the KV cache is out of range");
    set.kernels->attention(threads, op);
  });
}

// With no columns of `candidates`, this is a full scan.
ffi::Error index_scores(ffi::ThreadPool pool, std::string_view instructions, Floats queries,
                        Floats weights, Ids slots, Ids visible, Ids candidates, Ids start,
                        Ids page_table, AnyBuffer keys, AnyBuffer keys_scale, int64_t block_size,
                        ffi::Result<Floats> out) {
  return guarded(pool, instructions, [&](const InstructionSet& set, Threads& threads) {
    const int64_t rows = size_of(queries, 0, 3), heads = size_of(queries, 1, 3);
    const int64_t pages = size_of(keys, 0, 3), page_rows = size_of(keys, 1, 3);
    const int64_t blocks = size_of(candidates, 1, 2), entries = size_of(page_table, 1, 2);
    IndexScores op = {queries.typed_data(), weights.typed_data(), rows, heads, size_of(*out, 1, 2)};
    op.keys = matrix_of(keys, keys_scale, Format::kMxfp4);
    op.out = out->typed_data();
    require(op.keys.width == size_of(queries, 2, 3), "the keys are not as wide as the queries");
    require(has_shape(weights, {rows, heads}) && has_shape(slots, {rows}) &&
                has_shape(visible, {rows}) && has_shape(candidates, {rows, blocks}) &&
                has_shape(*out, {rows, op.span}) && has_shape(start, {}) && block_size > 0,
            "the operands of the indexer do not match the queries");
    require(all_within(slots, 0, size_of(page_table, 0, 2)) && *start.typed_data() >= 0 &&
                all_within(visible, 0, entries * page_rows + 1),
            "a slot or a length is out of range");
    std::atomic<bool> in_range{true};
    op.visible = visible.typed_data();
    op.same_keys = [&](int64_t a, int64_t b) {
      const int32_t* listed = candidates.typed_data();
      return slots.typed_data()[a] == slots.typed_data()[b] &&
             std::equal(listed + a * blocks, listed + (a + 1) * blocks, listed + b * blocks);
    };
    op.locate = [&](int64_t row, int64_t first, int count, int64_t* ids, int32_t* groups) {
      const int32_t* table = page_table.typed_data() + slots.typed_data()[row] * entries;
      for (int i = 0; i < count; ++i) {
        int64_t group = *start.typed_data() + first + i;
        if (blocks) {
          if (group >= blocks * block_size) continue;
          group = candidates.typed_data()[row * blocks + group / block_size] * block_size +
                  group % block_size;
        }
        if (group >= visible.typed_data()[row]) continue;
        const int64_t page = group < 0 ? -1 : table[group / page_rows];
        if (page < 0 || page >= pages) in_range = false;
        else ids[i] = page * page_rows + group % page_rows, groups[i] = group;
      }
    };
    set.kernels->index_scores(threads, op);
    require(in_range, "a page or a candidate is out of range");
  });
}

ffi::Error top_k(ffi::ThreadPool pool, std::string_view instructions, Floats scores,
                 ffi::Result<Floats> best, ffi::Result<Ids> columns) {
  return guarded(pool, instructions, [&](const InstructionSet& set, Threads& threads) {
    const int64_t rows = size_of(scores, 0, 2), count = size_of(scores, 1, 2),
                  k = size_of(*best, 1, 2);
    require(0 < k && k <= count && count <= INT32_MAX, "k is not from 1 to the number of scores");
    require(has_shape(*best, {rows, k}) && has_shape(*columns, {rows, k}),
            "the result has the wrong shape");
    set.kernels->top_k(
        threads, {scores.typed_data(), rows, count, k, best->typed_data(), columns->typed_data()});
  });
}

ffi::Error hyper_connection(ffi::ThreadPool pool, std::string_view instructions, Floats residual,
                            Floats output, Floats fn, Floats base, Floats scale, Floats norm,
                            ffi::Buffer<ffi::PRED> valid, float norm_eps, float eps,
                            float input_eps, int64_t sinkhorn_iters, ffi::Result<Floats> written,
                            ffi::Result<Floats> pre, ffi::Result<Floats> input) {
  return guarded(pool, instructions, [&](const InstructionSet& set, Threads& threads) {
    const int64_t tokens = size_of(residual, 0, 3), copies = size_of(residual, 1, 3),
                  hidden = size_of(residual, 2, 3);
    const int64_t mixes = copies * (copies + 2);
    require(copies > 0 && hidden > 0 && hidden % kBlock == 0, "a width is not a multiple of 32");
    require(has_shape(output, {tokens, hidden}) && has_shape(fn, {mixes, copies * hidden}) &&
                has_shape(base, {mixes}) && has_shape(scale, {3}) &&
                has_shape(*written, {tokens, copies, hidden}) &&
                has_shape(*pre, {tokens, copies}) && has_shape(norm, {hidden}) &&
                has_shape(valid, {tokens}) && has_shape(*input, {tokens, hidden}),
            "the operands of a hyper-connection do not match the residual stream");
    const Matrix weight = {Format::kFloat32, static_cast<const uint8_t*>(fn.untyped_data()),
                           nullptr, mixes, copies * hidden};
    set.kernels->hyper_connection(
        threads,
        {residual.typed_data(), output.typed_data(), weight, base.typed_data(), scale.typed_data(),
         norm.typed_data(), valid.typed_data(), tokens, copies, sinkhorn_iters, norm_eps, eps,
         input_eps, written->typed_data(), pre->typed_data(), input->typed_data()});
  });
}

auto bind() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<std::string_view>("instructions");
}

}  // namespace

// The name of an instruction set that this CPU has, or null past the last.
EXPORTED const char* flashjax_instructions(size_t index) {
  return index < instruction_sets().size() ? instruction_sets()[index].name.data() : nullptr;
}

#define F32 Arg<Floats>()
#define IDS Arg<Ids>()
#define BYTES Arg<ffi::Buffer<ffi::U8>>()
#define STORED Arg<AnyBuffer>().Arg<AnyBuffer>()  // Data and scales.
#define INT(name) Attr<int64_t>(#name)
#define FLOAT(name) Attr<float>(#name)
#define BOOL(name) Attr<bool>(#name)
#define RESULT Ret<Floats>()
#define HANDLER(name, signature)                                      \
  EXPORTED XLA_FFI_Error* flashjax_##name(XLA_FFI_CallFrame* frame) { \
    static const auto* handler = bind().signature.To(name).release(); \
    return handler->Call(frame);                                      \
  }

HANDLER(repack, STORED.Ret<ffi::Buffer<ffi::U8>>().Ret<ffi::Buffer<ffi::BF16>>())
HANDLER(dense, F32.STORED.BOOL(rounds).RESULT)
HANDLER(experts, F32.IDS.F32.STORED.STORED.STORED.FLOAT(limit).BOOL(rounds).RESULT)
HANDLER(mapped_experts, F32.IDS.F32.BYTES.IDS.INT(width).FLOAT(limit).BOOL(rounds).RESULT)
HANDLER(attention, F32.F32.F32.F32.IDS.IDS.STORED.STORED.STORED.RESULT)
HANDLER(index_scores, F32.F32.IDS.IDS.IDS.IDS.IDS.STORED.INT(block_size).RESULT)
HANDLER(top_k, F32.RESULT.Ret<Ids>())
HANDLER(hyper_connection, F32.F32.F32.F32.F32.F32.Arg<ffi::Buffer<ffi::PRED>>()
                              .FLOAT(norm_eps)
                              .FLOAT(eps)
                              .FLOAT(input_eps)
                              .INT(sinkhorn_iters)
                              .RESULT.RESULT.RESULT)

}  // namespace flashjax
