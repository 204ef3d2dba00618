/* Hugging Face checkpoints: what a model's MoE blocks are, and one layer's block loaded into host memory.
 *
 * A failed call returns its status and leaves the reason in wd_last_error(). Pointers that a call returns live as long
 * as the wd_model or wd_layer that they came from. Both may be used from several threads at once.
 */
#ifndef WARPDECODE_CHECKPOINT_H_
#define WARPDECODE_CHECKPOINT_H_

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include <warpdecode/warpdecode.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct wd_model wd_model;
typedef struct wd_layer wd_layer;

/* Set `size` before the call; the library fills the rest. */
typedef struct wd_model_info {
  size_t size;
  const char* family;        /* "Qwen3-MoE" */
  const char* block_name;    /* the block's module inside a decoder layer, on disk: "mlp" */
  const int32_t* moe_layers; /* the indices of the layers that have an MoE block, rising */
  int32_t num_moe_layers;
  int32_t num_layers;
  int32_t top_k; /* of the first MoE layer */
  /* Which of the block's optional tensors the family has. */
  int32_t has_logit_bias;
  int32_t has_selection_bias;
  int32_t has_expert_bias;
  int32_t has_shared_gate;
  int32_t averages_shared; /* the shared expert counts half: a loaded block has a shared_gate of zeros */
  const int32_t* top_ks;   /* one for each of moe_layers */
} wd_model_info;

/* One dense array that a loaded block points into, named by its path from the wd_block:
 *
 *   experts.P.weights        BF16 [E,N,K], or bytes [E,N,K*bits/8]; P is gate, up or down
 *   experts.P.scales         [E, block rows, block columns]
 *   experts.P.zero_points    I32 [E, N/8, K/group]
 *   experts.P.global_scales  F32 [E]
 *   experts.P.bias           [E,N]
 *   shared.P.*               likewise, with E = 1
 *   router.weights [E,H], router.logit_bias [E], router.selection_bias [E], shared_gate [H]
 *
 * Set `size` before the call; the library fills the rest. */
typedef struct wd_buffer {
  size_t size;
  const char* name;
  void* data; /* aligned to 64 bytes */
  size_t bytes;
  int32_t dtype; /* wd_dtype; WD_DTYPE_DEFAULT for the bytes of quantised weights */
  int32_t rank;
  int64_t shape[3];
} wd_buffer;

/* `path` is a checkpoint's folder, a config file, or the "owner/name" of a model in the Hub's local cache. Only the
 * config files are read until a layer is asked for. A model that the library cannot serve gives WD_UNSUPPORTED. */
WD_API wd_status wd_model_open(const char* path, wd_model** model);

/* From the text of a config.json. Such a model has no tensors to name or load. */
WD_API wd_status wd_model_from_config(const char* json, wd_model** model);

/* From that text, and from safetensors files that the caller has chosen. */
WD_API wd_status wd_model_from_files(const char* json, const char* const* files, size_t count, wd_model** model);

WD_API void wd_model_free(wd_model* model);

WD_API wd_status wd_model_describe(const wd_model* model, wd_model_info* info);

/* A layer's sizes, routing rule, activation and formats as the config gives them, with every data pointer and
 * projection NULL. `router` is NULL where the caller must bring the routing. A dense layer is an error, and so is a
 * method of quantisation that only the tensors can explain. */
WD_API wd_status wd_model_block(const wd_model* model, int32_t layer, const wd_block** block);

/* The names of the checkpoint's tensors that wd_layer_load consumes for this layer, with those that it knowingly
 * ignores, such as activation scales. Reads no weights. */
WD_API wd_status wd_model_tensor_names(const wd_model* model, int32_t layer, const char* const** names, size_t* count);

/* What the routed experts' buffers will take once this layer is loaded. Reads no weights. */
WD_API wd_status wd_model_experts_bytes(const wd_model* model, int32_t layer, size_t* bytes);

/* Reads one layer's block and nothing else. What no kernel takes as stored is widened to BF16. The layer does not need
 * the model afterwards. */
WD_API wd_status wd_layer_load(const wd_model* model, int32_t layer, wd_layer** loaded);

/* Reads any Linear module, in whichever format it is stored: `name` is like "model.layers.0.self_attn.q_proj". The
 * result has one buffer, "weights", dequantised to BF16 [N,K], and no block. */
WD_API wd_status wd_matrix_load(const wd_model* model, const char* name, wd_layer** loaded);

/* The same module as it is stored, for wd_linear_forward: buffers "stored.weights", "stored.scales" and so on, as of
 * one expert, without the bias. If no kernel takes it so, there are no buffers. */
WD_API wd_status wd_matrix_load_stored(const wd_model* model, const char* name, int32_t* format, int32_t* group_size,
                                       wd_layer** loaded);

WD_API void wd_layer_free(wd_layer* layer);

/* Ready for wd_block_forward on the CPU. Its sizes and formats are those of the tensors, and every stride is 0. */
WD_API const wd_block* wd_layer_block(const wd_layer* layer);

/* What was widened or rounded, or differs from the config: a line each, or "". */
WD_API const char* wd_layer_notices(const wd_layer* layer);

WD_API size_t wd_layer_buffer_count(const wd_layer* layer);
WD_API wd_status wd_layer_buffer(const wd_layer* layer, size_t index, wd_buffer* buffer);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif /* WARPDECODE_CHECKPOINT_H_ */
