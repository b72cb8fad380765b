# A five-layer DSpark drafter with the target's layer sizes and the whole vocabulary, which SGLang needs.
# It reads the same features as qwen3-8b. The step size and the batch have not been tuned at this size.
target: Qwen/Qwen3-8B
target_layer_ids: [2, 18, 33]

speculator_type: dspark
num_layers: 5
block_size: 8

max_new_tokens: 8192
total_seq_len: 16384
max_anchors: 1024
optimizer: muon
lr: 1.0e-3
epochs: 3
train_data_ratio: 0.995
