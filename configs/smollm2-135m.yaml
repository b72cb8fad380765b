# A small demonstration, sized for two CPU cores. It is what scripts/quickstart runs.
target: HuggingFaceTB/SmolLM2-135M-Instruct
save_path: runs/smollm2-135m

data_path: demo-prompts
max_samples: 1152
generation_slots: 256
max_new_tokens: 128
prompts: demo-prompts-held-out

draft_vocab_size: 4096
total_seq_len: 1024
# So small a drafter gains nothing from a third step, and the time buys more data. See docs/study.md.
ttt_steps: 2
ttt_step_loss_decay: 0.5
epochs: 2
train_data_ratio: 0.98
rows_per_step: 2
lr: 4.5e-3
muon_momentum: 0.9
checkpoint_steps: 90
