# An MLA drafter for Kimi-K2.5, with the target's attention sizes and its whole vocabulary.
# The step size and the batch are starting points; they have not been tuned at this size.
target: moonshotai/Kimi-K2.5
target_layer_ids: [2, 30, 58]

draft_arch: mla
draft_vocab_size: 163840
train_lm_head: true

max_new_tokens: 4096
total_seq_len: 32768
optimizer: adamw
lr: 1.0e-4
epochs: 3
train_data_ratio: 0.995
