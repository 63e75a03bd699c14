// The routed experts for a device that does not hold them. `moe/host.py` calls these with ctypes.
#include <cstring>

#include "instruction_sets.h"
#include "numa.h"
#include "read_ahead.h"

namespace flashjax {
namespace {

constexpr int kParts = 6;  // Of an expert: the data and the scales of gate, up and down.
constexpr int64_t kCopiedAtOnce = 1 << 21;

enum Status { kDone, kBadId, kNoMemory };

struct Host {
  const InstructionSet& set;
  NodeThreads threads;
  std::mutex busy;
};

// As `_Layer` in `moe/host.py`.
struct Layer {
  const uint8_t* const* parts;  // [count, kParts]
  int64_t count, top_k, hidden, width;
  float limit;
  bool rounds, on_disk;

  Expert expert(int id) const {
    const uint8_t* const* own = parts + kParts * id;
    return {{Format::kMxfp4, own[0], own[1], width, hidden},
            {Format::kMxfp4, own[2], own[3], width, hidden},
            {Format::kMxfp4, own[4], own[5], hidden, width}};
  }

  int64_t size_of(int part) const { return width * hidden / (part % 2 ? kBlock : 2); }
};

template <class Body>
Status in_turn(Host& host, Body body) {
  try {
    const std::lock_guard lock(host.busy);
    return body();
  } catch (const std::bad_alloc&) {
    return kNoMemory;
  }
}

}  // namespace

// `cpus` has a CPU and its node in each pair, with a node's CPUs together. Null if it fails.
EXPORTED Host* flashjax_host_start(int instructions, const int32_t* cpus, int count) {
  try {
    std::vector<Node> nodes;
    for (int i = 0; i < count; ++i) {
      if (i == 0 || cpus[2 * i + 1] != nodes.back().id) nodes.push_back({cpus[2 * i + 1]});
      nodes.back().cpus.push_back(cpus[2 * i]);
    }
    return new Host{instruction_sets().at(instructions), NodeThreads(std::move(nodes))};
  } catch (const std::exception&) {
    return nullptr;
  }
}

EXPORTED void flashjax_host_stop(Host* host) { delete host; }

// A row has a token's input, the ids of its experts and their weights. A negative id is skipped.
EXPORTED Status flashjax_host_experts(Host& host, const Layer& layer, const int32_t* rows,
                                      int64_t tokens, float* out) {
  return in_turn(host, [&] {
    const int64_t hidden = layer.hidden, top_k = layer.top_k;
    std::vector<float> x(tokens * hidden), weights(tokens * top_k);
    std::vector<int32_t> ids(tokens * top_k);
    for (int64_t t = 0; t < tokens; ++t, rows += hidden + 2 * top_k) {
      std::memcpy(&x[t * hidden], rows, 4 * hidden);
      std::memcpy(&ids[t * top_k], rows + hidden, 4 * top_k);
      std::memcpy(&weights[t * top_k], rows + hidden + top_k, 4 * top_k);
    }
    for (int32_t id : ids) {
      if (id >= layer.count) return kBadId;
    }
    Experts op = {x.data(), ids.data(), weights.data(), tokens, top_k};
    op.expert = [&](int id) { return layer.expert(id); };
    op.limit = layer.limit, op.read_ahead = layer.on_disk, op.out = out;
    host.set.kernels->experts(host.threads, choice_of(host.set, layer.rounds), op);
    return kDone;
  });
}

// Copies some experts to the start of six stacks, one for each part.
EXPORTED Status flashjax_host_gather(Host& host, const Layer& layer, const int32_t* ids,
                                     int64_t count, uint8_t* const* stacks) {
  return in_turn(host, [&] {
    for (int64_t i = 0; i < count; ++i) {
      if (ids[i] < 0 || ids[i] >= layer.count) return kBadId;
    }
    if (layer.on_disk)
      request_from_disk(host.threads, count, [&](int64_t i) { return layer.expert(ids[i]); });
    const int64_t pieces = (layer.size_of(0) + kCopiedAtOnce - 1) / kCopiedAtOnce;
    host.threads.run(count * kParts * pieces, [&](int64_t task) {
      const int64_t index = task / pieces / kParts, part = task / pieces % kParts;
      const int64_t size = layer.size_of(part), at = task % pieces * kCopiedAtOnce;
      if (at >= size) return;
      std::memcpy(stacks[part] + index * size + at, layer.parts[kParts * ids[index] + part] + at,
                  std::min(kCopiedAtOnce, size - at));
    });
    return kDone;
  });
}

// Puts each matrix's rows on the node whose threads multiply them.
EXPORTED Status flashjax_host_place(Host& host, const Layer& layer, int64_t* misplaced_bytes) {
  return in_turn(host, [&] {
    const int nodes = host.threads.nodes();
    const int64_t parts = layer.count * kParts;
    std::atomic<int64_t> misplaced{0};
    host.threads.run(nodes * parts, [&](int64_t task) {
      const int node = task / parts, part = task % kParts;
      const int64_t rows = part < 4 ? layer.width : layer.hidden, row = layer.size_of(part) / rows;
      const int64_t first = first_row_of(node, nodes, rows);
      const int64_t size = (first_row_of(node + 1, nodes, rows) - first) * row;
      const uint8_t* own = layer.parts[task % parts] + first * row;
      request_from_disk(own, size);
      misplaced += move_to_node(own, size, host.threads.id_of(node));
    });
    *misplaced_bytes = misplaced;
    return kDone;
  });
}

}  // namespace flashjax
