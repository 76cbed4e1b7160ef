// What the kernels take, and the table through which one instruction set's build is called.
//
// Activations are row-major float32. `rows` counts the live rows; the caller zeroes the padding.
// Every kernel is batch invariant: a row's bits depend neither on the other rows of the step, nor
// on the number of threads.
#pragma once

#include <cstdint>

namespace jaxllm {

// How weights and cached keys and values are stored. A weight of bytes is quantized.
enum class Dtype { kFloat32, kFloat16, kBfloat16, kFloat8E5M2, kFloat8E4M3, kInt8 };

constexpr int kLanes = 16;   // floats in a Vec, on every instruction set
constexpr int kDepth = 8;    // terms of a dot product that one unrolled pass adds
constexpr int kStreams = 4;  // the most weight panels that a thread reads side by side
constexpr int kGroup = 32;   // quantized weights, or activations, that share a scale

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

constexpr int64_t padded_depth(int64_t in_features) { return round_up(in_features, kGroup); }

enum class ScaleType : int32_t { kFloat16, kBfloat16, kFloat32, kExponent };

// How a quantized weight is stored. packing.py writes it, and slab.h reads it.
struct Layout {
  static constexpr int32_t kFloat8 = -1;

  int32_t format;  // its index in slab.h's list, or kFloat8 for float8.h
  int32_t block;   // input features in a slab
  int32_t head_bytes, slab_bytes;
  ScaleType scale_type;
  int32_t has_zero_points;
  // A code, or its entry in the table, stands for (it - zero) * unit.
  int32_t zero;
  float unit;
  uint8_t table[16];
};

// A weight matrix as panels (see panel.h and slab.h) of kLanes output features. Zeros pad the input
// features to their padded_depth, or to whole slabs, and the panels to a multiple of kStreams.
struct Weight {
  const void* panels;
  Dtype dtype;
  int64_t in_features, out_features;
  const Layout* layout;  // null unless it is quantized
  int64_t bytes;         // of all its panels
};

// RMSNorm, or with a bias LayerNorm, which first takes away the mean.
struct Norm {
  const float *gain, *bias;
  float eps;
};

// What a linear layer multiplies: `x` [rows, in_features], normalised first if there is a gain.
struct Input {
  const float* x;
  int64_t rows;
  Norm norm = {};
};

enum class Activation { kSilu, kGeluTanh, kGelu, kRelu, kSigmoid, kRelu2, kClampedSwiglu };

// What becomes of a linear layer's result. It replaces what the output held, or its activation
// does. Or it is added to that residual, or is multiplied by the activation of that gate, which the
// projection before wrote.
enum class Epilogue { kReplace, kActivate, kAdd, kGate };

struct Projection {
  Weight weight;
  const float* bias;  // [out_features], or null
  float* out;         // [rows, out_features]
  Epilogue epilogue = Epilogue::kReplace;
  Activation activation = {};
};

// The Routing of ops/backend.py says what these mean.
struct Routing {
  const float* logits;  // [rows, count]
  const float* bias;    // [count], or null
  int64_t rows, count, chosen, groups, chosen_groups;
  bool sigmoid, rescale;
  float scale, epsilon;
  int32_t* experts;  // [rows, chosen]
  float* shares;     // [rows, chosen]
};

// One projection of every expert. `panels` is null in one that is absent.
struct Stack {
  Weight weight;  // the first expert's, which the others' follow in memory
  Weight biases;  // a table with a row for each expert
  const int32_t* orders;  // [count, in_features] the input that each column takes, or null
};

struct Experts {
  const float* x;          // [rows, width]
  const int32_t* experts;  // [rows, chosen]; one that is not below `count` adds nothing
  const float* shares;     // [rows, chosen]
  Stack gate, up, down;
  int64_t rows, count, chosen;
  Activation activation;
  float* out;  // [rows, width]
};

// Each head has a matrix of its own.
struct HeadLinear {
  const float* x;  // [rows, heads, in_features]
  Weight weight;   // the first head's
  int64_t rows, heads;
  float* out;  // [rows, heads, out_features]
};

struct Adapters {
  const float* x;      // [rows, in_features]
  const float* down;   // [adapters, rank, in_features]
  const float* up;     // [adapters, rank, out_features]
  const int32_t* ids;  // [rows], and -1 for none
  int64_t rows, rank, in_features, out_features;
  float* y;  // [rows, out_features], which is added to
};

// One layer's blocks: [blocks, kv_heads, key or value, block_size / kDepth, one group].
// A group holds kDepth tokens (see cache.h), with head_dim padded to a multiple of kLanes.
// A latent cache has only keys, whose first features are also the values.
struct Cache {
  void* data;
  Dtype dtype;
  int64_t kv_heads, block_size, head_dim;
  bool is_latent = false;
};

struct Attention {
  const float* queries;  // [tokens, heads, head_dim]
  Cache cache;
  const int32_t* query_starts;  // [seqs + 1]
  const int32_t* context_lens;  // [seqs], this step's tokens included
  const int32_t* block_tables;  // [seqs, table_width]
  int64_t seqs, table_width, heads;
  float scale;
  int64_t window;       // how many keys a query sees, its own included
  float soft_cap;       // 0 for none
  const float* slopes;  // [heads] for ALiBi, or null
  // Each of these may be null. KeyRange and AttentionParams in ops/backend.py explain them.
  const int32_t *firsts, *ends;  // [seqs]
  const float* biases;           // [heads, 2 * farthest + 1]
  int64_t farthest;
  const float* sinks;  // [heads]
  int64_t value_dim;
  float* out;  // [tokens, heads, value_dim]
};

// A ragged batch and its recurrent states. The StateSlots of batch.py say what the slots mean.
struct Sequences {
  const int32_t* query_starts;  // [count + 1]
  const int32_t* reads;         // [count]
  const int32_t* writes;        // [tokens]
  int64_t count;
  float* states;  // [slots, one state]
};

// A state is the latest inputs: [num_taps - 1, channels].
struct Convolution {
  const float* x;     // [tokens, channels]
  const float* taps;  // [num_taps, channels]
  const float* bias;  // [channels], or null
  int64_t num_taps, channels;
  bool silu;
  Sequences seqs;
  float* out;  // [tokens, channels]
};

// A state is [value_heads, key_dim, value_dim]. The DeltaInputs of ops/backend.py give the formula.
struct DeltaRule {
  const float *queries, *keys;   // [tokens, key_heads, key_dim]
  const float* values;           // [tokens, value_heads, value_dim]
  const float *a, *b;            // [tokens, value_heads]
  const float *a_log, *dt_bias;  // [value_heads]
  int64_t key_heads, key_dim, value_heads, value_dim;
  Sequences seqs;
  float* out;  // [tokens, value_heads, value_dim]
};

// A state is [heads, state_dim, head_dim]. The ScanInputs of ops/backend.py give the formula.
struct Scan {
  const float *queries, *keys;          // [tokens, groups, state_dim]
  const float* values;                  // [tokens, heads, head_dim]
  const float* dt;                      // [tokens, heads]
  const float *a_log, *dt_bias, *skip;  // [heads]
  int64_t groups, state_dim, heads, head_dim;
  Sequences seqs;
  float* out;  // [tokens, heads, head_dim]
};

// The Adjustments of ops/backend.py say what these mean.
struct Adjustments {
  const float* logits;     // [rows, vocab]
  const int32_t* allowed;  // as in Sampling
  const int32_t *history, *edited;
  const float* amounts;
  const int32_t *owners, *num_edits, *first, *end, *num_prompt_tokens;
  const float *repetition, *presence, *frequency, *most_gap;
  int64_t rows, vocab, history_width, edits_width;
  float* out;  // [rows, vocab]
};

struct Sampling {
  const float* logits;  // [rows, vocab]
  const float* temperature;
  const int32_t* top_k;
  const float* top_p;
  const float* uniform;
  const int32_t* allowed;  // [rows, ceil(vocab / 32)], a bit for each token; or null
  int64_t rows, vocab;
  int32_t* tokens;
  float* logprobs;
};

// RoPE on the way into the cache: it turns the keys, and these queries [rows, heads, head_dim], by
// angles [rows, half].
struct Rope {
  const float *queries, *cos, *sin;
  int64_t heads, half;
  float* queries_out;
};

// Projects the same input through `count` weights.
using Linear = void (*)(const Input& input, const Projection* projections, int count);

struct Kernels {
  Linear linear;
  void (*embed)(const int32_t* ids, int64_t rows, const Weight& table, float* out);
  Linear float8_linear;
  decltype(embed) float8_embed;
  void (*route)(const Routing& args);
  void (*experts)(const Experts& args);
  void (*head_linear)(const HeadLinear& args);
  void (*add_lora)(const Adapters& args);
  void (*norm)(const Norm& norm, const float* x, int64_t rows, int64_t width, float* out);
  void (*apply_rope)(const float* x, const float* cos, const float* sin, int64_t rows,
                     int64_t heads, int64_t head_dim, int64_t half, float* out);
  void (*activate)(Activation kind, const float* x, const float* up, int64_t rows, int64_t width,
                   float* out);
  void (*soft_cap)(const float* x, float cap, int64_t rows, int64_t width, float* out);
  void (*add)(const float* x, const float* y, int64_t rows, int64_t width, float* out);
  void (*reshape_and_cache)(const float* keys, const float* values, const int32_t* slots,
                            int64_t rows, const Cache& cache, const Rope* rope);
  void (*paged_attention)(const Attention& args);
  void (*causal_conv)(const Convolution& args);
  void (*gated_delta_rule)(const DeltaRule& args);
  void (*selective_scan)(const Scan& args);
  void (*adjust)(const Adjustments& args);
  void (*sample)(const Sampling& args);
};

struct QuantizedKernels {
  Linear linear;
  decltype(Kernels::embed) embed;
};

// The kernels that have a build of their own for one type of weights or of cache.
struct Products {
  Linear linear;
  decltype(Kernels::paged_attention) paged_attention;
};

// These return the best build that this processor runs, unless jaxllm_use_isa chose another.
const Kernels& kernels();
const QuantizedKernels& quantized_kernels();

// Calls the `linear` that suits each weight's type and format.
void project(const Input& input, const Projection* projections, int count);

// Calls the `embed` that suits the table's format.
void look_up(const int32_t* ids, int64_t rows, const Weight& table, float* out);

// Calls the `paged_attention` that suits the cache's type.
void attend(const Attention& args);

}  // namespace jaxllm

// A function that Python calls through ctypes.
#define JAXLLM_EXPORT extern "C" __attribute__((visibility("default")))
