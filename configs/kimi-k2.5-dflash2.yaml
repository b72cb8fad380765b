# A five-layer DFlash2 drafter for Kimi-K2.5, with the whole vocabulary, which the engines need.
# It reads the same features as kimi-k2.5. The step size and the batch have not been tuned at this size.
target: moonshotai/Kimi-K2.5
target_layer_ids: [2, 30, 58]

speculator_type: dflash2
num_layers: 5
block_size: 8
num_attention_heads: 64
num_key_value_heads: 8
head_dim: 128
intermediate_size: 18432
rope_theta: 1.0e+6
sliding_window: 2048

max_new_tokens: 4096
total_seq_len: 32768
max_anchors: 2048
optimizer: adamw
lr: 3.0e-4
epochs: 3
train_data_ratio: 0.995
