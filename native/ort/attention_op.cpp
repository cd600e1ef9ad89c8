#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/attention/attention.h"
#include "ort/boundary.h"

namespace onnxseq {
namespace {

constexpr Size kFurthest = std::numeric_limits<int32_t>::max();  // position

void expect(bool holds, const char* expected) {
  if (!holds) throw BadInput("Attention", expected);
}

bool is_vector(const Tensor& x, abi::ElementType type, Size size) { return x.is(type, 1) && x.shape[0] == size; }

bool all_below(const Tensor& x, Size end) {
  return std::all_of(x.integers(), x.integers() + x.elements(), [=](int64_t n) { return n >= 0 && n < end; });
}

void check_lengths(const Tensor& lengths, Size total) {
  expect(lengths.is(abi::kInt64, 1), "int64 lengths of rank 1");
  for (Size i = 0; i < lengths.shape[0]; ++i) {
    expect(lengths.integers()[i] >= 0, "lengths that are not negative");
    if (total >= 0) total -= lengths.integers()[i];
  }
  expect(total == 0, "lengths that add up to the number of steps");
}

bool broadcasts(const Tensor& x, int axis, Size whole) { return x.shape[axis] == 1 || x.shape[axis] == whole; }

AttentionBias strided(const Tensor& bias) {
  const int64_t* shape = bias.shape;
  return {bias.floats(), shape[0] == 1 ? 0 : shape[1] * shape[2] * shape[3], shape[1] == 1 ? 0 : shape[2] * shape[3],
          shape[2] == 1 ? 0 : shape[3]};
}

// With what both operators have.
AttentionCall plain_call(Call& call, Size heads, Size key_heads) {
  const Tensor q = call.input(0), k = call.input(1), lengths = call.input(3);
  check_lengths(lengths, k.shape[0]);
  AttentionCall plain{lengths.shape[0], heads, key_heads, lengths.integers(), nullptr, {}, 0, {}};
  AttentionSpan& whole = plain.whole;
  whole.queries = q.shape[0], whole.stride = q.shape[1], whole.key_stride = k.shape[1];
  whole.head_size = whole.stride / heads;
  whole.q = q.floats(), whole.k = k.floats(), whole.v = call.input(2).floats();
  whole.y = call.output<float>(0, {whole.queries, whole.stride});
  expect(whole.y || whole.queries == 0, "an output y");
  return plain;
}

class AttentionKernel final : public Kernel {
 public:
  explicit AttentionKernel(const Node& node) : micro_(choose_microkernels()), heads_(node.integer("heads", 0)) {
    expect(heads_ > 0, "at least one head");
  }

  void compute(Call& call) const override {
    const Tensor q = call.input(kQ), bias = call.input(kBias), positions = call.input(kPositions);
    const Size total = q.shape[0], width = q.shape[1];
    expect(q.is(abi::kFloat, 2) && call.input(kK).is_floats({total, width}) &&
               call.input(kV).is_floats({total, width}) && width > 0 && width % heads_ == 0,
           "q, k and v of one shape, [total steps, heads * head size]");
    AttentionCall job = plain_call(call, heads_, heads_);
    job.whole.scale = 1 / std::sqrt(static_cast<float>(job.whole.head_size));
    expect(bias.present == positions.present, "bias and positions together, or neither");
    if (bias.present) {
      expect(bias.is(abi::kFloat, 4) && broadcasts(bias, 0, job.batch) && broadcasts(bias, 1, heads_) &&
                 broadcasts(bias, 2, bias.shape[3]),
             "bias of shape [batch or 1, heads or 1, steps or 1, steps]");
      expect(is_vector(positions, abi::kInt64, total) && all_below(positions, bias.shape[3]),
             "one position per step, within the bias");
      job.bias = strided(bias);
      job.whole.query_positions = job.whole.key_positions = positions.integers();
    }
    attend(micro_, job, call);
  }

 private:
  enum Input { kQ, kK, kV, kLengths, kBias, kPositions };

  const Microkernels& micro_;
  const Size heads_;
};

class GeneralAttentionKernel final : public Kernel {
 public:
  explicit GeneralAttentionKernel(const Node& node)
      : micro_(choose_microkernels()),
        heads_(node.integer("heads", 0)),
        key_heads_(node.integer("key_heads", 0)),
        scale_(node.number("scale", 1)),
        cap_(node.number("cap", 0)),
        fill_(node.number("fill", -std::numeric_limits<float>::infinity())),
        replaces_(node.integer("replaces", 0) != 0) {
    expect(key_heads_ > 0 && heads_ > 0 && heads_ % key_heads_ == 0, "heads that are a multiple of key_heads");
    expect(std::isfinite(scale_) && std::isfinite(cap_) && cap_ >= 0, "a finite scale, and a cap that is not negative");
    expect(fill_ <= -1e4f, "a fill of -10000 or less");
  }

  void compute(Call& call) const override {
    const Tensor q = call.input(kQ), k = call.input(kK);
    const Size width = q.shape[1];
    expect(q.is(abi::kFloat, 2) && width > 0 && width % heads_ == 0 &&
               k.is_floats({k.shape[0], width / heads_ * key_heads_}) &&
               call.input(kV).is_floats({k.shape[0], k.shape[1]}),
           "q of shape [queries, heads * head size], and k and v of [keys, key_heads * head size]");
    AttentionCall job = plain_call(call, heads_, key_heads_);
    AttentionSpan& whole = job.whole;
    whole.scale = cap_ == 0 ? scale_ : scale_ / cap_;
    whole.cap = cap_, whole.fill = fill_, whole.replaces = replaces_;
    read_places(call, job);
    read_masks(call, job);
    read_biases(call, job);
    read_relative_terms(call, whole);
    attend(micro_, job, call);
  }

 private:
  enum Input {
    kQ, kK, kV, kLengths, kOwners, kQueryPositions, kKeyPositions, kRanges, kOpenKeys,
    kBias, kDistanceBias, kBuckets, kRelativeKeys, kRelativeQueries,
  };

  static void read_places(Call& call, AttentionCall& job) {
    const Tensor owners = call.input(kOwners), queries = call.input(kQueryPositions), keys = call.input(kKeyPositions);
    expect(is_vector(owners, abi::kInt64, job.whole.queries) && all_below(owners, job.batch),
           "one owner per query, within the batch");
    expect(is_vector(queries, abi::kInt64, job.whole.queries) && all_below(queries, kFurthest) &&
               is_vector(keys, abi::kInt64, call.input(kK).shape[0]) && all_below(keys, kFurthest),
           "one position per query and per key, from 0 and within the bias");
    job.owners = owners.integers();
    job.whole.query_positions = queries.integers(), job.whole.key_positions = keys.integers();
  }

  static void read_masks(Call& call, AttentionCall& job) {
    if (const Tensor ranges = call.input(kRanges); ranges.present) {
      const char* within = "one range per query, within its sequence";
      expect(ranges.is(abi::kInt64, 2) && ranges.shape[0] == job.whole.queries && ranges.shape[1] == 2, within);
      const int64_t* const ends = job.whole.ranges = ranges.integers();
      for (Size i = 0; i < job.whole.queries; ++i) {
        expect(ends[2 * i] >= 0 && ends[2 * i] <= ends[2 * i + 1] && ends[2 * i + 1] <= job.lengths[job.owners[i]], within);
      }
    }
    if (const Tensor open = call.input(kOpenKeys); open.present) {
      expect(is_vector(open, abi::kBool, call.input(kK).shape[0]), "open_keys with one flag per key");
      job.whole.open_keys = static_cast<const uint8_t*>(open.data);
    }
  }

  static void read_biases(Call& call, AttentionCall& job) {
    if (const Tensor bias = call.input(kBias); bias.present) {
      expect(bias.is(abi::kFloat, 4) && broadcasts(bias, 0, job.batch) && broadcasts(bias, 1, job.heads),
             "bias of shape [batch or 1, heads or 1, query positions or 1, key positions]");
      expect((bias.shape[2] == 1 || all_below(call.input(kQueryPositions), bias.shape[2])) &&
                 all_below(call.input(kKeyPositions), bias.shape[3]),
             "one position per query and per key, from 0 and within the bias");
      job.bias = strided(bias);
    }
    if (const Tensor table = call.input(kDistanceBias); table.present) {
      expect(table.is(abi::kFloat, 2) && broadcasts(table, 0, job.heads) && table.shape[1] % 2 == 1,
             "distance_bias of shape [heads or 1, an odd number]");
      job.whole.distance_bias = {table.floats(), table.shape[1] / 2};
      job.distance_stride = table.shape[0] == 1 ? 0 : table.shape[1];
    }
  }

  static void read_relative_terms(Call& call, AttentionSpan& whole) {
    const Tensor buckets = call.input(kBuckets), keys = call.input(kRelativeKeys), queries = call.input(kRelativeQueries);
    const char* expected = "buckets of shape [2, an odd number], within relative tables of one shape, as wide as q";
    expect(buckets.present == (keys.present || queries.present), expected);
    if (!buckets.present) return;
    const Size count = whole.bucket_count = (keys.present ? keys : queries).shape[0], size = buckets.shape[1];
    expect(buckets.is(abi::kInt64, 2) && buckets.shape[0] == 2 && size % 2 == 1 && all_below(buckets, count), expected);
    for (const Tensor* table : {&keys, &queries}) expect(!table->present || table->is_floats({count, whole.stride}), expected);
    whole.of_queries = {keys.floats(), {buckets.integers(), size / 2}};
    whole.of_keys = {queries.floats(), {buckets.integers() + size, size / 2}};
  }

  const Microkernels& micro_;
  const Size heads_, key_heads_;
  const float scale_, cap_, fill_;
  const bool replaces_;
};

class RotaryKernel final : public Kernel {
 public:
  explicit RotaryKernel(const Node& node) : micro_(choose_microkernels()), interleaved_(node.integer("interleaved", 0) != 0) {}

  void compute(Call& call) const override {
    const Tensor x = call.input(0), cosines = call.input(1), sines = call.input(2);
    const Size rows = x.shape[0], heads = x.shape[1], head_size = x.shape[2], size = cosines.shape[1];
    if (!(x.is(abi::kFloat, 3) && cosines.is_floats({rows, size}) && sines.is_floats({rows, size}) && size > 0 &&
          size % 2 == 0 && size <= head_size)) {
      throw BadInput("Rotary", "x of shape [steps, heads, head size], and tables of [steps, an even size within a head]");
    }
    float* const y = call.output_like(0, x);
    if (!y) return;
    constexpr Size kRows = 16;  // of a job
    share_out(call, (rows + kRows - 1) / kRows, 8 * static_cast<double>(x.elements()), [&](Size job) {
      for (Size row = job * kRows; row < std::min(rows, (job + 1) * kRows); ++row) {
        for (Size at = row * heads * head_size, end = at + heads * head_size; at < end; at += head_size) {
          micro_.rotate(x.floats() + at, cosines.floats() + row * size, sines.floats() + row * size, size, interleaved_, y + at);
          std::copy(x.floats() + at + size, x.floats() + at + head_size, y + at + size);
        }
      }
    });
  }

 private:
  const Microkernels& micro_;
  const bool interleaved_;
};

template <typename Own>
Operator define(const char* name, std::vector<Parameter> inputs) {
  return {"onnxseq.attention", name, std::move(inputs), {{abi::kFloat, abi::kRequired}},
          [](const Node& node) { return std::make_unique<Own>(node); }};
}

}  // namespace

std::vector<Operator> attention_operators() {
  const Parameter floats{abi::kFloat, abi::kRequired}, integers{abi::kInt64, abi::kRequired};
  const Parameter any_floats{abi::kFloat, abi::kOptional}, any_integers{abi::kInt64, abi::kOptional};
  const Parameter any_flags{abi::kBool, abi::kOptional};
  return {define<AttentionKernel>("Attention", {floats, floats, floats, integers, any_floats, any_integers}),
          define<GeneralAttentionKernel>(
              "GeneralAttention", {floats, floats, floats, integers, integers, integers, integers, any_integers, any_flags,
                                   any_floats, any_floats, any_integers, any_floats, any_floats}),
          define<RotaryKernel>("Rotary", {floats, floats, floats})};
}

}  // namespace onnxseq
