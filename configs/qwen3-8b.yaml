# A Llama-style drafter with the target's layer sizes, which both vLLM and SGLang serve.
# The step size and the batch are starting points; they have not been tuned at this size.
target: Qwen/Qwen3-8B
target_layer_ids: [2, 18, 33]
draft_vocab_size: 32000

max_new_tokens: 8192
total_seq_len: 16384
optimizer: muon
lr: 1.0e-3
epochs: 3
train_data_ratio: 0.995
