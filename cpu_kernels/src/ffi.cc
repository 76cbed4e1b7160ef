// The kernels as XLA FFI handlers.
//
// Python has checked shapes and types while tracing. What only the data can tell, such as an
// index out of range, is checked here. Rows past the live count are zeroed.
#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "kernels.h"
#include "pack.h"
#include "placement.h"
#include "xla/ffi/api/ffi.h"

namespace jaxllm {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using ffi::Error;
using ffi::Result;

Dtype dtype_of(const Any& buffer) {
  switch (buffer.element_type()) {
    case ffi::BF16: return Dtype::kBfloat16;
    case ffi::F16: return Dtype::kFloat16;
    case ffi::F8E5M2: return Dtype::kFloat8E5M2;
    case ffi::F8E4M3FN: return Dtype::kFloat8E4M3;
    case ffi::S8: return Dtype::kInt8;
    default: return Dtype::kFloat32;
  }
}

template <class Buffer>
int64_t dim(const Buffer& buffer, int axis) { return buffer.dimensions()[axis]; }

// An optional operand comes as an empty array when it is absent.
template <class Buffer>
auto* optional(const Buffer& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

// Describes a packed weight, or one that is absent. Of a stack of `count`, it describes the first.
Weight weight_of(const Any& panels, const S32& layout, int64_t in_features, int64_t out_features,
                 int64_t count = 1) {
  if (panels.element_count() == 0) return {};
  const auto* own = reinterpret_cast<const Layout*>(optional(layout));
  const int64_t bytes = static_cast<int64_t>(panels.size_bytes()) / count;
  return {panels.untyped_data(), dtype_of(panels), in_features, out_features, own, bytes};
}

// Zeroes the rows of `out` past the live ones, and returns how many are live.
template <class Buffer>
int64_t pad(Result<Buffer>& out, int64_t live) {
  const int64_t rows = dim(*out, 0), row_bytes = out->size_bytes() / std::max<int64_t>(rows, 1);
  live = std::clamp<int64_t>(live, 0, rows);
  std::memset(static_cast<char*>(out->untyped_data()) + live * row_bytes, 0,
              (rows - live) * row_bytes);
  return live;
}

int64_t scalar(const S32& buffer) { return *buffer.typed_data(); }

Error check_range(const char* what, const int32_t* values, int64_t count, int64_t end,
                  int64_t first = 0) {
  for (int64_t i = 0; i < count; ++i) {
    if (values[i] >= first && values[i] < end) continue;
    return Error::InvalidArgument(std::string(what) + " " + std::to_string(values[i]) +
                                  " is outside " + std::to_string(first) + " to " +
                                  std::to_string(end - 1));
  }
  return Error::Success();
}

#define RETURN_IF_ERROR(expression) \
  if (Error error = (expression); error.failure()) return error

Cache cache_of(const Any& blocks, int64_t head_dim) {
  const bool is_latent = dim(blocks, 2) == 1;
  return {blocks.untyped_data(), dtype_of(blocks), dim(blocks, 1), dim(blocks, 3), head_dim,
          is_latent};
}

// Leaves its result untouched, so that the system backs a page only when it is first written.
Error Allocate(Result<Any> out) {
  jaxllm_place(out->untyped_data(), out->size_bytes());
  return Error::Success();
}

// The linear layers normalise their input if they get a gain.
Input input_of(int64_t rows, const F32& x, const F32& gain, const F32& bias, float eps) {
  return {x.typed_data(), rows, {optional(gain), optional(bias), eps}};
}

// The operands are each weight's panels, layout and bias.
Projection projection_of(const F32& x, ffi::RemainingArgs operands, size_t index,
                         Result<F32>& out) {
  const Any panels = operands.get<Any>(3 * index).value();
  const S32 layout = operands.get<S32>(3 * index + 1).value();
  const F32 bias = operands.get<F32>(3 * index + 2).value();
  return {weight_of(panels, layout, dim(x, 1), dim(*out, 1)), optional(bias), out->typed_data()};
}

Error Project(S32 live, F32 x, F32 gain, F32 norm_bias, ffi::RemainingArgs operands, float eps,
              ffi::RemainingRets outs) {
  std::vector<Projection> projections;
  projections.reserve(outs.size());
  int64_t rows = 0;
  for (size_t i = 0; i < outs.size(); ++i) {
    Result<F32> out = outs.get<F32>(i).value();
    rows = pad(out, scalar(live));
    projections.push_back(projection_of(x, operands, i, out));
  }
  project(input_of(rows, x, gain, norm_bias, eps), projections.data(),
          static_cast<int>(projections.size()));
  return Error::Success();
}

// The activation of one projection, times a second if there is one.
Error GatedLinear(S32 live, F32 x, F32 gain, F32 norm_bias, ffi::RemainingArgs operands, float eps,
                  int64_t kind, Result<F32> out) {
  const int count = operands.size() > 3 ? 2 : 1;
  Projection projections[2];
  for (int i = 0; i < count; ++i) projections[i] = projection_of(x, operands, i, out);
  projections[count - 1].epilogue = count == 2 ? Epilogue::kGate : Epilogue::kActivate;
  projections[count - 1].activation = static_cast<Activation>(kind);
  project(input_of(pad(out, scalar(live)), x, gain, norm_bias, eps), projections, count);
  return Error::Success();
}

// The result aliases the first argument, which is the residual.
Error AddLinear(F32, S32 live, F32 x, ffi::RemainingArgs operands, Result<F32> out) {
  Projection projection = projection_of(x, operands, 0, out);
  projection.epilogue = Epilogue::kAdd;
  project({x.typed_data(), pad(out, scalar(live))}, &projection, 1);
  return Error::Success();
}

// The result aliases the first argument.
Error AddLora(F32, S32 live, F32 x, F32 down, F32 up, S32 ids, Result<F32> y) {
  const int64_t rows = pad(y, scalar(live));
  RETURN_IF_ERROR(check_range("adapter", ids.typed_data(), rows, dim(down, 0), -1));
  kernels().add_lora({x.typed_data(), down.typed_data(), up.typed_data(), ids.typed_data(), rows,
                      dim(down, 1), dim(x, 1), dim(*y, 1), y->typed_data()});
  return Error::Success();
}

Error Route(S32 live, F32 logits, F32 bias, int64_t groups, int64_t chosen_groups, bool sigmoid,
            bool rescale, float scale, float epsilon, Result<S32> experts, Result<F32> shares) {
  pad(experts, scalar(live));
  kernels().route({logits.typed_data(), optional(bias), pad(shares, scalar(live)), dim(logits, 1),
                   dim(*shares, 1), groups, chosen_groups, sigmoid, rescale, scale, epsilon,
                   experts->typed_data(), shares->typed_data()});
  return Error::Success();
}

// For the gate, the up and the down, the operands are the panels and the layout of the weights, the
// same of the biases, and the orders.
Error Mix(S32 live, F32 x, S32 experts, F32 shares, ffi::RemainingArgs operands, int64_t count,
          int64_t inner, int64_t activation, Result<F32> out) {
  const int64_t width = dim(x, 1);
  const auto stack = [&](size_t index, int64_t inputs, int64_t outputs) {
    const auto panels = [&](size_t i) { return operands.get<Any>(5 * index + i).value(); };
    const auto ints = [&](size_t i) { return operands.get<S32>(5 * index + i).value(); };
    return Stack{weight_of(panels(0), ints(1), inputs, outputs, count),
                 weight_of(panels(2), ints(3), outputs, count), optional(ints(4))};
  };
  kernels().experts({x.typed_data(), experts.typed_data(), shares.typed_data(),
                     stack(0, width, inner), stack(1, width, inner), stack(2, inner, width),
                     pad(out, scalar(live)), count, dim(experts, 1),
                     static_cast<Activation>(activation), out->typed_data()});
  return Error::Success();
}

Error ProjectHeads(S32 live, F32 x, Any panels, S32 layout, Result<F32> out) {
  const int64_t heads = dim(x, 1);
  kernels().head_linear({x.typed_data(), weight_of(panels, layout, dim(x, 2), dim(*out, 2), heads),
                         pad(out, scalar(live)), heads, out->typed_data()});
  return Error::Success();
}

Error Embed(S32 live, S32 ids, Any table, S32 layout, int64_t vocab, Result<F32> out) {
  const int64_t rows = pad(out, scalar(live));
  RETURN_IF_ERROR(check_range("token id", ids.typed_data(), rows, vocab));
  look_up(ids.typed_data(), rows, weight_of(table, layout, dim(*out, 1), vocab), out->typed_data());
  return Error::Success();
}

Error Normalize(S32 live, F32 x, F32 gain, F32 bias, float eps, Result<F32> out) {
  const int64_t width = dim(gain, 0), parts = dim(x, 1) / width;
  kernels().norm({gain.typed_data(), optional(bias), eps}, x.typed_data(),
                 pad(out, scalar(live)) * parts, width, out->typed_data());
  return Error::Success();
}

Error ApplyRope(S32 live, F32 queries, F32 keys, F32 cos, F32 sin, Result<F32> queries_out,
                Result<F32> keys_out) {
  for (auto [x, out] : {std::pair{&queries, &queries_out}, std::pair{&keys, &keys_out}}) {
    const int64_t rows = pad(*out, scalar(live));
    kernels().apply_rope(x->typed_data(), cos.typed_data(), sin.typed_data(), rows, dim(*x, 1),
                         dim(*x, 2), dim(cos, 1), (*out)->typed_data());
  }
  return Error::Success();
}

Error Activate(S32 live, F32 x, F32 up, int64_t kind, Result<F32> out) {
  kernels().activate(static_cast<Activation>(kind), x.typed_data(), optional(up),
                     pad(out, scalar(live)), dim(x, 1), out->typed_data());
  return Error::Success();
}

// The first operand is not read. It keeps XLA from packing all weights before the first is needed.
Error Pack(F32, Any weight, Result<Any> panels) {
  const int64_t rows = dim(weight, 0), bytes = static_cast<int64_t>(panels->size_bytes());
  char* to = static_cast<char*>(panels->untyped_data());
  if (panels->size_bytes() != weight.size_bytes()) std::memset(to, 0, bytes);
  jaxllm_pack(static_cast<const char*>(weight.untyped_data()), rows,
              static_cast<int64_t>(weight.size_bytes()) / rows,
              weight.element_type() == ffi::F16 ? 2 : 4, bytes / dim(*panels, 0), to);
  return Error::Success();
}

Error SoftCap(S32 live, F32 x, float cap, Result<F32> out) {
  kernels().soft_cap(x.typed_data(), cap, pad(out, scalar(live)), dim(x, 1), out->typed_data());
  return Error::Success();
}

Error Add(S32 live, F32 x, F32 y, Result<F32> out) {
  kernels().add(x.typed_data(), y.typed_data(), pad(out, scalar(live)), dim(x, 1),
                out->typed_data());
  return Error::Success();
}

Error write_cache(const S32& live, const F32& keys, const F32& values, const S32& slots,
                  const Rope* rope, Result<Any>& blocks) {
  const Cache cache = cache_of(*blocks, dim(keys, 2));
  const int64_t rows = std::clamp<int64_t>(scalar(live), 0, dim(keys, 0));
  RETURN_IF_ERROR(
      check_range("slot", slots.typed_data(), rows, dim(*blocks, 0) * cache.block_size));
  kernels().reshape_and_cache(keys.typed_data(), values.typed_data(), slots.typed_data(), rows,
                              cache, rope);
  return Error::Success();
}

// The first result aliases the first argument, here and in the next two.
Error ReshapeAndCache(Any, S32 live, F32 keys, F32 values, S32 slots, Result<Any> blocks) {
  return write_cache(live, keys, values, slots, nullptr, blocks);
}

Error RopeAndCache(Any, S32 live, F32 queries, F32 keys, F32 values, F32 cos, F32 sin, S32 slots,
                   Result<Any> blocks, Result<F32> queries_out) {
  pad(queries_out, scalar(live));
  const Rope rope{queries.typed_data(), cos.typed_data(), sin.typed_data(),
                  dim(queries, 1),      dim(cos, 1),      queries_out->typed_data()};
  return write_cache(live, keys, values, slots, &rope, blocks);
}

Error CopyBlocks(Any, S32 sources, S32 targets, Result<Any> blocks) {
  const int64_t count = dim(sources, 0), block_bytes = blocks->size_bytes() / dim(*blocks, 0);
  RETURN_IF_ERROR(check_range("block", sources.typed_data(), count, dim(*blocks, 0)));
  RETURN_IF_ERROR(check_range("block", targets.typed_data(), count, dim(*blocks, 0)));
  char* data = static_cast<char*>(blocks->untyped_data());
  for (int64_t i = 0; i < count; ++i) {
    const int64_t from = sources.typed_data()[i], to = targets.typed_data()[i];
    if (from != to) std::memcpy(data + to * block_bytes, data + from * block_bytes, block_bytes);
  }
  return Error::Success();
}

Error PagedAttention(F32 queries, Any blocks, S32 query_starts, S32 context_lens, S32 block_tables,
                     F32 slopes, S32 firsts, S32 ends, F32 biases, F32 sinks, float scale,
                     int64_t window, float soft_cap, Result<F32> out) {
  const Attention args{queries.typed_data(),      cache_of(blocks, dim(queries, 2)),
                       query_starts.typed_data(), context_lens.typed_data(),
                       block_tables.typed_data(), dim(block_tables, 0),
                       dim(block_tables, 1),      dim(queries, 1),
                       scale,                     window,
                       soft_cap,                  optional(slopes),
                       optional(firsts),          optional(ends),
                       optional(biases),          dim(biases, 1) / 2,
                       optional(sinks),           dim(*out, 2),
                       out->typed_data()};
  RETURN_IF_ERROR(
      check_range("query start", args.query_starts, args.seqs + 1, dim(queries, 0) + 1));
  for (int64_t seq = 0; seq < args.seqs; ++seq) {
    const int64_t count = args.query_starts[seq + 1] - args.query_starts[seq];
    if (count == 0) continue;
    const int64_t used = ceil_div(args.context_lens[seq], args.cache.block_size);
    const int64_t length = args.context_lens[seq];
    const int64_t first = args.firsts ? args.firsts[seq] : 0;
    const int64_t end = args.ends ? args.ends[seq] : length - count + 1;  // of its first query
    if (count < 0 || count > length || used > args.table_width || first < 0 || first >= end ||
        end > length) {
      return Error::InvalidArgument("sequence " + std::to_string(seq) +
                                    ": its queries, context length and block table disagree");
    }
    RETURN_IF_ERROR(
        check_range("block", args.block_tables + seq * args.table_width, used, dim(blocks, 0)));
  }
  pad(out, args.query_starts[args.seqs]);
  attend(args);
  return Error::Success();
}

// Checks the indices of a recurrent operation, and zeroes the padding rows of its output.
Error check_sequences(const Sequences& seqs, int64_t num_slots, Result<F32>& out) {
  const int32_t* starts = seqs.query_starts;
  RETURN_IF_ERROR(check_range("query start", starts, 1, 1));
  for (int64_t seq = 0; seq < seqs.count; ++seq) {
    RETURN_IF_ERROR(check_range("query start", starts + seq + 1, 1, dim(*out, 0) + 1, starts[seq]));
    if (starts[seq + 1] == starts[seq]) continue;
    RETURN_IF_ERROR(check_range("state slot", seqs.reads + seq, 1, num_slots));
  }
  return check_range("state slot", seqs.writes, pad(out, starts[seqs.count]), num_slots);
}

// The first result aliases the first argument, here and in the next two.
Error CausalConv(F32, S32 query_starts, S32 reads, S32 writes, F32 x, F32 taps, F32 bias, bool silu,
                 Result<F32> states, Result<F32> out) {
  const Sequences seqs{query_starts.typed_data(), reads.typed_data(), writes.typed_data(),
                       dim(reads, 0), states->typed_data()};
  RETURN_IF_ERROR(check_sequences(seqs, dim(*states, 0), out));
  kernels().causal_conv({x.typed_data(), taps.typed_data(), optional(bias), dim(taps, 0), dim(x, 1),
                         silu, seqs, out->typed_data()});
  return Error::Success();
}

Error GatedDeltaRule(F32, S32 query_starts, S32 reads, S32 writes, F32 queries, F32 keys,
                     F32 values, F32 a, F32 b, F32 a_log, F32 dt_bias, Result<F32> states,
                     Result<F32> out) {
  const Sequences seqs{query_starts.typed_data(), reads.typed_data(), writes.typed_data(),
                       dim(reads, 0), states->typed_data()};
  RETURN_IF_ERROR(check_sequences(seqs, dim(*states, 0), out));
  kernels().gated_delta_rule({queries.typed_data(), keys.typed_data(), values.typed_data(),
                              a.typed_data(), b.typed_data(), a_log.typed_data(),
                              dt_bias.typed_data(), dim(keys, 1), dim(keys, 2), dim(values, 1),
                              dim(values, 2), seqs, out->typed_data()});
  return Error::Success();
}

Error SelectiveScan(F32, S32 query_starts, S32 reads, S32 writes, F32 queries, F32 keys, F32 values,
                    F32 dt, F32 a_log, F32 dt_bias, F32 skip, Result<F32> states, Result<F32> out) {
  const Sequences seqs{query_starts.typed_data(), reads.typed_data(), writes.typed_data(),
                       dim(reads, 0), states->typed_data()};
  RETURN_IF_ERROR(check_sequences(seqs, dim(*states, 0), out));
  kernels().selective_scan({queries.typed_data(), keys.typed_data(), values.typed_data(),
                            dt.typed_data(), a_log.typed_data(), dt_bias.typed_data(),
                            skip.typed_data(), dim(keys, 1), dim(keys, 2), dim(values, 1),
                            dim(values, 2), seqs, out->typed_data()});
  return Error::Success();
}

Error Adjust(S32 live, F32 logits, S32 allowed, S32 history, S32 edited, F32 amounts, S32 owners,
             S32 num_edits, S32 first, S32 end, S32 num_prompt_tokens, F32 repetition, F32 presence,
             F32 frequency, F32 most_gap, Result<F32> out) {
  const Adjustments args{
      logits.typed_data(),    allowed.typed_data(),           history.typed_data(),
      edited.typed_data(),    amounts.typed_data(),           owners.typed_data(),
      num_edits.typed_data(), first.typed_data(),             end.typed_data(),
      num_prompt_tokens.typed_data(), repetition.typed_data(), presence.typed_data(),
      frequency.typed_data(), most_gap.typed_data(),          pad(out, scalar(live)),
      dim(logits, 1),         dim(history, 1),                dim(edited, 1),
      out->typed_data()};
  RETURN_IF_ERROR(check_range("table row", args.owners, args.rows, dim(history, 0)));
  RETURN_IF_ERROR(check_range("number of edits", args.num_edits, args.rows, args.edits_width + 1));
  RETURN_IF_ERROR(check_range("position", args.first, args.rows, args.history_width + 1));
  RETURN_IF_ERROR(check_range("position", args.end, args.rows, args.history_width + 1));
  for (int64_t row = 0; row < args.rows; ++row) {
    const int32_t* edits = args.edited + args.owners[row] * args.edits_width;
    const int32_t* seen = args.history + args.owners[row] * args.history_width + args.first[row];
    RETURN_IF_ERROR(check_range("token id", edits, args.num_edits[row], args.vocab));
    RETURN_IF_ERROR(check_range("token id", seen, args.end[row] - args.first[row], args.vocab));
  }
  kernels().adjust(args);
  return Error::Success();
}

Error Sample(S32 live, F32 logits, F32 temperature, S32 top_k, F32 top_p, F32 uniform,
             S32 allowed, Result<S32> tokens, Result<F32> logprobs) {
  pad(logprobs, scalar(live));
  kernels().sample({logits.typed_data(), temperature.typed_data(), top_k.typed_data(),
                    top_p.typed_data(), uniform.typed_data(), optional(allowed),
                    pad(tokens, scalar(live)), dim(logits, 1), tokens->typed_data(),
                    logprobs->typed_data()});
  return Error::Success();
}

}  // namespace

#define HANDLER(name, function, signature)                                \
  JAXLLM_EXPORT XLA_FFI_Error* jaxllm_##name(XLA_FFI_CallFrame* frame) {  \
    static auto* handler = ffi::Ffi::Bind() signature.To(function).release(); \
    return handler->Call(frame);                                          \
  }

HANDLER(allocate, Allocate, .Ret<Any>())
HANDLER(pack_after, Pack, .Arg<F32>().Arg<Any>().Ret<Any>())
HANDLER(linear, Project,
        .Arg<S32>().Arg<F32>().Arg<F32>().Arg<F32>().RemainingArgs().Attr<float>("eps")
        .RemainingRets())
HANDLER(gated_linear, GatedLinear,
        .Arg<S32>().Arg<F32>().Arg<F32>().Arg<F32>().RemainingArgs()
        .Attr<float>("eps").Attr<int64_t>("kind").Ret<F32>())
HANDLER(add_linear, AddLinear, .Arg<F32>().Arg<S32>().Arg<F32>().RemainingArgs().Ret<F32>())
HANDLER(embed, Embed,
        .Arg<S32>().Arg<S32>().Arg<Any>().Arg<S32>().Attr<int64_t>("vocab").Ret<F32>())
HANDLER(route, Route,
        .Arg<S32>().Arg<F32>().Arg<F32>().Attr<int64_t>("groups").Attr<int64_t>("chosen_groups")
        .Attr<bool>("sigmoid").Attr<bool>("rescale").Attr<float>("scale").Attr<float>("epsilon")
        .Ret<S32>().Ret<F32>())
HANDLER(experts, Mix,
        .Arg<S32>().Arg<F32>().Arg<S32>().Arg<F32>().RemainingArgs().Attr<int64_t>("count")
        .Attr<int64_t>("inner").Attr<int64_t>("activation").Ret<F32>())
HANDLER(head_linear, ProjectHeads, .Arg<S32>().Arg<F32>().Arg<Any>().Arg<S32>().Ret<F32>())
HANDLER(add_lora, AddLora,
        .Arg<F32>().Arg<S32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<S32>().Ret<F32>())
HANDLER(norm, Normalize,
        .Arg<S32>().Arg<F32>().Arg<F32>().Arg<F32>().Attr<float>("eps").Ret<F32>())
HANDLER(apply_rope, ApplyRope,
        .Arg<S32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>().Ret<F32>())
HANDLER(activate, Activate, .Arg<S32>().Arg<F32>().Arg<F32>().Attr<int64_t>("kind").Ret<F32>())
HANDLER(soft_cap, SoftCap, .Arg<S32>().Arg<F32>().Attr<float>("cap").Ret<F32>())
HANDLER(add, Add, .Arg<S32>().Arg<F32>().Arg<F32>().Ret<F32>())
HANDLER(reshape_and_cache, ReshapeAndCache,
        .Arg<Any>().Arg<S32>().Arg<F32>().Arg<F32>().Arg<S32>().Ret<Any>())
HANDLER(rope_and_cache, RopeAndCache,
        .Arg<Any>().Arg<S32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<S32>()
        .Ret<Any>().Ret<F32>())
HANDLER(copy_blocks, CopyBlocks, .Arg<Any>().Arg<S32>().Arg<S32>().Ret<Any>())
HANDLER(paged_attention, PagedAttention,
        .Arg<F32>().Arg<Any>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<F32>()
        .Arg<S32>().Arg<S32>().Arg<F32>().Arg<F32>()
        .Attr<float>("scale").Attr<int64_t>("window").Attr<float>("soft_cap").Ret<F32>())
HANDLER(causal_conv, CausalConv,
        .Arg<F32>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<F32>().Arg<F32>().Arg<F32>()
        .Attr<bool>("silu").Ret<F32>().Ret<F32>())
HANDLER(gated_delta_rule, GatedDeltaRule,
        .Arg<F32>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>()
        .Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>().Ret<F32>())
HANDLER(selective_scan, SelectiveScan,
        .Arg<F32>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>()
        .Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>().Ret<F32>())
HANDLER(adjust, Adjust,
        .Arg<S32>().Arg<F32>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<F32>().Arg<S32>().Arg<S32>()
        .Arg<S32>().Arg<S32>().Arg<S32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>())
HANDLER(sample, Sample,
        .Arg<S32>().Arg<F32>().Arg<F32>().Arg<S32>().Arg<F32>().Arg<F32>().Arg<S32>()
        .Ret<S32>().Ret<F32>())

JAXLLM_EXPORT int jaxllm_ffi_major() { return XLA_FFI_API_MAJOR; }
JAXLLM_EXPORT int jaxllm_ffi_minor() { return XLA_FFI_API_MINOR; }

}  // namespace jaxllm
