# A Llama-style drafter for Kimi-K2.5, with 1.19B trained parameters. --from-pretrained replaces its shape.
# The step size and the batch are starting points; they have not been tuned at this size.
target: moonshotai/Kimi-K2.5
target_layer_ids: [2, 30, 58]

num_attention_heads: 64
num_key_value_heads: 64
head_dim: 128
intermediate_size: 18432
rope_theta: 1.0e+6
draft_vocab_size: 32000
train_lm_head: true

max_new_tokens: 4096
total_seq_len: 32768
optimizer: adamw
lr: 1.0e-4
epochs: 3
train_data_ratio: 0.995
