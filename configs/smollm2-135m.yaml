# A small demonstration, sized for two CPU cores. It is what scripts/quickstart runs. See docs/results.md.
target: HuggingFaceTB/SmolLM2-135M-Instruct
save_path: runs/smollm2-135m

data_path: demo-prompts
max_samples: 512
max_new_tokens: 96
prompts: demo-prompts-held-out

# In so short a run, more steps gain more than a wider drafter or a third draft step.
intermediate_size: 384
num_attention_heads: 6
draft_vocab_size: 4096
total_seq_len: 1024
ttt_steps: 2
ttt_step_loss_decay: 0.5
train_data_ratio: 0.98
rows_per_step: 1
checkpoint_steps: 90

# These are the defaults. A run that has begun keeps its own values of the keys that this file names.
epochs: 4
lr: 2.7e-3
muon_momentum: 0.95
muon_weight_decay: 0.1
