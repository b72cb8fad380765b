# The demonstration with a block drafter. docs/results.md compares the families.
target: HuggingFaceTB/SmolLM2-135M-Instruct
save_path: runs/smollm2-135m-dspark

data_path: demo-prompts
max_samples: 512
max_new_tokens: 96
prompts: demo-prompts-held-out

speculator_type: dspark
num_layers: 1
intermediate_size: 384
num_attention_heads: 6
block_size: 3
sliding_window: 0
draft_vocab_size: 4096
total_seq_len: 1024
max_anchors: 1024
loss_fn: kl_div
dflash_decay_gamma: 2
epochs: 4
train_data_ratio: 0.98
rows_per_step: 1
lr: 4.5e-3
muon_momentum: 0.9
checkpoint_steps: 90
